/*
 * log_extent.h
 *	  Which files the commitlog has.
 */
#ifndef MQ_LOG_EXTENT_H
#define MQ_LOG_EXTENT_H

#include "shared/shared.h"

/*
 * A position, or past the files there that have been let go.  A backend's scan
 * asks before each record, since the worker does not wait for it for long.  Gaps
 * are forgotten only after log_start has passed them, so they are read first.
 */
static inline uint64
mq_log_skip_gone(uint64 position)
{
	uint64 start;

	position = mq_skip_gap(position);
	pg_read_barrier();
	start = mq_get(&mq_shared->log_start);
	return Max(position, start);
}

/* Whether a position's file has not been let go. */
static inline bool
mq_log_has(uint64 position)
{
	return mq_log_skip_gone(position) == position;
}

/* The same for any position in [from, to). */
static inline bool
mq_log_has_any(uint64 from, uint64 to)
{
	return mq_log_skip_gone(from) < to;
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
