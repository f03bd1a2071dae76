/*
 * relist.c
 *	  Restoring a topic's list of segments from the segments themselves.
 *
 * A segment's trailer has its entry of the list.  The directory may also have
 * segments that were replaced and not yet deleted, or never published.  Those
 * that are newer than the lost list cannot have been in it, and of two that
 * overlap, the newer has taken the other's place.
 *
 * If a segment is missing too, the operator may yet put it back, and a new list
 * would not name it.  But no commitlog file can go without a list, for any topic.
 * So once space is short, the list is made all the same, with stand-ins.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "fault.h"
#include "log/read/archive.h"
#include "log/write/mark.h"
#include "log/write/upkeep.h"
#include "settings.h"
#include "store/files/directory.h"
#include "worker/relist.h"
#include "worker/retention/policy.h"
#include "worker/retention/write_segment.h"
#include "yield.h"

#define RETRY_MS 30000

static const MqSegmentHead *
head_of(const ListCell *cell)
{
	return mq_list_segment(lfirst(cell), 0);
}

static bool
overlaps_any(const MqSegmentHead *head, List *trailers)
{
	ListCell *cell;

	foreach(cell, trailers)
		if (head->first_position <= head_of(cell)->last_position &&
			head_of(cell)->first_position <= head->last_position)
			return true;
	return false;
}

static int
compare_positions(const ListCell *a, const ListCell *b)
{
	uint64 left = head_of(a)->first_position;
	uint64 right = head_of(b)->first_position;

	return (left > right) - (left < right);
}

/* One that cannot be read is an ERROR: a list without it would delete it. */
static List *
read_trailers(MqTopic *topic)
{
	List *names = mq_list_directory(
		psprintf(MQ_ARCHIVE_DIR "/%s", topic->dir));
	List *trailers = NIL;

	for (int i = list_length(names) - 1; i >= 0; i--)
	{
		MqArchiveKind kind;
		uint64 number = mq_archive_number_of(list_nth(names, i), &kind);
		char path[MQ_PATH_SIZE];
		MqDamage damage;
		MqList *trailer;

		if (number == 0 || kind != MQ_SEGMENT_FILE ||
			number > mq_get(&topic->archive.list))
			continue;
		mq_archive_path(path, topic->dir, kind, number);
		trailer = mq_trailer_read(path, topic->head.queues, &damage);
		if (!trailer)
			mq_damage_report(ERROR, &damage);
		else if (trailer->topic == topic->id &&
				 trailer->queues == topic->head.queues &&
				 !overlaps_any(mq_list_segment(trailer, 0), trailers))
			trailers = lappend(trailers, trailer);
		mq_yield();
	}
	list_sort(trailers, compare_positions);
	return trailers;
}

/* Where a segment's first message of a queue is; its end if that is not known. */
static int64
first_offset_in(MqTopic *topic, const MqList *trailer, int queue)
{
	const MqSegmentHead *head = mq_list_segment(trailer, 0);
	const MqBlockEntry *block = NULL;
	MqSegment segment;
	MqDamage ignored;
	uint32 number;

	if (!mq_segment_open(topic->dir, trailer, head, &segment, &ignored))
		return head->ends[queue];
	number = mq_segment_find(&segment, queue, 0);
	if (number < head->blocks)
		block = mq_segment_block(&segment, number, &ignored);
	return block && block->queue == queue ? block->first_offset :
											head->ends[queue];
}

static void
add_head(MqList *list, const MqSegmentHead *head)
{
	memcpy((char *) list + mq_list_size(list->queues, list->segments++), head,
		   mq_segment_head_size(list->queues));
}

/*
 * Add a segment that has no file, if offsets are unaccounted for between the
 * list's end and the next one, or for NULL the archive's end.  Reading them then
 * fails as for any missing file, where they would else pass for tombstones.
 */
