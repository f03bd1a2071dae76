/*
 * restore.h
 *	  Putting a dump's messages into a topic, and remembering where.
 */
#ifndef MQ_RESTORE_H
#define MQ_RESTORE_H

#include "dump/item.h"
#include "log/xact_status.h"
#include "offset_set.h"
#include "shared/topic.h"

/* Ranks that have consecutive offsets, or that have none. */
typedef struct MqRankStretch
{
	int64 rank;
	int64 count;
	int64 offset; /* MQ_NONE if the messages were not found */
} MqRankStretch;

typedef struct MqRestoredQueue
{
	MqRankStretch *stretches; /* by rank */
	size_t stretch_count;
	int64 ranks;
	MqOffsetSet left_over;
} MqRestoredQueue;

typedef struct MqRestore
{
	MqTopic *topic; /* the caller pins it in each transaction */
	uint32 topic_id;
	MqAddress *left_over; /* in the order in which they came */
	size_t left_over_count;

	/* Records that are yet to be appended, and the flags of each. */
	StringInfoData records;
	StringInfoData flags;
	bool is_appending;
	bool has_new_xid;	 /* one of them is the first of its (sub)transaction */
	uint64 protected_by; /* the (sub)transaction that last did that */

	MqRestoredQueue queues[FLEXIBLE_ARRAY_MEMBER];
} MqRestore;

/* What is remembered of a message. */
#define MQ_RESTORE_RANKED 0x01 /* it takes its queue's next rank */
#define MQ_RESTORE_LEFT_OVER \
	0x02 /* it leaves its queue once the groups have it */

extern MqRestore *mq_restore_begin(MqTopic *topic, MemoryContext parent);
extern void mq_restore_free(MqRestore *restore);

extern void mq_restore_message(MqRestore *restore, const MqMessage *message,
							   int flags);
extern void mq_restore_item(MqRestore *restore, const MqItem *item);
extern void mq_restore_flush_if_full(MqRestore *restore);
extern void mq_restore_flush(MqRestore *restore);
extern void mq_restore_key_encoding(MqTopic *topic, int encoding);
extern void mq_restore_done(MqTopic *topic);

extern void mq_restore_add_ranks(MqRestore *restore, int queue, int64 offset,
								 int64 count);
extern void mq_restore_describe(const MqRestore *restore,
								const MqItemSink *sink);
extern void mq_restore_recall(MqRestore *restore, const MqItem *item);

extern bool mq_restore_read(MqTopic *topic, MqVisibility *visibility,
							int queue, int64 offset, MqMessage *message);
extern void mq_await_verdict(uint64 xid);

#endif
