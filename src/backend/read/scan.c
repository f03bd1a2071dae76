/*
 * scan.c
 *	  Reading a topic in log order or its reverse, by merging its queues.
 *
 * The transaction's own sends are the newest, so they come last, or first in a
 * backward scan.
 */
#include "postgres.h"

#include "lib/binaryheap.h"

#include "backend/read/cursor.h"
#include "backend/read/scan.h"
#include "backend/send/buffer.h"
#include "backend/serializable.h"
#include "log/request.h"

struct MqScan
{
	MqTopic *topic;
	int queues;
	MqScanBounds bounds;
	MqVisibility visibility;
	bool is_backward;
	uint64 end; /* the position at which a page stops, at the latest */

	bool has_own_sends; /* that are still to be read, by one of these */
	MqBufferScan own;
	MqBufferSearch own_backward;

	MqParallelScan *parallel; /* or NULL */
	MqOffsetRange *ranges;	  /* what the bounds leave of each queue */
	binaryheap *heap;		  /* of cursors that stand at an entry */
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

/* Over all of the ranges, or in a parallel scan over one chunk of them. */
static void
open_queues(MqScan *scan, uint64 chunk)
{
	for (int q = 0; q < scan->queues; q++)
	{
		MqCursor *cursor = &scan->cursors[q];
		MqOffsetRange range = scan->ranges[q];

		if (scan->parallel)
		{
			MqOffsetRange part = mq_parallel_scan_range(scan->parallel, chunk,
														q);

			range.from = Max(range.from, part.from);
			range.to = Min(range.to, part.to);
		}
		if (range.from >= range.to)
			continue;
		mq_cursor_open(cursor, scan->topic, q,
					   scan->is_backward ? range.to - 1 : range.from,
					   &scan->bounds.filter, &scan->visibility);
		cursor->end = scan->is_backward ? range.from - 1 : range.to;
		cursor->is_backward = scan->is_backward;
		if (mq_cursor_peek(cursor))
			binaryheap_add_unordered(scan->heap, PointerGetDatum(cursor));
	}
	binaryheap_build(scan->heap);
}

/*
 * A backward page begins where a forward one would end.  For a snapshot that is
 * still current, only what no verdict has reached needs to be looked at.
 */
static void
find_end_of_page(MqScan *scan, Snapshot snapshot)
{
	scan->visibility.snapshot = snapshot;
	for (int q = 0; q < scan->queues; q++)
	{
		MqOffsetRange range = scan->ranges[q];
		MqMessage message;
		MqCursor cursor;
		int64 readable;

		if (range.from >= range.to)
			continue;
		readable = mq_readable_end(scan->topic, q, &scan->visibility);
		if (readable > range.from && mq_snapshot_is_current(snapshot))
			range.from = readable;
		mq_cursor_open(&cursor, scan->topic, q, range.from,
					   &scan->bounds.filter, &scan->visibility);
		cursor.end = range.to;
		while (mq_cursor_find(&cursor, &message))
			mq_cursor_step(&cursor);
		if (cursor.blocked)
			scan->end = Min(scan->end, message.address.position);
	}
}

/* The topic is NULL if the store has never heard of it. */
MqScan *
mq_scan_begin(Oid relation, MqTopic *topic, const MqScanBounds *bounds,
			  Snapshot snapshot, bool is_backward, MqParallelScan *parallel)
{
	int queues = topic ? topic->head.queues : 0;
	MqScan *scan = palloc0(offsetof(MqScan, cursors) +
						   queues * sizeof(MqCursor));

	Assert(bounds->mode == MQ_READ_ALL || !parallel);
	mq_serializable_will_scan(relation, topic, snapshot);
	scan->topic = topic;
	scan->queues = queues;
	scan->bounds = *bounds;
	scan->is_backward = is_backward;
	scan->heap = binaryheap_allocate(queues, compare_cursors, scan);
	if (!topic)
		return scan;
	mq_check_parallel_read(topic);

	/*
	 * Fix a page's end before looking at any queue's.  A delayed message joins
	 * its queue outside any snapshot.  Of two that do so meanwhile, we could
	 * otherwise show the later and not the earlier.
	 */
	scan->end = mq_readable_position(topic);
	if (bounds->mode == MQ_READ_ALL)
		scan->end = PG_UINT64_MAX;

	scan->ranges = palloc(queues * sizeof(MqOffsetRange));
	for (int q = 0; q < queues; q++)
		scan->ranges[q] = mq_bounds_range(topic, q, bounds);
	if (is_backward && bounds->mode != MQ_READ_ALL)
		find_end_of_page(scan, snapshot);
	scan->parallel = parallel;
	if (!parallel)
		open_queues(scan, 0);

	scan->has_own_sends = mq_buffer_length() > 0 &&
						  mq_bounds_admit_own_sends(bounds);
	if (scan->has_own_sends && is_backward)
		mq_buffer_search_begin(&scan->own_backward, topic->id, NULL);
	else if (scan->has_own_sends)
		mq_buffer_scan_begin(&scan->own, topic->id, snapshot->curcid);
	return scan;
}

static bool
next_own_send(MqScan *scan, MqMessage *message)
{
	CommandId command = scan->visibility.snapshot->curcid;
	uint32 ignored;

	while (scan->has_own_sends)
	{
		if (!(scan->is_backward ?
				  mq_buffer_search_next(&scan->own_backward, message) :
				  mq_buffer_next(&scan->own, &ignored, message)))
			scan->has_own_sends = false;
		else if (message->address.queue != MQ_DELAYED_QUEUE &&
				 mq_bounds_include(&scan->bounds, message->address.queue) &&
				 mq_filter_matches(&scan->bounds.filter, message) &&
				 mq_buffer_shows(message, command))
			return true;
	}
	return false;
}

/* What follows in any queue has a later position, so all of them stop. */
static void
end_page(MqScan *scan)
{
	while (!binaryheap_empty(scan->heap))
		mq_serializable_stopped(
			(MqCursor *) DatumGetPointer(binaryheap_remove_first(scan->heap)));
}

/* Looks no further than the message it reads, which damage might be. */
static bool
next_queued(MqScan *scan, MqMessage *message)
{
	Snapshot snapshot = scan->visibility.snapshot;

	while (!binaryheap_empty(scan->heap))
	{
		MqCursor *cursor = (MqCursor *) DatumGetPointer(
			binaryheap_first(scan->heap));

		if (scan->first_is_used)
		{
			mq_cursor_step(cursor);
			scan->first_is_used = false;
		}
		else if (cursor->entry.position >= scan->end && !scan->is_backward)
			break;
		else if (mq_cursor_read(cursor, message))
		{
			scan->first_is_used = true;
			if (cursor->remover != 0)
				mq_serializable_missed(scan->topic, snapshot, cursor->remover);
			if (message->address.position >= scan->end)
				mq_serializable_withheld(scan->topic, snapshot, message);
			else if (message->stored_at >= scan->bounds.since &&
					 message->stored_at < scan->bounds.until)
				return true;
			continue;
		}
		else if (cursor->blocked && scan->bounds.mode != MQ_READ_ALL &&
				 !scan->is_backward)
			break;
		else if (cursor->blocked)
		{
			mq_serializable_missed(scan->topic, snapshot, message->xid);
			mq_cursor_step(cursor);
		}

		if (mq_cursor_peek(cursor))
			binaryheap_replace_first(scan->heap, PointerGetDatum(cursor));
		else
			(void) binaryheap_remove_first(scan->heap);
	}
	end_page(scan);
	return false;
}

/* The snapshot is the one that it began with, wherever that is kept now. */
bool
mq_scan_next(MqScan *scan, Snapshot snapshot, MqMessage *message)
{
	uint64 chunk;

	scan->visibility.snapshot = snapshot;
	if (scan->is_backward && next_own_send(scan, message))
		return true;
	while (!next_queued(scan, message))
	{
		if (!scan->parallel || !mq_parallel_scan_next(scan->parallel, &chunk))
			return next_own_send(scan, message);
		open_queues(scan, chunk);
	}
	return true;
}
