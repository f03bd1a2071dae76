/*
 * restore.c
 *	  Putting a dump's messages into a topic, and remembering where.
 *
 * They do not wait for the commit in the transaction's buffer, which would
 * spill all of them to a file.  They are appended as they come, under the id
 * that restore_xid.c gives, so a rollback voids them as it does a failed commit.
 *
 * Appending tells their offsets.  Others may send to a queue meanwhile, so its
 * ranks map to offsets in stretches; mostly there is just one.
 *
 * From its first message until its groups are in place, a topic is marked as
 * being restored, and none of its settings applies.  Its messages keep their
 * age, and could otherwise expire before any group was there to hold them.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/procarray.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "array.h"
#include "backend/consume/move.h"
#include "backend/read/filter.h"
#include "backend/read/visibility.h"
#include "backend/send/buffer.h"
#include "backend/send/key_queue.h"
#include "backend/send/send.h"
#include "backend/xact.h"
#include "dump/keep.h"
#include "dump/restore.h"
#include "dump/restore_xid.h"
#include "log/read/reader.h"
#include "log/request.h"
#include "shared/verdicts.h"

#define FLUSH_BYTES (256 * 1024)
#define MAX_VERDICT_WAIT_MS 1000

/* The note of when a topic was last loaded is renewed so often at most. */
#define RENEW_US USECS_PER_MINUTE

/* For a message that was only waiting for the worker; 0 would mean no time. */
#define LONG_AGO 1

MqRestore *
mq_restore_begin(MqTopic *topic, MemoryContext parent)
{
	MemoryContext caller = MemoryContextSwitchTo(
		AllocSetContextCreate(parent, "mqstore restore",
							  ALLOCSET_DEFAULT_SIZES));
	MqRestore *restore = palloc0(offsetof(MqRestore, queues) +
								 topic->head.queues * sizeof(MqRestoredQueue));

	restore->topic = topic;
	restore->topic_id = topic->id;
	initStringInfo(&restore->records);
	initStringInfo(&restore->flags);
	MemoryContextSwitchTo(caller);
	return restore;
}

void
mq_restore_free(MqRestore *restore)
{
	MemoryContextDelete(GetMemoryChunkContext(restore));
}

static MqOp
setting_op(const MqTopic *topic, MqTopicSetting which, int64 value)
{
	return (MqOp){.kind = MQ_OP_SETTING,
				  .topic = topic->id,
				  .id = which,
				  .value = value};
}

/*
 * Mark the topic as being restored, if this commits.  The operation goes in
 * twice: ahead of the messages, so that no verdict settles them without it, and
 * as a move, so that the commit itself publishes it.
 */
static void
protect(MqTopic *topic, uint64 xid)
{
	TimestampTz now = GetCurrentTimestamp();
	MqOp op = setting_op(topic, MQ_SET_RESTORING, mq_setting_of(0, now).value);
	StringInfoData ops;
	StringInfoData record;

	mq_xact_will_change(topic);
	mq_keep_for_restore();
	if (mq_topic_is_restoring(topic) &&
		!TimestampDifferenceExceeds(mq_topic_loaded_at(topic), now,
									RENEW_US / 1000))
		return;
	initStringInfo(&ops);
	initStringInfo(&record);
	mq_op_add(&ops, &op, "");
	mq_record_add(&record, &(MqRecord){.type = MQ_RECORD_CONTROL, .xid = xid},
				  NULL, NULL, 0, ops.data, ops.len);
	mq_append(record.data, record.len, MQ_FOR_SENDING);
	mq_move_add(topic, &op, "");
}

/* Let the topic's settings apply again, from the commit on. */
void
mq_restore_done(MqTopic *topic)
{
	MqOp op = setting_op(topic, MQ_SET_RESTORING, MQ_UNSET);

	mq_move_add(topic, &op, "");
}

