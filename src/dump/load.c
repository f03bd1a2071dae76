/*
 * load.c
 *	  Following what a session loads of a dump.
 *
 * The items of a topic come in order and in one session: in one COPY, or in
 * many INSERTs that each commit.  Its messages go straight into the store
 * (restore.c), and the rest is staged.  After a rollback the session no longer
 * knows where it was, and refuses the rest of that topic.
 *
 * A message that violates a constraint fails its statement, with the data of
 * every topic in it, since a dump need have no later one to report the error.
 * A left-over message is not checked: ADD CHECK did not see it either.
 *
 * Before a commit, each topic that it has loaded a part of is finished if it is
 * complete (finish.c).  One lock, held through the commit, makes the last of
 * several such transactions see the others.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "catalog/pg_namespace.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "backend/lock.h"
#include "backend/read/amount.h"
#include "backend/registry.h"
#include "backend/remove/removed.h"
#include "backend/send/key_queue.h"
#include "backend/send/send.h"
#include "compat.h"
#include "datum/args.h"
#include "dump/at_commit.h"
#include "dump/finish.h"
#include "dump/load.h"
#include "dump/notes.h"
#include "dump/repeats.h"
#include "dump/replaced.h"
#include "dump/restore_groups.h"
#include "dump/staged.h"
#include "schema/checks.h"
#include "schema/extension.h"
#include "schema/topics.h"
#include "settings.h"

/* What this transaction has loaded of a topic.  A savepoint leaves it alone. */
typedef struct Part
{
	Oid relation;
	MqLoadedRows rows;
	bool has_other_part;
	bool has_guessed; /* the encoding of its keys */
	bool
		takes_encoding; /* the topic has no keys of its own to keep in place */
	bool has_earlier_end;
	uint64 earlier_end; /* see repeats.c */
} Part;

/* The topic whose items are coming. */
typedef struct Stream
{
	bool is_open;
	NameData name;
	Oid relation;		/* InvalidOid if it is skipped */
	MqRestore *restore; /* in TopMemoryContext */
	int64 items;
	int64 checks;		/* the digest of the dumped topic's constraints */
	uint64 earlier_end; /* see repeats.c */

	/* Who last loaded an item in this transaction, and was allowed to. */
	SubTransactionId subtransaction;
	Oid user;
} Stream;

static struct
{
	Stream stream;

	/* These last for the transaction. */
	List *parts;
	MqRestore *rows; /* for the table whose rows came last */
} session;

static void before_commit(void);

static bool
is_empty(MqTopic *topic)
{
	for (int q = 0; q < topic->head.queues; q++)
		if (mq_queue_amount(topic, q).messages > 0)
			return false;
	return true;
}

static Part *
part_of(Oid relation)
{
	MemoryContext caller;
	Part *part;

	mq_at_commit(before_commit);
	for (int i = list_length(session.parts) - 1; i >= 0; i--)
		if (((Part *) list_nth(session.parts, i))->relation == relation)
			return list_nth(session.parts, i);
	caller = MemoryContextSwitchTo(TopTransactionContext);
	part = palloc0(sizeof(Part));
	part->relation = relation;
	session.parts = lappend(session.parts, part);
	MemoryContextSwitchTo(caller);
	return part;
}

/* Whether a topic may go over to hashing its keys as the dump's did. */
static bool
takes_encoding(MqTopic *topic)
{
	Part *part = part_of(topic->head.relation);

	part->takes_encoding = part->takes_encoding ||
						   mq_topic_is_restoring(topic) || is_empty(topic);
	return part->takes_encoding;
}

/*
 * For the older form, where each row may commit by itself.  Only the first
 * transaction can tell the topic's earlier messages and notes from the dump's.
 * The message may be NULL.
 */
static void
note_old_repeat(MqTopic *topic, const MqMessage *message)
{
	Part *part = part_of(topic->head.relation);

	if (!part->has_earlier_end && !mq_topic_is_restoring(topic))
	{
		part->earlier_end = mq_end_of_earlier_messages(topic);
		CommandCounterIncrement();
		mq_staged_delete(part->relation, MQ_STAGED_NOTE);
	}
	part->has_earlier_end = true;
	if (message)
		mq_note_repeat(topic, &part->earlier_end, message);
}

/* Note that a topic's group, or the end of its items, has been loaded. */
void
mq_load_other_part(Oid relation)
{
	part_of(relation)->has_other_part = true;
}

