/*
 * log_gaps.h
 *	  The commitlog files that have gone while older ones have had to stay.
 */
#ifndef MQ_LOG_GAPS_H
#define MQ_LOG_GAPS_H

#include "port/atomics.h"
#include "storage/spin.h"

#define MQ_MAX_GAPS 256

/* Whole files.  Part of the format. */
typedef struct MqGap
{
	uint64 from;
	uint64 to;
} MqGap;

/* In order, with files between them. */
typedef struct MqGaps
{
	int count;
	MqGap items[MQ_MAX_GAPS];
} MqGaps;

typedef struct MqSharedGaps
{
	pg_atomic_uint64 end; /* of the last one, or 0 */
	slock_t mutex;
	uint64 version;
	MqGaps gaps;
} MqSharedGaps;

extern MqSharedGaps *mq_shared_gaps;

extern void mq_gaps_init(void);
extern void mq_gaps_read(MqGaps *copy);
extern void mq_gaps_set(const MqGaps *gaps);
extern uint64 mq_gaps_version(void);
extern uint64 mq_gap_bytes_between(uint64 from, uint64 to);
extern uint64 mq_gaps_search(uint64 position);

/* The commitlog has no gap from here on. */
static inline uint64
mq_gaps_end(void)
{
	pg_read_barrier();
	return pg_atomic_read_u64(&mq_shared_gaps->end);
}

/* The end of the gap that a position is in, or else the position. */
static inline uint64
mq_skip_gap(uint64 position)
{
	return likely(position >= mq_gaps_end()) ? position :
											   mq_gaps_search(position);
}

#endif
