/*
 * sql_wait.h
 *	  mq_wait, for mq_consume.
 */
#ifndef MQ_SQL_WAIT_H
#define MQ_SQL_WAIT_H

extern void mq_wait_as_handler(NullableDatum topic, NullableDatum group,
							   NullableDatum consumer, int64 timeout_us);

#endif
