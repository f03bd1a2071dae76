/*
 * sql_send.c
 *	  mq_send.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/jsonb.h"
#include "utils/timestamp.h"

#include "api/args.h"
#include "api/row.h"
#include "api/topics.h"
#include "backend/xact.h"
#include "compat.h"

PG_FUNCTION_INFO_V1(mq_send_text);
PG_FUNCTION_INFO_V1(mq_send_jsonb);
PG_FUNCTION_INFO_V1(mq_send_bytea);

enum
{
	ARG_TOPIC,
	ARG_BODY,
	ARG_KEY,
	ARG_TAG,
	ARG_HEADERS,
	ARG_EXTRA_KEYS,
	ARG_QUEUE,
	ARG_DELAY,
	ARG_DELIVER_AT
};

/* A batch opens its topic once: while we hold the lock, nothing has changed. */
static const MqTopicRef *
open_topic(NullableDatum name)
{
	static MqTopicRef last;
	static size_t last_length;
	static uint64 epoch;
	static uint64 changes;
	static Oid user;
	text *value = DatumGetTextPP(mq_required(name, "topic"));
	size_t length = VARSIZE_ANY_EXHDR(value);

	if (user == GetUserId() && epoch == mq_xact_epoch &&
		changes == mq_catalog_changes && !XactReadOnly &&
		length == last_length &&
		memcmp(VARDATA_ANY(value), NameStr(last.name), length) == 0)
		return &last;

	user = InvalidOid;
	epoch = mq_xact_epoch;
	changes = mq_catalog_changes;
	mq_open_topic(name, MQ_ACCESS_SEND, &last);
	last_length = length;
	user = GetUserId();
	return &last;
}

/* 0 for at once. */
static TimestampTz
due_time(NullableDatum delay, NullableDatum deliver_at)
{
	TimestampTz now;
	int64 ahead;

	if (delay.isnull && deliver_at.isnull)
		return 0;
	if (!delay.isnull && !deliver_at.isnull)
		mq_invalid_argument(errmsg("cannot give both delay and deliver_at"));
	now = GetCurrentTimestamp();
	if (delay.isnull)
		ahead = Max(DatumGetTimestampTz(deliver_at.value), now) - now;
	else
		ahead = mq_duration_us(DatumGetIntervalP(delay.value));
	mq_check_horizon(ahead, delay.isnull ? "deliver_at" : "delay");
	return now + ahead;
}

static Oid
key_type(FmgrInfo *call)
{
	if (!call->fn_extra)
	{
		Oid *type = MemoryContextAlloc(call->fn_mcxt, sizeof(Oid));

		*type = get_fn_expr_argtype(call, ARG_KEY);
		call->fn_extra = type;
	}
	return *(Oid *) call->fn_extra;
}

static Datum
send_body(FunctionCallInfo fcinfo, const char *body, size_t length,
		  bool binary)
{
	const MqTopicRef *topic = open_topic(MQ_ARG(ARG_TOPIC));
	pg_uuid_t *id = palloc(sizeof(pg_uuid_t));
	MqSend send = {0};

	mq_set_body(&send, body, length, binary);
	if (!PG_ARGISNULL(ARG_KEY))
		mq_set_key(&send, MQ_ARG(ARG_KEY), key_type(fcinfo->flinfo));
	mq_set_tag(&send, MQ_ARG(ARG_TAG));
	mq_set_headers(&send, MQ_ARG(ARG_HEADERS));
	mq_set_extra_keys(&send, MQ_ARG(ARG_EXTRA_KEYS));
	send.queue = mq_optional_integer_arg(MQ_ARG(ARG_QUEUE), "queue", 0,
										 topic->queues - 1, MQ_ANY_QUEUE);
	send.due_at = due_time(MQ_ARG(ARG_DELAY), MQ_ARG(ARG_DELIVER_AT));

	mq_send_message(topic->store, &send);
	*id = send.message.head.id;
	PG_RETURN_UUID_P(id);
}

static Datum
send_varlena(FunctionCallInfo fcinfo, bool binary)
{
	struct varlena *body = PG_DETOAST_DATUM_PACKED(
		mq_required(MQ_ARG(ARG_BODY), "body"));

	return send_body(fcinfo, VARDATA_ANY(body), VARSIZE_ANY_EXHDR(body),
					 binary);
}

/* Also for json, which is stored as text. */
Datum
mq_send_text(PG_FUNCTION_ARGS)
{
	return send_varlena(fcinfo, false);
}

Datum
mq_send_bytea(PG_FUNCTION_ARGS)
{
	return send_varlena(fcinfo, true);
}

Datum
mq_send_jsonb(PG_FUNCTION_ARGS)
{
	Jsonb *body = DatumGetJsonbP(mq_required(MQ_ARG(ARG_BODY), "body"));
	StringInfoData json;

	initStringInfo(&json);
	(void) JsonbToCString(&json, &body->root, VARSIZE(body));
	return send_body(fcinfo, json.data, json.len, false);
}
