/*
 * discard.c
 *	  The ways in which messages go: as tombstones, below a queue's first
 *	  offset, and with their topic.  For the writer, in redo too.
 *
 * Each hides the messages from readers at once, in either tier.  Their bytes
 * stay, and are noted for the worker to clean up and erase.
 */
#include "postgres.h"

#include "access/xlog.h"

#include "log/read/archive.h"
#include "log/write/discard.h"
#include "shared/cancellations.h"
#include "shared/count_cache.h"
#include "shared/usage.h"
#include "store/commitlog.h"

/*
 * Have the commitlog searched for bytes to erase from a position to its end.
 * Copies of a message, and the reasons of its nacks, can be anywhere after it.
 */
static void
note_garbage_from(uint64 position)
{
	mq_note_garbage(position,
					mq_commitlog_file_end(mq_get(&mq_shared->applied)));
}

/* Returns the position of the first, or 0 if that is not known. */
static uint64
write_tombstones(MqTopic *topic, const MqTombstoneRange *tombstones,
				 int64 offset, int64 end)
{
	MqFileQueue files = mq_queue_files(topic, tombstones->queue);
	bool is_dead = !tombstones->is_retired &&
				   tombstones->queue != MQ_PENDING_QUEUE;
	uint64 first = PG_UINT64_MAX;

	LWLockAcquire(&mq_shared->tombstone_lock, LW_EXCLUSIVE);
	for (; offset < end; offset++)
	{
		uint64 position = mq_entry_make_tombstone(&files, offset);

		mq_usage_subtract(position, tombstones->bytes / tombstones->count,
						  is_dead);
		first = Min(first, position);
	}
	LWLockRelease(&mq_shared->tombstone_lock);
	return first;
}

/*
 * Make the tombstones.  They cannot be taken back, so the WAL is first flushed
 * to their record.  It may be done again after an ERROR.  The next mark syncs
 * them, in a segment as in a consumequeue file.
 */
void
mq_make_tombstones(MqTopic *topic, const MqTombstoneRange *tombstones,
				   XLogRecPtr lsn)
{
	int queue = tombstones->queue;
	int64 from = Max(tombstones->offset, mq_queue_min(topic, queue));
	int64 end = Min(tombstones->offset + tombstones->count,
					mq_queue_next(topic, queue));
	int64 middle = Min(Max(from, mq_queue_archived(topic, queue)), end);
	uint64 position = 0;

	if (from >= end)
		return;
	XLogFlush(lsn);
	if (middle < end)
		position = write_tombstones(topic, tombstones, middle, end);
	if (from < middle)
	{
		mq_archive_make_tombstones(topic, queue, from, middle);
		position = 0;
	}
	if (queue >= 0)
	{
		topic->archive.tombstone_version++;
		mq_count_cache_forget(topic->id, queue, from, end);
	}
	if (!tombstones->is_retired && queue != MQ_PENDING_QUEUE)
		note_garbage_from(position);
}

static void
uncount_archived(MqTopic *topic, MqQueue *queue, int64 bytes)
{
	bytes = Min(bytes, queue->archived_bytes);
	queue->archived_bytes -= bytes;
	topic->archive.dead_bytes += bytes;
}

/* The bytes of those of the tombstones that are before an offset, about. */
static int64
bytes_before(const MqTombstoneRange *tombstones, int64 offset)
{
	if (offset >= tombstones->offset + tombstones->count)
		return tombstones->bytes;
	return Max(offset - tombstones->offset, 0) *
		   (tombstones->bytes / tombstones->count);
}

/*
 * Take new tombstones off their queue's counts.  Call it once for each
 * mq_make_tombstones() that succeeded.  Cannot fail.
 */
void
mq_uncount(MqTopic *topic, const MqTombstoneRange *tombstones)
{
	MqQueue *queue = mq_queue(topic, tombstones->queue);
	int64 min = mq_queue_min(topic, tombstones->queue);
	int64 count = tombstones->count - Max(min - tombstones->offset, 0);
	int64 expired;

	if (count <= 0)
		return;
	expired = bytes_before(tombstones, min);
	queue->messages = Max(queue->messages - count, 0);
	queue->bytes = Max(queue->bytes - (tombstones->bytes - expired), 0);
	uncount_archived(topic, queue,
					 bytes_before(tombstones,
								  mq_queue_logged(topic, tombstones->queue)) -
						 expired);
}

