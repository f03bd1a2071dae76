/*
 * batch.h
 *	  Many queued messages in one row of a dump.
 */
#ifndef MQ_DUMP_BATCH_H
#define MQ_DUMP_BATCH_H

#include "lib/stringinfo.h"

#include "dump/item.h"

typedef struct MqBatcher
{
	MqItemSink out;
	StringInfoData text; /* begins with room for the length word */
	int64 count;
} MqBatcher;

extern void mq_batcher_init(MqBatcher *batcher, MqItemSink out);
extern void mq_batcher_put(MqBatcher *batcher, const MqItem *item);
extern void mq_unbatch(const MqItem *batch, void (*put)(const MqItem *item));

#endif
