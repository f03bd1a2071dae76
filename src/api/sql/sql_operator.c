/*
 * sql_operator.c
 *	  mq_peek and mq_retry.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "api/sql/sql_operator.h"
#include "backend/consume/peek.h"
#include "backend/consume/retry.h"
#include "datum/args.h"
#include "schema/topics.h"
#include "store/files/readers.h"

PG_FUNCTION_INFO_V1(mq_peek);
PG_FUNCTION_INFO_V1(mq_retry);

typedef struct Peeking
{
	MqStream stream;
	MqPeek *peek; /* NULL if the store has never heard of the topic */
	int64 rows_left;
} Peeking;

/* mq_peek(topic, consumer_group, max_messages, consumer) */
static MqStream *
begin_peek(FunctionCallInfo fcinfo)
{
	Peeking *peeking = palloc0(sizeof(Peeking));
	const MqGroup *group;
	MqTopicRef topic;
	NameData consumer;

	peeking->rows_left = mq_integer_arg(MQ_ARG(2), "max_messages", 1,
										PG_INT64_MAX);
	mq_open_topic(MQ_ARG(0), MQ_ACCESS_READ, &topic);
	group = mq_open_group(&topic, MQ_ARG(1), MQ_ACCESS_READ, NoLock);
	mq_consumer_arg(MQ_ARG(3), group, &consumer);
	peeking->stream.source = (MqRowSource){.topic = CStringGetTextDatum(
											   NameStr(topic.name)),
										   .columns = MQ_ALL_COLUMNS};
	if (topic.store)
		peeking->peek = mq_peek_begin(topic.store, group, NameStr(consumer));
	return &peeking->stream;
}

static bool
next_row(MqStream *stream, Snapshot snapshot, Datum *values, bool *nulls)
{
	Peeking *peeking = (Peeking *) stream;
	MqMessage message;
	bool found;

	if (!peeking->peek || peeking->rows_left == 0)
		return false;
	peeking->rows_left--;
	mq_begin_reading();
	found = mq_peek_next(peeking->peek, snapshot, &message,
						 &stream->source.attempt);
	if (found)
		mq_row_of(&message, &stream->source, values, nulls);
	mq_end_reading();
	return found;
}

const MqStreamKind mq_peek_stream = {.function = mq_peek,
									 .begin = begin_peek,
									 .next = next_row};

Datum
mq_peek(PG_FUNCTION_ARGS)
{
	return mq_stream_call(&mq_peek_stream, fcinfo);
}

/* mq_retry(topic, consumer_group, id, delay, dead) */
Datum
mq_retry(PG_FUNCTION_ARGS)
{
	const MqGroup *group;
	MqMember *member = mq_open_member(MQ_ARG(0), MQ_ARG(1), MQ_ACCESS_OWN,
									  &group);
	const pg_uuid_t *id = DatumGetUUIDP(mq_required(MQ_ARG(2), "id"));
	int64 delay_us = PG_ARGISNULL(3) ?
						 0 :
						 mq_duration_arg(MQ_ARG(3), "delay", true);
	bool dead = DatumGetBool(mq_required(MQ_ARG(4), "dead"));

	PG_RETURN_BOOL(mq_retry_change(member, id, delay_us, dead));
}