static bool
may_restore(Oid relation)
{
	return mq_owns_relation(relation, GetUserId());
}

static void
refuse_role(const char *name)
{
	ereport(ERROR, (errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
					errmsg("permission denied to restore topic \"%s\"", name),
					errhint("This needs its owner.")));
}

/* Who notes a skipped topic, or clears that, could have created it. */
void
mq_require_skipping(const char *name)
{
	if (mq_schema_aclcheck(get_namespace_oid(MQ_SCHEMA, false), GetUserId(),
						   ACL_CREATE) != ACLCHECK_OK)
		refuse_role(name);
}

/* The table that a dump names; or InvalidOid, and mq_restores says so. */
Oid
mq_find_or_skip(const char *name)
{
	Oid relation = get_relname_relid(name,
									 get_namespace_oid(MQ_SCHEMA, false));

	if (OidIsValid(relation) && !mq_script_spares(relation, name))
		return relation;
	mq_require_skipping(name);
	mq_note_skipped(name,
					OidIsValid(relation) ?
						"It is in use, and the restore is of other topics." :
						"The database has no topic of that name.");
	return InvalidOid;
}

static MqTopic *
open_topic(Oid relation)
{
	ResourceOwner caller;

	/* Before the lock, so that a stranger cannot queue for it. */
	if (mq_is_topic(relation) && !may_restore(relation))
		refuse_role(get_rel_name(relation));
	caller = mq_lock_for_transaction();
	if (mq_is_topic(relation))
		LockRelationOid(relation, RowExclusiveLock);
	CurrentResourceOwner = caller;
	if (!mq_is_topic(relation))
		ereport(ERROR,
				(errcode(ERRCODE_WRONG_OBJECT_TYPE),
				 errmsg("relation %s is not a topic",
						DatumGetCString(DirectFunctionCall1(regclassout,
															ObjectIdGetDatum(
																relation))))));
	mq_refuse_if_kept(relation);
	return mq_topic_for_writing(relation);
}

/*
 * A superuser may restore past mqstore.max_message_size, which may have been
 * higher where the message was sent.
 */
static void
check_body(const MqMessage *message)
{
	if (message->head.body_length > (uint32) mq_max_message_bytes &&
		(message->head.body_length > MQ_MAX_BODY_BYTES || !superuser()))
		mq_refuse_large_body(message->head.body_length, true);
}

/* Bytes that were in no known encoding have been converted from the dump's. */
static void
load_key_encoding(MqTopic *topic, const char *name)
{
	int encoding = pg_char_to_encoding(name);

	if (encoding < 0)
		mq_invalid_argument(errmsg("invalid encoding \"%.64s\"", name));
	if (encoding == PG_SQL_ASCII)
		encoding = pg_get_client_encoding();
	if (encoding == PG_SQL_ASCII || encoding == mq_key_encoding(topic))
		return;
	if (takes_encoding(topic))
		mq_restore_key_encoding(topic, encoding);
	else
		mq_note_restore(
			topic->head.relation, topic->head.name,
			"could not keep each key in one queue",
			"The dump is from another encoding, and the topic had messages already. A key that is not ASCII may now pick another queue than in the dump.");
}

/* What is done with an item in either form of dump, besides storing it. */
static void
heed_item(MqTopic *topic, const MqItem *item)
{
	Oid relation = topic->head.relation;

	if (item->queue >= topic->head.queues)
		mq_invalid_argument(
			errmsg("queue must be between 0 and %d", topic->head.queues - 1));
	if (item->message)
		check_body(item->message);
	if (item->key_encoding)
		load_key_encoding(topic, item->key_encoding);
	if (item->is_inexact)
		mq_note_inexact_dump(relation, topic->head.name, item);
	if (item->kind == MQ_ITEM_END)
		mq_load_other_part(relation);
}

static void
close_stream(void)
{
	if (session.stream.restore)
		mq_restore_free(session.stream.restore);
	session.stream = (Stream){0};
}

static void
refuse_open_stream(void)
{
	ereport(ERROR, (errcode(ERRCODE_DATA_EXCEPTION),
					errmsg("the dump of topic \"%s\" is cut short",
						   NameStr(session.stream.name))));
}

