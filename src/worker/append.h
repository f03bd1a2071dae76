/*
 * append.h
 *	  The worker's own records.
 */
#ifndef MQ_APPEND_H
#define MQ_APPEND_H

#include "shared/topic.h"

/* A job appends about this much at a time. */
#define MQ_BATCH_BYTES (256 * 1024)
#define MQ_BATCH_RECORDS 2000

extern void mq_worker_append(StringInfo records);
extern void mq_worker_append_ops(StringInfo ops);
extern void mq_add_successor(StringInfo records, const MqRecord *source,
							 bool delayed);
extern int mq_release_cost(MqTopic *topic, const MqRecord *source);

#endif
