/*
 * sql_trace.c
 *	  mq_trace.
 */
#include "postgres.h"

#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "api/result.h"
#include "backend/consume/inspect.h"
#include "backend/consume/trace.h"
#include "backend/read/cursor.h"
#include "datum/args.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_trace);

typedef struct Tracing
{
	MqResult rows;
	TimestampTz now;
} Tracing;

/* The columns from "consumer" on. */
typedef struct Standing
{
	const char *consumer;
	const char *state;
	int32 attempt; /* 0 for none, as with the times */
	TimestampTz changed_at;
	TimestampTz due_at;
	const char *reason;
} Standing;

static Standing
standing_of(const MqTraceRow *row, TimestampTz now)
{
	const MqPendingInfo *info = row->pending;
	MqDelivery current;
	MqPendingState state;

	if (!row->group)
		return (Standing){.state = "delayed", .due_at = row->due_at};
	if (row->is_deleted)
		return (Standing){.state = "deleted"};
	if (!info)
		return (Standing){.state = row->is_unread ? "unread" : "passed"};
	current = mq_delivery_at(info->delivery, now);
	state = mq_delivery_state(&current, now);
	return (Standing){.consumer = info->note.consumer,
					  .state = mq_pending_state_name(state),
					  .attempt = current.attempt,
					  .changed_at = current.changed_at,
					  .due_at = state == MQ_DEAD ? 0 : current.due_at,
					  .reason = mq_pending_reason(info, now)};
}

static void
add_row(const MqTraceRow *row, void *argument)
{
	Tracing *tracing = argument;
	MqResult *rows = &tracing->rows;
	Standing standing = standing_of(row, tracing->now);

	mq_result_add(rows, PointerGetDatum(row->id), false);
	mq_result_int(rows, row->queue, false);
	mq_result_add(rows, Int64GetDatum(row->offset),
				  !row->group || row->offset < 0);
	mq_result_text(rows, row->group ? row->group->name : NULL);
	mq_result_text(rows, standing.consumer);
	mq_result_text(rows, standing.state);
	mq_result_int(rows, standing.attempt, standing.attempt == 0);
	mq_result_time(rows, standing.changed_at);
	mq_result_time(rows, standing.due_at);
	mq_result_text(rows, standing.reason);
	mq_result_end_row(rows);
}

/* mq_trace(topic, key) */
Datum
mq_trace(PG_FUNCTION_ARGS)
{
	Tracing tracing;
	MqTraceRequest request = {.snapshot = GetActiveSnapshot(),
							  .emit = add_row,
							  .argument = &tracing};
	MqTopicRef topic;
	int length;

	mq_result_begin(&tracing.rows, fcinfo);
	mq_open_topic(MQ_ARG(0), MQ_ACCESS_READ, &topic);
	request.key = mq_sought_key_arg(fcinfo, 1, &length);
	request.length = length;
	if (!topic.store)
		return (Datum) 0;
	mq_meet_loss(topic.store, false);
	request.groups = mq_group_rows(topic.relation, NULL);
	tracing.now = GetCurrentTimestamp();
	mq_trace_key(topic.store, &request);
	return (Datum) 0;
}
