/*
 * sql_dump.c
 *	  What pg_dump reads from mq_dump.state, and a restore writes to it.
 *
 * The table is always empty.  The condition under which pg_dump reads it adds
 * the rows of a function, and a trigger turns away those that a restore brings.
 * The function is called in a select list, where the server asks for one row at
 * a time and keeps none.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "api/result.h"
#include "datum/args.h"
#include "dump/batch.h"
#include "dump/contents.h"
#include "dump/dump.h"
#include "dump/finish.h"
#include "dump/load.h"
#include "dump/replaced.h"
#include "dump/staged.h"
#include "dump/state_row.h"
#include "log/request.h"
#include "schema/checks.h"
#include "schema/groups.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_dump_stream);
PG_FUNCTION_INFO_V1(mq_dump_find_topic);
PG_FUNCTION_INFO_V1(mq_dump_stage);
PG_FUNCTION_INFO_V1(mq_stat_restores);
PG_FUNCTION_INFO_V1(mq_finish_restore);

typedef struct Dumping
{
	MqDump *dump; /* NULL if there are no topics */
	MqBatcher batcher;
	TupleDesc descriptor;
	MemoryContext row_context;
	List *rows; /* of the last step */
	int rows_returned;
} Dumping;

static void
add_row(const MqItem *item, void *argument)
{
	Dumping *dumping = argument;

	dumping->rows = lappend(dumping->rows,
							mq_tuple_of_item(item, dumping->descriptor));
}

static void
add_item(const MqItem *item, void *argument)
{
	Dumping *dumping = argument;
	MemoryContext caller = MemoryContextSwitchTo(dumping->row_context);

	mq_batcher_put(&dumping->batcher, item);
	MemoryContextSwitchTo(caller);
}

static Dumping *
begin_dumping(FunctionCallInfo fcinfo)
{
	Dumping *dumping = palloc0(sizeof(Dumping));
	List *topics = mq_dump_contents(GetActiveSnapshot());

	if (get_call_result_type(fcinfo, NULL, &dumping->descriptor) !=
		TYPEFUNC_COMPOSITE)
		elog(ERROR, "return type must be a row type");
	dumping->row_context = AllocSetContextCreate(CurrentMemoryContext,
												 "mqstore dump rows",
												 ALLOCSET_DEFAULT_SIZES);
	mq_batcher_init(&dumping->batcher, (MqItemSink){add_row, dumping});
	if (topics != NIL)
		dumping->dump = mq_dump_begin(topics, GetActiveSnapshot(),
									  (MqItemSink){add_item, dumping});
	return dumping;
}

Datum
mq_dump_stream(PG_FUNCTION_ARGS)
{
	FuncCallContext *call;
	Dumping *dumping;

	if (SRF_IS_FIRSTCALL())
	{
		MemoryContext caller;

		call = SRF_FIRSTCALL_INIT();
		caller = MemoryContextSwitchTo(call->multi_call_memory_ctx);
		call->user_fctx = begin_dumping(fcinfo);
		MemoryContextSwitchTo(caller);
	}
	call = SRF_PERCALL_SETUP();
	dumping = call->user_fctx;
	while (dumping->rows_returned == list_length(dumping->rows))
	{
		MemoryContextReset(dumping->row_context);
		dumping->rows = NIL;
		dumping->rows_returned = 0;
		if (!dumping->dump || !mq_dump_step(dumping->dump))
			SRF_RETURN_DONE(call);
	}
	SRF_RETURN_NEXT(call, HeapTupleGetDatum(
							  (HeapTuple) list_nth(dumping->rows,
												   dumping->rows_returned++)));
}

static const TriggerData *
insert_trigger(FunctionCallInfo fcinfo)
{
	const TriggerData *trigger = (TriggerData *) fcinfo->context;

	if (!CALLED_AS_TRIGGER(fcinfo) ||
		!TRIGGER_FIRED_FOR_ROW(trigger->tg_event) ||
		!TRIGGER_FIRED_BY_INSERT(trigger->tg_event))
		ereport(ERROR, (errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
						errmsg("%s() must be called for an inserted row",
							   get_func_name(fcinfo->flinfo->fn_oid))));
	mq_require_library();
	return trigger;
}