static void
open_stream(const MqItem *head)
{
	Stream *stream = &session.stream;
	Oid relation = mq_find_or_skip(head->topic);
	MqTopic *topic;

	/* One from an earlier transaction is left to mq_restores. */
	if (stream->subtransaction != InvalidSubTransactionId)
	{
		if (stream->is_open)
			refuse_open_stream();
		if (stream->restore)
			mq_restore_flush(stream->restore);
	}
	close_stream();
	*stream = (Stream){.is_open = true,
					   .checks = head->rank,
					   .subtransaction = GetCurrentSubTransactionId(),
					   .user = GetUserId()};
	namestrcpy(&stream->name, head->topic);
	if (!OidIsValid(relation))
		return;

	topic = open_topic(relation);
	if (head->number != topic->head.queues)
		mq_invalid_argument(
			errmsg("topic \"%s\" has %d queues, but %lld in the dump",
				   head->topic, topic->head.queues, (long long) head->number),
			errdetail("Its keys would not keep their order."));
	stream->relation = relation;
	(void) part_of(relation);
	stream->earlier_end = mq_end_of_earlier_messages(topic);
	stream->restore = mq_restore_begin(topic, TopMemoryContext);
	CommandCounterIncrement();
	mq_staged_clear(relation);
	(void) mq_staged_delete_notes(head->topic);
}

/* Check, lock and pin the stream's topic, once in each subtransaction. */
static void
resume_stream(void)
{
	Stream *stream = &session.stream;

	if (!stream->is_open)
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("a row of mq_dump.state belongs to no topic"),
			 errhint(
				 "Load all of a topic's rows in order and in one session. After an error, empty the topic and begin again.")));
	if (stream->subtransaction == GetCurrentSubTransactionId() &&
		stream->user == GetUserId())
		return;
	stream->subtransaction = GetCurrentSubTransactionId();
	stream->user = GetUserId();
	if (!stream->restore)
		return;
	stream->restore->topic = open_topic(stream->relation);
	if (stream->restore->topic->id != stream->restore->topic_id)
		refuse_open_stream();
	(void) part_of(stream->relation);
}

static void
load_streamed(const MqItem *item)
{
	Stream *stream = &session.stream;
	MqRestore *restore;

	if (item->kind == MQ_ITEM_TOPIC)
		open_stream(item);
	else
		resume_stream();

	/* First, since a constraint's function may do anything to the stream. */
	if (stream->restore && item->message && item->kind != MQ_ITEM_LEFT_OVER)
		mq_check_restored(stream->relation, item->message, stream->checks);
	if (item->kind == MQ_ITEM_END)
		mq_check_item_count(NameStr(stream->name), item, stream->items);
	stream->items++;

	if ((restore = stream->restore))
	{
		heed_item(restore->topic, item);
		if (item->message)
		{
			mq_note_repeat(restore->topic, &stream->earlier_end,
						   item->message);
			mq_restore_item(restore, item);
			mq_restore_flush_if_full(restore);
		}
		else
			mq_staged_add(stream->relation, stream->items, item);
		if (item->kind == MQ_ITEM_END)
		{
			mq_restore_flush(restore);
			mq_staged_add_places(stream->relation, restore);
		}
	}
	if (item->kind == MQ_ITEM_END)
		close_stream();
}

/* A row of mq_dump.state. */
void
mq_load_item(const MqItem *item)
{
	bool is_old = OidIsValid(item->relation);

	if (item->kind >= MQ_ITEM_NOTE ||
		(is_old ? item->kind == MQ_ITEM_TOPIC : item->kind <= MQ_ITEM_TAIL))
		mq_invalid_argument(errmsg("this kind of row cannot be loaded here"));
	if (is_old)
	{
		MqTopic *topic = open_topic(item->relation);

		note_old_repeat(topic, item->message);
		mq_stage_old_item(item);
		heed_item(topic, item);
	}
	else
		load_streamed(item);
}

/* For a statement that inserts constant rows, which name this topic. */
bool
mq_rows_are_restored(MqTopic *topic)
{
	if (!may_restore(topic->head.relation) || !mq_may_be_old_dump(topic) ||
		!mq_extension_is_updated())
		return false;
	mq_refuse_if_kept(topic->head.relation);
	(void) takes_encoding(topic);
	return true;
}

