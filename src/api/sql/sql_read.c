/*
 * sql_read.c
 *	  mq_messages and mq_find_key.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/memutils.h"

#include "api/sql/sql_read.h"
#include "backend/read/lookup.h"
#include "backend/read/scan.h"
#include "datum/args.h"
#include "schema/topics.h"
#include "store/files/readers.h"

PG_FUNCTION_INFO_V1(mq_messages);
PG_FUNCTION_INFO_V1(mq_find_key);

typedef struct Reading
{
	MqStream stream;
	MqTopicRef topic;
	MqScanBounds bounds;
	MqSought sought; /* if it has a key */
	int64 remaining;

	/* One of these, from the first row on. */
	MqScan *scan;
	MqLookup *lookup;
} Reading;

static Reading *
begin_reading(FunctionCallInfo fcinfo)
{
	Reading *reading = palloc0(sizeof(Reading));

	mq_open_topic(MQ_ARG(0), MQ_ACCESS_READ, &reading->topic);
	reading->bounds = MQ_WHOLE_TOPIC;
	reading->stream.source = (MqRowSource){CStringGetTextDatum(
											   NameStr(reading->topic.name)),
										   1, MQ_ALL_COLUMNS};
	return reading;
}

static int64
limit_arg(NullableDatum arg)
{
	return mq_optional_integer_arg(arg, "max_messages", 1, PG_INT64_MAX,
								   PG_INT64_MAX);
}

static MqStream *
begin_messages(FunctionCallInfo fcinfo)
{
	Reading *reading = begin_reading(fcinfo);
	MqScanBounds *bounds = &reading->bounds;

	if (PG_ARGISNULL(1) && !PG_ARGISNULL(2))
		mq_invalid_argument(
			errmsg("from_offset needs a queue"),
			errhint(
				"Offsets count within each queue. Pass queue, or use since."));
	if (!PG_ARGISNULL(1))
	{
		bounds->all_queues = false;
		bounds->queues = bms_make_singleton(
			mq_integer_arg(MQ_ARG(1), "queue", 0, reading->topic.queues - 1));
	}
	bounds->from_offset = mq_optional_integer_arg(MQ_ARG(2), "from_offset", 0,
												  PG_INT64_MAX, 0);
	bounds->since = mq_optional_time_arg(MQ_ARG(3), DT_NOBEGIN);
	bounds->until = mq_optional_time_arg(MQ_ARG(4), DT_NOEND);
	if (!PG_ARGISNULL(5))
	{
		ArrayType *tags = PG_GETARG_ARRAYTYPE_P_COPY(5);

		if (ARR_NDIM(tags) > 0)
			mq_filter_set_tags(&bounds->filter, tags);
	}
	reading->remaining = limit_arg(MQ_ARG(6));

	/* Unless the plan node knows the query better. */
	reading->stream.mode = MQ_READ_PAGE;
	return &reading->stream;
}

static MqStream *
begin_find_key(FunctionCallInfo fcinfo)
{
	Reading *reading = begin_reading(fcinfo);
	int length;
	const char *key = mq_sought_key_arg(fcinfo, 1, &length);

	reading->sought = mq_sought(MQ_BY_ANY_KEY, pnstrdup(key, length), length);
	reading->remaining = limit_arg(MQ_ARG(4));
	reading->bounds.since = mq_optional_time_arg(MQ_ARG(2), DT_NOBEGIN);
	reading->bounds.until = mq_optional_time_arg(MQ_ARG(3), DT_NOEND);
	return &reading->stream;
}

static void
start(Reading *reading, Snapshot snapshot)
{
	MemoryContext caller = MemoryContextSwitchTo(
		GetMemoryChunkContext(reading));
	const MqTopicRef *topic = &reading->topic;
	MqScanBounds *bounds = &reading->bounds;

	bounds->mode = bounds->all_queues ? reading->stream.mode : MQ_READ_PAGE;
	if (reading->sought.key)
		reading->lookup = mq_lookup_begin(topic->relation, topic->store,
										  bounds, snapshot, &reading->sought,
										  1);
	else
		reading->scan = mq_scan_begin(topic->relation, topic->store, bounds,
									  snapshot, false, NULL);
	MemoryContextSwitchTo(caller);
}

static bool
next_row(MqStream *stream, Snapshot snapshot, Datum *values, bool *nulls)
{
	Reading *reading = (Reading *) stream;
	MqMessage message;
	bool found;

	if (reading->remaining == 0)
		return false;
	reading->remaining--;
	if (!reading->scan && !reading->lookup)
		start(reading, snapshot);
	mq_begin_reading();
	found = reading->scan ?
				mq_scan_next(reading->scan, snapshot, &message) :
				mq_lookup_next(reading->lookup, snapshot, &message);
	if (found)
		mq_row_of(&message, &stream->source, values, nulls);
	mq_end_reading();
	return found;
}

const MqStreamKind mq_messages_stream = {mq_messages, 0, begin_messages,
										 next_row, NULL};
const MqStreamKind mq_find_key_stream = {mq_find_key, 0, begin_find_key,
										 next_row, NULL};

Datum
mq_messages(PG_FUNCTION_ARGS)
{
	return mq_stream_call(&mq_messages_stream, fcinfo);
}

Datum
mq_find_key(PG_FUNCTION_ARGS)
{
	return mq_stream_call(&mq_find_key_stream, fcinfo);
}
