/*
 * ddl.h
 *	  Following the DDL that touches topics.
 */
#ifndef MQ_DDL_H
#define MQ_DDL_H

extern void mq_ddl_install(void);

#endif
