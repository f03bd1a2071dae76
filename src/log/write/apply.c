/*
 * apply.c
 *	  Giving records their effect, in the worker and in redo alike.
 *
 * A record says all there is to do: nothing here reads the commitlog or asks
 * how a transaction ended.  After an ERROR the same records come again, so
 * for each one whatever can fail is done before anything is counted.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "fault.h"
#include "group/operation.h"
#include "log/read/queue.h"
#include "log/read/times.h"
#include "log/write/apply.h"
#include "log/write/discard.h"
#include "log/write/recent.h"
#include "shared/cancellations.h"
#include "shared/count_cache.h"
#include "shared/disk_share.h"
#include "shared/removal_history.h"
#include "shared/removal_set.h"
#include "shared/time_runs.h"
#include "shared/topic.h"
#include "shared/usage.h"
#include "shared/verdicts.h"
#include "store/commitlog.h"

bool mq_mark_wanted;
bool mq_drops_wanted;
bool mq_room_wanted;
bool mq_timers_wanted;
bool mq_prepared_wanted;

/* The records before it have had their effect, though "applied" may lag. */
static uint64 done;

/*
 * Forget what was noted of applied records, since the state has been replaced,
 * perhaps by an older one.
 */
void
mq_apply_restart(void)
{
	mq_count_cache_clear();
	done = 0;
	mq_recent_forget();
}

/* By how many entries a queue of some length grows at a time. */
int64
mq_queue_step(int64 offset)
{
	int64 step = Min(Max(offset / 2, 200), 50000);

	return Min(step, mq_geometry->queue_file_entries / 4);
}

static MqTopic *
topic_with_queue(uint32 id, int queue)
{
	MqTopic *topic = mq_topic_by_id(id);

	return topic && queue < topic->head.queues ? topic : NULL;
}

static MqTombstoneRange
tombstones_of(const MqOp *op)
{
	return (MqTombstoneRange){op->queue, op->offset, op->value, op->id, false};
}

/*
 * Add a record's queue entry, and retire the entry that it replaces, if any.
 */
static void
apply_queued(const MqRecord *record, XLogRecPtr lsn)
{
	MqTopic *topic = topic_with_queue(record->topic, record->queue);
	const MqRoute *route = mq_record_route(record);
	bool retires = route && route->source_queue != 0;
	MqEntry entry = mq_entry_of(record);
	MqTombstoneRange source;
	MqFileQueue files;
	MqQueue *queue;
	int64 room;

	if (!topic)
		return;
	files = mq_queue_files(topic, record->queue);
	mq_entry_write(&files, record->offset, &entry);
	if (retires)
	{
		source = (MqTombstoneRange){route->source_queue, route->source_offset,
									1, route->source_size, true};
		mq_make_tombstones(topic, &source, lsn);
		MQ_FAULT("apply_retired");
	}

	/* mq_count_delayed() needs the count to match the next offset. */
	if (record->queue == MQ_DELAYED_QUEUE)
		LWLockAcquire(&topic->lock, LW_EXCLUSIVE);

	/* In this order, or a queue would seem empty while its one entry moves. */
	queue = mq_queue(topic, record->queue);
	queue->messages++;
	queue->bytes += record->size;
	if (retires)
		mq_uncount(topic, &source);
	mq_disk_charge(topic, record->size + MQ_ENTRY_BYTES);
	if (record->queue >= 0)
		mq_time_runs_add(topic, record);
	if (record->queue >= 0 && (record->flags & MQ_RESTORED))
		topic->grace = (MqGrace){record->position + 1, 0};
	mq_note_newest_time(queue, record->offset, record->stored_at);
	mq_publish(&queue->next_offset, record->offset + 1);
	if (record->queue == MQ_DELAYED_QUEUE)
	{
		LWLockRelease(&topic->lock);
		mq_timers_wanted = true;
	}
	else if (record->queue == MQ_PREPARED_QUEUE)
		mq_prepared_wanted = true;

	/*
	 * Ask for more entries in good time.  Look only now and then, since the
	 * senders write to that cache line.
	 */
	if (record->offset % 8 != 0)
		return;
	room = pg_atomic_read_u64(&mq_queue_tail(topic, record->queue)->room);
	if (room - record->offset < mq_queue_step(record->offset) / 2)
	{
		pg_atomic_write_u32(&topic->wants_room, 1);
		mq_room_wanted = true;
	}
}