/* For a row of mq_group_settings. */
Datum
mq_dump_find_topic(PG_FUNCTION_ARGS)
{
	const TriggerData *trigger = insert_trigger(fcinfo);
	TupleDesc descriptor = RelationGetDescr(trigger->tg_relation);
	HeapTuple tuple = trigger->tg_trigtuple;
	const char *name = mq_dumped_group_topic(tuple, descriptor);
	Oid topic;

	if (!name)
		return PointerGetDatum(tuple);
	topic = mq_find_or_skip(name);
	if (!OidIsValid(topic))
		return PointerGetDatum(NULL);
	tuple = mq_dumped_group_with(tuple, descriptor, topic);

	/*
	 * The script has failed to create this topic, and said so.  A duplicate key
	 * now would fail the groups of all others too, which come in the same COPY.
	 */
	if (mq_script_names(name) &&
		mq_group_rows(topic, mq_group_row_of(tuple, descriptor)->group.name) !=
			NIL)
		return PointerGetDatum(NULL);
	return PointerGetDatum(tuple);
}

/* For a row of mq_dump.state. */
Datum
mq_dump_stage(PG_FUNCTION_ARGS)
{
	const TriggerData *trigger = insert_trigger(fcinfo);
	MqDumpRow row;

	mq_item_of_tuple(trigger->tg_trigtuple,
					 RelationGetDescr(trigger->tg_relation), MQ_MAX_QUEUES,
					 &row);
	if (row.item.kind == MQ_ITEM_BATCH)
		mq_unbatch(&row.item, mq_load_item);
	else
		mq_load_item(&row.item);
	return PointerGetDatum(NULL);
}

static bool
add_skipped(const MqItem *note, void *argument)
{
	MqResult *result = argument;

	mq_result_text(result, note->topic);
	mq_result_text(result, NULL);
	mq_result_time(result, 0);
	mq_result_text(result, note->reason);
	mq_result_end_row(result);
	return true;
}

static bool
add_reason(const MqItem *note, void *argument)
{
	StringInfo reasons = argument;

	appendStringInfo(reasons, "%s%s", reasons->len > 0 ? "\n" : "",
					 note->reason);
	return true;
}

/*
 * mq_stat_restores(relation)
 *
 * One row if a topic's restore is unfinished or has left notes, and the caller
 * may see it.  For InvalidOid, a row for each topic that was skipped.
 */
Datum
mq_stat_restores(PG_FUNCTION_ARGS)
{
	Oid relation = PG_GETARG_OID(0);
	StringInfoData reasons;
	MqResult result;
	MqTopic *topic;
	bool is_kept;
	bool waits;

	mq_result_begin(&result, fcinfo);
	mq_require_library();
	if (!OidIsValid(relation))
		(void) mq_staged_visit(relation, 0, MQ_STAGED_NOTE, add_skipped,
							   &result);
	if (!mq_is_topic(relation) || !mq_may_monitor(relation))
		return (Datum) 0;
	topic = mq_topic_for_reading(relation);
	is_kept = topic && mq_topic_is_restoring(topic);
	waits = is_kept || mq_staged_has(relation, MQ_STAGED_ANY);
	initStringInfo(&reasons);
	(void) mq_staged_visit(relation, 0, MQ_STAGED_NOTE, add_reason, &reasons);
	if (!waits && reasons.len == 0)
		return (Datum) 0;
	mq_result_text(&result, get_rel_name(relation));
	mq_result_text(&result, waits ? mq_awaited_part(relation) : NULL);
	mq_result_time(&result, is_kept ? mq_topic_loaded_at(topic) : 0);
	mq_result_text(&result, reasons.len > 0 ? reasons.data : NULL);
	mq_result_end_row(&result);
	return (Datum) 0;
}

/*
 * mq_finish_restore(topic, discard)
 *
 * The commit does the work: see dump/finish.c.
 */
Datum
mq_finish_restore(PG_FUNCTION_ARGS)
{
	bool discards = DatumGetBool(mq_required(MQ_ARG(1), "discard"));
	MqTopicRef topic;
	bool was_skipped;

	PreventCommandIfReadOnly("mq_finish_restore()");
	mq_name_arg(MQ_ARG(0), "topic", &topic.name);
	CommandCounterIncrement();
	was_skipped = mq_staged_delete_notes(NameStr(topic.name));
	if (was_skipped &&
		!OidIsValid(get_relname_relid(NameStr(topic.name),
									  get_namespace_oid(MQ_SCHEMA, false))))
	{
		mq_require_skipping(NameStr(topic.name));
		PG_RETURN_VOID();
	}
	mq_open_topic(MQ_ARG(0), MQ_ACCESS_OWN, &topic);

	/* Without their groups' items, held messages stay in their queues. */
	if (mq_staged_has(topic.relation, MQ_ITEM_END) ?
			discards && mq_staged_has(topic.relation, MQ_ITEM_LEFT_OVER_AT) :
			mq_staged_has(topic.relation, MQ_ITEM_TOPIC))
		mq_check_restored_topic(topic.relation);
	mq_force_finish(topic.relation, discards);
	mq_load_other_part(topic.relation);
	PG_RETURN_VOID();
}
