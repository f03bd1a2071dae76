/*
 * time_search.c
 *	  Finding a queue's offsets by when their messages were stored.
 *
 * Stamps rise within each of the topic's runs (see time_runs.c), so every search is
 * a binary one in each run.  An offset whose time cannot be read may have any
 * that fits between its neighbours.
 *
 * A search takes several steps, which agree only while the same offsets are in
 * the same segments.  If the archive has changed meanwhile, it is made again.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "port/pg_bitutils.h"
#include "utils/timestamp.h"

#include "fault.h"
#include "log/read/archive.h"
#include "log/read/queue.h"
#include "log/read/time_search.h"
#include "shared/time_runs.h"
#include "store/archive_file.h"
#include "store/commitlog.h"
#include "store/files/readers.h"

/* Something that rises with the offsets, or PG_INT64_MAX if it is unknown. */
typedef int64 (*Probe)(MqTopic *topic, int queue, int64 offset);

/* A queue's share of each of its topic's runs. */
typedef struct QueueRuns
{
	MqTimeRuns runs;
	int64 starts[MQ_MAX_TIME_RUNS + 1];
} QueueRuns;

/* Which of a queue's offsets are archived, and where. */
typedef struct Layout
{
	int64 archived;
	uint64 list;
} Layout;

static Layout
layout_of(MqTopic *topic, int queue)
{
	Layout layout;

	pg_read_barrier();
	layout.archived = mq_queue_archived(topic, queue);
	layout.list = mq_get(&topic->archive.list);
	return layout;
}

static bool
has_changed(MqTopic *topic, int queue, Layout layout)
{
	Layout now = layout_of(topic, queue);

	return now.archived != layout.archived || now.list != layout.list;
}

/* For a probe that is no step of a search. */
static int64
probe_alone(MqTopic *topic, int queue, int64 offset, Probe probe)
{
	Layout layout;
	int64 found;

	mq_begin_reading();
	do
	{
		layout = layout_of(topic, queue);
		found = probe(topic, queue, offset);
	} while (has_changed(topic, queue, layout));
	mq_end_reading();
	return found;
}

static TimestampTz
time_at_offset(MqTopic *topic, int queue, int64 offset)
{
	MqEntry entry;
	MqDamage ignored;
	const MqRecord *record = NULL;

	if (offset < mq_queue_archived(topic, queue))
	{
		TimestampTz time = mq_archive_time(topic, queue, offset);

		offset = mq_queue_archived(topic, queue);
		if (time != DT_NOEND || offset == mq_queue_next(topic, queue))
			return time;
	}
	switch (mq_queue_entry(topic, queue, offset, &entry, &ignored))
	{
		case MQ_FOUND:
			(void) mq_queue_record(topic, queue, offset, &entry, &record,
								   &ignored);
			break;
		case MQ_FOUND_TOMBSTONE:
			record = mq_commitlog_read(entry.position, &ignored);
			break;
		default:
			break;
	}
	return record ? record->stored_at : DT_NOEND;
}

/*
 * When the entry at an offset was stored, tombstone or not; DT_NOEND if unknown.
 * For one that the archive has dropped, it is the time of the next.
 */
TimestampTz
mq_time_at_offset(MqTopic *topic, int queue, int64 offset)
{
	return probe_alone(topic, queue, offset, time_at_offset);
}

/* The same for its position.  The caller has begun reading. */
static int64
position_at_offset(MqTopic *topic, int queue, int64 offset)
{
	MqEntry entry;
	MqDamage ignored;
	MqFound found;

	if (offset < mq_queue_min(topic, queue))
		return 0;
	if (offset < mq_queue_archived(topic, queue))
	{
		int64 position = mq_archive_position(topic, queue, offset);

		offset = mq_queue_archived(topic, queue);
		if (position != PG_INT64_MAX || offset == mq_queue_next(topic, queue))
			return position;
	}
	MQ_FAULT("position_probe");
	found = mq_queue_entry(topic, queue, offset, &entry, &ignored);
	if (found == MQ_FOUND_DAMAGE || found == MQ_FOUND_EXPIRED)
		return PG_INT64_MAX;
	return entry.position;
}

/* Of a queue's first entry: 0 if that is unknown, the highest if it has none. */
uint64
mq_first_position(MqTopic *topic, int queue)
{
	int64 min = mq_queue_min(topic, queue);
	int64 position;

	if (min == mq_queue_next(topic, queue))
		return PG_UINT64_MAX;
	position = probe_alone(topic, queue, min, position_at_offset);
	return position == PG_INT64_MAX ? 0 : position;
}

/*
 * Where to divide a range: at its roundest offset.  The exact middle moves as a
 * queue grows, so that every search would read other pages, mostly cold ones.
 * These stay, like the top of a B-tree, and cost one more probe at most.
 */
