/*
 * orphans.c
 *	  Removing from the store what has left the catalog unnoticed.
 *
 * This cannot be rolled back, so it needs proof: the catalog's row is gone,
 * and by a transaction that has committed.  That a table no longer looks like
 * a topic proves nothing.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/lock.h"
#include "utils/inval.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "api/orphans.h"
#include "backend/registry.h"
#include "compat.h"

static bool
have_locked(Oid relation, LOCKMODE mode)
{
	LOCKTAG tag;

	SET_LOCKTAG_RELATION(tag, MyDatabaseId, relation);
	return mq_lock_is_mine(&tag, mode);
}

static bool
is_orphan(const MqTopic *topic)
{
	/* Once the creator is known to have committed, we can see its work. */
	if (TransactionIdIsValid(topic->head.creator))
		return false;
	AcceptInvalidationMessages();
	InvalidateCatalogSnapshot();
	if (topic->head.database != MyDatabaseId)
		return !SearchSysCacheExists1(DATABASEOID,
									  ObjectIdGetDatum(topic->head.database));

	/* Had this transaction dropped it, it would still have the lock. */
	return !SearchSysCacheExists1(FOREIGNTABLEREL,
								  ObjectIdGetDatum(topic->head.relation)) &&
		   !have_locked(topic->head.relation, AccessExclusiveLock);
}

/* Drop the topics of databases that are gone, and those gone from this one. */
void
mq_sweep_orphans(void)
{
	List *orphans = NIL;
	ListCell *cell;

	foreach(cell, mq_store_topics(InvalidOid))
	{
		CHECK_FOR_INTERRUPTS();
		if (is_orphan(lfirst(cell)))
			orphans = lappend(orphans, lfirst(cell));
	}
	mq_forget_now(orphans);
}