/* Have keys pick the queues that they picked where the dump was made. */
void
mq_restore_key_encoding(MqTopic *topic, int encoding)
{
	MqOp op = setting_op(topic, MQ_SET_KEY_ENCODING,
						 mq_setting_of(0, encoding).value);

	if (encoding != mq_key_encoding(topic))
		mq_move_add(topic, &op, "");
}

/* The queue's next ranks have these offsets, or MQ_NONE. */
void
mq_restore_add_ranks(MqRestore *restore, int queue, int64 offset, int64 count)
{
	MqRestoredQueue *to = &restore->queues[queue];
	MqRankStretch *last = to->stretch_count > 0 ?
							  &to->stretches[to->stretch_count - 1] :
							  NULL;

	if (last && last->offset != MQ_NONE &&
		last->offset + last->count == offset)
		last->count += count;
	else
	{
		to->stretches = mq_grow_array(GetMemoryChunkContext(restore),
									  to->stretches, to->stretch_count,
									  sizeof(MqRankStretch));
		to->stretches[to->stretch_count++] = (MqRankStretch){to->ranks, count,
															 offset};
	}
	to->ranks += count;
}

static void
add_left_over(MqRestore *restore, int queue, int64 offset)
{
	MemoryContext context = GetMemoryChunkContext(restore);

	restore->left_over = mq_grow_array(context, restore->left_over,
									   restore->left_over_count,
									   sizeof(MqAddress));
	restore->left_over[restore->left_over_count++] =
		(MqAddress){.queue = queue, .offset = offset};
	mq_offset_set_add(&restore->queues[queue].left_over, context, offset,
					  offset + 1);
}

/* Append what is waiting.  This must be done before the commit. */
void
mq_restore_flush(MqRestore *restore)
{
	const char *flags = restore->flags.data;

	/* Some records may be of statements that outlived the failed savepoint. */
	if (restore->is_appending)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_TRANSACTION_STATE),
				 errmsg("an earlier error has interrupted the restore of "
						"topic \"%s\"",
						restore->topic->head.name)));
	if (restore->records.len == 0)
		return;
	restore->is_appending = true;
	mq_append_unbuffered(restore->records.data, restore->records.len);
	mq_foreach_record(record, restore->records.data, restore->records.len)
	{
		if (*flags & MQ_RESTORE_RANKED)
			mq_restore_add_ranks(restore, record->queue, record->offset, 1);
		if (*flags++ & MQ_RESTORE_LEFT_OVER)
			add_left_over(restore, record->queue, record->offset);
	}
	resetStringInfo(&restore->records);
	resetStringInfo(&restore->flags);
	restore->is_appending = restore->has_new_xid = false;
}

static void
add_record(MqRestore *restore, const MqMessage *message, TimestampTz due_at,
		   int flags)
{
	MqRecord header = {.type = MQ_RECORD_MESSAGE,
					   .flags = MQ_RESTORED,
					   .queue = due_at != 0 ? MQ_DELAYED_QUEUE :
											  message->head.queue,
					   .topic = restore->topic_id,
					   .xid = mq_restore_xid(),
					   .stored_at = message->stored_at};
	MqMessage copy = *message;

	Assert(due_at == 0 || flags == 0);
	if (header.stored_at == 0)
		header.stored_at = GetCurrentTimestamp();
	mq_check_room(restore->topic, &message->head, restore->records.len);
	if (restore->protected_by != header.xid)
	{
		protect(restore->topic, header.xid);
		restore->has_new_xid = true;
	}
	restore->protected_by = header.xid;

	copy.head.tag_hash = copy.tag ?
							 mq_hash_of_tag(copy.tag, copy.head.tag_length) :
							 0;
	enlargeStringInfo(&restore->flags, 1);
	mq_record_add_message(&restore->records, &header,
						  due_at != 0 ? &(MqRoute){.time = due_at} : NULL,
						  &copy);
	appendStringInfoChar(&restore->flags, flags);
	mq_confirm_message(message);
}

/*
 * Add a message to its queue.  Nothing is appended here, since the caller may
 * be reading the store, and must not wait for the worker then.
 */
