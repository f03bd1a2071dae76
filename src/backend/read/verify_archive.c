/*
 * verify_archive.c
 *	  Checking a topic's list and segments, while the store runs.
 *
 * Checked are both copies of the list, and each segment's trailer, directory,
 * blocks, states and keys; not a file that is replaced meanwhile.
 */
#include "postgres.h"

#include "backend/read/verify_archive.h"
#include "fault.h"
#include "log/read/archive.h"
#include "store/archive_file.h"

typedef struct Check
{
	MqTopic *topic;
	MqArchiveChecked checked;
	void *argument;
	const MqList *list;
	const MqSegmentHead *head;
	bool is_replaced;
	uint64 seen_list; /* in which the segment was last found */
} Check;

/* Call before using the segment's file, which goes soon after it is replaced. */
static bool
is_listed(Check *check)
{
	uint64 number = mq_get(&check->topic->archive.list);
	const MqList *list;
	MqDamage ignored;

	if (number == check->seen_list || check->is_replaced)
		return !check->is_replaced;
	list = mq_archive_list(check->topic, &ignored);
	check->seen_list = number;
	check->is_replaced = true;
	for (uint64 i = 0; list && i < list->segments; i++)
		if (mq_list_segment(list, i)->number == check->head->number)
			check->is_replaced = false;
	return !check->is_replaced;
}

static void
report(Check *check, const MqDamage *damage)
{
	if (is_listed(check))
		check->checked(damage, 0, check->argument);
}

static bool
open_segment(Check *check, MqSegment *segment)
{
	MqDamage damage;

	if (!is_listed(check))
		return false;
	if (mq_segment_open(check->topic->dir, check->list, check->head, segment,
						&damage))
		return true;
	report(check, &damage);
	return false;
}

static bool
messages_are_sound(MqTopic *topic, const MqSegment *segment,
				   const MqBlockEntry *block, const char *raw,
				   const uint32 *starts, MqDamage *damage)
{
	uint64 at = mq_segment_states_at(segment->head) + block->first_state;
	uint64 summary_at = mq_segment_summary_at(segment->head);

	for (int i = 0; i < block->count; i++)
	{
		const MqRecord *record = (const MqRecord *) (raw + starts[i]);
		uint8 state = segment->base[at + i];

		pg_read_barrier();
		if (state == MQ_STATE_TOMBSTONE ?
				(uint8) segment->base[summary_at] != MQ_STATE_TOMBSTONE :
				state != MQ_STATE_LIVE)
			mq_damage_set(damage, segment->path, at + i, mq_invalid_state);
		else if ((record->flags & MQ_ERASED) && state == MQ_STATE_LIVE &&
				 record->offset >= mq_queue_min(topic, block->queue))
			mq_damage_set(damage, segment->path, block->at, mq_archived_loss);
		else
			continue;
		return false;
	}
	return true;
}

static void
verify_block(Check *check, const MqSegment *segment, uint32 number)
{
	MqDamage damage;
	const MqBlockEntry *block = mq_segment_block(segment, number, &damage);
	uint32 starts[MQ_MAX_BLOCK_SLOTS];
	uint64 bytes = block ? block->packed_size : 0;
	char *raw = palloc(block ? block->raw_size : 0);

	if (!block || !mq_segment_unpack(segment, block, raw, starts, &damage) ||
		!messages_are_sound(check->topic, segment, block, raw, starts,
							&damage))
		report(check, &damage);
	pfree(raw);
	check->checked(NULL, bytes, check->argument);
}

static void
verify_trailer(Check *check, const char *path)
{
	int queues = check->list->queues;
	MqDamage damage;
	MqList *trailer = mq_trailer_read(path, queues, &damage);

	if (trailer &&
		memcmp(trailer + 1, check->head, mq_segment_head_size(queues)) == 0)
		return;
	if (trailer)
		mq_damage_set(&damage, path, mq_segment_trailer_at(check->head),
					  "the segment is not the one that its list describes");
	report(check, &damage);
}

static void
verify_segment(Check *check)
{
	MqSegment segment;
	MqDamage damage;
	uint32 count;

	if (!open_segment(check, &segment))
		return;
	verify_trailer(check, segment.path);
	for (uint32 i = 0; i < check->head->blocks; i++)
	{
		if (!open_segment(check, &segment))
			return;
		MQ_FAULT("verify_block");
		verify_block(check, &segment, i);
	}

	/* A bucket's bound is the next one's too, so one fault is enough. */
	for (uint32 i = 0; i < 1U << check->head->bucket_bits; i++)
	{
		if (!open_segment(check, &segment))
			return;
		if (mq_segment_bucket(&segment, i, true, &count, &damage))
			continue;
		report(check, &damage);
		return;
	}
}

/* A sound copy of the topic's list, or NULL. */
static const MqList *
verify_list(Check *check)
{
	MqTopic *topic = check->topic;
	const MqList *sound = NULL;
	char path[MQ_PATH_SIZE];

	check->seen_list = mq_get(&topic->archive.list);
	mq_archive_path(path, topic->dir, MQ_LIST_FILE, check->seen_list);
	for (int copy = 0; check->seen_list != 0 && copy < MQ_LIST_COPIES; copy++)
	{
		MqDamage damage;
		const MqList *list = mq_list_read(path, copy, &damage);

		if (check->seen_list != mq_get(&topic->archive.list))
			return verify_list(check);
		if (list && list->queues == topic->head.queues)
			sound = list;
		else if (!list && (copy == 0 || damage.offset > 0))
			check->checked(&damage, 0, check->argument);
	}
	return sound;
}

void
mq_verify_archive(MqTopic *topic, MqArchiveChecked checked, void *argument)
{
	Check check = {.topic = topic, .checked = checked, .argument = argument};
	uint64 number;

	check.list = verify_list(&check);
	number = check.seen_list;
	for (uint64 i = 0; check.list && i < check.list->segments; i++)
	{
		check.head = mq_list_segment(check.list, i);
		check.is_replaced = false;
		check.seen_list = number;
		verify_segment(&check);
	}
}
