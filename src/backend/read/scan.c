/*
 * scan.c
 *	  Reading a topic in log order or its reverse, by merging its queues.
 *
 * Where stamps have fallen, a queue is read in several parts.  Merged by their
 * stamps, those give the order of stored_at, which is otherwise the log's.
 *
 * The transaction's own sends are the newest, so they come last, or first in a
 * backward scan.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "array.h"
#include "backend/read/body_search.h"
#include "backend/read/cursor.h"
#include "backend/read/merge.h"
#include "backend/read/scan.h"
#include "backend/read/visibility.h"
#include "backend/send/buffer.h"
#include "backend/serializable.h"
#include "log/read/recall.h"
#include "log/request.h"
#include "shared/time_runs.h"
#include "store/files/readers.h"

/* How many messages are sifted before the writer may delete files. */
#define SIFTED_AT_ONCE 256

/* A cursor over some of a queue's offsets. */
typedef struct Part
{
	MqCursor cursor;
	int queue;
	MqOffsetRange range;
	bool is_rough; /* its stamps do not always rise */
	bool
		is_inside; /* it has given a message, so the lower bounds are passed */
} Part;

struct MqScan
{
	MqTopic *topic;
	MqScanBounds bounds;
	MqVisibility visibility;
	MqRecall recall;
	bool is_backward;
	bool merges_by_time;
	uint64 end;		  /* the position at which a page stops, at the latest */
	uint64 countable; /* what lies before it can be counted unread */
	uint64 siftable;  /* what lies before it can be rejected, visible or not */

	bool has_begun_own_sends;
	bool has_own_sends; /* that are still to be read, by one of these */
	MqBufferScan own;
	MqBufferSearch own_backward;

	MqParallelScan *parallel; /* or NULL */
	Part *parts;			  /* what the bounds leave of the queues */
	int part_count;
	MqMerge merge; /* of the parts, by the entries at their cursors */
	bool first_is_used;
};

/* Then a page can stop where it meets a commit that is under way. */
static bool
follows_log(const MqScan *scan)
{
	return !scan->is_backward && !scan->merges_by_time;
}

static void
add_parts(MqScan *scan, int queue)
{
	MqTimeRange found[MQ_MAX_TIME_RUNS];
	int count = mq_bounds_ranges(scan->topic, queue, &scan->bounds, found);

	for (int i = 0; i < count; i++)
		for (MqOffsetRange rest = found[i].offsets; rest.from < rest.to;)
		{
			int64 end = found[i].is_rough && scan->bounds.by_time ?
							mq_end_of_rise(scan->topic, queue, rest) :
							rest.to;

			scan->parts = mq_grow_array(CurrentMemoryContext, scan->parts,
										scan->part_count, sizeof(Part));
			scan->parts[scan->part_count++] =
				(Part){.queue = queue,
					   .range = {rest.from, end},
					   .is_rough = found[i].is_rough};
			rest.from = end;
		}
}

/*
 * Move a part's cursor to an entry, and give it its place in the merge.  One whose
 * time cannot be read comes at once, so that its damage is reported.
 */
static pg_attribute_always_inline void
peek(MqScan *scan, Part *part)
{
	MqMergeKey key = MQ_MERGE_END;

	if (mq_cursor_peek(&part->cursor))
	{
		key = (MqMergeKey){0, part->cursor.entry.position & PG_INT64_MAX};
		if (unlikely(scan->merges_by_time))
			key.major = mq_time_at_offset(scan->topic, part->queue,
										  part->cursor.offset);
		if (scan->is_backward)
			key = (MqMergeKey){~key.major, ~key.minor};
		else if (key.major == DT_NOEND)
			key.major = DT_NOBEGIN;
	}
	mq_merge_set(&scan->merge, part - scan->parts, key);
}

/* NULL at the end. */
static inline Part *
first_part(const MqScan *scan)
{
	int first = mq_merge_first(&scan->merge);

	return first < 0 ? NULL : &scan->parts[first];
}

