/*
 * finish.c
 *	  Finishing a topic's restore, once all its parts are in.
 *
 * A topic's groups are rows of mq_group_settings, which may load before or
 * after its messages, or at the same time.  So what the dump says of the groups
 * waits in mq_dump.staged, and each transaction that loads a part looks, just
 * before it commits, whether the topic is complete.  If so it moves the groups
 * and deletes the staged items, all in that commit, so this happens once.
 */
#include "postgres.h"

#include "access/xact.h"
#include "storage/lmgr.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "dump/finish.h"
#include "dump/restore_groups.h"
#include "dump/notes.h"
#include "dump/staged.h"
#include "schema/topics.h"

typedef struct Finishing
{
	Oid relation;
	MqRestore *restore;
	MqGroupRestore *groups;
} Finishing;

static bool
visit(Finishing *finishing, MqItemKind kind, MqItemVisitor visitor)
{
	return mq_staged_visit(finishing->relation,
						   mq_topic_queues(finishing->relation), kind, visitor,
						   finishing);
}

static bool
group_is_here(const MqItem *item, void *argument)
{
	return mq_group_rows(((Finishing *) argument)->relation, item->group) !=
		   NIL;
}

static bool
has_groups(Oid relation)
{
	return visit(&(Finishing){.relation = relation}, MQ_ITEM_GROUP,
				 group_is_here);
}

/* For mq_restores, of a topic whose restore has not finished. */
const char *
mq_awaited_part(Oid relation)
{
	if (!mq_staged_has(relation, MQ_ITEM_END))
		return mq_staged_has(relation, MQ_ITEM_TOPIC) ? "messages" : "state";
	return has_groups(relation) ? "messages" : "groups";
}

/* Have this transaction's commit wait for nothing more. */
void
mq_force_finish(Oid relation, bool discards)
{
	CommandCounterIncrement();
	for (int kind = 0; discards && kind < MQ_ITEM_END; kind++)
		mq_staged_delete(relation, kind);
	mq_staged_delete(relation, MQ_STAGED_FORCE);
	mq_staged_mark(relation, MQ_STAGED_FORCE);
}

static bool
recall_place(const MqItem *item, void *argument)
{
	mq_restore_recall(((Finishing *) argument)->restore, item);
	return true;
}

static bool
add_group(const MqItem *item, void *argument)
{
	Finishing *finishing = argument;
	MemoryContext caller = MemoryContextSwitchTo(
		GetMemoryChunkContext(finishing->groups));
	List *rows = mq_group_rows(finishing->relation, item->group);

	MemoryContextSwitchTo(caller);
	if (rows != NIL &&
		!mq_group_restore_add(finishing->groups, linitial(rows)))
		mq_note_restore(
			finishing->relation, finishing->restore->topic->head.name,
			psprintf("could not restore the place of group \"%s\"",
					 item->group),
			"It was in use already. It goes on from where it is, and the dump's retries and dead letters are ordinary messages to it.");
	return true;
}

static bool
move_group(const MqItem *item, void *argument)
{
	mq_group_restore_item(((Finishing *) argument)->groups, item);
	return true;
}

static void
restore_groups(MqTopic *topic)
{
	Finishing finishing = {.relation = topic->head.relation};

	/* One lock keeps out the members of all groups, and senders. */
	LockRelationOid(finishing.relation, ExclusiveLock);
	PushActiveSnapshot(GetLatestSnapshot());
	finishing.restore = mq_restore_begin(topic, CurrentMemoryContext);
	(void) visit(&finishing, MQ_ITEM_STRETCH, recall_place);
	(void) visit(&finishing, MQ_ITEM_LEFT_OVER_AT, recall_place);

	finishing.groups = mq_group_restore_begin(finishing.restore,
											  GetActiveSnapshot());
	(void) visit(&finishing, MQ_ITEM_GROUP, add_group);
	for (int kind = MQ_ITEM_BOOKMARK; kind <= MQ_ITEM_DEAD; kind++)
		(void) visit(&finishing, kind, move_group);
	mq_group_restore_end(finishing.groups);
	PopActiveSnapshot();
}

/*
 * For the moment before the commit, with a snapshot that sees whatever has been
 * loaded.  For "only_rows", see mq_convert_old_state().
 */
void
mq_try_to_finish(Oid relation, const MqLoadedRows *only_rows)
{
	MqTopic *topic;
	bool is_forced;

	if (!mq_staged_has(relation, MQ_STAGED_ANY))
		return;
	LockRelationOid(relation, RowExclusiveLock);
	if (!mq_is_topic(relation))
		return;
	topic = mq_topic_for_writing(relation);
	is_forced = mq_staged_has(relation, MQ_STAGED_FORCE);

	if (mq_staged_has(relation, MQ_ITEM_END))
	{
		if (!mq_staged_has(relation, MQ_ITEM_TOPIC) &&
			!mq_convert_old_state(topic, only_rows, is_forced))
			return;
		if (!is_forced && !has_groups(relation))
			return;
		if (mq_staged_has(relation, MQ_ITEM_BOOKMARK) ||
			mq_staged_has(relation, MQ_ITEM_LEFT_OVER_AT))
			restore_groups(topic);
	}
	else if (!is_forced)
		return;

	/* Whoever asked for this has the warnings, and wants the row gone. */
	CommandCounterIncrement();
	if (is_forced)
		mq_staged_delete(relation, MQ_STAGED_NOTE);
	mq_staged_delete(relation, MQ_STAGED_ANY);
	mq_restore_done(topic);
}
