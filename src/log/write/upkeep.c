/*
 * upkeep.c
 *	  The worker's changes that go through the WAL, but not the commitlog:
 *	  writing and publishing the archive's files, expiry, and erasure.
 *
 * They are what frees space, so they must need none in the commitlog.  Each
 * has one function that gives it its effect, in the worker and in redo.  They
 * are in order with every tombstone, since only the worker's records make
 * tombstones, and it applies those as it appends them.
 *
 * The archive's files are numbered by one counter, and one job writes them at
 * a time.  Those up to "settled_file" are either in a topic's list or garbage.
 * Those beyond are being written: a mark syncs and spares them, so redo can
 * finish what it finds half done.  A new worker abandons them.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "access/xloginsert.h"

#include "fault.h"
#include "log/rmgr.h"
#include "log/write/discard.h"
#include "log/write/missed.h"
#include "log/write/upkeep.h"
#include "shared/removal_history.h"
#include "store/commitlog.h"
#include "store/files/readers.h"

#define WRITE_BYTES ((size_t) 256 * 1024)

/* Followed by the bytes. */
typedef struct FileRecord
{
	uint32 topic;
	uint32 kind;
	uint64 number;
	uint64 at;
} FileRecord;

/* Followed by an MqHandover for each queue, or by nothing. */
typedef struct PublishRecord
{
	uint32 topic;
	uint32 unused;
	uint64 number; /* the newest that has been given out */
	uint64 list;
	uint64 disk_bytes;
} PublishRecord;

/* Followed by operations for subscribers: see missed.c. */
typedef struct ExpireRecord
{
	uint32 topic;
	int32 queue;
	MqAmount amount;
	TimestampTz newest;
} ExpireRecord;

StaticAssertDecl(sizeof(FileRecord) == 24, "FileRecord is part of the format");
StaticAssertDecl(sizeof(PublishRecord) == 32, "so is PublishRecord");
StaticAssertDecl(sizeof(MqHandover) == 16, "so is MqHandover");
StaticAssertDecl(sizeof(ExpireRecord) == 40, "so is ExpireRecord");

static XLogRecPtr
insert(uint8 info, const void *head, size_t head_length, const void *rest,
	   size_t rest_length)
{
	XLogRecPtr lsn;

	XLogBeginInsert();
	XLogRegisterData(unconstify(void *, head), head_length);
	if (rest_length > 0)
		XLogRegisterData(unconstify(void *, rest), rest_length);
	lsn = XLogInsert(MQ_RMGR2_ID, info);

	/* Nothing else may come to flush it, and a standby is to follow. */
	XLogSetAsyncXactLSN(lsn);
	return lsn;
}

uint64
mq_upkeep_new_file(void)
{
	return ++mq_shared->upkeep.last_file;
}

static void
apply_file(MqTopic *topic, const FileRecord *record, const char *data,
		   size_t length)
{
	char path[MQ_PATH_SIZE];

	mq_shared->upkeep.last_file = Max(mq_shared->upkeep.last_file,
									  record->number);
	topic->archive.is_swept = false;
	mq_archive_path(path, topic->dir, record->kind, record->number);
	mq_archive_file_write(path, record->at, data, length);
}

/* The file comes first, so that a full disk is an ERROR here, not in redo. */
void
mq_upkeep_write(MqTopic *topic, MqArchiveKind kind, uint64 number, uint64 at,
				const char *data, size_t length)
{
	Assert(number > mq_shared->upkeep.settled_file);
	for (size_t done = 0; done < length; done += WRITE_BYTES)
	{
		FileRecord record = {topic->id, kind, number, at + done};
		size_t part = Min(length - done, WRITE_BYTES);

		apply_file(topic, &record, data + done, part);
		(void) insert(MQ_WAL_FILE, &record, sizeof(record), data + done, part);
		MQ_FAULT("archive_after_write");
	}
}

/* The list first: a reader who sees the new bounds must find their messages. */
static void
apply_publish(MqTopic *topic, const PublishRecord *record,
			  const MqHandover *handovers)
{
	mq_shedding_begins();
	mq_publish(&topic->archive.list, record->list);
	topic->archive.disk_bytes = record->disk_bytes;
	topic->archive.is_swept = false;
	for (int q = 0; handovers && q < topic->head.queues; q++)
	{
		MqQueue *queue = mq_queue(topic, q);

		queue->archived_bytes += handovers[q].bytes;
		mq_publish(&queue->archived,
				   Min(Max(handovers[q].end, mq_queue_archived(topic, q)),
					   mq_queue_next(topic, q)));
	}
	mq_shedding_ends();
	mq_shared->upkeep.settled_file = mq_shared->upkeep.last_file =
		Max(mq_shared->upkeep.last_file, record->number);
}

/* An empty list has no file. */
static void
write_list(MqTopic *topic, MqList *list, PublishRecord *record)
{
	uint64 size = mq_list_size(list->queues, list->segments);

	record->list = record->disk_bytes = 0;
	if (list->segments == 0)
		return;
	record->list = mq_upkeep_new_file();
	mq_list_seal(list);
	for (int copy = 0; copy < MQ_LIST_COPIES; copy++)
		mq_upkeep_write(topic, MQ_LIST_FILE, record->list, copy * size,
						(const char *) list, size);
	record->disk_bytes = MQ_LIST_COPIES * size;
	for (uint64 i = 0; i < list->segments; i++)
		record->disk_bytes += mq_segment_size(mq_list_segment(list, i),
											  list->queues);
}

