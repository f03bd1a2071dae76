/*
 * sql_dump.c
 *	  What pg_dump reads from mq_dump.state, and a restore writes to it.
 *
 * The table is always empty.  The condition under which pg_dump reads it adds
 * the rows of a function, and a trigger turns away those that a restore brings.
 * Its schema sorts after "mq", so pg_dump has read the topics by then.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "api/result.h"
#include "backend/lock.h"
#include "compat.h"
#include "datum/args.h"
#include "dump/dump.h"
#include "dump/load.h"
#include "dump/staged.h"
#include "log/request.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_dump_rows);
PG_FUNCTION_INFO_V1(mq_dump_stage);
PG_FUNCTION_INFO_V1(mq_stat_restore);
PG_FUNCTION_INFO_V1(mq_finish_restore);

static MqDumpTopic *
find_topic(List *topics, Oid relation)
{
	ListCell *cell;

	foreach(cell, topics)
		if (((MqDumpTopic *) lfirst(cell))->shown->topic->head.relation ==
			relation)
			return lfirst(cell);
	return NULL;
}

/* Those whose rows the dump has, and not those of the present. */
static void
add_groups(List *topics, Snapshot snapshot)
{
	Relation table = table_open(mq_group_table(), AccessShareLock);
	TupleTableSlot *slot = table_slot_create(table, NULL);
	TableScanDesc scan = table_beginscan(table, snapshot, 0, NULL);

	while (table_scan_getnextslot(scan, ForwardScanDirection, slot))
	{
		MqGroupRow *row = mq_group_row_of(ExecFetchSlotHeapTuple(slot, false,
																 NULL),
										  RelationGetDescr(table));
		MqDumpTopic *topic = find_topic(topics, row->topic);

		if (topic)
			topic->groups = lappend(topic->groups, &row->group);
	}
	table_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
	table_close(table, NoLock);
}

/* Once more at the restore, since pg_dump shows warnings only with --verbose. */
static void
warn_if_inexact(Oid topic, const MqItem *item)
{
	if (item->is_inexact && item->group)
		ereport(
			WARNING,
			(errmsg(
				 "could not dump exactly where group \"%s\" of topic \"%s\" was",
				 item->group, get_rel_name(topic)),
			 errdetail(
				 "Messages, or the record of its progress, expired during the dump. Once restored, it may receive again what it had handled."),
			 errhint("Stop or pause the topic's consumers, and dump again.")));
	else if (item->is_inexact)
		ereport(
			WARNING,
			(errmsg(
				 "could not dump exactly which messages of topic \"%s\" were delayed or pending",
				 get_rel_name(topic)),
			 errdetail(
				 "The records of what changed during the dump were erased, or expired."),
			 errhint("Stop or pause the topic's consumers, and dump again.")));
}

static void
add_row(const MqDumpTopic *topic, const MqItem *item, void *argument)
{
	MqResult *result = argument;
	MemoryContext caller = MemoryContextSwitchTo(result->row_context);

	warn_if_inexact(topic->shown->topic->head.relation, item);
	tuplestore_puttuple(result->set->setResult,
						mq_dump_tuple_of(topic->shown->topic->head.relation,
										 topic->items, item,
										 result->set->setDesc));
	MemoryContextSwitchTo(caller);
	MemoryContextReset(result->row_context);
}

/* For the topics that this transaction has read whole: see dump/shown.c. */
Datum
mq_dump_rows(PG_FUNCTION_ARGS)
{
	MqResult result;
	MqDumpRequest request = {.snapshot = GetActiveSnapshot(),
							 .emit = add_row,
							 .argument = &result};
	ListCell *cell;

	mq_result_begin(&result, fcinfo);
	foreach(cell, mq_shown_topics())
	{
		MqDumpTopic *topic = palloc0(sizeof(MqDumpTopic));

		topic->shown = lfirst(cell);
		if (mq_may_read(topic->shown->topic->head.relation))
			request.topics = lappend(request.topics, topic);
	}
	if (request.topics == NIL)
		return (Datum) 0;
	add_groups(request.topics, request.snapshot);
	mq_dump_topics(&request);
	return (Datum) 0;
}

/* Returns its number of queues. */
static int
open_restored_topic(Oid relation)
{
	ResourceOwner caller;

	if (mq_is_topic(relation) && !mq_may_restore(relation))
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg("permission denied to restore topic \"%s\"",
					get_rel_name(relation)),
			 errhint(
				 "This needs its owner, or INSERT on it and on mq_group_settings.")));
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
	return mq_topic_queues(relation);
}

