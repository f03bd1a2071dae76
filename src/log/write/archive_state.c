/*
 * archive_state.c
 *	  A topic's settings and archive, in the image and after a mark.
 *
 * The image names only the topic's list, so it does not grow with the archive.
 */
#include "postgres.h"

#include "fault.h"
#include "log/read/archive.h"
#include "log/write/archive_state.h"
#include "store/archive_file.h"
#include "store/files/directory.h"
#include "yield.h"

static bool
has_archive_state(MqTopic *topic)
{
	for (int q = 0; q < topic->head.queues; q++)
		if (mq_queue_archived(topic, q) > 0 ||
			mq_queue(topic, q)->compacted > 0)
			return true;
	return false;
}

void
mq_archive_capture(StringInfo buffer, MqTopic *topic)
{
	static const MqSetting unset[MQ_TOPIC_SETTINGS];
	MqArchiveImage image = {mq_get(&topic->archive.list),
							topic->archive.disk_bytes,
							topic->archive.expired_at};
	int queues = has_archive_state(topic) ? topic->head.queues : 0;
	int start;

	LWLockAcquire(&topic->lock, LW_SHARED);
	if (memcmp(topic->settings, unset, sizeof(unset)) != 0)
		mq_section_add(buffer, MQ_SECTION_SETTINGS, topic->settings,
					   sizeof(topic->settings));
	LWLockRelease(&topic->lock);
	start = mq_section_begin(buffer, MQ_SECTION_ARCHIVE);
	if (image.expired_at != 0 || queues > 0)
		appendBinaryStringInfo(buffer, (const char *) &image, sizeof(image));
	for (int q = 0; q < queues; q++)
	{
		MqArchivedImage queue = {mq_queue_archived(topic, q),
								 mq_queue(topic, q)->archived_bytes,
								 mq_queue(topic, q)->compacted};

		appendBinaryStringInfo(buffer, (const char *) &queue, sizeof(queue));
	}
	mq_section_end(buffer, start);
}

/* The caller holds the topic's lock exclusively. */
void
mq_archive_restore(MqTopic *topic, const MqTopicImage *topic_image)
{
	MqSections sections = mq_topic_sections(topic_image);
	const MqSetting *settings = mq_section_find(sections, MQ_SECTION_SETTINGS);
	const MqArchiveImage *stored = mq_section_find(sections,
												   MQ_SECTION_ARCHIVE);
	MqArchiveImage image = stored ? *stored : (MqArchiveImage){0};
	bool has_queues = mq_section_size(stored) > sizeof(image);

	memset(topic->settings, 0, sizeof(topic->settings));
	if (settings)
		memcpy(topic->settings, settings, mq_section_size(settings));
	topic->archive.is_swept &= image.list == mq_get(&topic->archive.list);
	mq_publish(&topic->archive.list, image.list);
	topic->archive.disk_bytes = image.disk_bytes;
	topic->archive.expired_at = image.expired_at;
	for (int q = 0; q < topic->head.queues; q++)
	{
		MqArchivedImage from =
			has_queues ? ((const MqArchivedImage *) (stored + 1))[q] :
						 (MqArchivedImage){0};
		MqQueue *queue = mq_queue(topic, q);

		mq_publish(&queue->archived, from.end);
		queue->archived_bytes = from.bytes;
		queue->compacted = from.compacted;
	}
}

static int
compare_numbers(const void *a, const void *b)
{
	return MQ_COMPARE(*(const uint64 *) a, *(const uint64 *) b);
}

/* Those of the list and of its segments, sorted; NULL if it is damaged. */
static uint64 *
named_files(MqTopic *topic, size_t *count)
{
	MqDamage ignored;
	const MqList *list = mq_archive_list(topic, &ignored);
	uint64 *numbers;

	if (!list)
		return NULL;
	*count = list->segments + 1;
	numbers = palloc(*count * sizeof(uint64));
	for (uint64 i = 0; i < list->segments; i++)
		numbers[i] = mq_list_segment(list, i)->number;
	numbers[list->segments] = mq_get(&topic->archive.list);
	qsort(numbers, *count, sizeof(uint64), compare_numbers);
	return numbers;
}

static bool
is_unfinished(uint64 number)
{
	return number > mq_shared->upkeep.settled_file &&
		   number <= mq_shared->upkeep.last_file;
}

/*
 * After a mark, delete the topic's files that it does not name; true if there
 * were any.  Yields.  Files beyond the counter are from after the mark: their
 * WAL was lost in a crash, or redo is about to write them again.
 */
bool
mq_archive_sweep(MqTopic *topic)
{
	size_t count = 0;
	uint64 *named = named_files(topic, &count);
	char *directory = psprintf(MQ_ARCHIVE_DIR "/%s", topic->dir);
	bool any = false;
	ListCell *cell;

	/* Without a sound list, nobody can say which files are wanted. */
	topic->archive.is_swept = named != NULL;
	foreach(cell, named ? mq_list_directory(directory) : NIL)
	{
		MqArchiveKind kind;
		uint64 number = mq_archive_number_of(lfirst(cell), &kind);

		topic->archive.is_swept &= !is_unfinished(number);
		if (number == 0 || is_unfinished(number) ||
			bsearch(&number, named, count, sizeof(uint64), compare_numbers))
			continue;
		MQ_FAULT("delete_before");
		mq_segment_forget(number);
		mq_remove_tree(psprintf("%s/%s", directory, (char *) lfirst(cell)));
		MQ_FAULT("delete_after");
		any = true;
		mq_yield();
	}
	return any;
}
