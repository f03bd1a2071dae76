/*
 * row_locks.h
 *	  Refusing FOR UPDATE and FOR SHARE of the rows that functions read.
 */
#ifndef MQ_ROW_LOCKS_H
#define MQ_ROW_LOCKS_H

extern void mq_row_locks_install(void);

#endif
