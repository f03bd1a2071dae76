/*
 * dump.c
 *	  Dumping topics as one stream of items.
 *
 * 1. Work out where all groups stood at the snapshot (past.c, history.c).  This
 *	  comes first, while the commitlog most likely still tells, and it reads
 *	  the commitlog once for all topics.
 * 2. For each topic, dump its messages (dump_messages.c), and then its groups
 *	  by the ranks that this gave (dump_groups.c).
 *
 * A dump is exact or fails, as a query on a standby does whose rows have gone.
 *
 * The caller asks for one step after the other, so nothing piles up.  No lock
 * but the topics' is held between steps.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "backend/read/cursor.h"
#include "backend/send/key_queue.h"
#include "dump/dump.h"
#include "dump/dump_groups.h"
#include "dump/dump_messages.h"
#include "dump/keep.h"
#include "fault.h"

/* The topic that is being dumped. */
typedef struct Progress
{
	const MqDumpTopic *topic; /* NULL between two */
	MqPast *past;
	MqQueueRanks *ranks;
	MqMessageDump *messages; /* NULL once they are out */
	int groups_done;
	size_t pending_done;
	int64 items;
} Progress;

struct MqDump
{
	MqItemSink out;
	MqItemSink counting; /* leads to that */
	TimestampTz now;
	List *topics;
	List *pasts; /* in their order, but for those that were dropped */
	MqHistory *history;
	int topics_begun;
	int pasts_begun;
	Progress current;
	MemoryContext topic_context;
	MemoryContext step_context;
};

static void
refuse_inexact(const MqDump *dump, const char *detail)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
		 errmsg("could not dump topic \"%s\" as of the snapshot",
				NameStr(dump->current.topic->name)),
		 errdetail_internal("%s", detail),
		 errhint(
			 "Dump again. The store keeps most for a dump on the primary by a member of pg_read_all_data, while there is space.")));
}

static void
count_item(const MqItem *item, void *argument)
{
	MqDump *dump = argument;
	const MqDumpTopic *topic = dump->current.topic;
	MqItem numbered = *item;

	if (item->is_inexact)
		refuse_inexact(
			dump,
			item->group ?
				psprintf(
					"Group \"%s\" has moved since, and its messages or the record of its place have gone.",
					item->group) :
				"It has changed since, and messages or the records of those changes have gone.");
	dump->current.items++;
	if (topic->scanned)
	{
		numbered.relation = topic->store->head.relation;
		numbered.line = dump->current.items;
	}
	mq_put_item(&dump->out, &numbered);
}

/* Each topic is an MqDumpTopic.  The snapshot must last as long as the dump. */
MqDump *
mq_dump_begin(List *topics, Snapshot snapshot, MqItemSink sink)
{
	MqDump *dump = palloc(sizeof(MqDump));
	MqCoverage coverage;
	ListCell *cell;

	mq_coverage_read(&coverage);
	*dump = (MqDump){.out = sink,
					 .counting = {count_item, dump},
					 .now = GetCurrentTimestamp(),
					 .topics = topics};
	dump->topic_context = AllocSetContextCreate(CurrentMemoryContext,
												"mqstore dump",
												ALLOCSET_DEFAULT_SIZES);
	dump->step_context = AllocSetContextCreate(CurrentMemoryContext,
											   "mqstore dump step",
											   ALLOCSET_DEFAULT_SIZES);
	foreach(cell, topics)
	{
		const MqDumpTopic *topic = lfirst(cell);

		if (!topic->store)
			continue;
		mq_keep_for_dump(topic->store);
		mq_meet_loss(topic->store, false);
		dump->pasts = lappend(dump->pasts,
							  mq_past_begin(topic->store, topic->scanned,
											topic->groups));
	}
	MQ_FAULT("dump_copied");
	dump->history = mq_go_back_to(snapshot, dump->pasts, &coverage);
	return dump;
}

static const char *
key_encoding_of(const MqDumpTopic *topic)
{
	return pg_encoding_to_char(mq_key_encoding(topic->store));
}

static void
put_head(MqDump *dump, const MqDumpTopic *topic)
{
	MqItem item = mq_new_item(MQ_ITEM_TOPIC, MQ_NONE);

	item.topic = NameStr(topic->name);
	item.number = topic->queues;
	item.rank = topic->checks;
	item.key_encoding = key_encoding_of(topic);
	mq_put_item(&dump->counting, &item);
}

/* In place of the messages, what a restore needs to find them again. */
static void
put_scanned_queues(MqDump *dump, const MqDumpTopic *topic)
{
	for (int q = 0; q < topic->queues; q++)
	{
		const MqScannedQueue *queue = &topic->scanned->queues[q];
		MqItem item = mq_new_item(MQ_ITEM_QUEUE, q);

		item.rank = queue->count;
		item.number = queue->digest;
		item.id = queue->last_id;
		if (queue->count > 0)
			mq_put_item(&dump->counting, &item);
	}
}

static void
begin_topic(MqDump *dump, const MqDumpTopic *topic)
{
	Progress *current = &dump->current;

	*current = (Progress){.topic = topic};
	if (!topic->store)
		refuse_inexact(dump, "It has been dropped since.");
	if (topic->scanned)
		put_scanned_queues(dump, topic);
	else
		put_head(dump, topic);
	current->past = list_nth(dump->pasts, dump->pasts_begun++);
	if (current->past->is_unknown)
		refuse_inexact(
			dump, "The commitlog no longer tells what has changed since.");
	current->ranks = mq_ranks_begin(current->past);
	current->messages = mq_message_dump_begin(dump->history, current->past,
											  current->ranks, &dump->counting);
}

static void
end_topic(MqDump *dump)
{
	const MqDumpTopic *topic = dump->current.topic;
	const MqPast *past = dump->current.past;
	MqItem item = mq_new_item(MQ_ITEM_END, MQ_NONE);

	item.number = dump->current.items;
	item.is_inexact = past->lacks_records;
	if (topic->scanned)
	{
		item.id = topic->scanned->last_id;
		item.key_encoding = key_encoding_of(topic);
	}
	mq_put_item(&dump->counting, &item);
	mq_stop_keeping(topic->store);
	dump->current.topic = NULL;
	MemoryContextReset(dump->topic_context);
}

/* A group, a pending message, or the topic's end. */
static void
step_after_messages(MqDump *dump)
{
	Progress *current = &dump->current;
	MqPast *past = current->past;

	MemoryContextSwitchTo(dump->step_context);
	if (current->groups_done < list_length(past->groups))
		mq_dump_group(past, current->ranks,
					  list_nth(past->groups, current->groups_done++),
					  &dump->counting);
	else if (current->pending_done < past->pending_count)
		mq_dump_pending(past, current->ranks,
						&past->pending[current->pending_done++], dump->now,
						&dump->counting);
	else
		end_topic(dump);
	MemoryContextReset(dump->step_context);
}

/* Gives the sink a few items, or none.  False once it has had them all. */
bool
mq_dump_step(MqDump *dump)
{
	Progress *current = &dump->current;
	MemoryContext caller;

	CHECK_FOR_INTERRUPTS();
	if (!current->topic && dump->topics_begun == list_length(dump->topics))
		return false;
	caller = MemoryContextSwitchTo(dump->topic_context);
	if (!current->topic)
		begin_topic(dump, list_nth(dump->topics, dump->topics_begun++));
	else if (!current->messages)
		step_after_messages(dump);
	else if (!mq_message_dump_step(current->messages))
	{
		current->messages = NULL;
		mq_find_still(dump->history, current->past);
	}
	MemoryContextSwitchTo(caller);
	return true;
}
