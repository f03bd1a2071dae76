/*
 * sweep.c
 *	  Deleting the files, and freeing the memory, that a mark has left behind.
 *
 * All of it yields.  A crash leaves some of the files, for the next sweep.
 */
#include "postgres.h"

#include <ctype.h>
#include <sys/stat.h>

#include "access/xlog.h"

#include "fault.h"
#include "log/write/apply.h"
#include "log/write/archive_state.h"
#include "log/write/indexer.h"
#include "log/write/sweep.h"
#include "settings.h"
#include "shared/disk_share.h"
#include "shared/log_extent.h"
#include "shared/topic.h"
#include "store/commitlog.h"
#include "store/files/directory.h"
#include "store/files/readers.h"
#include "yield.h"

/* Well within what the area has beyond its budget. */
#define GROWTH_BYTES MQ_MEGABYTE

static bool
has_expired_entries(MqTopic *topic, int queue)
{
	return mq_queue_logged(topic, queue) / mq_geometry->queue_file_entries !=
		   mq_queue(topic, queue)->swept_files;
}

/* Whether any file of a topic that still exists may be due to go. */
static bool
has_topic_files_to_delete(void)
{
	mq_foreach_topic(topic)
	{
		if (!topic->archive.is_swept)
			return true;
		mq_foreach_queue(q, topic)
			if (has_expired_entries(topic, q))
				return true;
		mq_yield();
	}
	return false;
}

static bool
delete_expired_entries(MqTopic *topic)
{
	bool any = false;

	mq_foreach_queue(q, topic)
	{
		MqFileQueue files = mq_queue_files(topic, q);
		int64 min = mq_queue_logged(topic, q);

		if (!has_expired_entries(topic, q))
			continue;
		mq_file_queue_delete_before(&files, min * MQ_ENTRY_BYTES);
		mq_queue(topic, q)->swept_files = min /
										  mq_geometry->queue_file_entries;
		any = true;
		mq_yield();
	}
	return any;
}

/* The id that a topic's directory ends in; 0 for what is not ours. */
static uint32
topic_id_of(const char *name)
{
	const char *end = name + strlen(name);
	const char *id = strrchr(name, '-');

	for (int number = 0; number < 3; number++)
	{
		const char *digits = end;

		while (digits > name && isdigit((unsigned char) digits[-1]))
			digits--;
		if (digits == end || digits == name || digits[-1] != '-')
			return 0;
		end = digits - 1;
	}
	return strtoul(id + 1, NULL, 10);
}

/* Does not yield: a topic dropped meanwhile would not be in the flushed WAL. */
static List *
list_dropped_topics(const char *directory)
{
	List *paths = NIL;
	ListCell *cell;

	foreach(cell, mq_list_directory(directory))
	{
		const char *name = lfirst(cell);
		uint32 id = topic_id_of(name);
		MqTopic *topic = mq_topic_by_id(id);

		if (id != 0 && !(topic && strcmp(topic->dir, name) == 0))
			paths = lappend(paths, psprintf("%s/%s", directory, name));
	}
	return paths;
}

static bool
is_of_dropped_topic(MqFileKey key)
{
	return key.topic != 0 && !mq_topic_by_id(key.topic);
}

static List *
list_dropped(void)
{
	return list_concat(list_dropped_topics(MQ_QUEUE_DIR),
					   list_dropped_topics(MQ_ARCHIVE_DIR));
}

static bool
delete_dropped_topics(List *paths)
{
	ListCell *cell;

	if (paths != NIL)
		mq_file_forget_each(is_of_dropped_topic);
	foreach(cell, paths)
	{
		MQ_FAULT("delete_before");
		mq_remove_tree(lfirst(cell));
		MQ_FAULT("delete_after");
		mq_yield();
	}
	return paths != NIL;
}

/*
 * Delete the files of dropped topics, whose drops are in the WAL up to lsn.
 * No mark is needed: any recovery replays the drop, and writes by position
 * until then.  A MARK holds every topic, so one for each drop would be out of
 * proportion.
 */
void
mq_sweep_drops(XLogRecPtr lsn)
{
	List *paths = list_dropped();

	mq_drops_wanted = false;
	XLogFlush(lsn);
	if (delete_dropped_topics(paths))
		mq_announce_file_changes();
	mq_measure_derived_files();
}

