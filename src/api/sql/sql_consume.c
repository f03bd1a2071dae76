/*
 * sql_consume.c
 *	  The calls on a message that a pull has delivered.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "backend/consume/lease.h"
#include "datum/args.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_ack);
PG_FUNCTION_INFO_V1(mq_extend);
PG_FUNCTION_INFO_V1(mq_nack);
PG_FUNCTION_INFO_V1(mq_release);

/* For a call that begins with topic, group and id. */
static MqMember *
open_member(FunctionCallInfo fcinfo, const MqGroup **group,
			const pg_uuid_t **id)
{
	MqMember *member = mq_open_member(MQ_ARG(0), MQ_ARG(1), MQ_ACCESS_CONSUME,
									  group);

	*id = DatumGetUUIDP(mq_required(MQ_ARG(2), "id"));
	mq_refuse_broadcast(*group);
	return member;
}

static int64
attempt_arg(NullableDatum arg)
{
	return mq_optional_integer_arg(arg, "attempt", 1, PG_INT64_MAX,
								   MQ_ANY_ATTEMPT);
}

/* mq_ack(topic, consumer_group, id, attempt) */
Datum
mq_ack(PG_FUNCTION_ARGS)
{
	const MqGroup *group;
	const pg_uuid_t *id;
	MqMember *member = open_member(fcinfo, &group, &id);

	PG_RETURN_BOOL(mq_lease_end(member, id, attempt_arg(MQ_ARG(3))));
}

/* mq_extend(topic, consumer_group, id, lease, attempt) */
Datum
mq_extend(PG_FUNCTION_ARGS)
{
	const MqGroup *group;
	const pg_uuid_t *id;
	MqMember *member = open_member(fcinfo, &group, &id);
	int64 lease_us = mq_duration_arg(MQ_ARG(3), "lease", false);

	PG_RETURN_BOOL(
		mq_lease_extend(member, id, attempt_arg(MQ_ARG(4)), lease_us));
}

/*
 * The common part of mq_nack and mq_release, whose fourth argument is "delay".
 */
static bool
hand_back(FunctionCallInfo fcinfo, MqNack nack)
{
	const MqGroup *group;
	const pg_uuid_t *id;
	MqMember *member = open_member(fcinfo, &group, &id);

	nack.has_delay = !PG_ARGISNULL(3);
	if (nack.has_delay)
		nack.delay_us = mq_duration_arg(MQ_ARG(3), "delay", true);
	if (mq_lease_nack(member, group, id, &nack))
		return true;
	if (nack.attempt == MQ_ANY_ATTEMPT)
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg(
				 "message %s is not leased to group \"%s\", and was not pulled in this transaction",
				 DatumGetCString(
					 DirectFunctionCall1(uuid_out, PG_GETARG_DATUM(2))),
				 group->name),
			 errhint(
				 "Pull it with a lease, or hand it back before the transaction ends. With attempt, a lease that has ended gives false instead.")));
	return false;
}

/* mq_nack(topic, consumer_group, id, delay, reason, dead, attempt) */
Datum
mq_nack(PG_FUNCTION_ARGS)
{
	MqNack nack = {.attempt = attempt_arg(MQ_ARG(6)),
				   .dead = DatumGetBool(mq_required(MQ_ARG(5), "dead"))};

	if (!PG_ARGISNULL(4))
		nack.reason = mq_text_prefix(PG_GETARG_DATUM(4), MQ_MAX_REASON_BYTES);
	PG_RETURN_BOOL(hand_back(fcinfo, nack));
}

/* mq_release(topic, consumer_group, id, delay, attempt) */
Datum
mq_release(PG_FUNCTION_ARGS)
{
	MqNack nack = {.attempt = attempt_arg(MQ_ARG(4)), .is_release = true};

	PG_RETURN_BOOL(hand_back(fcinfo, nack));
}
