/*
 * sql_remove.c
 *	  mq_cancel, mq_reschedule and mq_erase.
 */
#include "postgres.h"

#include "utils/snapmgr.h"

#include "backend/remove/cancel.h"
#include "backend/remove/erase_key.h"
#include "datum/args.h"
#include "schema/checks.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_cancel);
PG_FUNCTION_INFO_V1(mq_reschedule);
PG_FUNCTION_INFO_V1(mq_erase);

/* mq_cancel(topic, id) */
Datum
mq_cancel(PG_FUNCTION_ARGS)
{
	const pg_uuid_t *id = DatumGetUUIDP(mq_required(MQ_ARG(1), "id"));
	MqTopicRef topic;

	mq_open_topic(MQ_ARG(0), MQ_ACCESS_REMOVE, &topic);
	PG_RETURN_BOOL(mq_delay_cancel(topic.store, id));
}

/* mq_reschedule(topic, id, delay, deliver_at) */
Datum
mq_reschedule(PG_FUNCTION_ARGS)
{
	const pg_uuid_t *id = DatumGetUUIDP(mq_required(MQ_ARG(1), "id"));
	MqTopicRef topic;
	MqMessage moved;

	mq_open_topic(MQ_ARG(0), MQ_ACCESS_REMOVE, &topic);
	if (!mq_delay_move(topic.store, id, mq_due_time_arg(MQ_ARG(2), MQ_ARG(3)),
					   &moved))
		PG_RETURN_BOOL(false);

	/* As after an UPDATE, a constraint that is NOT VALID now applies. */
	if (topic.has_checks)
		mq_check_send(topic.relation, &moved);
	PG_RETURN_BOOL(true);
}

/* mq_erase(topic, key) */
Datum
mq_erase(PG_FUNCTION_ARGS)
{
	int length;
	const char *key = mq_sought_key_arg(fcinfo, 1, &length);
	MqTopicRef topic;

	mq_open_topic(MQ_ARG(0), MQ_ACCESS_REMOVE, &topic);
	PG_RETURN_INT64(
		mq_remove_key(topic.store, key, length, GetActiveSnapshot()));
}
