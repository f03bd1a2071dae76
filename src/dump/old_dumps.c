/*
 * old_dumps.c
 *	  Restoring dumps whose messages are rows of the topics' own tables.
 *
 * Those are the dumps of 1.0 and 1.1, and still any that is made with
 * --include-foreign-data.  A topic's rows and its state then load apart, in
 * any order and perhaps in different sessions; 1.0 has no state at all.  The
 * state is staged whole, and once the rows are there too, it is converted into
 * what a stream would have left behind:
 *
 * 1. Find each queue's rows again: the state has their number, their last id
 *	  and a digest of all their ids.
 * 2. Send the left-over messages.  If a group is to retry one, it must come before
 *	  its key's later messages, so the queue's rows are moved behind it.
 * 3. Send what the table did not show: the end of each queue, and the delayed
 *	  messages.
 * 4. Stage where each rank is now, in place of the items that were used.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "mb/pg_wchar.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "backend/remove/remove.h"
#include "backend/remove/removed.h"
#include "backend/send/key_queue.h"
#include "datum/args.h"
#include "dump/notes.h"
#include "dump/old_dumps.h"
#include "dump/scanned.h"
#include "dump/staged.h"
#include "log/read/queue.h"
#include "log/request.h"
#include "schema/checks.h"
#include "schema/groups.h"
#include "store/files/readers.h"

#define GROUP_COLUMNS_OF_1_0 12

/* The dump's rows in one queue. */
typedef struct Rows
{
	int64 count;
	int64 first;	  /* MQ_NONE unless they are there as they were dumped */
	bool has_last_id; /* some message of the queue has it */
	bool has_enough;  /* and as many come up to that one */
	bool must_move;
	int64 end; /* of the queue, before anything was sent here */
} Rows;

typedef struct Conversion
{
	MqTopic *topic;
	MqVisibility visibility;
	MqRestore *restore;
	pg_uuid_t last_id; /* of the whole table */
	bool has_last_row;
	Rows queues[FLEXIBLE_ARRAY_MEMBER];
} Conversion;

/*
 * Whether constant rows that name this topic may be a dump's.  Nothing else in
 * such a dump says so, but every one turns check_function_bodies off.
 */
bool
mq_may_be_old_dump(MqTopic *topic)
{
	return !check_function_bodies || mq_topic_is_restoring(topic) ||
		   mq_staged_has(topic->head.relation, MQ_STAGED_ANY);
}

/* In a dump of 1.0 the groups come last, and there is nothing more to wait for. */
bool
mq_ends_dump_of_1_0(const CopyStmt *statement)
{
	return statement->is_from && statement->relation &&
		   list_length(statement->attlist) == GROUP_COLUMNS_OF_1_0 &&
		   strcmp(statement->relation->relname, "mq_group_settings") == 0 &&
		   RangeVarGetRelid(statement->relation, NoLock, true) ==
			   mq_group_table();
}

/*
 * A dump is in its database's encoding unless it was asked for another.  So
 * that is returned if it explains a row's queue and ours does not; else -1.
 */
int
mq_guess_key_encoding(const MqTopic *topic, const MqMessage *message)
{
	int encoding = pg_get_client_encoding();

	if (!message->key || encoding == mq_key_encoding(topic) ||
		mq_queue_of_key(topic, message, encoding) != message->head.queue ||
		mq_queue_of_key(topic, message, mq_key_encoding(topic)) ==
			message->head.queue)
		return -1;
	return encoding;
}

/* A topic's first line replaces whatever an earlier restore has loaded. */
void
mq_stage_old_item(const MqItem *item)
{
	if (item->line == 1 || item->kind == MQ_ITEM_END)
		CommandCounterIncrement();
	if (item->line == 1)
		mq_staged_delete(item->relation, MQ_STAGED_ANY);
	if (item->kind == MQ_ITEM_END)
		mq_check_item_count(get_rel_name(item->relation), item,
							mq_staged_count(item->relation));
	mq_staged_add(item->relation, item->line, item);
}