/*
 * Whether nacks' reasons may have to be erased with these messages.  A topic
 * without settings keeps its reasons as it keeps all else, until their file
 * goes.
 */
static bool
may_have_reasons(MqTopic *topic, int queue, const MqAmount *amount)
{
	return amount->messages > 0 &&
		   mq_queue_next(topic, MQ_PENDING_QUEUE) > 0 &&
		   (queue == MQ_PENDING_QUEUE || mq_topic_has_settings(topic));
}

/* Cleaning may have archived messages, and been unable to delete their file. */
static void
note_archived_garbage(MqTopic *topic)
{
	MqDamage ignored;
	const MqList *list = mq_archive_list(topic, &ignored);

	if (!list || (list->segments > 0 &&
				  mq_list_segment(list, list->segments - 1)->last_position >=
					  mq_get(&mq_shared->log_start)))
		note_garbage_from(0);
	else
		mq_note_garbage(0, 0);
}

static void
skip_truncated(MqSubscriber *subscriber, void *argument)
{
	const MqAddress *end = argument;

	if (subscriber->exists)
		mq_bookmark_pass(&subscriber->bookmarks[end->queue], 0, end->offset,
						 MQ_IS_LOGGED);
}

/*
 * Raise a queue's first offset.  Whatever can fail comes before any count is
 * changed.
 */
static void
raise_min(MqTopic *topic, int number, const MqAmount *amount, bool truncates)
{
	MqQueue *queue = mq_queue(topic, number);
	int64 min = mq_queue_min(topic, number);
	int64 logged = mq_queue_logged(topic, number);
	int64 end = Min(amount->end, mq_queue_next(topic, number));
	bool empty = end == mq_queue_next(topic, number);
	int64 bytes = empty ? queue->bytes : Min(amount->bytes, queue->bytes);
	int64 archived = end >= logged ? queue->archived_bytes : bytes;

	if (end <= min)
		return;
	if (number != MQ_PENDING_QUEUE)
		mq_usage_discard(topic, number, logged, end, bytes - archived);

	/*
	 * Go by messages here.  How the bytes divide between commitlog and archive
	 * is only a guess.
	 */
	if (number != MQ_PENDING_QUEUE && (truncates || amount->messages > 0))
		mq_note_garbage_entries(topic, number, logged, end);
	if (min < logged)
		note_archived_garbage(topic);
	if (may_have_reasons(topic, number, amount))
		note_garbage_from(0);
	if (truncates && number >= 0)
		mq_subscribers_change_all(&topic->subscribers, skip_truncated,
								  &(MqAddress){.queue = number,
											   .offset = end});
	uncount_archived(topic, queue, archived);

	/* The counts first: see mq_queue_is_sparse(). */
	LWLockAcquire(&topic->lock, LW_EXCLUSIVE);
	queue->messages = empty ? 0 : Max(queue->messages - amount->messages, 0);
	queue->bytes -= bytes;
	mq_publish(&queue->min_offset, end);
	LWLockRelease(&topic->lock);
	pg_atomic_write_u64(&topic->spare_bytes, 0);
}

/*
 * Make amount->end the queue's first offset; the amount is what that takes
 * away.  Who has missed it is counted in missed.c.
 */
void
mq_raise_min(MqTopic *topic, int queue, const MqAmount *amount)
{
	raise_min(topic, queue, amount, false);
}

/* The same for TRUNCATE: bookmarks move up, and nothing counts as missed. */
void
mq_truncate(MqTopic *topic, int queue, const MqAmount *amount)
{
	if (queue == MQ_DELAYED_QUEUE)
		mq_cancellations_truncate(topic, amount->end);
	raise_min(topic, queue, amount, true);
}

/* Call before the topic is dropped. */
void
mq_discard_topic(MqTopic *topic)
{
	bool was_used = false;

	mq_foreach_queue(q, topic)
	{
		MqQueue *queue = mq_queue(topic, q);

		mq_usage_discard(topic, q, mq_queue_logged(topic, q),
						 mq_queue_next(topic, q),
						 queue->bytes - queue->archived_bytes);
		was_used |= mq_queue_next(topic, q) > 0;
	}
	if (was_used)
		note_garbage_from(0);
}
