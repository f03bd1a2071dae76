/*
 * scan.c
 *	  Reading a topic in log order or its reverse, by merging its queues.
 */
#include "postgres.h"

#include "common/pg_prng.h"
#include "lib/binaryheap.h"

#include "backend/read/removed.h"
#include "backend/read/scan.h"
#include "backend/serializable.h"
#include "log/request.h"

#define TAG_SAMPLE_SIZE 256

struct MqScan
{
	MqScanBounds bounds;
	MqVisibility visibility;
	binaryheap *heap; /* of cursors that stand at an entry */
	bool is_backward;
	bool first_is_used;
	MqCursor cursors[FLEXIBLE_ARRAY_MEMBER];
};

/* A binaryheap has its greatest element first. */
static int
compare_cursors(Datum a, Datum b, void *argument)
{
	uint64 left = ((MqCursor *) DatumGetPointer(a))->entry.position;
	uint64 right = ((MqCursor *) DatumGetPointer(b))->entry.position;

	return ((MqScan *) argument)->is_backward ? MQ_COMPARE(left, right) :
												MQ_COMPARE(right, left);
}

/* The offsets that the bounds leave of a queue. */
static void
find_range(MqTopic *topic, int queue, const MqScanBounds *bounds, int64 *from,
		   int64 *to)
{
	*from = mq_first_offset(topic, queue);
	*from = Max(*from, bounds->from_offset);
	*to = Min(bounds->to_offset, mq_queue_next(topic, queue));
	if (bounds->since != DT_NOBEGIN || bounds->until != DT_NOEND)
	{
		MqOffsetRange found[MQ_MAX_TIME_RUNS];
		int count = mq_offsets_in_time(topic, queue,
									   (MqOffsetRange){*from, *to},
									   bounds->since, bounds->until, found);

		*from = count > 0 ? found[0].from : *to;
		*to = count > 0 ? found[count - 1].to : *to;
	}
}

static bool
includes(const MqScanBounds *bounds, int queue)
{
	return bounds->all_queues || bms_is_member(queue, bounds->queues);
}

/* How many entries a scan would pass, whatever their tags. */
int64
mq_scan_size(MqTopic *topic, const MqScanBounds *bounds)
{
	int64 size = 0;

	for (int q = 0; q < topic->head.queues; q++)
	{
		int64 from;
		int64 to;

		if (!includes(bounds, q))
			continue;
		find_range(topic, q, bounds, &from, &to);
		size += from < to ? to - from : 0;
	}
	return size;
}

/* The share of those that have one of the filter's tags, from a sample. */
double
mq_scan_tag_share(MqTopic *topic, const MqScanBounds *bounds)
{
	uint64 max_gap = 2 * (mq_scan_size(topic, bounds) / TAG_SAMPLE_SIZE);
	pg_prng_state random;
	int64 skip = 0;
	int sampled = 0;
	int hits = 0;

	/* Uneven gaps, since tags often take turns; the same ones each time. */
	pg_prng_seed(&random, 0);
	for (int q = 0; q < topic->head.queues; q++)
	{
		int64 at = 0;
		int64 to = 0;

		if (includes(bounds, q))
			find_range(topic, q, bounds, &at, &to);
		if (at >= to)
			continue;
		for (at += skip; at < to; sampled++)
		{
			MqEntry entry;
			MqDamage damage;

			hits += mq_queue_entry(topic, q, at, &entry, &damage) ==
						MQ_FOUND &&
					mq_filter_has_hash(&bounds->filter, entry.tag_hash);
			at += 1 + pg_prng_uint64_range(&random, 0, max_gap);
		}
		skip = at - to;
	}
	return Max(hits, 0.5) / Max(sampled, 1);
}

/* Begin where a forward cursor would end, so that both give the same rows. */
static void
turn_round(MqCursor *cursor)
{
	int64 from = cursor->offset;
	int64 end = mq_readable_end(cursor->topic, cursor->queue,
								cursor->visibility);

	if (end >= from && end < cursor->end)
	{
		cursor->offset = end;
		cursor->blocked = true;
		mq_serializable_stopped(cursor);
		cursor->end = end;
	}
	cursor->offset = cursor->end - 1;
	cursor->end = from - 1;
	cursor->is_backward = true;
	cursor->blocked = false;
}

static void
open_queue(MqScan *scan, MqTopic *topic, int queue)
{
	const MqScanBounds *bounds = &scan->bounds;
	MqCursor *cursor = &scan->cursors[queue];

	if (mq_queue_end(topic, queue) > mq_queue_next(topic, queue))
		mq_wait_for_topic(topic);
	mq_cursor_open(cursor, topic, queue, 0, &bounds->filter,
				   &scan->visibility);
	find_range(topic, queue, bounds, &cursor->offset, &cursor->end);
	if (scan->is_backward && cursor->offset < cursor->end)
		turn_round(cursor);
	if (mq_cursor_peek(cursor))
		binaryheap_add_unordered(scan->heap, PointerGetDatum(cursor));
}

static MqScan *
begin(MqTopic *topic, const MqScanBounds *bounds, Snapshot backward_snapshot)
{
	int queues = topic ? topic->head.queues : 0;
	MqScan *scan = palloc0(offsetof(MqScan, cursors) +
						   queues * sizeof(MqCursor));

	scan->bounds = *bounds;
	scan->is_backward = backward_snapshot != NULL;
	scan->visibility.snapshot = backward_snapshot;
	scan->heap = binaryheap_allocate(queues, compare_cursors, scan);
	for (int q = 0; q < queues; q++)
		if (includes(bounds, q))
			open_queue(scan, topic, q);
	binaryheap_build(scan->heap);
	return scan;
}

/* The topic is NULL if the store has never heard of it. */
MqScan *
mq_scan_begin(MqTopic *topic, const MqScanBounds *bounds)
{
	return begin(topic, bounds, NULL);
}

/* The same from the newest message on, for this snapshot only. */
MqScan *
mq_scan_begin_backward(MqTopic *topic, const MqScanBounds *bounds,
					   Snapshot snapshot)
{
	return begin(topic, bounds, snapshot);
}

/* The message is the one that has blocked the cursor, if any has. */
static void
move_first(MqScan *scan, MqCursor *cursor, const MqMessage *message)
{
	if (cursor->blocked && (scan->is_backward || scan->bounds.passes_running))
	{
		mq_serializable_missed(cursor->topic, scan->visibility.snapshot,
							   message->xid);
		mq_cursor_step(cursor);
	}
	else if (cursor->blocked)
		mq_serializable_stopped(cursor);
	if (mq_cursor_peek(cursor))
		binaryheap_replace_first(scan->heap, PointerGetDatum(cursor));
	else
		(void) binaryheap_remove_first(scan->heap);
}

/* Looks no further than the message it reads, which damage might be. */
bool
mq_scan_next(MqScan *scan, Snapshot snapshot, MqMessage *message)
{
	scan->visibility.snapshot = snapshot;
	while (!binaryheap_empty(scan->heap))
	{
		MqCursor *cursor = (MqCursor *) DatumGetPointer(
			binaryheap_first(scan->heap));

		if (scan->first_is_used)
			mq_cursor_step(cursor);
		scan->first_is_used = !scan->first_is_used &&
							  mq_cursor_read(cursor, message);
		if (scan->first_is_used && cursor->remover != 0)
			mq_serializable_missed(cursor->topic, snapshot, cursor->remover);
		if (!scan->first_is_used)
			move_first(scan, cursor, message);
		else if (message->stored_at >= scan->bounds.since &&
				 message->stored_at < scan->bounds.until)
			return true;
	}
	return false;
}
