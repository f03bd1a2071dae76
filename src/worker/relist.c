/*
 * relist.c
 *	  Restoring a topic's list of segments from the segments themselves.
 *
 * A segment's trailer has its entry of the list.  The directory may also have
 * segments that were replaced and not yet deleted, or never published.  Those
 * that are newer than the lost list cannot have been in it, and of two that
 * overlap, the newer has taken the other's place.
 */
#include "postgres.h"

#include "fault.h"
#include "log/read/archive.h"
#include "log/write/mark.h"
#include "log/write/upkeep.h"
#include "settings.h"
#include "store/files/directory.h"
#include "worker/relist.h"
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

/* Segments that are missing too must go on being missed, not read as tombstones. */
static MqList *
list_from_trailers(MqTopic *topic, const MqDamage *loss)
{
	List *trailers = read_trailers(topic);
	int queues = topic->head.queues;
	uint64 size = mq_list_size(queues, list_length(trailers));
	uint64 disk_bytes = MQ_LIST_COPIES * size;
	MqList *list = palloc(size);
	ListCell *cell;

	*list = (MqList){.topic = topic->id, .queues = queues};
	foreach(cell, trailers)
	{
		memcpy((char *) list + mq_list_size(queues, list->segments++),
			   head_of(cell), mq_segment_head_size(queues));
		disk_bytes += mq_segment_size(head_of(cell), queues);
	}
	if (disk_bytes != topic->archive.disk_bytes)
		mq_damage_report(mq_skip_damaged ? WARNING : ERROR, loss);
	return list;
}

static void
restore_list(MqTopic *topic)
{
	char path[MQ_PATH_SIZE];
	MqList *list = NULL;
	MqDamage damage;
	int sound = 0;

	mq_archive_path(path, topic->dir, MQ_LIST_FILE,
					mq_get(&topic->archive.list));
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
MqOutcome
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
		if (mq_get(&topic->archive.list) != 0)
			restore_list(topic);
		mq_yield();
	}
}
