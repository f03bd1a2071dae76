/*
 * fdw.c
 *	  The wrapper's handler and validator, and INSERT and COPY, which send.
 */
#include "postgres.h"

#include "access/reloptions.h"
#include "catalog/pg_foreign_table.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "utils/builtins.h"
#include "utils/rel.h"
#include "utils/timestamp.h"

#include "api/fdw/fdw_plan.h"
#include "api/fdw/fdw_remove.h"
#include "api/fdw/fdw_scan.h"
#include "backend/send/once.h"
#include "compat.h"
#include "datum/args.h"
#include "datum/row.h"
#include "dump/load.h"
#include "schema/checks.h"
#include "schema/topic_options.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_fdw_handler);
PG_FUNCTION_INFO_V1(mq_fdw_validator);

typedef struct Inserting
{
	MqTopic *topic; /* NULL until the first row */
	bool is_copy;
	bool has_constant_rows;
	bool is_restore;
	bool sends_once;
} Inserting;

static NullableDatum
column(const TupleTableSlot *slot, MqColumn number)
{
	return (NullableDatum){slot->tts_values[number], slot->tts_isnull[number]};
}

/* Whether a row names another topic than this one. */
static bool
is_from_elsewhere(const TupleTableSlot *slot, Relation table)
{
	return !slot->tts_isnull[MQ_COL_TOPIC] &&
		   strcmp(TextDatumGetCString(slot->tts_values[MQ_COL_TOPIC]),
				  RelationGetRelationName(table)) != 0;
}

/* A dump has all the columns, so those that the store assigns are ignored. */
static void
take_row(MqSend *send, const TupleTableSlot *slot, Relation table, int queues)
{
	NullableDatum queue = column(slot, MQ_COL_QUEUE);

	mq_set_either_body(send, column(slot, MQ_COL_BODY),
					   column(slot, MQ_COL_BODY_BYTES));
	mq_set_key(send, column(slot, MQ_COL_KEY), TEXTOID);
	mq_set_extra_keys(send, column(slot, MQ_COL_EXTRA_KEYS));
	mq_set_tag(send, column(slot, MQ_COL_TAG));
	mq_set_headers(send, column(slot, MQ_COL_HEADERS));

	/* Later sends with its key must not overtake it in another queue. */
	queue.isnull = queue.isnull ||
				   (send->message.key && is_from_elsewhere(slot, table));
	queue.value = Int64GetDatum(DatumGetInt32(queue.value));
	send->queue = mq_optional_integer_arg(queue, "queue", 0, queues - 1,
										  MQ_ANY_QUEUE);

	send->has_id = !slot->tts_isnull[MQ_COL_ID];
	if (send->has_id)
		send->message.head.id = *DatumGetUUIDP(slot->tts_values[MQ_COL_ID]);
	send->has_sent_at = !slot->tts_isnull[MQ_COL_SENT_AT];
	send->message.head.sent_at =
		mq_optional_time_arg(column(slot, MQ_COL_SENT_AT), 0);
}

/* For RETURNING and triggers.  What is assigned at commit stays NULL. */
static TupleTableSlot *
sent_row(EState *estate, ResultRelInfo *target, const TupleTableSlot *given,
		 const MqMessageHead *head)
{
	TupleTableSlot *slot = ExecClearTuple(
		ExecGetReturningSlot(estate, target));

	memcpy(slot->tts_values, given->tts_values, MQ_COLUMNS * sizeof(Datum));
	memcpy(slot->tts_isnull, given->tts_isnull, MQ_COLUMNS * sizeof(bool));
	slot->tts_values[MQ_COL_ID] = PointerGetDatum(&head->id);
	slot->tts_values[MQ_COL_TOPIC] = CStringGetTextDatum(
		RelationGetRelationName(target->ri_RelationDesc));
	slot->tts_values[MQ_COL_QUEUE] = Int32GetDatum(head->queue);
	slot->tts_values[MQ_COL_SENT_AT] = TimestampTzGetDatum(head->sent_at);
	slot->tts_values[MQ_COL_ATTEMPT] = Int32GetDatum(1);
	slot->tts_isnull[MQ_COL_ID] = slot->tts_isnull[MQ_COL_TOPIC] = false;
	slot->tts_isnull[MQ_COL_QUEUE] = slot->tts_isnull[MQ_COL_SENT_AT] = false;
	slot->tts_isnull[MQ_COL_ATTEMPT] = false;
	slot->tts_isnull[MQ_COL_QUEUE_OFFSET] =
		slot->tts_isnull[MQ_COL_STORED_AT] = true;
	slot->tts_isnull[MQ_COL_LOG_OFFSET] = true;
	ExecMaterializeSlot(ExecStoreVirtualTuple(slot));
	return slot;
}

/* Whether a plan's rows are a VALUES list. */
static bool
is_constant(const Plan *plan)
{
	return IsA(plan, ValuesScan) || (IsA(plan, Result) && !outerPlan(plan));
}

