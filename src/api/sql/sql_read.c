/*
 * sql_read.c
 *	  mq_messages and mq_find_key.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/snapmgr.h"

#include "api/sql/sql_read.h"
#include "backend/read/lookup.h"
#include "backend/read/scan.h"
#include "backend/serializable.h"
#include "datum/args.h"
#include "schema/topics.h"
#include "store/files/readers.h"

PG_FUNCTION_INFO_V1(mq_messages);
PG_FUNCTION_INFO_V1(mq_find_key);

typedef struct Reading
{
	MqStream stream;
	MqScan *scan; /* or else */
	MqLookup *lookup;
	int64 remaining;
} Reading;

static Reading *
begin_reading(FunctionCallInfo fcinfo, MqTopicRef *topic)
{
	Reading *reading = palloc0(sizeof(Reading));

	mq_open_topic(MQ_ARG(0), MQ_ACCESS_READ, topic);
	reading->stream.source = (MqRowSource){CStringGetTextDatum(
											   NameStr(topic->name)),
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
	MqTopicRef topic;
	Reading *reading = begin_reading(fcinfo, &topic);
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
			mq_integer_arg(MQ_ARG(1), "queue", 0, topic.queues - 1));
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
	reading->remaining = limit_arg(MQ_ARG(6));
	mq_serializable_will_scan(topic.relation, topic.store,
							  GetActiveSnapshot());
	reading->scan = mq_scan_begin(topic.store, &bounds);
	return &reading->stream;
}

static MqStream *
begin_find_key(FunctionCallInfo fcinfo)
{
	MqTopicRef topic;
	Reading *reading = begin_reading(fcinfo, &topic);
	int length;
	const char *key = mq_sought_key_arg(fcinfo, 1, &length);
	MqSought sought = mq_sought(MQ_BY_ANY_KEY, pnstrdup(key, length), length);

	reading->remaining = limit_arg(MQ_ARG(4));
	sought.since = mq_optional_time_arg(MQ_ARG(2), DT_NOBEGIN);
	sought.until = mq_optional_time_arg(MQ_ARG(3), DT_NOEND);
	mq_serializable_will_look_up(topic.relation, topic.store,
								 GetActiveSnapshot(), &sought);
	reading->lookup = mq_lookup_begin(topic.store, &sought);
	return &reading->stream;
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
										 next_row};
const MqStreamKind mq_find_key_stream = {mq_find_key, 0, begin_find_key,
										 next_row};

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
