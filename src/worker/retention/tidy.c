/*
 * tidy.c
 *	  Choosing the segments to drop, to write again, and to merge.
 *
 * A segment is written again when half of it has gone, and neighbours are
 * merged when the largest is at most half of the result.  So a message is
 * copied about once for each doubling of its segment, and the archive stays
 * within twice what is wanted.  A purge rewrites every segment that has
 * anything to erase, and a repair every one whose table of keys is damaged.
 */
#include "postgres.h"

#include "log/read/archive.h"
#include "store/archive_file.h"
#include "store/segment_builder.h"
#include "worker/retention/policy.h"
#include "worker/retention/tidy.h"
#include "worker/retention/write_segment.h"
#include "worker/space.h"
#include "yield.h"

#define MIN_MERGED 4
#define MAX_MERGED 64

/* Below this, a segment's cost is that of being a file. */
#define LEAST_WEIGHT ((uint64) 16 * 1024)

/* A topic is looked at when this part of its archive has gone. */
#define LOOK_FRACTION 64

#define PURGE 0x01
#define REPAIR 0x02

typedef struct Tidy
{
	bool is_running;
	int purposes;	 /* those of this run */
	uint32 topic;	 /* those up to it are done */
	bool in_topic;	 /* and the next has been begun */
	uint64 segment;	 /* the next of that topic to look at */
	uint64 segments; /* how many it was last seen to have */
	uint64 later;	 /* how many follow those that are being replaced */
} Tidy;

static Tidy tidy;

/* Purposes, each until a run that began after it was asked for has ended. */
static int wanted;

/* Since the last purge was asked for. */
static bool has_put_off;

void
mq_tidy_reset(void)
{
	if (mq_segment_job_is_for(&tidy))
		mq_segment_job_cancel();
	tidy = (Tidy){0};
}

void
mq_tidy_begin_purge(void)
{
	wanted |= PURGE;
	has_put_off = false;
	mq_tidy_reset();
}

bool
mq_tidy_is_purging(void)
{
	return (wanted & PURGE) != 0;
}

/* Once it is over: whether the purge has had to leave a segment as it was. */
bool
mq_tidy_left_garbage(void)
{
	return has_put_off;
}

void
mq_tidy_begin_repair(void)
{
	wanted |= REPAIR;
	mq_tidy_reset();
}

bool
mq_tidy_is_repairing(void)
{
	return (wanted & REPAIR) != 0;
}

/* Where a segment's range of a queue begins. */
static int64
start_of(const MqList *list, uint64 index, int queue)
{
	return index > 0 ? mq_list_segment(list, index - 1)->ends[queue] : 0;
}

static bool
has_expired_whole(MqTopic *topic, const MqList *list, uint64 index)
{
	for (int q = 0; q < list->queues; q++)
		if (mq_list_segment(list, index)->ends[q] >
			Max(start_of(list, index, q), mq_queue_min(topic, q)))
			return false;
	return true;
}

static bool
may_have_garbage(MqTopic *topic, const MqList *list, uint64 index,
				 const MqSegment *segment)
{
	for (int q = 0; q < list->queues; q++)
		if (Min(segment->head->ends[q], mq_queue_min(topic, q)) >
			start_of(list, index, q))
			return true;
	return segment->base[mq_segment_summary_at(segment->head)] !=
		   MQ_STATE_LIVE;
}

/* The messages that have gone from a segment, by its directory and states. */
static MqAmount
measure_garbage(MqTopic *topic, const MqSegment *segment)
{
	const char *states = segment->base + mq_segment_states_at(segment->head);
	MqAmount garbage = {0};
	MqDamage ignored;

	for (uint32 number = 0; number < segment->head->blocks; number++)
	{
		const MqBlockEntry *block = mq_segment_block(segment, number,
													 &ignored);
		int64 min = block ? mq_queue_min(topic, block->queue) : 0;
		int64 gone = 0;

		if (!block)
			continue;
		for (int i = 0; i < block->count; i++)
			gone += states[block->first_state + i] ==
					(char) MQ_STATE_TOMBSTONE;
		if (block->last_offset < min)
			gone = block->count;
		else if (block->first_offset < min)
			gone = Max(gone,
					   1 + (block->count - 1) * (min - block->first_offset) /
							   (block->last_offset + 1 - block->first_offset));
		garbage.messages += gone;
		garbage.bytes += block->bytes * gone / block->count;
	}
	return garbage;
}