/* COPY has no plan. */
static void
begin_insert(ModifyTableState *modify, ResultRelInfo *target)
{
	const ModifyTable *plan = (const ModifyTable *) modify->ps.plan;
	Inserting *state = palloc0(sizeof(Inserting));

	state->is_copy = plan == NULL;
	state->has_constant_rows = !plan || is_constant(outerPlan(plan));
	state->sends_once = plan && plan->onConflictAction == ONCONFLICT_NOTHING;
	target->ri_FdwState = state;
}

static void
begin_modify(ModifyTableState *modify, ResultRelInfo *target,
			 List *fdw_private, int number, int flags)
{
	(void) fdw_private;
	(void) number;
	if (flags & EXEC_FLAG_EXPLAIN_ONLY)
		return;
	if (modify->operation == CMD_INSERT)
		begin_insert(modify, target);
	else if (modify->operation == CMD_DELETE)
		mq_fdw_begin_delete(modify, target);
}

/* Whether a row is as a dump of this topic would have it. */
static bool
may_be_dumped(const TupleTableSlot *slot, Relation table)
{
	return !slot->tts_isnull[MQ_COL_QUEUE_OFFSET] &&
		   !slot->tts_isnull[MQ_COL_ID] && !slot->tts_isnull[MQ_COL_QUEUE] &&
		   !slot->tts_isnull[MQ_COL_SENT_AT] &&
		   !slot->tts_isnull[MQ_COL_TOPIC] &&
		   strcmp(TextDatumGetCString(slot->tts_values[MQ_COL_TOPIC]),
				  RelationGetRelationName(table)) == 0;
}

/* NULL if it is left out as a duplicate. */
static TupleTableSlot *
restore_row(const Inserting *state, TupleTableSlot *slot, MqSend *send)
{
	TimestampTz stored_at =
		mq_optional_time_arg(column(slot, MQ_COL_STORED_AT), 0);

	if (state->sends_once &&
		!mq_reserve_absent_id(state->topic, &send->message.head.id))
		return NULL;
	send->message.head.queue = send->queue;
	send->message.stored_at = TIMESTAMP_NOT_FINITE(stored_at) ? 0 : stored_at;
	mq_load_row(state->topic, &send->message, !state->is_copy);
	return slot;
}

static TupleTableSlot *
insert_row(EState *estate, ResultRelInfo *target, TupleTableSlot *slot,
		   TupleTableSlot *planned)
{
	MemoryContext caller = MemoryContextSwitchTo(
		GetPerTupleMemoryContext(estate));
	Inserting *state = target->ri_FdwState;
	MqSend send = mq_blank_send;
	bool is_restored;

	(void) planned;
	slot_getallattrs(slot);
	if (!state->topic)
	{
		mq_check_message_columns(RelationGetDescr(target->ri_RelationDesc), 0);
		state->topic = mq_topic_for_writing(
			RelationGetRelid(target->ri_RelationDesc));
		state->is_restore = state->has_constant_rows &&
							may_be_dumped(slot, target->ri_RelationDesc) &&
							mq_rows_are_restored(state->topic);
	}
	take_row(&send, slot, target->ri_RelationDesc, state->topic->head.queues);
	is_restored = state->is_restore &&
				  may_be_dumped(slot, target->ri_RelationDesc);
	if (is_restored)
		slot = restore_row(state, slot, &send);
	else if (!state->sends_once || !send.has_id)
		mq_send_message(state->topic, &send);
	else if (!mq_send_unless_present(state->topic, &send))
		slot = NULL;
	if (slot && !is_restored &&
		RelationGetDescr(target->ri_RelationDesc)->constr)
		mq_check_send(RelationGetRelid(target->ri_RelationDesc),
					  &send.message);
	if (slot && (target->ri_projectReturning || target->ri_TrigDesc ||
				 target->ri_WithCheckOptions))
		slot = sent_row(estate, target, slot, &send.message.head);
	MemoryContextSwitchTo(caller);
	return slot;
}

Datum
mq_fdw_handler(PG_FUNCTION_ARGS)
{
	FdwRoutine *routine = makeNode(FdwRoutine);

	(void) fcinfo;
	mq_fdw_add_planning(routine);
	mq_fdw_add_scanning(routine);
	mq_fdw_add_removing(routine);
	routine->BeginForeignModify = begin_modify;
	routine->BeginForeignInsert = begin_insert;
	routine->ExecForeignInsert = insert_row;
	PG_RETURN_POINTER(routine);
}

Datum
mq_fdw_validator(PG_FUNCTION_ARGS)
{
	List *options = untransformRelOptions(PG_GETARG_DATUM(0));

	if (PG_GETARG_OID(1) == ForeignTableRelationId)
	{
		(void) mq_queues_option(options);
		(void) mq_setting_ops(options);
	}
	else if (options != NIL)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("mqstore has no option \"%s\" here",
							   linitial_node(DefElem, options)->defname)));
	PG_RETURN_VOID();
}
