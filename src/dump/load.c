/*
 * load.c
 *	  Following a restore, and finishing each topic once all its parts are in.
 *
 * A topic comes in three parts: its messages, its rows of mq_group_settings,
 * and its state, which waits in mq_dump.staged.  They load in any order, each
 * in one transaction or in many.  So every transaction that loads some looks,
 * just before it commits, at what is there by then:
 *
 * - with messages and state, it sends the delayed messages;
 * - with the groups too, it moves them, and lets the topic's settings apply.
 *
 * One lock, held through the commit, makes the last of them see the others.
 * Each step deletes the items that it has used, and so happens once.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/acl.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "backend/registry.h"
#include "compat.h"
#include "dump/load.h"
#include "dump/restore.h"
#include "dump/staged.h"
#include "schema/topics.h"

#define GROUP_COLUMNS_OF_1_0 12

/* What this transaction has loaded of a topic.  A savepoint leaves it alone. */
struct MqLoading
{
	Oid relation;
	MqTopic *topic; /* if it has loaded messages */
	pg_uuid_t last_id;
	bool has_other_part;
};

typedef struct Finishing
{
	Oid relation;
	int queues;
	MqRestore *restore;
	bool is_forced;
	List *groups; /* an MqGroup for each of the dump's that is here */
} Finishing;

/* Of MqLoading, in TopTransactionContext. */
static List *loadings;

static MqLoading *
loading_of(Oid relation)
{
	MemoryContext caller;
	MqLoading *loading;

	for (int i = list_length(loadings) - 1; i >= 0; i--)
		if (((MqLoading *) list_nth(loadings, i))->relation == relation)
			return list_nth(loadings, i);
	caller = MemoryContextSwitchTo(TopTransactionContext);
	loading = palloc0(sizeof(MqLoading));
	loading->relation = relation;
	loadings = lappend(loadings, loading);
	MemoryContextSwitchTo(caller);
	return loading;
}

/* Its owner, or a role that may load both its messages and its groups. */
bool
mq_may_restore(Oid relation)
{
	return mq_owns_relation(relation, GetUserId()) ||
		   (pg_class_aclcheck(relation, GetUserId(), ACL_INSERT) ==
				ACLCHECK_OK &&
			pg_class_aclcheck(mq_group_table(), GetUserId(), ACL_INSERT) ==
				ACLCHECK_OK);
}

/*
 * For a statement that inserts rows which were read from a topic of this name.
 * NULL if that is no restore.  Every dump turns check_function_bodies off.
 */
MqLoading *
mq_load_begin_messages(MqTopic *topic)
{
	Oid relation = topic->head.relation;
	MqLoading *loading;

	if (!OidIsValid(mq_dump_table(MQ_STAGED_TABLE)) ||
		!mq_may_restore(relation) ||
		(check_function_bodies && !mq_topic_is_restoring(topic) &&
		 mq_staged_count(relation, MQ_STAGED_ANY, 1) == 0))
		return NULL;
	loading = loading_of(relation);
	loading->topic = topic;
	return loading;
}

/* Before it is sent. */
void
mq_load_message(MqLoading *loading, const pg_uuid_t *id)
{
	mq_keep_while_restoring(loading->topic);
	loading->last_id = *id;
}

/* One of its groups, or the end of its state. */
void
mq_load_other_part(Oid relation)
{
	loading_of(relation)->has_other_part = true;
}

/* The groups of a dump from version 1.0 are all that there is to wait for. */
void
mq_load_after_copy(const CopyStmt *statement)
{
	ListCell *cell;

	if (!statement->is_from || !statement->relation ||
		list_length(statement->attlist) != GROUP_COLUMNS_OF_1_0 ||
		strcmp(statement->relation->relname, "mq_group_settings") != 0 ||
		RangeVarGetRelid(statement->relation, NoLock, true) !=
			mq_group_table())
		return;
	foreach(cell, mq_store_topics(MyDatabaseId))
		mq_stop_restoring(lfirst(cell));
}

static bool
visit(Finishing *finishing, MqItemKind kind, MqItemVisitor visitor)
{
	return mq_staged_visit(finishing->relation, finishing->queues, kind,
						   visitor, finishing);
}

static bool
group_is_here(const MqItem *item, void *argument)
{
	return mq_group_rows(((Finishing *) argument)->relation, item->group) !=
		   NIL;
}

/* Whether all the groups that its staged state names have loaded. */
bool
mq_load_has_groups(Oid relation, int queues)
{
	return visit(&(Finishing){.relation = relation, .queues = queues},
				 MQ_ITEM_GROUP, group_is_here);
}

static bool
add_group(const MqItem *item, void *argument)
{
	Finishing *finishing = argument;
	MemoryContext caller = MemoryContextSwitchTo(
		GetMemoryChunkContext(finishing->restore));

	finishing->groups = list_concat(finishing->groups,
									mq_group_rows(finishing->relation,
												  item->group));
	MemoryContextSwitchTo(caller);
	return true;
}

