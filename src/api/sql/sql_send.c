/*
 * sql_send.c
 *	  mq_send and mq_send_once, which share a C function for each body type.
 */
#include "postgres.h"

#include "api/dedup_id.h"
#include "backend/send/once.h"
#include "compat.h"
#include "datum/args.h"
#include "datum/jsonb_text.h"
#include "datum/row.h"
#include "log/request.h"
#include "schema/checks.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_send_text);
PG_FUNCTION_INFO_V1(mq_send_jsonb);
PG_FUNCTION_INFO_V1(mq_send_bytea);

/* After the topic, and after the dedup key if there is one. */
typedef enum Argument
{
	ARG_BODY,
	ARG_KEY,
	ARG_TAG,
	ARG_HEADERS,
	ARG_EXTRA_KEYS,
	ARG_QUEUE,
	ARG_DELAY,
	ARG_DELIVER_AT,
	SHARED_ARGS
} Argument;

#define NUMBER_OF(argument) (PG_NARGS() - SHARED_ARGS + (argument))
#define ARG(argument) MQ_ARG(NUMBER_OF(argument))

static Oid
key_type(FunctionCallInfo fcinfo)
{
	FmgrInfo *call = fcinfo->flinfo;

	if (!call->fn_extra)
	{
		Oid *type = MemoryContextAlloc(call->fn_mcxt, sizeof(Oid));

		*type = get_fn_expr_argtype(call, NUMBER_OF(ARG_KEY));
		call->fn_extra = type;
	}
	return *(Oid *) call->fn_extra;
}

/* Most sends have none of the arguments that follow the key. */
static inline bool
has_options(const NullableDatum *args)
{
	return !(args[ARG_TAG].isnull && args[ARG_HEADERS].isnull &&
			 args[ARG_EXTRA_KEYS].isnull && args[ARG_QUEUE].isnull &&
			 args[ARG_DELAY].isnull && args[ARG_DELIVER_AT].isnull);
}

static void
set_options(MqSend *send, const NullableDatum *args, int queues)
{
	mq_set_tag(send, args[ARG_TAG]);
	mq_set_headers(send, args[ARG_HEADERS]);
	mq_set_extra_keys(send, args[ARG_EXTRA_KEYS]);
	send->queue = mq_optional_integer_arg(args[ARG_QUEUE], "queue", 0,
										  queues - 1, MQ_ANY_QUEUE);
	send->due_at = mq_due_time_arg(args[ARG_DELAY], args[ARG_DELIVER_AT]);
}

static Datum
send_body(FunctionCallInfo fcinfo, const char *body, size_t length,
		  bool binary)
{
	const NullableDatum *args = &fcinfo->args[NUMBER_OF(ARG_BODY)];
	MqTopicRef topic;
	pg_uuid_t *id = palloc(sizeof(pg_uuid_t));
	MqSend send = mq_blank_send;

	mq_open_topic(MQ_ARG(0), MQ_ACCESS_SEND, &topic);
	send.has_id = NUMBER_OF(ARG_BODY) > 1;
	if (send.has_id)
		mq_dedup_id(MQ_ARG(1), &send.message.head.id);
	mq_set_body(&send, body, length, binary);
	if (!args[ARG_KEY].isnull)
		mq_set_key(&send, args[ARG_KEY], key_type(fcinfo));
	if (has_options(args))
		set_options(&send, args, topic.queues);

	if (!send.has_id)
		mq_send_message(topic.store, &send);
	else if (!mq_send_unless_present(topic.store, &send))
		PG_RETURN_NULL();
	*id = send.message.head.id;
	if (topic.has_checks)
		mq_check_send(topic.relation, &send.message);
	PG_RETURN_UUID_P(id);
}

static Datum
send_varlena(FunctionCallInfo fcinfo, bool binary)
{
	struct varlena *body = PG_DETOAST_DATUM_PACKED(
		mq_required(ARG(ARG_BODY), "body"));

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
	Jsonb *body = DatumGetJsonbP(mq_required(ARG(ARG_BODY), "body"));
	size_t length;
	const char *json;

	/*
	 * Printing needs mqstore.max_message_size, which only preloading defines.
	 */
	mq_require_library();
	json = mq_jsonb_text(body, &length);
	return send_body(fcinfo, json, length, false);
}