static void
add_stand_in(MqTopic *topic, MqList *list, const MqList *next)
{
	MqSegmentHead *head = palloc0(mq_segment_head_size(list->queues));
	const MqSegmentHead *last = list->segments > 0 ?
									mq_list_segment(list, list->segments - 1) :
									NULL;
	bool is_needed = false;

	for (int q = 0; q < list->queues; q++)
	{
		int64 from = last ? last->ends[q] : 0;
		int64 to = next ? first_offset_in(topic, next, q) :
						  mq_queue_archived(topic, q);

		head->ends[q] = Max(from, to);
		is_needed |= to > Max(from, mq_queue_min(topic, q));
	}
	if (!is_needed)
		return;
	head->number = mq_upkeep_new_file();
	head->first_position = head->last_position = last ? last->last_position :
														0;
	head->first_at = -MQ_MAX_TIME;
	head->last_at = next ? mq_list_segment(next, 0)->first_at :
						   GetCurrentTimestamp();
	add_head(list, head);
}

static MqList *
list_from_trailers(MqTopic *topic, const MqDamage *loss)
{
	List *trailers = read_trailers(topic);
	int queues = topic->head.queues;
	int count = list_length(trailers);
	uint64 disk_bytes = MQ_LIST_COPIES * mq_list_size(queues, count);
	MqList *list = palloc(mq_list_size(queues, 2 * count + 1));
	bool has_stand_ins = false;
	ListCell *cell;

	foreach(cell, trailers)
		disk_bytes += mq_segment_size(head_of(cell), queues);
	if (disk_bytes != topic->archive.disk_bytes)
	{
		has_stand_ins = !mq_skip_damaged;
		mq_damage_report(mq_skip_damaged || mq_space_is_short() ? WARNING :
																  ERROR,
						 loss);
	}

	*list = (MqList){.topic = topic->id, .queues = queues};
	foreach(cell, trailers)
	{
		if (has_stand_ins)
			add_stand_in(topic, list, lfirst(cell));
		add_head(list, head_of(cell));
	}
	if (has_stand_ins)
		add_stand_in(topic, list, NULL);
	return list;
}

static void
restore_list(MqTopic *topic)
{
	char path[MQ_PATH_SIZE];
	MqList *list = NULL;
	MqDamage damage;
	uint64 number = mq_get(&topic->archive.list);
	int sound = 0;

	/* Redo can miss the last list of an archive that has been emptied since. */
	if (number == 0)
		return;
	mq_archive_path(path, topic->dir, MQ_LIST_FILE, number);
	for (int copy = 0; copy < MQ_LIST_COPIES; copy++)
	{
		MqList *read = mq_list_read(path, copy, &damage);

		sound += read != NULL;
		list = read ? read : list;
	}
	if (sound == MQ_LIST_COPIES)
		return;
	mq_segment_job_cancel();
	mq_upkeep_publish(topic, list ? list : list_from_trailers(topic, &damage),
					  NULL);
	ereport(
		LOG,
		(errmsg("restored the list of topic \"%s\"'s archive in database %u",
				topic->head.name, topic->head.database)));
}

static MqTopic *wanted;

static void
restore_wanted(void)
{
	restore_list(wanted);
}

/* If the topic's list cannot be read, try to.  A failure is only logged.  Yields. */
void
mq_restore_lost_list(MqTopic *topic)
{
	MqDamage ignored;

	if ((!topic->archive.has_lost_list && mq_archive_list(topic, &ignored)) ||
		mq_instant() < topic->archive.restore_list_at ||
		MQ_FAULT_SKIPS("relist"))
		return;
	topic->archive.has_lost_list = false;
	wanted = topic;
	if (!mq_try(restore_wanted))
		topic->archive.restore_list_at = mq_instant() + MQ_MS(RETRY_MS);
}

/* A task: for the topics whose list some process has failed to read. */
MqTaskResult
mq_restore_lost_lists(bool asked)
{
	(void) asked;
	mq_foreach_topic(topic)
		if (topic->archive.has_lost_list)
			mq_restore_lost_list(topic);
	return MQ_TASK_DONE;
}

/* Write again each list that is damaged or missing.  Yields. */
void
mq_restore_lists(void)
{
	mq_foreach_topic(topic)
	{
		restore_list(topic);
		mq_yield();
	}
}
