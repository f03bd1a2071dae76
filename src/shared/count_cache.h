/*
 * count_cache.h
 *	  How many messages some stretches of queues have, in shared memory.
 */
#ifndef MQ_COUNT_CACHE_H
#define MQ_COUNT_CACHE_H

/* A stretch of each level consists of 32 of the level below. */
#define MQ_STRETCH_LEVELS 4
#define MQ_STRETCH_OFFSETS(level) (INT64CONST(1024) << 5 * (level))

typedef struct MqStretchKey
{
	uint32 topic;
	int16 queue;
	int16 level;
	int64 first; /* a multiple of its length */
} MqStretchKey;

extern Size mq_count_cache_size(void);
extern void mq_count_cache_start(void);

extern int64 mq_count_cache_find(MqStretchKey key, uint32 *version);
extern void mq_count_cache_store(MqStretchKey key, uint32 version,
								 int64 messages);

/* For the writer. */
extern void mq_count_cache_forget(uint32 topic, int queue, int64 from,
								  int64 to);
extern void mq_count_cache_clear(void);

#endif