/* A file that cannot be opened is left as it is: it may yet be restored. */
static void
pass_unreadable(void)
{
	if (tidy.purposes & PURGE)
		has_put_off = true;
}

static bool
is_worth_rewriting(MqTopic *topic, const MqList *list, uint64 index)
{
	const MqSegmentHead *head = mq_list_segment(list, index);
	MqSegment segment;
	MqDamage ignored;
	MqAmount garbage;
	double gone;
	bool fits;

	if (has_expired_whole(topic, list, index))
		return true;
	if (!mq_segment_open(topic->dir, list, head, &segment, &ignored))
	{
		pass_unreadable();
		return false;
	}
	if (!may_have_garbage(topic, list, index, &segment))
		return false;
	garbage = measure_garbage(topic, &segment);
	if (garbage.messages == 0)
		return false;
	gone = (double) garbage.bytes / Max(head->bytes, 1);
	fits = (1 - gone) * mq_segment_size(head, list->queues) <
		   mq_room_to_move();

	/* To try would take the disk's last space, which the WAL may need. */
	if ((tidy.purposes & PURGE) && !fits)
		ereport(
			ERROR,
			(errcode(ERRCODE_DISK_FULL),
			 errmsg(
				 "not enough free disk space to erase messages from file \"%s\"",
				 segment.path),
			 errdetail("It has to be written again without them.")));
	return fits && ((tidy.purposes & PURGE) ||
					gone >= (mq_space_is_short() ? 0.125 : 0.5));
}

/* The keys of the new one are taken from its messages. */
static bool
can_be_repaired(MqTopic *topic, const MqList *list, uint64 index)
{
	const MqSegmentHead *head = mq_list_segment(list, index);
	MqSegment segment;
	MqDamage ignored;
	uint32 count;

	if (mq_segment_size(head, list->queues) >
			mq_get(&mq_shared->free_bytes) / 2 ||
		!mq_segment_open(topic->dir, list, head, &segment, &ignored))
		return false;
	for (uint32 i = 0; i < 1U << head->bucket_bits; i++)
		if (!mq_segment_bucket(&segment, i, true, &count, &ignored))
			return true;
	return false;
}

/* How many segments from one on are best merged; 0 for none. */
static uint64
count_mergeable(MqTopic *topic, const MqList *list, uint64 first)
{
	uint64 end = Min(first + MAX_MERGED, list->segments);
	uint64 bytes = 0;
	uint64 file_bytes = 0;
	uint64 keys = 0;
	uint64 largest = 0;
	uint64 best = 0;
	MqSegment segment;
	MqDamage ignored;

	for (uint64 i = first; i < end; i++)
	{
		const MqSegmentHead *head = mq_list_segment(list, i);

		bytes += Max(head->bytes, LEAST_WEIGHT);
		largest = Max(largest, Max(head->bytes, LEAST_WEIGHT));
		file_bytes += mq_segment_size(head, list->queues);
		keys += Max(head->keys, head->messages);
		if (bytes > MQ_SEGMENT_BYTES || keys > MQ_SEGMENT_KEYS ||
			file_bytes > MQ_SEGMENT_FILE_BYTES ||
			file_bytes > mq_get(&mq_shared->free_bytes) / 2)
			break;
		if (largest <= bytes / 2 &&
			(i - first + 1 >= MIN_MERGED ||
			 (i > first && bytes > MQ_SEGMENT_BYTES / 4)))
			best = i - first + 1;
	}
	for (uint64 i = 0; i < best; i++)
		if (!mq_segment_open(topic->dir, list,
							 mq_list_segment(list, first + i), &segment,
							 &ignored))
			return 0;
	return best;
}

