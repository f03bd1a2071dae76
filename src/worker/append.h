/*
 * append.h
 *	  The worker's own records.
 */
#ifndef MQ_APPEND_H
#define MQ_APPEND_H

#include "store/record.h"

/* A job appends about this much at a time. */
#define MQ_BATCH_BYTES (256 * 1024)

extern void mq_worker_append(StringInfo records);
extern void mq_worker_append_ops(StringInfo ops);
extern void mq_add_successor(StringInfo records, const MqRecord *source,
							 bool delayed);

#endif
