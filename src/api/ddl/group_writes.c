/*
 * group_writes.c
 *	  Following the statements that write to mq_group_settings directly.
 *
 * A restore fills the table with COPY, and a test cleaner empties it with
 * DELETE or TRUNCATE.  The store must hear of each, for retention's sake.  A
 * privilege on the table is not enough, since GRANT ON ALL TABLES gives that: a
 * group is its topic's owner's to change, as with the functions.
 */
#include "postgres.h"

#include "access/tableam.h"
#include "access/xact.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/acl.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "api/ddl/group_writes.h"
#include "backend/lock.h"
#include "dump/load.h"
#include "log/request.h"
#include "schema/group_options.h"
#include "schema/handler_function.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_group_settings_changed);

/*
 * Only a topic's owner may write its groups' rows.  Anybody may if the topic
 * has gone.
 */
static void
require_owner(const MqGroupRow *row)
{
	Oid owner = mq_topic_owner(row->topic);

	if (OidIsValid(owner) && !has_privs_of_role(GetUserId(), owner))
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("must be owner of topic \"%s\"",
						get_rel_name(row->topic)),
				 errdetail("The statement would change its group \"%s\".",
						   row->group.name)));
}

/* False if the row's table is no topic. */
static bool
lock_group(const MqGroupRow *row, LOCKMODE mode)
{
	/*
	 * Check before locking too, so that other roles cannot queue for the lock.
	 */
	require_owner(row);
	LockRelationOid(row->topic, RowShareLock);
	require_owner(row);
	if (!mq_is_topic(row->topic))
		return false;
	if (mode != NoLock)
		mq_lock_group(row->topic, row->group.name, mode);
	CacheInvalidateRelcacheByRelid(row->topic);
	return true;
}

/*
 * A statement gives a role by name, as a dump does, and cannot choose its OID.
 */
static void
look_up_role(MqRoleRef *role, const MqRoleRef *old)
{
	if (old && strcmp(NameStr(role->name), NameStr(old->name)) == 0)
		role->id = old->id;
	else
		role->id = get_role_oid(NameStr(role->name), true);
}

/*
 * Whether the trigger's row is still current.  A function in the same
 * statement may have changed or deleted it again.
 */
static bool
is_latest_version(const TriggerData *trigger)
{
	TupleTableSlot *slot = table_slot_create(trigger->tg_relation, NULL);
	HeapTuple tuple = trigger->tg_newtuple ? trigger->tg_newtuple :
											 trigger->tg_trigtuple;
	bool is_latest = table_tuple_fetch_row_version(trigger->tg_relation,
												   &tuple->t_self,
												   SnapshotSelf, slot);

	ExecDropSingleTupleTableSlot(slot);
	return is_latest;
}

/* "old" is NULL for an INSERT. */
static void
row_stored(const TriggerData *trigger, MqGroupRow *row, const MqGroupRow *old)
{
	/* 1. Check it. */
	mq_check_written_row(row);
	if (!lock_group(row, old ? MQ_CONFIGURE_GROUP : NoLock))
		return;
	if (row->group.has_handler)
		mq_require_acting_as_owner(row);

	/* 2. Find its roles. */
	look_up_role(&row->role, old ? &old->role : NULL);
	look_up_role(&row->handler.runs_as, old ? &old->handler.runs_as : NULL);
	look_up_role(&row->handler.owned_by, old ? &old->handler.owned_by : NULL);
	if (NameStr(row->role.name)[0] != '\0' && !OidIsValid(row->role.id))
		ereport(
			WARNING,
			(errmsg("role \"%s\" of group \"%s\" does not exist",
					NameStr(row->role.name), row->group.name),
			 errdetail("Only the owner of topic \"%s\" may consume for it.",
					   get_rel_name(row->topic)),
			 errhint("Set its role with mq_alter_group().")));

	/* 3. Before version 2.0, false was how the default was stored. */
	if (row->is_from_old_dump && !old && !row->group.ordered_by_key)
		row->group.by_key_is_unset = true;

	/*
	 * 4. A restored copy of production must not start to act like production.
	 */
	if (!old && row->group.has_handler)
		row->group.paused = true;

	/* 5. Store it so. */
	if (!is_latest_version(trigger))
		return;
	CommandCounterIncrement();
	mq_group_row_store(row);
	mq_group_configure(mq_topic_for_writing(row->topic), &row->group);
}