static int64
dividing_offset(int64 low, int64 high)
{
	int bit = pg_leftmost_one_pos64(low ^ high);

	return (high >> bit << bit) - 1;
}

/* The first offset of a range that is not known to be below a value. */
static int64
bisect(MqTopic *topic, int queue, int64 low, int64 high, Probe probe,
	   int64 value)
{
	while (low < high)
	{
		int64 middle = dividing_offset(low, high);
		int64 at = middle;
		int64 found;

		while ((found = probe(topic, queue, at)) == PG_INT64_MAX &&
			   ++at < high)
			CHECK_FOR_INTERRUPTS();
		if (found < value)
			low = at + 1;
		else
			high = middle;
	}
	return low;
}

/* By the archive's list and directory, since each probe would unpack a block. */
static void
narrow_in_archive(MqTopic *topic, int queue, uint64 position, int64 *low,
				  int64 *high)
{
	MqDamage ignored;
	const MqList *list = mq_archive_list(topic, &ignored);

	for (uint64 i = list ? mq_list_find(list, queue, *low) : 0;
		 list && i < list->segments && *low < *high; i++)
	{
		const MqSegmentHead *head = mq_list_segment(list, i);
		MqSegment segment;

		if (head->last_position < position)
		{
			*low = Min(head->ends[queue], *high);
			continue;
		}
		if (mq_segment_open(topic->dir, list, head, &segment, &ignored))
			mq_segment_narrow(&segment, queue, position, low, high);
		break;
	}
}

static int64
try_position(MqTopic *topic, int queue, int64 low, int64 high, uint64 position)
{
	int64 first;

	if (position > 0 && low < mq_queue_archived(topic, queue))
		narrow_in_archive(topic, queue, position, &low, &high);
	if (low >= high || position == 0)
		return low;
	first = position_at_offset(topic, queue, low);
	if (first != PG_INT64_MAX && first >= (int64) position)
		return low;
	MQ_FAULT("position_bisect");
	return bisect(topic, queue, low, high, position_at_offset, position);
}

static int64
search_position(MqTopic *topic, int queue, int64 low, int64 high,
				uint64 position)
{
	Layout layout;
	int64 found;

	do
	{
		layout = layout_of(topic, queue);
		found = try_position(topic, queue, low, high, position);
	} while (has_changed(topic, queue, layout));
	return found;
}

/* The first offset whose record is at or beyond a position. */
int64
mq_offset_at_position(MqTopic *topic, int queue, uint64 position)
{
	int64 min = mq_queue_min(topic, queue);
	int64 result;

	mq_begin_reading();
	result = search_position(topic, queue, min, mq_queue_next(topic, queue),
							 position);
	mq_end_reading();
	return result;
}

/* The stamp in a record's header, which may be damaged. */
static TimestampTz
unchecked_time(MqTopic *topic, int queue, int64 offset)
{
	MqEntry entry;
	MqDamage ignored;
	MqFound found = mq_queue_entry(topic, queue, offset, &entry, &ignored);
	const MqRecord *record = NULL;

	if (offset >= mq_queue_archived(topic, queue) &&
		(found == MQ_FOUND || found == MQ_FOUND_TOMBSTONE))
		record = mq_commitlog_header(entry.position, &ignored);
	return record ? record->stored_at : DT_NOEND;
}

/*
 * A stamp's checksum covers the whole message.  So guess from unchecked stamps,
 * and check only the two beside the guess.  Unless one of those is damaged, they
 * leave nothing to be searched.
 */
static int64
bisect_times(MqTopic *topic, int queue, int64 low, int64 high,
			 TimestampTz time)
{
	int64 guess = bisect(topic, queue, low, high, unchecked_time, time);

	if (guess > low && time_at_offset(topic, queue, guess - 1) < time)
		low = guess;
	if (guess < high)
	{
		TimestampTz found = time_at_offset(topic, queue, guess);

		if (found >= time && found != DT_NOEND)
			high = guess;
	}
	return bisect(topic, queue, low, high, time_at_offset, time);
}

static int64
try_time(MqTopic *topic, int queue, int64 low, int64 high, TimestampTz time,
		 bool is_near)
{
	int64 archived = Min(mq_queue_archived(topic, queue), high);

	if (time == DT_NOBEGIN || time == DT_NOEND)
		return time == DT_NOBEGIN ? low : high;
	if (low < archived)
	{
		low = mq_archive_offset_at(topic, queue, low, archived, time);
		if (low < archived)
			return low;
	}
	for (int64 stride = 1; is_near && low + stride < high; stride *= 4)
	{
		TimestampTz found = time_at_offset(topic, queue, low + stride);

		if (found < time)
			low += stride + 1;
		else if (found != DT_NOEND)
			high = low + stride;
	}
	return bisect_times(topic, queue, low, high, time);
}

/*
 * The first offset of a range, within one run, that is not known to be before a
 * time.  If it is expected near the start, the far end is left unread.
 */
