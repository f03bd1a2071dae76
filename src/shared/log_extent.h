/*
 * log_extent.h
 *	  Which files the commitlog has.
 */
#ifndef MQ_LOG_EXTENT_H
#define MQ_LOG_EXTENT_H

#include "shared/shared.h"

/*
 * Whether a position's file has not been let go.  Gaps are forgotten only after
 * log_start has passed them, so they are read first.
 */
static inline bool
mq_log_has(uint64 position)
{
	if (mq_skip_gap(position) != position)
		return false;
	pg_read_barrier();
	return position >= mq_get(&mq_shared->log_start);
}

/* The same for any position in [from, to). */
static inline bool
mq_log_has_any(uint64 from, uint64 to)
{
	if (mq_skip_gap(from) >= to)
		return false;
	pg_read_barrier();
	return to > mq_get(&mq_shared->log_start);
}

/* The commitlog has every file from here on. */
static inline uint64
mq_log_whole_from(void)
{
	uint64 end = mq_gaps_end();
	uint64 start;

	pg_read_barrier();
	start = mq_get(&mq_shared->log_start);
	return Max(start, end);
}

/* Changes whenever files are let go.  Without a gap it takes no lock. */
static inline uint64
mq_log_extent_version(void)
{
	uint64 start = mq_get(&mq_shared->log_start);

	return mq_gaps_end() == 0 ? start : start + mq_gaps_version();
}

extern void mq_log_extent_set(uint64 start, uint64 cleaned,
							  const MqGaps *gaps);
extern void mq_log_extent_capture(StringInfo buffer);
extern void mq_log_extent_restore(const MqImage *image);

#endif
