/*
 * bounds.c
 *	  What part of a topic a read is for, and how large that is.
 */
#include "postgres.h"

#include "common/pg_prng.h"

#include "backend/read/bounds.h"
#include "backend/remove/removed.h"
#include "log/read/queue.h"
#include "log/read/time_search.h"

#define TAG_SAMPLE_SIZE 256

/*
 * The offsets that the bounds leave of a queue, in order.  Returns the number of
 * ranges, which is above 1 only where stamps have fallen.
 */
int
mq_bounds_ranges(MqTopic *topic, int queue, const MqScanBounds *bounds,
				 MqTimeRange found[MQ_MAX_TIME_RUNS])
{
	int64 from;
	int64 to;

	if (!mq_bounds_include(bounds, queue))
		return 0;
	from = mq_first_offset(topic, queue);
	to = mq_queue_next(topic, queue);
	from = Max(from, bounds->from_offset);
	to = Min(to, bounds->to_offset);
	if (bounds->from_position > 0 && from < to)
	{
		int64 first = mq_offset_at_position(topic, queue,
											bounds->from_position);

		from = Max(from, first);
	}
	if (bounds->to_position < PG_INT64_MAX && from < to)
	{
		int64 end = mq_offset_at_position(topic, queue,
										  Max(bounds->to_position, 0));

		to = Min(to, end + 1);
	}
	if (bounds->since != DT_NOBEGIN || bounds->until != DT_NOEND ||
		bounds->by_time)
		return mq_offsets_in_time(topic, queue, (MqOffsetRange){from, to},
								  bounds->since, bounds->until, found);
	found[0] = (MqTimeRange){{from, to}, false};
	return from < to;
}

/* One range that holds them all. */
MqOffsetRange
mq_bounds_range(MqTopic *topic, int queue, const MqScanBounds *bounds)
{
	MqTimeRange found[MQ_MAX_TIME_RUNS];
	int count = mq_bounds_ranges(topic, queue, bounds, found);

	if (count == 0)
		return (MqOffsetRange){0};
	return (MqOffsetRange){found[0].offsets.from, found[count - 1].offsets.to};
}

/* Their offsets and store times are NULL, which is within no range. */
bool
mq_bounds_admit_own_sends(const MqScanBounds *bounds)
{
	return bounds->mode != MQ_READ_PAGE && !bounds->needs_commit &&
		   bounds->from_offset <= 0 && bounds->to_offset == PG_INT64_MAX &&
		   bounds->from_position <= 0 && bounds->to_position == PG_INT64_MAX &&
		   bounds->since == DT_NOBEGIN && bounds->until == DT_NOEND;
}

/* How many entries a scan would pass, whatever their tags. */
int64
mq_bounds_size(MqTopic *topic, const MqScanBounds *bounds)
{
	int64 size = 0;

	for (int q = 0; q < topic->head.queues; q++)
	{
		MqOffsetRange range = mq_bounds_range(topic, q, bounds);

		size += range.to - range.from;
	}
	return size;
}

/* The share of those that have one of the filter's tags, from a sample. */
double
mq_bounds_tag_share(MqTopic *topic, const MqScanBounds *bounds)
{
	uint64 max_gap = 2 * (mq_bounds_size(topic, bounds) / TAG_SAMPLE_SIZE);
	pg_prng_state random;
	int64 skip = 0;
	int sampled = 0;
	int hits = 0;

	/* Uneven gaps, since tags often take turns; the same ones each time. */
	pg_prng_seed(&random, 0);
	for (int q = 0; q < topic->head.queues; q++)
	{
		MqOffsetRange range = mq_bounds_range(topic, q, bounds);
		int64 at;

		for (at = range.from + skip; at < range.to; sampled++)
		{
			MqEntry entry;
			MqDamage damage;

			hits += mq_queue_entry(topic, q, at, &entry, &damage) ==
						MQ_FOUND &&
					mq_filter_has_hash(&bounds->filter, entry.tag_hash);
			at += 1 + pg_prng_uint64_range(&random, 0, max_gap);
		}
		skip = at - range.to;
	}
	return Max(hits, 0.5) / Max(sampled, 1);
}
