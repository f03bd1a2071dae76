/*
 * block_cache.h
 *	  The archive's blocks that this process has unpacked.
 */
#ifndef MQ_BLOCK_CACHE_H
#define MQ_BLOCK_CACHE_H

#include "shared/topic.h"
#include "store/segment.h"

/* Followed by its records, its slots, and where each record starts. */
typedef struct MqCachedBlock
{
	size_t capacity;
	uint64 list;	/* 0 while it holds nothing */
	uint64 segment; /* its index in that list */
	MqBlockEntry block;
} MqCachedBlock;

static inline char *
mq_cached_records(MqCachedBlock *cached)
{
	return (char *) (cached + 1);
}

static inline MqSlot *
mq_cached_slots(MqCachedBlock *cached)
{
	return (MqSlot *) (mq_cached_records(cached) +
					   MQ_ALIGN(cached->block.raw_size));
}

static inline uint32 *
mq_cached_starts(MqCachedBlock *cached)
{
	return (uint32 *) (mq_cached_slots(cached) + cached->block.count);
}

extern MqCachedBlock **mq_cached_block(const MqTopic *topic, int queue);
extern void mq_block_cache_reserve(MqCachedBlock **cached,
								   const MqBlockEntry *block);
extern void mq_archive_release(void);

#endif