static void
check_end(const MqDumpRow *end)
{
	int64 count;

	CommandCounterIncrement();
	count = mq_staged_count(end->topic, MQ_STAGED_ANY, PG_INT64_MAX);
	if (count != end->item.number)
		mq_invalid_argument(
			errmsg("the state of topic \"%s\" has %lld rows instead of %lld",
				   get_rel_name(end->topic), (long long) count,
				   (long long) end->item.number),
			errhint("Load all of its rows of mq_dump.state again, in order."));
	if (mq_staged_count(end->topic, MQ_STAGED_IGNORED, 1) > 0)
		ereport(
			WARNING,
			(errmsg(
				 "could not restore the places of the groups of topic \"%s\"",
				 get_rel_name(end->topic)),
			 errdetail(
				 "Only its owner may move them. They start at its oldest message, without retries or dead letters.")));
	mq_load_other_part(end->topic);
}

static bool
moves_a_group(MqItemKind kind)
{
	return kind >= MQ_ITEM_HELD && kind <= MQ_ITEM_DEAD;
}

/* A topic's first line replaces whatever an earlier restore has left. */
static void
stage(HeapTuple tuple, TupleDesc descriptor)
{
	int queues = open_restored_topic(mq_dump_tuple_topic(tuple, descriptor));
	MqDumpRow row;

	mq_dump_row_of(tuple, descriptor, queues, &row);
	warn_if_inexact(row.topic, &row.item);
	if (row.line == 1)
	{
		CommandCounterIncrement();
		mq_staged_delete(row.topic, MQ_STAGED_ANY);
	}
	if (row.item.kind == MQ_ITEM_END)
		check_end(&row);
	if (moves_a_group(row.item.kind) &&
		!mq_owns_relation(row.topic, GetUserId()))
		mq_staged_add(row.topic, MQ_STAGED_IGNORED, 0, row.line, 0);
	else
		mq_staged_add(row.topic, row.item.kind,
					  row.item.kind == MQ_ITEM_DELAYED ? row.item.due_at : 0,
					  row.line, heap_copy_tuple_as_datum(tuple, descriptor));
}

Datum
mq_dump_stage(PG_FUNCTION_ARGS)
{
	const TriggerData *trigger = (TriggerData *) fcinfo->context;

	if (!CALLED_AS_TRIGGER(fcinfo) ||
		!TRIGGER_FIRED_FOR_ROW(trigger->tg_event) ||
		!TRIGGER_FIRED_BY_INSERT(trigger->tg_event))
		ereport(ERROR,
				(errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
				 errmsg(
					 "mq_dump.stage() must be called for an inserted row")));
	mq_require_library();
	stage(trigger->tg_trigtuple, RelationGetDescr(trigger->tg_relation));
	return PointerGetDatum(NULL);
}

static const char *
awaited_part(Oid relation)
{
	if (mq_staged_count(relation, MQ_ITEM_END, 1) == 0)
		return "state";
	return mq_load_has_groups(relation, mq_topic_queues(relation)) ?
			   "messages" :
			   "groups";
}

/* One row if the topic is being restored, and the caller may see it. */
Datum
mq_stat_restore(PG_FUNCTION_ARGS)
{
	Oid relation = PG_GETARG_OID(0);
	MqResult result;
	MqTopic *topic;
	bool is_kept;

	mq_result_begin(&result, fcinfo);
	mq_require_library();
	if (!mq_is_topic(relation) || !mq_may_monitor(relation))
		return (Datum) 0;
	topic = mq_topic_for_reading(relation);
	is_kept = topic && mq_topic_is_restoring(topic);
	if (!is_kept && mq_staged_count(relation, MQ_STAGED_ANY, 1) == 0)
		return (Datum) 0;
	mq_result_text(&result, awaited_part(relation));
	mq_result_time(&result, is_kept ? mq_topic_loaded_at(topic) : 0);
	mq_result_end_row(&result);
	return (Datum) 0;
}

/* The commit does the work: see dump/load.c. */
Datum
mq_finish_restore(PG_FUNCTION_ARGS)
{
	bool discards = DatumGetBool(mq_required(MQ_ARG(1), "discard"));
	MqTopicRef topic;

	PreventCommandIfReadOnly("mq_finish_restore()");
	mq_open_topic(MQ_ARG(0), MQ_ACCESS_OWN, &topic);
	CommandCounterIncrement();
	mq_staged_delete(topic.relation,
					 discards ? MQ_STAGED_ANY : MQ_STAGED_FORCE);
	mq_staged_add(topic.relation, MQ_STAGED_FORCE, 0, 0, 0);
	mq_load_other_part(topic.relation);
	PG_RETURN_VOID();
}
