/*
 * locking_text.h
 *	  Finding in a statement's text the reading functions under FOR UPDATE.
 */
#ifndef MQ_LOCKING_TEXT_H
#define MQ_LOCKING_TEXT_H

#include "nodes/pg_list.h"

extern bool mq_is_name_of_read(const char *function);
extern List *mq_locked_calls(const char *source, int start, int length);

#endif