/* How many segments from one on are to be replaced together. */
static uint64
choose(MqTopic *topic, const MqList *list, uint64 first)
{
	uint64 count = 0;

	while (first + count < list->segments &&
		   has_expired_whole(topic, list, first + count))
		count++;
	if (count == 0 && !mq_space_is_short())
		count = count_mergeable(topic, list, first);
	if (count == 0 &&
		(is_worth_rewriting(topic, list, first) ||
		 ((tidy.purposes & REPAIR) && can_be_repaired(topic, list, first))))
		count = 1;
	return count;
}

static bool
needs_a_look(MqTopic *topic, bool asked)
{
	int64 bytes = 0;

	if (mq_get(&topic->archive.list) == 0)
		return false;
	if (tidy.purposes != 0 || !topic->archive.is_tidy)
		return true;
	if (topic->archive.dead_bytes == 0)
		return false;
	for (int q = 0; q < topic->head.queues; q++)
		bytes += mq_queue(topic, q)->archived_bytes;
	return asked || mq_space_is_short() ||
		   topic->archive.dead_bytes >= bytes / LOOK_FRACTION;
}

static void
leave_topic(uint32 id)
{
	tidy.topic = id;
	tidy.in_topic = false;
}

/* Look at one topic or segment, and perhaps begin to write a segment. */
static void
look(MqTopic *topic, bool asked)
{
	const MqList *list;
	MqDamage ignored;
	uint64 count;

	if (!tidy.in_topic || topic->id != tidy.topic + 1)
	{
		leave_topic(topic->id);
		if (!needs_a_look(topic, asked))
			return;
		tidy.topic = topic->id - 1;
		tidy.in_topic = topic->archive.is_tidy = true;
		tidy.segment = tidy.segments = topic->archive.dead_bytes = 0;
	}
	list = mq_archive_list(topic, &ignored);
	if (!list && mq_get(&topic->archive.list) != 0)
		pass_unreadable();
	if (!list || tidy.segment >= list->segments)
	{
		leave_topic(topic->id);
		return;
	}
	tidy.segments = list->segments;
	count = choose(topic, list, tidy.segment);
	if (count == 0)
	{
		tidy.segment++;
		return;
	}
	tidy.later = list->segments - tidy.segment - count;
	mq_write_segment_replacing(&tidy, topic, tidy.segment, count);
}

/* What could not be done is still to erase, and waits for a later run. */
static void
put_off(void)
{
	MqTopic *topic = mq_topic_by_id(tidy.topic + 1);

	if (topic)
		topic->archive.is_tidy = false;
	if (topic && (tidy.purposes & PURGE))
		has_put_off = true;

	/* It may be the list itself that cannot be read. */
	if (++tidy.segment >= tidy.segments)
		leave_topic(tidy.topic + 1);
}

/* The new segment is not looked at again, or a run might never end. */
static void
continue_segment(MqTopic *topic)
{
	MqSegmentResult result = mq_segment_job_step();
	const MqList *list;
	MqDamage ignored;

	if (result == MQ_SEGMENT_JOB_GIVEN_UP)
		put_off();
	else if (result == MQ_SEGMENT_JOB_DONE &&
			 (list = mq_archive_list(topic, &ignored)) != NULL)
		tidy.segment = list->segments - tidy.later;
}

static MqTaskResult
run_slice(bool asked)
{
	do
	{
		MqTopic *topic = mq_topic_after(tidy.topic);

		/* Then return, since cleaning may be waiting to run. */
		if (mq_segment_job_is_for(&tidy))
		{
			continue_segment(topic);
			return MQ_TASK_MORE;
		}
		if (!topic)
			return MQ_TASK_DONE;
		if (!mq_segment_job_is_free())
			return MQ_TASK_WAITING;
		look(topic, asked);
	} while (!mq_yield_is_due());
	return MQ_TASK_MORE;
}

/* After an ERROR it goes on with the next segment, which may need no room. */
MqTaskResult
mq_tidy(bool asked)
{
	MqTaskResult result;

	if (!tidy.is_running && tidy.in_topic)
		put_off();
	else if (!tidy.is_running)
		tidy = (Tidy){.purposes = wanted};
	tidy.is_running = false;
	result = run_slice(asked);
	tidy.is_running = result != MQ_TASK_DONE;
	if (!tidy.is_running)
	{
		tidy.in_topic = false;
		wanted &= ~tidy.purposes;
	}
	return result;
}
