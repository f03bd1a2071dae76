/*
 * bounds.h
 *	  What part of a topic a read is for.
 */
#ifndef MQ_BOUNDS_H
#define MQ_BOUNDS_H

#include "nodes/bitmapset.h"

#include "backend/read/filter.h"
#include "log/read/time_search.h"
#include "offset_set.h"
#include "shared/topic.h"

/*
 * Commits end in another order than their messages stand in.  So a read can
 * show all that has committed, or be safe to go on from, but not both.
 */
typedef enum MqReadMode
{
	MQ_READ_ALL,		 /* that the snapshot sees, own sends included */
	MQ_READ_PAGE,		 /* stops before the first commit that is under way */
	MQ_READ_PAGE_AND_OWN /* the same, and then the own sends */
} MqReadMode;

/* Bounds hold from the first up to, but without, the second. */
typedef struct MqScanBounds
{
	MqReadMode mode;
	bool by_time; /* in order of stored_at, and not of the log */
	bool all_queues;
	Bitmapset *queues;
	int64 from_offset;
	int64 to_offset;
	int64 from_position;
	int64 to_position;
	TimestampTz since;
	TimestampTz until;
	bool needs_commit; /* it has a condition on what an own send lacks */
	MqFilter filter;
	bool skips_removed; /* even if the snapshot does not see the remover */
	bool skips_bodies;	/* none is used, unless the filter searches them */
	bool
		is_for_count; /* nothing of the messages is used, not even their order */
} MqScanBounds;

#define MQ_WHOLE_TOPIC \
	((MqScanBounds){.all_queues = true, \
					.to_offset = PG_INT64_MAX, \
					.to_position = PG_INT64_MAX, \
					.since = DT_NOBEGIN, \
					.until = DT_NOEND})

extern MqOffsetRange mq_bounds_range(MqTopic *topic, int queue,
									 const MqScanBounds *bounds);
extern int mq_bounds_ranges(MqTopic *topic, int queue,
							const MqScanBounds *bounds,
							MqTimeRange found[MQ_MAX_TIME_RUNS]);
extern bool mq_bounds_admit_own_sends(const MqScanBounds *bounds);
extern int64 mq_bounds_size(MqTopic *topic, const MqScanBounds *bounds);
extern double mq_bounds_tag_share(MqTopic *topic, const MqScanBounds *bounds);

static inline bool
mq_bounds_include(const MqScanBounds *bounds, int queue)
{
	return bounds->all_queues || bms_is_member(queue, bounds->queues);
}

#endif