/* Read the queue's first message at or after *offset. */
static bool
read_next(Conversion *conversion, int queue, int64 *offset, MqMessage *message)
{
	for (; *offset < conversion->queues[queue].end;
		 *offset = mq_queue_skip(conversion->topic, queue, *offset, 1))
		if (mq_restore_read(conversion->topic, &conversion->visibility, queue,
							*offset, message))
			return true;
	return false;
}

/* What the digest is multiplied by as so many ids are added. */
static uint64
weight_of(int64 count)
{
	uint64 factor = mq_fold_id(1, &(pg_uuid_t){{0}});
	uint64 weight = 1;

	for (; count > 0; count /= 2, factor *= factor)
		if (count % 2 == 1)
			weight *= factor;
	return weight;
}

/*
 * Slide a window of as many messages as the dump had over the queue, and take
 * the last place where the digest agrees.  The last id alone would not do, since
 * ids can repeat.
 */
static bool
find_rows(const MqItem *item, void *argument)
{
	Conversion *conversion = argument;
	Rows *rows = &conversion->queues[item->queue];
	uint64 weight = weight_of(item->rank);
	int64 oldest = mq_first_offset(conversion->topic, item->queue);
	int64 seen = 0;
	int64 digest = 0;
	MqMessage message;

	rows->count = item->rank;
	for (int64 at = oldest; read_next(conversion, item->queue, &at, &message);
		 at++)
	{
		bool has_last_id = memcmp(&message.head.id, &item->id, UUID_LEN) == 0;

		digest = mq_fold_id(digest, &message.head.id);
		if (++seen > rows->count &&
			read_next(conversion, item->queue, &oldest, &message))
		{
			digest = (digest - mq_fold_id(0, &message.head.id) * weight) &
					 PG_INT64_MAX;
			oldest++;
		}
		rows->has_last_id |= has_last_id;
		rows->has_enough |= has_last_id && seen >= rows->count;
		if (has_last_id && seen >= rows->count && digest == item->number)
			rows->first = oldest;
	}
	if (memcmp(&item->id, &conversion->last_id, UUID_LEN) == 0)
		conversion->has_last_row |= rows->has_last_id;
	return true;
}

/* False if more may come.  If the table's last row is in, none will. */
static bool
has_all_rows(const Conversion *conversion, bool may_go_on)
{
	for (int q = 0; q < conversion->topic->head.queues; q++)
	{
		const Rows *rows = &conversion->queues[q];

		if (rows->count == 0 || rows->first != MQ_NONE ||
			(rows->has_enough && !may_go_on))
			continue;
		if (rows->has_enough || may_go_on || !conversion->has_last_row)
			return false;
		ereport(
			ERROR,
			(errcode(ERRCODE_DATA_EXCEPTION),
			 errmsg("messages are missing from the restore of topic \"%s\"",
					conversion->topic->head.name),
			 errdetail("The dump had %lld in queue %d.",
					   (long long) rows->count, q)));
	}
	return true;
}

static bool
send_left_over(const MqItem *item, void *argument)
{
	Conversion *conversion = argument;

	conversion->queues[item->queue].must_move |= item->rank != MQ_NONE;
	mq_restore_message(conversion->restore, item->message,
					   MQ_RESTORE_LEFT_OVER);
	mq_restore_flush_if_full(conversion->restore);
	return true;
}

static bool
send_item(const MqItem *item, void *argument)
{
	Conversion *conversion = argument;

	mq_check_restored(conversion->topic->head.relation, item->message,
					  MQ_NO_CHECKS);
	mq_restore_item(conversion->restore, item);
	mq_restore_flush_if_full(conversion->restore);
	return true;
}

/* Whatever has followed the rows is moved with them, to keep its order. */
static void
move_rows(Conversion *conversion, int queue)
{
	const Rows *rows = &conversion->queues[queue];
	MqMessage message;

	for (int64 at = rows->first, rank = 0;; at++, rank++)
	{
		bool is_there;

		mq_begin_reading();
		is_there = read_next(conversion, queue, &at, &message);
		if (is_there)
			mq_restore_message(conversion->restore, &message,
							   rank < rows->count ? MQ_RESTORE_RANKED : 0);
		mq_end_reading();
		if (!is_there)
			return;
		mq_restore_flush_if_full(conversion->restore);
		(void) mq_remove_message(conversion->topic, &message.address,
								 GetCurrentCommandId(true));
	}
}

