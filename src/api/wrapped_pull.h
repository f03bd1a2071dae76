/*
 * wrapped_pull.h
 *	  Noticing that a cursor's rows come from a pull inside a function.
 */
#ifndef MQ_WRAPPED_PULL_H
#define MQ_WRAPPED_PULL_H

extern void mq_wrapped_pull_install(void);

#endif