/* One of those rows. */
void
mq_load_row(MqTopic *topic, const MqMessage *message, bool is_by_insert)
{
	Part *part = part_of(topic->head.relation);
	int encoding = part->takes_encoding ?
					   mq_guess_key_encoding(topic, message) :
					   -1;

	if (encoding >= 0 &&
		topic->settings[MQ_SET_KEY_ENCODING].value == MQ_UNSET &&
		!part->has_guessed)
	{
		mq_restore_key_encoding(topic, encoding);
		part->has_guessed = true;
	}
	mq_check_restored(topic->head.relation, message, MQ_NO_CHECKS);
	if (session.rows && session.rows->topic != topic)
	{
		mq_restore_flush(session.rows);
		mq_restore_free(session.rows);
		session.rows = NULL;
	}
	if (!session.rows)
		session.rows = mq_restore_begin(topic, TopTransactionContext);
	check_body(message);
	note_old_repeat(topic, message);
	mq_restore_message(session.rows, message, 0);

	/* We hear of the end of a COPY, but not of an INSERT's. */
	if (is_by_insert)
		mq_restore_flush(session.rows);
	else
		mq_restore_flush_if_full(session.rows);
	part->rows = (MqLoadedRows){message->head.id, is_by_insert};
}

/* A COPY has all of a table's data, so it must not end within a topic. */
void
mq_load_after_copy(const CopyStmt *statement)
{
	ListCell *cell;

	if (session.rows)
		mq_restore_flush(session.rows);
	if (session.stream.is_open &&
		session.stream.subtransaction != InvalidSubTransactionId &&
		statement->is_from && statement->relation &&
		RangeVarGetRelid(statement->relation, NoLock, true) ==
			mq_dump_table(MQ_STATE_TABLE))
		refuse_open_stream();
	if (!mq_ends_dump_of_1_0(statement))
		return;
	foreach(cell, mq_store_topics(MyDatabaseId))
	{
		MqTopic *topic = lfirst(cell);

		if (mq_is_topic(topic->head.relation) &&
			may_restore(topic->head.relation))
			mq_restore_done(topic);
	}
}

/* Append what this transaction has loaded, so that it can be read. */
void
mq_load_flush(void)
{
	if (session.rows)
		mq_restore_flush(session.rows);
	if (session.stream.restore &&
		session.stream.subtransaction != InvalidSubTransactionId)
		mq_restore_flush(session.stream.restore);
}

static void
before_commit(void)
{
	Oid staged = mq_dump_table(MQ_STAGED_TABLE);
	MemoryContext context;
	MemoryContext caller;
	ListCell *cell;

	mq_load_flush();
	if (!OidIsValid(staged))
		return;
	LockDatabaseObject(RelationRelationId, staged, 0, ExclusiveLock);
	CommandCounterIncrement();
	PushActiveSnapshot(GetLatestSnapshot());
	context = AllocSetContextCreate(TopTransactionContext, "mqstore finishing",
									ALLOCSET_DEFAULT_SIZES);
	caller = MemoryContextSwitchTo(context);
	foreach(cell, session.parts)
	{
		const Part *part = lfirst(cell);

		mq_try_to_finish(part->relation,
						 part->has_other_part ? NULL : &part->rows);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	PopActiveSnapshot();
}

static void
on_transaction(XactEvent event, void *argument)
{
	(void) argument;
	if (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE)
	{
		if (session.parts != NIL && event == XACT_EVENT_PRE_PREPARE)
			ereport(
				ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg(
					 "cannot PREPARE a transaction that restores a topic")));
		mq_load_flush();
		return;
	}
	mq_group_restore_settle(event == XACT_EVENT_COMMIT);
	if (event == XACT_EVENT_ABORT &&
		session.stream.subtransaction != InvalidSubTransactionId)
		close_stream();
	session.stream.subtransaction = InvalidSubTransactionId;
	session.parts = NIL;
	session.rows = NULL;
}

/* The stream is kept until the commit, for what earlier statements added. */
static void
on_subtransaction(SubXactEvent event, SubTransactionId id,
				  SubTransactionId parent, void *argument)
{
	(void) parent;
	(void) argument;
	if (event == SUBXACT_EVENT_ABORT_SUB &&
		session.stream.subtransaction >= id)
		session.stream.is_open = false;
}

/* Call after mq_commit_install(): the last callback to be added runs first. */
void
mq_load_install(void)
{
	RegisterXactCallback(on_transaction, NULL);
	RegisterSubXactCallback(on_subtransaction, NULL);
}
