/*
 * sql_read.c
 *	  mq_messages and mq_find_key.
 *
 * In FROM, stream_node.c usually runs them without calling them.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "funcapi.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"

#include "api/args.h"
#include "api/sql_read.h"
#include "api/topics.h"
#include "backend/serializable.h"

PG_FUNCTION_INFO_V1(mq_messages);
PG_FUNCTION_INFO_V1(mq_find_key);

static int64
limit_arg(NullableDatum arg)
{
	return mq_optional_integer_arg(arg, "max_messages", 1, PG_INT64_MAX,
								   PG_INT64_MAX);
}

static void
begin_messages(MqStream *stream, FunctionCallInfo fcinfo,
			   const MqTopicRef *topic)
{
	MqScanBounds bounds = MQ_WHOLE_TOPIC;

	if (PG_ARGISNULL(1) && !PG_ARGISNULL(2))
		mq_invalid_argument(
			errmsg("from_offset needs a queue"),
			errhint(
				"Offsets count within each queue. Pass queue, or use since."));
	if (!PG_ARGISNULL(1))
	{
		bounds.all_queues = false;
		bounds.queues = bms_make_singleton(
			mq_integer_arg(MQ_ARG(1), "queue", 0, topic->queues - 1));
	}
	bounds.from_offset = mq_optional_integer_arg(MQ_ARG(2), "from_offset", 0,
												 PG_INT64_MAX, 0);
	bounds.since = mq_optional_time_arg(MQ_ARG(3), DT_NOBEGIN);
	bounds.until = mq_optional_time_arg(MQ_ARG(4), DT_NOEND);
	if (!PG_ARGISNULL(5))
	{
		ArrayType *tags = PG_GETARG_ARRAYTYPE_P_COPY(5);

		if (ARR_NDIM(tags) > 0)
			mq_filter_set_tags(&bounds.filter, tags);
	}
	stream->remaining = limit_arg(MQ_ARG(6));
	mq_serializable_will_scan(topic->relation, topic->store,
							  GetActiveSnapshot());
	stream->scan = mq_scan_begin(topic->store, &bounds);
}

static void
begin_find_key(MqStream *stream, FunctionCallInfo fcinfo,
			   const MqTopicRef *topic)
{
	int length;
	const char *key =
		mq_key_arg(MQ_ARG(1), get_fn_expr_argtype(fcinfo->flinfo, 1), &length);

	mq_check_key_length(length, "key");
	stream->remaining = limit_arg(MQ_ARG(4));
	mq_serializable_will_look_up(topic->relation, topic->store,
								 GetActiveSnapshot(), MQ_BY_ANY_KEY, key,
								 length);
	stream->lookup =
		mq_lookup_begin(topic->store, MQ_BY_ANY_KEY, pnstrdup(key, length),
						length, mq_optional_time_arg(MQ_ARG(2), DT_NOBEGIN),
						mq_optional_time_arg(MQ_ARG(3), DT_NOEND));
}

/* For a call of either function.  Copies what it needs of the arguments. */
MqStream *
mq_stream_begin(FunctionCallInfo fcinfo, bool by_key)
{
	MqStream *stream = palloc0(sizeof(MqStream));
	MqTopicRef topic;

	mq_open_topic(MQ_ARG(0), MQ_ACCESS_READ, &topic);
	stream->source = (MqRowSource){CStringGetTextDatum(NameStr(topic.name)), 1,
								   MQ_ALL_COLUMNS};
	if (by_key)
		begin_find_key(stream, fcinfo, &topic);
	else
		begin_messages(stream, fcinfo, &topic);
	return stream;
}

bool
mq_stream_next(MqStream *stream, Snapshot snapshot, MqMessage *message)
{
	if (stream->remaining == 0)
		return false;
	stream->remaining--;
	return stream->scan ? mq_scan_next(stream->scan, snapshot, message) :
						  mq_lookup_next(stream->lookup, snapshot, message);
}

static Datum
next_row(FunctionCallInfo fcinfo, bool by_key)
{
	Datum values[MQ_COLUMNS];
	bool nulls[MQ_COLUMNS];
	FuncCallContext *call;
	MqMessage message;
	MqStream *stream;

	if (SRF_IS_FIRSTCALL())
	{
		MemoryContext caller;

		call = SRF_FIRSTCALL_INIT();
		caller = MemoryContextSwitchTo(call->multi_call_memory_ctx);
		if (get_call_result_type(fcinfo, NULL, &call->tuple_desc) !=
			TYPEFUNC_COMPOSITE)
			elog(ERROR, "return type must be a row type");
		mq_check_message_columns(call->tuple_desc, 0);
		call->user_fctx = mq_stream_begin(fcinfo, by_key);
		MemoryContextSwitchTo(caller);
	}
	call = SRF_PERCALL_SETUP();
	stream = call->user_fctx;
	if (!mq_stream_next(stream, GetActiveSnapshot(), &message))
		SRF_RETURN_DONE(call);
	mq_row_of(&message, &stream->source, values, nulls);
	SRF_RETURN_NEXT(call, HeapTupleGetDatum(heap_form_tuple(call->tuple_desc,
															values, nulls)));
}

Datum
mq_messages(PG_FUNCTION_ARGS)
{
	return next_row(fcinfo, false);
}

Datum
mq_find_key(PG_FUNCTION_ARGS)
{
	return next_row(fcinfo, true);
}