static void
rank_rows(Conversion *conversion, int queue)
{
	const Rows *rows = &conversion->queues[queue];
	int64 at = rows->first;
	MqMessage message;

	if (rows->count == 0)
		return;
	if (rows->first == MQ_NONE)
	{
		mq_restore_add_ranks(conversion->restore, queue, MQ_NONE, rows->count);
		mq_note_restore(
			conversion->topic->head.relation, conversion->topic->head.name,
			psprintf("could not restore the groups' places in queue %d",
					 queue),
			"Some of the dump's messages are missing, or others lie among them. The groups will receive them all, the dead and retrying ones included.");
	}
	else if (rows->must_move)
		move_rows(conversion, queue);
	else
		for (int64 rank = 0;
			 rank < rows->count && read_next(conversion, queue, &at, &message);
			 rank++)
			mq_restore_add_ranks(conversion->restore, queue, at++, 1);
}

static bool
note_last_id(const MqItem *end, void *argument)
{
	((Conversion *) argument)->last_id = end->id;
	return true;
}

static void
visit(Conversion *conversion, MqItemKind kind, MqItemVisitor visitor)
{
	(void) mq_staged_visit(conversion->topic->head.relation,
						   conversion->topic->head.queues, kind, visitor,
						   conversion);
}

/*
 * False if the rows are not all there yet.  "only_rows" is given if this
 * transaction has loaded rows and no other part.  The state is staged up to its
 * end, and the active snapshot sees whatever has been loaded.
 */
bool
mq_convert_old_state(MqTopic *topic, const MqLoadedRows *only_rows,
					 bool is_forced)
{
	static const MqItemKind used[] = {MQ_ITEM_QUEUE, MQ_ITEM_TAIL,
									  MQ_ITEM_QUEUED, MQ_ITEM_DELAYED,
									  MQ_ITEM_LEFT_OVER};
	Oid relation = topic->head.relation;
	Conversion *conversion = palloc0(offsetof(Conversion, queues) +
									 topic->head.queues * sizeof(Rows));

	conversion->topic = topic;
	conversion->visibility = (MqVisibility){.snapshot = GetActiveSnapshot(),
											.ignores_standbys = true};

	/* This spares a search of the queues for each of a dump's INSERTs. */
	visit(conversion, MQ_ITEM_END, note_last_id);
	if (only_rows &&
		memcmp(&only_rows->last_id, &conversion->last_id, UUID_LEN) != 0)
		return false;

	/* 1. */
	mq_wait_for_topic(topic);
	for (int q = 0; q < topic->head.queues; q++)
		conversion->queues[q] = (Rows){.first = MQ_NONE,
									   .end = mq_queue_next(topic, q)};
	visit(conversion, MQ_ITEM_QUEUE, find_rows);
	if (!is_forced &&
		!has_all_rows(conversion, only_rows && only_rows->is_by_insert))
		return false;

	/* 2. */
	conversion->restore = mq_restore_begin(topic, CurrentMemoryContext);
	visit(conversion, MQ_ITEM_LEFT_OVER, send_left_over);
	for (int q = 0; q < topic->head.queues; q++)
		rank_rows(conversion, q);
	mq_removals_finish();

	/* 3. */
	visit(conversion, MQ_ITEM_QUEUED, send_item);
	visit(conversion, MQ_ITEM_DELAYED, send_item);
	mq_restore_flush(conversion->restore);

	/* 4. */
	for (size_t i = 0; i < lengthof(used); i++)
		mq_staged_delete(relation, used[i]);
	mq_staged_mark(relation, MQ_ITEM_TOPIC);
	mq_staged_add_places(relation, conversion->restore);
	CommandCounterIncrement();
	return true;
}
