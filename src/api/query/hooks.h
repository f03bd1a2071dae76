/*
 * hooks.h
 *	  Looking at each query after it is parsed, and before it is planned.
 */
#ifndef MQ_QUERY_HOOKS_H
#define MQ_QUERY_HOOKS_H

extern void mq_query_hooks_install(void);

#endif