/* Over all of the ranges, or in a parallel scan over one chunk of them. */
static void
open_queues(MqScan *scan, uint64 chunk)
{
	for (int i = 0; i < scan->part_count; i++)
	{
		MqCursor *cursor = &scan->parts[i].cursor;
		MqLookahead *ahead = cursor->ahead;
		MqOffsetRange range = scan->parts[i].range;
		int q = scan->parts[i].queue;

		if (scan->parallel)
		{
			MqOffsetRange part = mq_parallel_scan_range(scan->parallel, chunk,
														q);

			range.from = Max(range.from, part.from);
			range.to = Min(range.to, part.to);
		}
		if (range.from >= range.to)
			continue;
		if (follows_log(scan) && !ahead)
			ahead = mq_lookahead_create(GetMemoryChunkContext(scan),
										scan->bounds.filter.tags ?
											1 :
											scan->part_count,
										scan->bounds.skips_bodies);
		mq_cursor_open(cursor, scan->topic, q,
					   scan->is_backward ? range.to - 1 : range.from,
					   &scan->bounds.filter, &scan->visibility);
		cursor->end = scan->is_backward ? range.from - 1 : range.to;
		cursor->is_backward = scan->is_backward;
		cursor->ahead = ahead;
		peek(scan, &scan->parts[i]);
	}
}

/*
 * In any order, a page ends where it would in the log's.  For a snapshot that is
 * still current, only what no verdict has reached needs to be looked at.
 */