/*
 * Give a topic a new list of segments, and have the archive take over some
 * offsets; either may be NULL.  Does not yield.  A crash leaves all of that or
 * nothing.  The files that it replaces go after the next mark.
 */
void
mq_upkeep_publish(MqTopic *topic, MqList *list, const MqHandover *handovers)
{
	PublishRecord record = {.topic = topic->id,
							.list = mq_get(&topic->archive.list),
							.disk_bytes = topic->archive.disk_bytes};

	if (list)
		write_list(topic, list, &record);
	record.number = mq_shared->upkeep.last_file;
	MQ_FAULT("archive_before_publish");
	(void) insert(MQ_WAL_PUBLISH, &record, sizeof(record), handovers,
				  handovers ? topic->head.queues * sizeof(MqHandover) : 0);
	apply_publish(topic, &record, handovers);
	MQ_FAULT("archive_after_publish");
}

/* What has been written and not published is garbage, from the next mark on. */
void
mq_upkeep_abandon(void)
{
	mq_shared->upkeep.settled_file = mq_shared->upkeep.last_file;
}

/* As mq_raise_min().  "newest" is when the last that goes was stored, or 0. */
void
mq_upkeep_expire(MqTopic *topic, int queue, const MqAmount *amount,
				 TimestampTz newest)
{
	ExpireRecord record = {topic->id, queue, *amount, newest};
	StringInfoData ops;

	initStringInfo(&ops);
	mq_expire_for_subscribers(topic, queue, amount, &ops);
	topic->archive.expired_at = Max(topic->archive.expired_at, newest);
	(void) insert(MQ_WAL_EXPIRE, &record, sizeof(record), ops.data, ops.len);
	pfree(ops.data);
}

/* An expiry of nothing, for the counts of missed messages that redo lacks. */
void
mq_upkeep_log_totals(MqTopic *topic)
{
	ExpireRecord record = {.topic = topic->id};
	StringInfoData ops;

	initStringInfo(&ops);
	mq_add_new_totals(topic, &ops);
	if (ops.len > 0)
		(void) insert(MQ_WAL_EXPIRE, &record, sizeof(record), ops.data,
					  ops.len);
	pfree(ops.data);
}

/*
 * Erasing cannot be taken back, and redo needs the record to repair a torn
 * write.  So flush the WAL first.
 */
static void
apply_erase(const uint64 *positions, size_t count, XLogRecPtr lsn)
{
	XLogFlush(lsn);
	mq_shedding_begins();
	for (size_t i = 0; i < count; i++)
	{
		mq_commitlog_erase(positions[i]);
		MQ_FAULT("erase_record");
	}
	mq_shedding_ends();
}

/* Overwrite what some records of the commitlog say of their messages. */
void
mq_upkeep_erase(const uint64 *positions, int count)
{
	if (count == 0)
		return;

	/* A reader may have found one of them just before it went. */
	mq_await_readers();
	apply_erase(positions, count,
				insert(MQ_WAL_ERASE, positions, count * sizeof(uint64), NULL,
					   0));
}

static bool
redo_file(MqTopic *topic, const FileRecord *record, size_t length)
{
	if (length < sizeof(*record) || record->kind > MQ_LIST_FILE)
		return false;
	apply_file(topic, record, (const char *) (record + 1),
			   length - sizeof(*record));
	return true;
}

static bool
redo_publish(MqTopic *topic, const PublishRecord *record, size_t length)
{
	bool hands_over = length == sizeof(*record) +
									topic->head.queues * sizeof(MqHandover);

	if (!hands_over && length != sizeof(*record))
		return false;
	apply_publish(topic, record,
				  hands_over ? (const MqHandover *) (record + 1) : NULL);
	return true;
}

static bool
redo_expire(MqTopic *topic, const ExpireRecord *record, size_t length)
{
	if (length < sizeof(*record) || record->queue < MQ_FIRST_QUEUE ||
		record->queue >= topic->head.queues)
		return false;
	mq_raise_min(topic, record->queue, &record->amount);
	topic->archive.expired_at = Max(topic->archive.expired_at, record->newest);
	return mq_redo_missed(topic, record->queue, &record->amount,
						  (const char *) (record + 1),
						  length - sizeof(*record));
}

/* False if the record makes no sense.  All but ERASE begin with a topic. */
bool
mq_upkeep_redo(uint8 info, const char *data, size_t length, XLogRecPtr lsn)
{
	MqTopic *topic;

	MQ_FAULT("redo_upkeep");
	if (length < sizeof(uint64))
		return false;
	if (info == MQ_WAL_ERASE)
	{
		mq_await_readers();
		apply_erase((const uint64 *) data, length / sizeof(uint64), lsn);
		return true;
	}

	/* A backend may drop a topic just before the worker writes of it. */
	topic = mq_topic_by_id(*(const uint32 *) data);
	if (!topic)
		return true;
	if (info == MQ_WAL_FILE)
		return redo_file(topic, (const FileRecord *) data, length);
	if (info == MQ_WAL_PUBLISH)
		return redo_publish(topic, (const PublishRecord *) data, length);
	Assert(info == MQ_WAL_EXPIRE);
	return redo_expire(topic, (const ExpireRecord *) data, length);
}