void
mq_restore_message(MqRestore *restore, const MqMessage *message, int flags)
{
	add_record(restore, message, 0, flags);
}

/*
 * The same for an item that has a message.  A delayed one always waits for the
 * worker, even if it is due, so that those fire in order and after the rest.
 */
void
mq_restore_item(MqRestore *restore, const MqItem *item)
{
	if (item->kind == MQ_ITEM_DELAYED)
		add_record(restore, item->message,
				   item->due_at != 0 ? item->due_at : LONG_AGO, 0);
	else
		add_record(restore, item->message, 0,
				   MQ_RESTORE_RANKED | (item->kind == MQ_ITEM_LEFT_OVER ?
											MQ_RESTORE_LEFT_OVER :
											0));
}

/*
 * Call after each message that was added.  A subtransaction appends its first
 * itself: after a crash, an id that no WAL record was written under is given out
 * again, and its next owner's commit would count for these messages.
 */
void
mq_restore_flush_if_full(MqRestore *restore)
{
	if (restore->records.len >= FLUSH_BYTES || restore->has_new_xid)
		mq_restore_flush(restore);
}

/* Where the messages went, as items that mq_restore_recall() takes back. */
void
mq_restore_describe(const MqRestore *restore, const MqItemSink *sink)
{
	Assert(restore->records.len == 0);
	for (int q = 0; q < restore->topic->head.queues; q++)
		for (size_t i = 0; i < restore->queues[q].stretch_count; i++)
		{
			MqItem item = mq_new_item(MQ_ITEM_STRETCH, q);

			item.rank = restore->queues[q].stretches[i].offset;
			item.number = restore->queues[q].stretches[i].count;
			mq_put_item(sink, &item);
		}
	for (size_t i = 0; i < restore->left_over_count; i++)
	{
		MqItem item = mq_new_item(MQ_ITEM_LEFT_OVER_AT,
								  restore->left_over[i].queue);

		item.rank = restore->left_over[i].offset;
		mq_put_item(sink, &item);
	}
}

void
mq_restore_recall(MqRestore *restore, const MqItem *item)
{
	if (item->kind == MQ_ITEM_STRETCH)
		mq_restore_add_ranks(restore, item->queue, item->rank, item->number);
	else
		add_left_over(restore, item->queue, item->rank);
}

/* False unless there is a message that has committed, or is our own. */
bool
mq_restore_read(MqTopic *topic, MqVisibility *visibility, int queue,
				int64 offset, MqMessage *message)
{
	MqRemover ignored;
	MqDamage damage;
	MqFound found;

	CHECK_FOR_INTERRUPTS();
	found = mq_read_queued(topic, queue, offset, message, &damage);
	if (found == MQ_FOUND_DAMAGE)
		mq_meet_damage(&damage);
	return found == MQ_FOUND &&
		   mq_message_visibility(visibility, MQ_ALL_COMMANDS, topic, message,
								 &ignored) == MQ_VISIBLE;
}

/* One that was left open has its records before "covered", and no verdict. */
static bool
has_verdict(uint64 position, uint64 xid)
{
	MqCoverage coverage;

	mq_coverage_read(&coverage);
	for (int i = 0; i < coverage.count; i++)
		if (xid != 0 ? coverage.open[i].xid == xid :
					   !TransactionIdIsInProgress(
						   (TransactionId) coverage.open[i].xid))
			return false;
	return position < coverage.covered;
}

/*
 * Give the worker a second to settle what has been appended so far, by one
 * transaction or, for 0, by those that have ended.  Cannot fail.
 */
void
mq_await_verdict(uint64 xid)
{
	uint64 position = mq_get(&mq_shared->reserved) - 1;

	for (int waited = 0;
		 waited < MAX_VERDICT_WAIT_MS && !has_verdict(position, xid); waited++)
	{
		mq_wake_worker();
		pg_usleep(1000);
	}
}