static void
row_deleted(const MqGroupRow *row)
{
	if (lock_group(row, MQ_OWN_GROUP))
		mq_group_drop(mq_topic_for_writing(row->topic), row->group.id);
}

static void
row_updated(const TriggerData *trigger, const MqGroupRow *old, MqGroupRow *row)
{
	require_owner(old);
	if (row->topic != old->topic || row->group.id != old->group.id ||
		row->group.broadcast != old->group.broadcast)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("cannot change the topic, id or kind of group \"%s\"",
						old->group.name),
				 errdetail(
					 "Its bookmarks and pending messages depend on them."),
				 errhint("Use mq_unsubscribe() and mq_subscribe().")));

	/*
	 * Wait for the group's open pulls, which have locked its old name, or go
	 * by its old settings.
	 */
	if (strcmp(row->group.name, old->group.name) != 0 ||
		mq_change_waits_for_pulls(&old->group, &row->group))
		(void) lock_group(old, MQ_OWN_GROUP);
	row_stored(trigger, row, old);
}

Datum
mq_group_settings_changed(PG_FUNCTION_ARGS)
{
	const TriggerData *trigger = (TriggerData *) fcinfo->context;
	TupleDesc descriptor;
	MqGroupRow *row;

	if (!CALLED_AS_TRIGGER(fcinfo) ||
		!TRIGGER_FIRED_FOR_ROW(trigger->tg_event) ||
		!TRIGGER_FIRED_AFTER(trigger->tg_event) ||
		RelationGetRelid(trigger->tg_relation) != mq_group_table())
		ereport(
			ERROR,
			(errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
			 errmsg(
				 "mq_group_settings_changed() must be an AFTER ROW trigger of table \"mq_group_settings\"")));
	mq_require_library();
	descriptor = RelationGetDescr(trigger->tg_relation);
	row = mq_group_row_of(trigger->tg_trigtuple, descriptor);
	if (TRIGGER_FIRED_BY_UPDATE(trigger->tg_event))
		row_updated(trigger, row,
					mq_group_row_of(trigger->tg_newtuple, descriptor));
	else if (TRIGGER_FIRED_BY_DELETE(trigger->tg_event))
		row_deleted(row);
	else
		row_stored(trigger, row, NULL);
	if (TRIGGER_FIRED_BY_INSERT(trigger->tg_event))
		mq_load_other_part(row->topic);
	return PointerGetDatum(NULL);
}

/*
 * Drop all groups if the table is mq_group_settings.  A TRUNCATE trigger would
 * not do: it fires with the table locked, and would deadlock with a session
 * that holds one group and looks up another.  The server calls this before it
 * has checked privileges.
 */
void
mq_table_will_be_truncated(Oid relation)
{
	ListCell *cell;

	if (relation != mq_group_table() ||
		pg_class_aclcheck(relation, GetUserId(), ACL_TRUNCATE) != ACLCHECK_OK)
		return;
	mq_require_library();

	foreach(cell, mq_group_rows(InvalidOid, NULL))
		require_owner(lfirst(cell));

	/* The groups first: a member that holds one may yet read the table. */
	foreach(cell, mq_group_rows(InvalidOid, NULL))
		(void) lock_group(lfirst(cell), MQ_OWN_GROUP);
	LockRelationOid(relation, AccessExclusiveLock);
	foreach(cell, mq_group_rows(InvalidOid, NULL))
		row_deleted(lfirst(cell));
}
