/*
 * sql_read.c
 *	  mq_messages and mq_find_key.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "optimizer/optimizer.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "api/sql/sql_read.h"
#include "backend/read/lookup.h"
#include "backend/read/scan.h"
#include "datum/args.h"
#include "log/request.h"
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
	int64 counted; /* rows without columns that are still to be given */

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

/* mq_messages(topic, queue, from_offset, since, until, tags, max_messages) */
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

	/*
	 * Assume that the query pages.  The plan node changes that if it knows
	 * better.
	 */
	reading->stream.mode = MQ_READ_PAGE;
	return &reading->stream;
}

/* False if the planner does not know it, or it is NULL. */
static bool
known_arg(PlannerInfo *root, const FuncExpr *call, int number, Datum *value)
{
	const Const *known = (Const *)
		estimate_expression_value(root, list_nth(call->args, number));

	if (!IsA(known, Const) || known->constisnull)
		return false;
	*value = known->constvalue;
	return true;
}

/* The topic, or NULL if the call will refuse it when it runs. */
static MqTopic *
topic_if_readable(const char *name)
{
	Oid relation = get_relname_relid(name, get_namespace_oid(MQ_SCHEMA, true));

	return OidIsValid(relation) && mq_is_topic(relation) &&
				   mq_may_read(relation) ?
			   mq_topic_for_reading(relation) :
			   NULL;
}

/*
 * How many rows a call of mq_messages returns; negative if that is not known.
 */
double
mq_messages_estimate(PlannerInfo *root, const FuncExpr *call)
{
	MqScanBounds bounds = MQ_WHOLE_TOPIC;
	MqTopic *topic = NULL;
	Datum value;
	double rows;

	if (known_arg(root, call, 0, &value))
		topic = topic_if_readable(TextDatumGetCString(value));
	if (!topic)
		return -1;
	if (known_arg(root, call, 1, &value) &&
		(uint64) DatumGetInt64(value) < MQ_MAX_QUEUES)
	{
		bounds.all_queues = false;
		bounds.queues = bms_make_singleton(DatumGetInt64(value));
	}
	if (known_arg(root, call, 2, &value))
		bounds.from_offset = DatumGetInt64(value);
	if (known_arg(root, call, 3, &value))
		bounds.since = DatumGetTimestampTz(value);
	if (known_arg(root, call, 4, &value))
		bounds.until = DatumGetTimestampTz(value);
	if (known_arg(root, call, 5, &value) &&
		ARR_NDIM(DatumGetArrayTypeP(value)) > 0)
		mq_filter_set_tags(&bounds.filter, DatumGetArrayTypeP(value));

	mq_wait_for_topic(topic);
	rows = mq_bounds_size(topic, &bounds);
	if (bounds.filter.tags)
		rows *= mq_bounds_tag_share(topic, &bounds);
	return known_arg(root, call, 6, &value) ? Min(rows, DatumGetInt64(value)) :
											  rows;
}

/* mq_find_key(topic, key, since, until, max_messages) */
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
	bounds->is_for_count = reading->stream.source.columns == 0;

	/* max_messages counts the rows that the query drops, too. */
	if (reading->remaining == PG_INT64_MAX)
		bounds->filter.searches = reading->stream.searches;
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
	if (!reading->scan && !reading->lookup)
		start(reading, snapshot);
	reading->remaining--;
	if (stream->source.columns == 0 && reading->scan && reading->counted == 0)
		reading->counted = mq_scan_count(reading->scan, snapshot);
	if (reading->counted > 0)
	{
		reading->counted--;
		memset(nulls, true, MQ_COLUMNS * sizeof(bool));
		return true;
	}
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
