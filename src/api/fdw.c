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

#include "api/args.h"
#include "api/fdw_plan.h"
#include "api/fdw_remove.h"
#include "api/fdw_scan.h"
#include "api/row.h"
#include "api/topic_options.h"
#include "api/topics.h"
#include "compat.h"

PG_FUNCTION_INFO_V1(mq_fdw_handler);
PG_FUNCTION_INFO_V1(mq_fdw_validator);

static NullableDatum
column(const TupleTableSlot *slot, MqColumn number)
{
	return (NullableDatum){slot->tts_values[number], slot->tts_isnull[number]};
}

static void
take_body(MqSend *send, const TupleTableSlot *slot)
{
	bool binary = !slot->tts_isnull[MQ_COL_BODY_BYTES];
	struct varlena *body;

	if (binary && !slot->tts_isnull[MQ_COL_BODY])
		mq_invalid_argument(errmsg("cannot give both body and body_bytes"));
	body = PG_DETOAST_DATUM_PACKED(
		mq_required(column(slot, binary ? MQ_COL_BODY_BYTES : MQ_COL_BODY),
					"body or body_bytes"));
	mq_set_body(send, VARDATA_ANY(body), VARSIZE_ANY_EXHDR(body), binary);
}

/* A dump has all the columns, so those that the store assigns are ignored. */
static void
take_row(MqSend *send, const TupleTableSlot *slot, int queues)
{
	NullableDatum queue = column(slot, MQ_COL_QUEUE);

	take_body(send, slot);
	mq_set_key(send, column(slot, MQ_COL_KEY), TEXTOID);
	mq_set_extra_keys(send, column(slot, MQ_COL_EXTRA_KEYS));
	mq_set_tag(send, column(slot, MQ_COL_TAG));
	mq_set_headers(send, column(slot, MQ_COL_HEADERS));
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

static TupleTableSlot *
insert_row(EState *estate, ResultRelInfo *target, TupleTableSlot *slot,
		   TupleTableSlot *planned)
{
	MemoryContext caller = MemoryContextSwitchTo(
		GetPerTupleMemoryContext(estate));
	MqTopic *topic = target->ri_FdwState;
	MqSend send = {0};

	(void) planned;
	if (!topic)
	{
		mq_check_message_columns(RelationGetDescr(target->ri_RelationDesc), 0);
		topic = target->ri_FdwState = mq_topic_for_writing(
			RelationGetRelid(target->ri_RelationDesc));
	}
	slot_getallattrs(slot);
	take_row(&send, slot, topic->head.queues);
	mq_send_message(topic, &send);
	if (target->ri_projectReturning || target->ri_TrigDesc ||
		target->ri_WithCheckOptions)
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
