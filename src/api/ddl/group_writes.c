/*
 * group_writes.c
 *	  Following the statements that write to mq_group_settings directly.
 *
 * A restore fills the table with COPY, and a test cleaner empties it with
 * DELETE or TRUNCATE.  The store must hear of each, for retention's sake.
 */
#include "postgres.h"

#include "access/xact.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/acl.h"
#include "utils/inval.h"
#include "utils/rel.h"

#include "api/ddl/group_writes.h"
#include "backend/lock.h"
#include "dump/load.h"
#include "log/request.h"
#include "schema/group_options.h"
#include "schema/handler_function.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_group_settings_changed);

/* False if the row's table is no topic. */
static bool
lock_group(const MqGroupRow *row, LOCKMODE mode)
{
	LockRelationOid(row->topic, RowShareLock);
	if (!mq_is_topic(row->topic))
		return false;
	if (mode != NoLock)
		mq_lock_group(row->topic, row->group.name, mode);
	CacheInvalidateRelcacheByRelid(row->topic);
	return true;
}

static void
row_stored(const MqGroupRow *row, LOCKMODE mode)
{
	mq_check_group_options(row);
	if (!lock_group(row, mode))
		return;
	if (row->group.has_handler)
		mq_require_acting_as_owner(row);
	mq_group_configure(mq_topic_for_writing(row->topic), &row->group);
}

/* A restored copy of production must not start to act like production. */
static const MqGroupRow *
with_handler_paused(const MqGroupRow *row)
{
	MqGroupRow *paused;

	if (!row->group.has_handler || row->group.paused)
		return row;
	CommandCounterIncrement();
	paused = memcpy(palloc(sizeof(MqGroupRow)), row, sizeof(MqGroupRow));
	paused->group.paused = true;
	mq_group_row_store(paused);
	return paused;
}

static void
row_deleted(const MqGroupRow *row)
{
	if (lock_group(row, MQ_OWN_GROUP))
		mq_group_drop(mq_topic_for_writing(row->topic), row->group.id);
}

static void
row_updated(const MqGroupRow *old, const MqGroupRow *row)
{
	if (row->topic != old->topic || row->group.id != old->group.id ||
		row->group.broadcast != old->group.broadcast)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("cannot change the topic, id or kind of group \"%s\"",
						old->group.name),
				 errdetail(
					 "Its bookmarks and pending messages depend on them."),
				 errhint("Use mq_unsubscribe() and mq_subscribe().")));

	/* Its members must be done with the old name, which they lock, or order. */
	if (strcmp(row->group.name, old->group.name) != 0 ||
		row->group.ordered_by_key != old->group.ordered_by_key)
		(void) lock_group(old, MQ_OWN_GROUP);
	row_stored(row, MQ_CONFIGURE_GROUP);
}

Datum
mq_group_settings_changed(PG_FUNCTION_ARGS)
{
	const TriggerData *trigger = (TriggerData *) fcinfo->context;
	TupleDesc descriptor;
	const MqGroupRow *row;

	if (!CALLED_AS_TRIGGER(fcinfo) ||
		!TRIGGER_FIRED_FOR_ROW(trigger->tg_event))
		ereport(
			ERROR,
			(errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
			 errmsg(
				 "mq_group_settings_changed() must be called as a row trigger")));
	mq_require_library();
	descriptor = RelationGetDescr(trigger->tg_relation);
	row = mq_group_row_of(trigger->tg_trigtuple, descriptor);
	if (TRIGGER_FIRED_BY_UPDATE(trigger->tg_event))
		row_updated(row, mq_group_row_of(trigger->tg_newtuple, descriptor));
	else if (TRIGGER_FIRED_BY_DELETE(trigger->tg_event))
		row_deleted(row);
	else
		row_stored(with_handler_paused(row), NoLock);
	if (TRIGGER_FIRED_BY_INSERT(trigger->tg_event))
		mq_load_other_part(row->topic);
	return PointerGetDatum(NULL);
}

/*
 * Not a trigger, which would fire with the table locked, and deadlock with a
 * member that holds one group and looks up another.  The server calls this
 * before it has checked privileges.
 */
void
mq_table_will_be_truncated(Oid relation)
{
	ListCell *cell;

	if (relation != mq_group_table() ||
		pg_class_aclcheck(relation, GetUserId(), ACL_TRUNCATE) != ACLCHECK_OK)
		return;
	mq_require_library();

	/* The groups first: a member that holds one may yet read the table. */
	foreach(cell, mq_group_rows(InvalidOid, NULL))
		(void) lock_group(lfirst(cell), MQ_OWN_GROUP);
	LockRelationOid(relation, AccessExclusiveLock);
	foreach(cell, mq_group_rows(InvalidOid, NULL))
		row_deleted(lfirst(cell));
}