static void
find_end_of_page(MqScan *scan, Snapshot snapshot)
{
	for (int i = 0; i < scan->part_count; i++)
	{
		MqOffsetRange range = scan->parts[i].range;
		int q = scan->parts[i].queue;
		MqMessage message;
		MqCursor cursor;
		int64 readable;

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
	MqScan *scan = palloc0(sizeof(MqScan));

	Assert(bounds->mode == MQ_READ_ALL || !parallel);
	mq_serializable_will_scan(relation, topic, snapshot);
	scan->topic = topic;
	scan->bounds = *bounds;
	scan->bounds.skips_bodies &= !mq_searches_use_body(
		bounds->filter.searches);
	scan->is_backward = is_backward;
	if (!topic)
		return scan;
	mq_check_parallel_read(topic);
	scan->visibility.snapshot = snapshot;
	if (!bounds->skips_removed)
		mq_recall_begin(&scan->visibility, &scan->recall, topic);

	/*
	 * Fix a page's end before looking at any queue's.  A delayed message joins
	 * its queue outside any snapshot.  Of two that do so meanwhile, we could
	 * otherwise show the later and not the earlier.
	 */
	scan->end = mq_readable_position(topic);
	if (bounds->mode == MQ_READ_ALL)
		scan->end = PG_UINT64_MAX;

	for (int q = 0; q < topic->head.queues; q++)
		add_parts(scan, q);
	(void) mq_require_recallable(&scan->visibility);
	scan->merges_by_time = bounds->by_time && mq_time_runs_of(topic).count > 1;
	mq_merge_init(&scan->merge, scan->part_count, scan->merges_by_time);
	if (!follows_log(scan) && bounds->mode != MQ_READ_ALL)
		find_end_of_page(scan, snapshot);
	if (bounds->is_for_count && !bounds->filter.tags &&
		bounds->filter.searches == NIL && follows_log(scan))
		scan->countable = mq_visible_before(snapshot);
	scan->countable = Min(scan->countable, scan->end);
	if (bounds->filter.searches != NIL && follows_log(scan))
		scan->siftable = bounds->mode == MQ_READ_ALL ?
							 PG_UINT64_MAX :
							 mq_visible_before(snapshot);
	scan->siftable = Min(scan->siftable, scan->end);
	scan->parallel = parallel;
	if (!parallel)
		open_queues(scan, 0);

	scan->has_own_sends = mq_buffer_length() > 0 &&
						  mq_bounds_admit_own_sends(bounds);
	return scan;
}

/*
 * Not before they are read.  Between two fetches, a savepoint may replace the
 * sends that are too new for the scan, so it must not rest among those.
 */
static void
begin_own_sends(MqScan *scan, CommandId command)
{
	MemoryContext caller = MemoryContextSwitchTo(GetMemoryChunkContext(scan));

	if (scan->is_backward)
		mq_buffer_search_begin(&scan->own_backward, scan->topic->id, NULL);
	else
		mq_buffer_scan_begin(&scan->own, scan->topic->id, command);
	scan->has_begun_own_sends = true;
	MemoryContextSwitchTo(caller);
}

static bool
next_own_send(MqScan *scan, MqMessage *message)
{
	CommandId command = scan->visibility.snapshot->curcid;
	uint32 ignored;

	if (scan->has_own_sends && !scan->has_begun_own_sends)
		begin_own_sends(scan, command);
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

/* A serializable transaction conflicts with whoever wrote what its page lacks. */
static void
miss_the_rest(MqCursor rest)
{
	Snapshot snapshot = rest.visibility->snapshot;
	MqMessage message;

	if (!mq_serializable_watches(rest.topic, snapshot))
		return;
	rest.blocked = false;
	while (mq_cursor_peek(&rest))
	{
		if (mq_cursor_read(&rest, &message))
			mq_serializable_withheld(rest.topic, snapshot, &message);
		else if (rest.blocked)
			mq_serializable_missed(rest.topic, snapshot, message.xid);
		else
			continue;
		mq_cursor_step(&rest);
	}
}

/* What follows in any queue has a later position, so all of them stop. */
static void
end_page(MqScan *scan)
{
	Part *part;

	while ((part = first_part(scan)))
	{
		mq_merge_set(&scan->merge, part - scan->parts, MQ_MERGE_END);
		miss_the_rest(part->cursor);
	}
}

/* A part's offsets may reach a little beyond these. */
static inline bool
is_within(const MqScanBounds *bounds, const MqMessage *message)
{
	return message->stored_at >= bounds->since &&
		   message->stored_at < bounds->until &&
		   (int64) message->address.position >= bounds->from_position &&
		   (int64) message->address.position < bounds->to_position;
}

/*
 * Pass the messages that the searches reject, up to one that has to be read.
 * Where that is nearly all, the ordinary way costs as much as the search.
 */
static void
sift(MqScan *scan)
{
	MqSieve sieve = {mq_searches_may_match, scan->bounds.filter.searches, {0}};
	Part *part;

	mq_begin_reading();
	for (int sifted = 1; (part = first_part(scan)); sifted++)
	{
		MqCursor *cursor = &part->cursor;

		if (cursor->entry.position >= scan->siftable ||
			!mq_lookahead_fails(cursor->ahead, scan->topic, part->queue,
								cursor->offset, &sieve))
			break;
		cursor->offset++;
		if (!mq_cursor_peek_at_hand(cursor))
		{
			sieve.view = (MqLogView){0};
			peek(scan, part);
		}
		else
			mq_merge_set(&scan->merge, part - scan->parts,
						 (MqMergeKey){0,
									  cursor->entry.position & PG_INT64_MAX});
		if (sifted == SIFTED_AT_ONCE)
		{
			sifted = 0;
			sieve.view = (MqLogView){0};
			CHECK_FOR_INTERRUPTS();
			mq_renew_reading();
		}
	}
	mq_end_reading();
}

/* Looks no further than the message it reads, which damage might be. */
static bool
next_queued(MqScan *scan, MqMessage *message)
{
	Snapshot snapshot = scan->visibility.snapshot;
	Part *part;

	while ((part = first_part(scan)))
	{
		MqCursor *cursor = &part->cursor;

		if (scan->first_is_used)
		{
			mq_cursor_step(cursor);
			scan->first_is_used = false;
		}
		else if (cursor->entry.position >= scan->end && follows_log(scan))
			break;
		else if (mq_cursor_read(cursor, message))
		{
			scan->first_is_used = true;
			if (cursor->remover != 0)
				mq_serializable_missed(scan->topic, snapshot, cursor->remover);
			if (message->address.position >= scan->end)
				mq_serializable_withheld(scan->topic, snapshot, message);
			else if (is_within(&scan->bounds, message))
			{
				part->is_inside = true;
				return true;
			}
			continue;
		}
		else if (cursor->blocked)
		{
			if (scan->bounds.mode != MQ_READ_ALL && follows_log(scan))
				break;
			mq_serializable_missed(scan->topic, snapshot, message->xid);
			mq_cursor_step(cursor);
		}

		peek(scan, part);
		if (scan->siftable > 0)
			sift(scan);
	}
	end_page(scan);
	return false;
}

/* The snapshot is the one that it began with, wherever that is kept now. */
bool
mq_scan_next(MqScan *scan, Snapshot snapshot, MqMessage *message)
{
	uint64 chunk;

	if (!scan->topic)
		return false;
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

/*
 * Pass some messages without reading them, and return how many.  With 0, the
 * next one has to be read.  Only a scan whose bounds are for a count does so.
 */
int64
mq_scan_count(MqScan *scan, Snapshot snapshot)
{
	Part *part = scan->countable > 0 ? first_part(scan) : NULL;
	bool has_end = scan->bounds.until != DT_NOEND ||
				   scan->bounds.to_position != PG_INT64_MAX;
	int64 count;

	if (!part || !part->is_inside || part->is_rough ||
		part->cursor.entry.position >= scan->countable)
		return 0;
	scan->visibility.snapshot = snapshot;
	if (scan->first_is_used)
		mq_cursor_step(&part->cursor);
	scan->first_is_used = false;

	/* Where a search has found the end, the last one lies beyond it. */
	count = mq_cursor_count(&part->cursor, part->cursor.end - has_end,
							scan->countable);
	peek(scan, part);
	return count;
}