static bool
find_queue(const MqItem *item, void *argument)
{
	const Finishing *finishing = argument;

	return mq_restore_find_queue(finishing->restore, item) ||
		   finishing->is_forced;
}

static bool
restore_item(const MqItem *item, void *argument)
{
	MqRestore *restore = ((Finishing *) argument)->restore;

	if (item->kind == MQ_ITEM_TAIL)
		(void) mq_restore_find_queue(restore, item);
	else if (item->kind == MQ_ITEM_HELD)
		mq_restore_send_held(restore, item);
	else if (item->message)
		mq_restore_send(restore, item);
	else
		mq_restore_move(restore, item);
	return true;
}

static void
restore_waiting(Finishing *finishing)
{
	for (int kind = MQ_ITEM_QUEUED; kind <= MQ_ITEM_DELAYED; kind++)
	{
		(void) visit(finishing, kind, restore_item);
		mq_staged_delete(finishing->relation, kind);
	}
	CommandCounterIncrement();
}

/* One lock keeps out the members of all groups, and senders. */
static void
restore_groups(Finishing *finishing)
{
	if (mq_staged_count(finishing->relation, MQ_ITEM_BOOKMARK, 1) == 0)
		return;
	LockRelationOid(finishing->relation, ExclusiveLock);
	PushActiveSnapshot(GetLatestSnapshot());
	(void) visit(finishing, MQ_ITEM_TAIL, restore_item);
	(void) visit(finishing, MQ_ITEM_GROUP, add_group);
	mq_restore_begin_groups(finishing->restore, finishing->groups);
	(void) visit(finishing, MQ_ITEM_HELD, restore_item);
	mq_restore_place_held(finishing->restore);
	for (int kind = MQ_ITEM_BOOKMARK; kind <= MQ_ITEM_DEAD; kind++)
		(void) visit(finishing, kind, restore_item);
	mq_restore_end_groups(finishing->restore);
	PopActiveSnapshot();
}

/* False if something is still missing. */
static bool
use_state(Finishing *finishing, MqTopic *topic)
{
	finishing->restore = mq_restore_begin(topic);
	if (!visit(finishing, MQ_ITEM_QUEUE, find_queue))
		return false;
	restore_waiting(finishing);
	if (!finishing->is_forced &&
		!mq_load_has_groups(finishing->relation, finishing->queues))
		return false;
	restore_groups(finishing);
	return true;
}

/* Spares a look at the queues for each of a dump's INSERT statements. */
static bool
may_be_early(const MqItem *end, void *argument)
{
	const MqLoading *loading = argument;

	return !loading->has_other_part &&
		   memcmp(&loading->last_id, &end->id, UUID_LEN) != 0;
}

static void
try_to_finish(MqLoading *loading)
{
	Finishing finishing = {.relation = loading->relation};
	MqTopic *topic;
	bool has_state;

	if (mq_staged_count(loading->relation, MQ_STAGED_ANY, 1) == 0)
		return;
	LockRelationOid(loading->relation, RowExclusiveLock);
	if (!mq_is_topic(loading->relation))
		return;
	topic = mq_topic_for_writing(loading->relation);
	finishing.queues = topic->head.queues;
	finishing.is_forced = mq_staged_count(loading->relation, MQ_STAGED_FORCE,
										  1) > 0;
	has_state = !mq_staged_visit(loading->relation, finishing.queues,
								 MQ_ITEM_END, may_be_early, loading);
	if (has_state ? !use_state(&finishing, topic) : !finishing.is_forced)
		return;
	mq_staged_delete(loading->relation, MQ_STAGED_ANY);
	mq_stop_restoring(topic);
}

static void
before_commit(void)
{
	Oid staged = mq_dump_table(MQ_STAGED_TABLE);
	MemoryContext context;
	MemoryContext caller;
	ListCell *cell;

	if (!OidIsValid(staged))
		return;
	LockDatabaseObject(RelationRelationId, staged, 0, ExclusiveLock);
	CommandCounterIncrement();
	PushActiveSnapshot(GetLatestSnapshot());
	context = AllocSetContextCreate(TopTransactionContext, "mqstore restore",
									ALLOCSET_DEFAULT_SIZES);
	caller = MemoryContextSwitchTo(context);
	foreach(cell, loadings)
	{
		try_to_finish(lfirst(cell));
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	PopActiveSnapshot();
}

static void
on_transaction(XactEvent event, void *argument)
{
	(void) argument;
	if (loadings == NIL)
		return;
	if (event == XACT_EVENT_PRE_PREPARE)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg(
					 "cannot PREPARE a transaction that restores a topic")));
	if (event == XACT_EVENT_PRE_COMMIT)
		before_commit();
	loadings = NIL;
}

/* Call after mq_commit_install(): the last callback to be added runs first. */
void
mq_load_install(void)
{
	RegisterXactCallback(on_transaction, NULL);
}
