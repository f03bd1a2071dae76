/*
 * orphans.c
 *	  Removing from the store what has left the catalog unnoticed.
 *
 * A topic's removal cannot be rolled back, so it needs proof: the catalog's
 * row is gone, and by a transaction that has committed.  That a table no
 * longer looks like a topic proves nothing.  A group goes with our commit, as
 * it would have with the statement that removed its row.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_foreign_table.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/fmgroids.h"
#include "utils/inval.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "backend/consume/group.h"
#include "backend/lock.h"
#include "backend/registry.h"
#include "schema/orphans.h"
#include "schema/topics.h"

/*
 * Whether this transaction has dropped the table, and so may still roll that
 * back.  Holding its lock is no test: a cursor that fails releases the locks
 * that it took.
 */
static bool
have_dropped(Oid relation)
{
	Relation catalog = table_open(ForeignTableRelationId, AccessShareLock);
	bool found = false;
	SysScanDesc scan;
	ScanKeyData key;
	HeapTuple tuple;

	ScanKeyInit(&key, Anum_pg_foreign_table_ftrelid, BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(relation));
	scan = systable_beginscan(catalog, ForeignTableRelidIndexId, true,
							  SnapshotAny, 1, &key);
	while (!found && (tuple = systable_getnext(scan)) != NULL)
		found = TransactionIdIsCurrentTransactionId(
			HeapTupleHeaderGetUpdateXid(tuple->t_data));
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return found;
}

static bool
is_orphan(const MqTopic *topic)
{
	/*
	 * Until its creator is known to have committed, we may not see its table.
	 */
	if (TransactionIdIsValid(topic->head.creator))
		return false;
	AcceptInvalidationMessages();
	InvalidateCatalogSnapshot();
	if (topic->head.database != MyDatabaseId)
		return !SearchSysCacheExists1(DATABASEOID,
									  ObjectIdGetDatum(topic->head.database));
	return !SearchSysCacheExists1(FOREIGNTABLEREL,
								  ObjectIdGetDatum(topic->head.relation)) &&
		   !have_dropped(topic->head.relation);
}

static void
add_if_group(const MqSubscriber *subscriber, void *argument)
{
	List **groups = argument;
	MqSubscriberImage *copy;

	if (!subscriber->exists || subscriber->durable.consumer[0] != '\0')
		return;
	copy = palloc(sizeof(MqSubscriberImage));
	*copy = subscriber->durable;
	*groups = lappend(*groups, copy);
}

static bool
has_id(List *rows, uint64 id)
{
	ListCell *cell;

	foreach(cell, rows)
		if (((const MqGroupRow *) lfirst(cell))->group.id == id)
			return true;
	return false;
}

/*
 * Whether no row has the group's id.  Its name is only the quick way to look.
 */
static bool
is_orphan_group(Oid relation, const MqSubscriberImage *group)
{
	return !has_id(mq_group_rows(relation, group->group_name), group->group) &&
		   !has_id(mq_group_rows(relation, NULL), group->group) &&
		   mq_is_topic(relation) && OidIsValid(mq_group_table());
}

/*
 * Version 1.0 left groups behind at a TRUNCATE, or with its trigger disabled.
 */
static void
sweep_groups(MqTopic *topic)
{
	Oid relation = topic->head.relation;
	List *groups = NIL;
	ListCell *cell;

	mq_subscribers_visit_all(&topic->subscribers, add_if_group, &groups);
	foreach(cell, groups)
	{
		const MqSubscriberImage *group = lfirst(cell);

		CHECK_FOR_INTERRUPTS();
		if (!is_orphan_group(relation, group))
			continue;

		/* Somebody may be putting the row back. */
		LockRelationOid(relation, RowShareLock);
		mq_lock_group(relation, group->group_name, MQ_OWN_GROUP);
		LockRelationOid(mq_group_table(), ShareLock);
		if (is_orphan_group(relation, group))
			mq_group_drop(topic, group->group);
	}
}

/* The topics of databases that are gone, and what is gone from this one. */
void
mq_sweep_orphans(void)
{
	List *orphans = NIL;
	ListCell *cell;

	foreach(cell, mq_store_topics(InvalidOid))
	{
		MqTopic *topic = lfirst(cell);

		CHECK_FOR_INTERRUPTS();
		if (is_orphan(topic))
			orphans = lappend(orphans, topic);
		else if (topic->head.database == MyDatabaseId && !XactReadOnly)
			sweep_groups(topic);
	}
	mq_forget_now(orphans);
}
