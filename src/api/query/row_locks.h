/*
 * row_locks.h
 *	  Refusing FOR UPDATE and FOR SHARE of the rows that functions read.
 */
#ifndef MQ_ROW_LOCKS_H
#define MQ_ROW_LOCKS_H

#include "parser/parse_node.h"

extern void mq_check_locking_clauses(const ParseState *parser, Query *query);
extern void mq_check_row_marks(const Query *query);

#endif
