/*
 * serializable.c
 *	  Telling the server what SERIALIZABLE transactions read and write.
 *
 * A scan takes a predicate lock on the topic's table.  A lookup takes one on
 * a "page", whose number is the hash of its key or id.  Pulls take none.
 *
 * A reader locks first, and then reports the sender of each message that its
 * snapshot hides.  A sender appends first, and then looks for locks.  So at
 * least one of them notices the other.
 *
 * A delayed message joins its queue in no transaction, and takes no part.
 */
#include "postgres.h"

#include "access/xact.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "storage/predicate.h"
#include "utils/rel.h"

#include "backend/serializable.h"
#include "log/request.h"
#include "store/files/readers.h"

/* Those of a message, or of a lookup.  A scan has none. */
typedef struct Pages
{
	int count;
	BlockNumber numbers[MQ_MAX_EXTRA_KEYS + 2];
} Pages;

static void
add_page(Pages *pages, const void *key, size_t length)
{
	/* Short of InvalidBlockNumber. */
	if (pages->count < (int) lengthof(pages->numbers))
		pages->numbers[pages->count++] = hash_bytes(key, length) >> 1;
}

static void
find_pages(const MqMessage *message, Pages *pages)
{
	pages->count = 0;
	add_page(pages, &message->head.id, UUID_LEN);
	if (message->key)
		add_page(pages, message->key, message->head.key_length);
	mq_foreach_extra_key(key, message)
		add_page(pages, key, strlen(key));
}

static bool
is_covered(const MqMessage *message, const Pages *read)
{
	Pages written;

	find_pages(message, &written);
	for (int r = 0; r < read->count; r++)
		for (int w = 0; w < written.count; w++)
			if (read->numbers[r] == written.numbers[w])
				return true;
	return read->count == 0;
}

/* NULL if its reads need no watching, as with a snapshot known to be safe. */
static Relation
open_if_watched(Oid relation, Snapshot snapshot)
{
	Relation table = IsolationIsSerializable() ?
						 RelationIdGetRelation(relation) :
						 NULL;

	if (!table || CheckForSerializableConflictOutNeeded(table, snapshot))
		return table;
	RelationClose(table);
	return NULL;
}

/* No order of the transactions would explain what this one sees. */
static void
refuse_incomplete_read(Relation table)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
		 errmsg("could not serialize access to topic \"%s\"",
				RelationGetRelationName(table)),
		 errdetail(
			 "A message that the snapshot includes cannot be read until another commit has finished."),
		 errhint("The transaction might succeed if retried.")));
}

/* The sends of prepared transactions are in no queue that a read visits. */
static void
check_prepared(Relation table, MqTopic *topic, Snapshot snapshot,
			   const Pages *read)
{
	MqVisibility visibility = {.snapshot = snapshot};
	int64 offset;
	int64 left;

	mq_wait_for_topic(topic);
	offset = mq_queue_next(topic, MQ_PREPARED_QUEUE);
	pg_read_barrier();
	left = mq_queue(topic, MQ_PREPARED_QUEUE)->messages;
	while (left > 0 && --offset >= mq_queue_min(topic, MQ_PREPARED_QUEUE))
	{
		MqMessage message;
		MqDamage ignored;
		MqXactStatus status;
		bool found;
		bool is_relevant;

		CHECK_FOR_INTERRUPTS();
		mq_begin_reading();
		found = mq_read_queued(topic, MQ_PREPARED_QUEUE, offset, &message,
							   &ignored) == MQ_FOUND;
		is_relevant = found && is_covered(&message, read);
		mq_end_reading();
		left -= found;
		if (!is_relevant)
			continue;
		status = mq_xact_status(&visibility, message.xid);
		if (status == MQ_RUNNING)
			CheckForSerializableConflictOut(table, (TransactionId) message.xid,
											snapshot);
		else if (status == MQ_COMMITTED)
			refuse_incomplete_read(table);
	}
}

/* The topic is NULL if the store had not heard of it. */
static void
will_read(Oid relation, MqTopic *topic, Snapshot snapshot, const Pages *read)
{
	Relation table = open_if_watched(relation, snapshot);

	if (!table)
		return;
	if (read->count == 0)
		PredicateLockRelation(table, snapshot);
	for (int i = 0; i < read->count; i++)
		PredicateLockPage(table, read->numbers[i], snapshot);
	if (topic)
		check_prepared(table, topic, snapshot, read);
	else if (mq_topic_pin(MyDatabaseId, relation))
		refuse_incomplete_read(table);
	RelationClose(table);
}

/* Call before looking at any queue. */
void
mq_serializable_will_scan(Oid relation, MqTopic *topic, Snapshot snapshot)
{
	if (IsolationIsSerializable())
		will_read(relation, topic, snapshot, &(Pages){0});
}

/* Call before the search begins. */
void
mq_serializable_will_look_up(Oid relation, MqTopic *topic, Snapshot snapshot,
							 const MqSought *sought)
{
	Pages pages;

	if (!IsolationIsSerializable())
		return;
	pages.count = 0;
	add_page(&pages, sought->key, sought->length);
	if (sought->kind == MQ_BY_ANY_KEY && sought->has_id)
		add_page(&pages, &sought->id, UUID_LEN);
	will_read(relation, topic, snapshot, &pages);
}

/* For a sender or remover whose change a read would show, but for its snapshot. */
void
mq_serializable_missed(MqTopic *topic, Snapshot snapshot, uint64 xid)
{
	Relation table = open_if_watched(topic->head.relation, snapshot);

	if (!table)
		return;
	CheckForSerializableConflictOut(table, (TransactionId) xid, snapshot);
	RelationClose(table);
}

/* For a message that the snapshot sees, but that lies beyond the end of a page. */
void
mq_serializable_withheld(MqTopic *topic, Snapshot snapshot,
						 const MqMessage *message)
{
	/* What the worker appended is as new as its place in the queue. */
	Relation table = message->is_settled ?
						 NULL :
						 open_if_watched(topic->head.relation, snapshot);

	if (table)
		refuse_incomplete_read(table);
}

/* Whether the functions here will do anything for a read. */
bool
mq_serializable_watches(const MqTopic *topic, Snapshot snapshot)
{
	Relation table = open_if_watched(topic->head.relation, snapshot);

	if (!table)
		return false;
	RelationClose(table);
	return true;
}

/* Call once any reader that starts would meet the change. */
void
mq_serializable_wrote(MqTopic *topic, const MqMessage *message)
{
	Relation table = IsolationIsSerializable() &&
							 topic->head.database == MyDatabaseId ?
						 RelationIdGetRelation(topic->head.relation) :
						 NULL;
	Pages pages;

	/* This transaction may have dropped it, too. */
	if (!table)
		return;
	find_pages(message, &pages);
	for (int i = 0; i < pages.count; i++)
		CheckForSerializableConflictIn(table, NULL, pages.numbers[i]);
	RelationClose(table);
}
