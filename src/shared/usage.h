/*
 * usage.h
 *	  How much of each commitlog file is wanted, and what is left to erase.
 *
 * Only the writer uses any of it.
 */
#ifndef MQ_USAGE_H
#define MQ_USAGE_H

#include "shared/topic.h"

static inline void
mq_usage_add(uint32 *count, uint64 bytes)
{
	*count = Min(*count + bytes, PG_UINT32_MAX);
}

extern MqFileUsage *mq_usage_at(uint64 position);
extern void mq_usage_subtract(uint64 position, uint64 bytes, bool is_dead);
extern void mq_usage_discard(MqTopic *topic, int queue, int64 from, int64 to,
							 int64 bytes);
extern void mq_usage_forget(uint64 new_start);

extern void mq_note_garbage(uint64 from, uint64 to);
extern void mq_note_pending_garbage(uint64 position);
extern void mq_note_garbage_entries(MqTopic *topic, int queue, int64 from,
									int64 to);

extern void mq_usage_capture(StringInfo buffer);
extern void mq_usage_restore(const MqImage *image);

#endif