static void
delete_old_commitlog(void)
{
	MqFileQueue files = mq_commitlog_files();
	MqGaps gaps;

	mq_gaps_read(&gaps);
	mq_file_queue_delete_before(&files, mq_get(&mq_shared->log_start));
	for (int i = 0; i < gaps.count; i++)
		mq_file_queue_delete_between(&files, gaps.items[i].from,
									 gaps.items[i].to);
}

void
mq_sweep_files(void)
{
	static uint64 swept_version;
	uint64 version = mq_log_extent_version();
	bool any;

	if (version != swept_version || has_topic_files_to_delete())
		mq_await_readers();

	/*
	 * A topic that was dropped during the syncs may not be in the flushed WAL.
	 */
	any = !mq_drops_wanted && delete_dropped_topics(list_dropped());

	/* The commitlog goes first: see oldest_position() in indexer.c. */
	if (version != swept_version)
	{
		delete_old_commitlog();
		MQ_FAULT("sweep_before_index");
		(void) mq_indexer_delete_expired();
		swept_version = version;
		any = true;
	}
	if (any)
		mq_announce_file_changes();
}

/* Follows mq_sweep_files().  After an ERROR it goes on with the next topic. */
void
mq_sweep_topics(void)
{
	static uint32 last_id;
	bool any = last_id != 0;
	MqTopic *topic;

	while ((topic = mq_topic_after(last_id)) != NULL)
	{
		last_id = topic->id;
		any |= delete_expired_entries(topic);
		if (!topic->archive.is_swept)
			any |= mq_archive_sweep(topic);
		mq_yield();
	}
	last_id = 0;
	if (any)
		mq_announce_file_changes();
}

void
mq_sweep_memory(void)
{
	mq_topics_free_dropped();
	mq_foreach_topic(topic)
	{
		mq_subscribers_sweep(&topic->subscribers, mq_get(&mq_shared->covered));
		mq_yield();
	}
}

static uint64
marked_bytes(void)
{
	return mq_area_used(MQ_SHARE_TOPICS) + mq_area_used(MQ_SHARE_CONSUMERS);
}

/*
 * For redo.  The primary has reused the memory of what was dropped, so waiting
 * for the next mark could take many times the budget.
 */
void
mq_sweep_memory_if_grown(void)
{
	static uint64 least; /* since the last time */
	uint64 bytes = marked_bytes();

	least = Min(least, bytes);
	if (bytes - least < GROWTH_BYTES)
		return;
	mq_sweep_memory();
	least = marked_bytes();
}

/* A file that was closed early is shorter than its positions. */
static uint64
bytes_of_file(uint64 start)
{
	MqFileQueue files = mq_commitlog_files();
	uint64 offset;
	struct stat st;

	if (stat(mq_file_queue_at(&files, start, &offset)->path, &st) != 0)
		return files.file_size;
	return Min((uint64) st.st_size, files.file_size);
}

/*
 * Of the files that cleaning has yet to go through, only the oldest is ever
 * closed early.  It may outlast a restart.
 */
void
mq_measure_old_files(void)
{
	uint64 cleaned = mq_get(&mq_shared->cleaned);
	uint64 end = mq_commitlog_file_end(cleaned);
	uint64 kept = 0;

	for (uint64 at = mq_get(&mq_shared->log_start); at < cleaned;
		 at = mq_skip_gap(mq_commitlog_file_end(at)))
		kept += bytes_of_file(at);
	mq_publish(&mq_shared->kept_bytes, kept);
	if (end > mq_get(&mq_shared->applied))
		return;
	mq_publish(&mq_shared->skipped_bytes,
			   end - cleaned - bytes_of_file(cleaned));
	mq_publish(&mq_shared->skipped_to, end);
}

void
mq_measure_derived_files(void)
{
	int64 entries = 0;
	uint64 archives = 0;

	mq_measure_old_files();
	mq_measure_owners();
	mq_foreach_topic(topic)
	{
		mq_foreach_queue(q, topic)
			entries += mq_queue_next(topic, q) - mq_queue_logged(topic, q) +
					   mq_queue_logged(topic, q) %
						   mq_geometry->queue_file_entries;
		archives += topic->archive.disk_bytes;
		mq_yield();
	}
	mq_publish(&mq_shared->derived_bytes,
			   entries * MQ_ENTRY_BYTES + mq_indexer_bytes() + archives);
}
