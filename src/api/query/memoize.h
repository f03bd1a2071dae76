/*
 * memoize.h
 *	  Keeping a plan from caching the rows of a pull.
 */
#ifndef MQ_MEMOIZE_H
#define MQ_MEMOIZE_H

extern void mq_memoize_install(void);

#endif