static void
apply_to_topic(MqTopic *topic, const MqOp *op)
{
	if (op->kind == MQ_OP_DROP_TOPIC)
	{
		mq_discard_topic(topic);
		mq_topic_drop(topic);
		mq_drops_wanted = true;
		return;
	}
	Assert(op->kind == MQ_OP_RENAME_TOPIC);
	LWLockAcquire(&topic->lock, LW_EXCLUSIVE);
	strlcpy(topic->head.name, mq_op_name(op), NAMEDATALEN);
	LWLockRelease(&topic->lock);
}

static void
apply_op(MqTopic *topic, const MqOp *op, uint64 version, XLogRecPtr lsn)
{
	MqTombstoneRange tombstones = tombstones_of(op);

	switch (mq_op_rules(op->kind)->target)
	{
		case MQ_ON_VERDICTS:
			break;
		case MQ_ON_ENTRIES:
			/* A verdict has tombstones in place of MQ_OP_REMOVE. */
			if (op->kind == MQ_OP_TOMBSTONE)
				mq_make_tombstones(topic, &tombstones, lsn);
			else if (op->kind == MQ_OP_TRUNCATE)
				mq_truncate(topic, op->queue,
							&(MqAmount){op->offset, op->value, op->id});
			else if (op->kind == MQ_OP_ENDING)
				mq_publish(&topic->last_ending, version);
			break;
		case MQ_ON_TOPIC:
			apply_to_topic(topic, op);
			break;
		case MQ_ON_SETTING:
			mq_topic_apply_setting(topic, op, version);
			break;
		case MQ_ON_SUBSCRIBER:
		case MQ_ON_BOOKMARK:
			mq_subscribers_apply(&topic->subscribers, op, mq_op_name(op),
								 version);
			break;
	}
}

/*
 * Whether an operation may take a message from its queue while a group still
 * has it pending, as compaction does.  A removal does not: it has ended the
 * pending entries too.  Backends that index such messages watch
 * topic->strandings.
 */
static bool
may_strand(const MqRecord *record, const MqOp *op)
{
	if (op->kind != MQ_OP_TOMBSTONE || op->queue < 0)
		return false;
	if (record->type != MQ_RECORD_VERDICT)
		return true;
	for (int64 i = 0; i < (int64) op->value; i++)
		if (!mq_removal_is_logged(op->topic, op->queue, op->offset + i))
			return true;
	return false;
}

/* For older snapshots, before a verdict makes these tombstones. */
static void
note_removers(MqTopic *topic, const MqOp *op)
{
	int64 end = op->offset + (int64) op->value;

	if (op->queue >= 0)
		mq_removal_history_add(topic, op->queue, op->offset, end);
	if (op->queue != MQ_DELAYED_QUEUE || !mq_may_have_removals(topic->id))
		return;
	for (int64 offset = op->offset; offset < end; offset++)
	{
		MqDamage ignored;
		MqEntry entry;
		MqFound found = mq_queue_entry(topic, op->queue, offset, &entry,
									   &ignored);

		if (found == MQ_FOUND || found == MQ_FOUND_TOMBSTONE)
			mq_cancellation_add(topic, offset, entry.position);
	}
}

/*
 * Apply a settled record's operations, in two passes.  The first can fail, and
 * be repeated.  The second takes the tombstones off the queues' counts, which
 * must happen exactly once.
 */
static void
apply_ops(const MqRecord *record, XLogRecPtr lsn)
{
	mq_foreach_op(op, record)
	{
		MqTopic *topic = topic_with_queue(op->topic, op->queue);
		bool strands = topic && may_strand(record, op);

		if (topic && record->type == MQ_RECORD_VERDICT &&
			op->kind == MQ_OP_TOMBSTONE)
			note_removers(topic, op);
		if (strands)
			pg_atomic_fetch_or_u64(&topic->strandings, 1);
		if (topic)
			apply_op(topic, op, mq_op_version(record, op), lsn);
		if (strands)
			pg_atomic_fetch_add_u64(&topic->strandings, 1);
	}
	if (record->type == MQ_RECORD_VERDICT)
		MQ_FAULT("verdict_half_applied");
	mq_foreach_op(op, record)
	{
		MqTopic *topic = topic_with_queue(op->topic, op->queue);
		MqTombstoneRange tombstones = tombstones_of(op);

		if (topic && op->kind == MQ_OP_TOMBSTONE)
			mq_uncount(topic, &tombstones);
	}
}