static int64
search_time(MqTopic *topic, int queue, int64 low, int64 high, TimestampTz time,
			bool is_near)
{
	Layout layout;
	int64 found;

	do
	{
		layout = layout_of(topic, queue);
		found = try_time(topic, queue, low, high, time, is_near);
	} while (has_changed(topic, queue, layout));
	return found;
}

/* The range's end must have been read before the call. */
static void
find_runs(MqTopic *topic, int queue, MqOffsetRange within, QueueRuns *found)
{
	found->runs = mq_time_runs_of(topic);
	found->starts[0] = within.from;
	for (int i = 1; i < found->runs.count; i++)
		found->starts[i] = search_position(topic, queue, found->starts[i - 1],
										   within.to,
										   found->runs.items[i].from);
	found->starts[found->runs.count] = within.to;
}

/* All of a run's offsets before the result are older than a time. */
static int64
skip_older(MqTopic *topic, int queue, const QueueRuns *runs, int i,
		   TimestampTz time, bool is_near)
{
	const MqTimeRun *run = &runs->runs.items[i];

	if (run->high < time)
		return runs->starts[i + 1];
	if (run->low >= time)
		return runs->starts[i];
	return search_time(topic, queue, runs->starts[i], runs->starts[i + 1],
					   time == DT_NOEND ? time : time - run->slack, is_near);
}

/*
 * The parts of a range that may have been stored in [since, until), in order.
 * Returns how many there are.  Each ends with one more offset, which is to be
 * read in case it is damaged.
 */
int
mq_offsets_in_time(MqTopic *topic, int queue, MqOffsetRange within,
				   TimestampTz since, TimestampTz until,
				   MqTimeRange found[MQ_MAX_TIME_RUNS])
{
	QueueRuns runs;
	int count = 0;

	if (within.from >= within.to)
		return 0;
	mq_begin_reading();
	find_runs(topic, queue, within, &runs);
	for (int i = 0; i < runs.runs.count; i++)
	{
		const MqTimeRun *run = &runs.runs.items[i];
		int64 from = skip_older(topic, queue, &runs, i, since, false);
		int64 to = runs.starts[i + 1];

		if (run->low >= until)
			continue;
		if (run->high >= until && until != DT_NOEND)
			to = Min(to, 1 + search_time(topic, queue, from, to,
										 until + run->slack, false));
		if (from < to)
			found[count++] = (MqTimeRange){{from, to}, run->slack > 0};
	}
	mq_end_reading();
	return count;
}

/* Where the stamps first fall within a range, or else its end.  Reads them all. */
int64
mq_end_of_rise(MqTopic *topic, int queue, MqOffsetRange within)
{
	TimestampTz last = DT_NOBEGIN;

	for (; within.from < within.to; within.from++)
	{
		TimestampTz time = mq_time_at_offset(topic, queue, within.from);

		CHECK_FOR_INTERRUPTS();
		if (time < last)
			break;
		if (time != DT_NOEND)
			last = time;
	}
	return within.from;
}

/* Where the messages from an offset on stop being stamped before a time. */
int64
mq_end_of_older(MqTopic *topic, int queue, int64 from, TimestampTz time)
{
	MqOffsetRange within = {from, mq_queue_next(topic, queue)};
	QueueRuns runs;

	mq_begin_reading();
	find_runs(topic, queue, within, &runs);
	for (int i = 0; i < runs.runs.count && from == runs.starts[i]; i++)
		from = skip_older(topic, queue, &runs, i, time, true);
	mq_end_reading();
	return from;
}

/*
 * Where a reader begins who wants what was stored from a time on.
 *
 * That is after the last message with an older stamp, since whatever precedes
 * it was stored before it.  But it may be that message's clock which was wrong.
 * That shows if the clock then jumped over the whole of an earlier run's rest,
 * and in that case the reader begins in the earlier run.
 */
int64
mq_offset_at_time(MqTopic *topic, int queue, TimestampTz time)
{
	int64 min = mq_queue_min(topic, queue);
	int64 next = mq_queue_next(topic, queue);
	TimestampTz jumped_to = DT_NOEND;
	int64 result = next;
	QueueRuns runs;

	mq_begin_reading();
	find_runs(topic, queue, (MqOffsetRange){min, next}, &runs);
	for (int i = runs.runs.count - 1; i >= 0; i--)
	{
		int64 offset = skip_older(topic, queue, &runs, i, time, false);

		if (offset < runs.starts[i + 1] &&
			runs.runs.items[i].high <= jumped_to)
			result = offset;
		if (offset > runs.starts[i] && jumped_to == DT_NOEND && i > 0)
			jumped_to = result < next ?
							mq_time_at_offset(topic, queue, result) :
							GetCurrentTimestamp();
	}
	mq_end_reading();
	return result;
}