/* Two backends may both ask for a topic; the first record counts. */
static void
apply_topic(const MqRecord *record)
{
	const MqTopicHead *head = mq_record_payload(record);
	MqTopic *topic;

	if (mq_topic_by_relation(head->database, head->relation))
		return;
	topic = mq_topic_add(mq_shared->next_topic_id, head, NULL);
	mq_shared->next_topic_id++;
	mq_foreach_op(op, record)
		if (mq_op_rules(op->kind)->with_topic)
			apply_op(topic, op, mq_op_version(record, op), InvalidXLogRecPtr);
}

/* Tells a dump whether a topic's groups may have moved since its snapshot. */
static void
note_changer(const MqRecord *record)
{
	mq_foreach_op(op, record)
	{
		MqTopic *topic = mq_topic_by_id(op->topic);

		if (topic)
			mq_topic_note_changer(topic, record->xid,
								  op->kind == MQ_OP_REMOVE ||
									  op->kind == MQ_OP_TRUNCATE);
	}
}

static void
apply_record(const MqRecord *record, XLogRecPtr lsn)
{
	bool settled = (record->flags & MQ_SETTLED) != 0;

	/* These can make tombstones, which show before their other effects do. */
	if (settled)
	{
		mq_publish(&mq_shared->steps_end, mq_commitlog_after(record));
		pg_write_barrier();
	}
	if (mq_record_is_queued(record))
		apply_queued(record, lsn);
	else if (record->type == MQ_RECORD_COPY)
		mq_note_pending_garbage(record->position);
	else if (record->type == MQ_RECORD_TOPIC)
		apply_topic(record);
	else if (settled)
		apply_ops(record, lsn);
	else if (!mq_shared->was_opened)
		mq_removals_learn(record);

	if (record->type == MQ_RECORD_CONTROL && !settled)
		note_changer(record);
	if (settled)
		mq_verdicts_apply(record);
	if (record->type == MQ_RECORD_VERDICT)
		mq_removals_decided();
}

/*
 * Apply sealed records that begin at "applied" and lie within one file.  Once
 * the WAL is flushed to lsn, all among them that make tombstones are durable.
 *
 * For the writer, which holds no topic's lock.  A crash may leave any part of
 * them in the files: redo writes them again, or the tail is cut off.
 */
void
mq_apply(char *data, size_t length, XLogRecPtr lsn)
{
	MqFileUsage *usage = mq_usage_at(((MqRecord *) data)->position);

	Assert(!LWLockHeldByMe(&mq_shared->append_lock));
	Assert(mq_file_is_writer() && CritSectionCount == 0);
	Assert(length > 0 &&
		   ((MqRecord *) data)->position == mq_get(&mq_shared->applied));

	/* 1. Write the records, before any queue entry points at them. */
	MQ_FAULT("apply_before");
	mq_commitlog_write(data, length);
	MQ_FAULT("apply_after_write");

	/* 2. Give each its effect, unless it had that before an ERROR. */
	mq_foreach_record(record, data, length)
	{
		if (record->position < done)
			continue;
		apply_record(record, lsn);
		if (mq_record_is_queued(record) || record->type == MQ_RECORD_COPY)
			mq_usage_add(&usage->live, record->size);
		done = mq_commitlog_after(record);
	}
	mq_recent_add(data, length);

	/* 3. Publish the end last: senders may then overwrite the ring. */
	pg_memory_barrier();
	mq_publish(&mq_shared->applied, done);
	Assert(mq_get(&mq_shared->log_start) <= mq_get(&mq_shared->decided) &&
		   mq_get(&mq_shared->decided) <= done);
	MQ_FAULT("apply_after");
}
