/*
 * sql_consume.c
 *	  mq_pull, and the calls on what it has delivered.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "api/result.h"
#include "backend/consume/client.h"
#include "backend/consume/lease.h"
#include "backend/consume/pull.h"
#include "backend/lock.h"
#include "datum/args.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_pull);
PG_FUNCTION_INFO_V1(mq_ack);
PG_FUNCTION_INFO_V1(mq_extend);
PG_FUNCTION_INFO_V1(mq_nack);
PG_FUNCTION_INFO_V1(mq_release);

#define MIN_KEPT_HEAP_BYTES ((size_t) 1024 * 1024)
#define MAX_KEPT_HEAP_BYTES ((size_t) 8 * 1024 * 1024)

typedef struct PullResult
{
	MqResult rows;
	Datum topic;
} PullResult;

static void
refuse_broadcast(const MqGroup *group)
{
	if (group->broadcast)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("broadcast group \"%s\" has no leases or retries",
						group->name),
				 errhint(
					 "Roll the transaction back to get a message again.")));
}

static void
add_row(const MqMessage *message, int32 attempt, void *argument)
{
	PullResult *result = argument;

	mq_result_message(&result->rows, message, result->topic, attempt);
	mq_result_end_row(&result->rows);
}

/*
 * glibc gives the top of its heap back to the kernel whenever 128 kB are free
 * there, so each pull would fault the pages of its result in again.  Freeing
 * one large block, as any large sort does, raises that limit for good, to twice
 * the block.  Only a backend that makes large pulls needs a high limit.
 */
static void
keep_heap(size_t result_bytes)
{
	static size_t kept;
	size_t wanted = Min(Max(result_bytes, MIN_KEPT_HEAP_BYTES),
						MAX_KEPT_HEAP_BYTES);

	if (wanted <= kept)
		return;
	kept = pg_nextpower2_size_t(wanted);
	pfree(palloc(kept));
}

Datum
mq_pull(PG_FUNCTION_ARGS)
{
	PullResult result;
	MqPullRequest request = {.snapshot = GetActiveSnapshot(),
							 .emit = add_row,
							 .argument = &result};
	const MqGroup *group;
	MqTopicRef topic;
	NameData consumer;

	request.max_messages = mq_integer_arg(MQ_ARG(2), "max_messages", 1,
										  PG_INT64_MAX);
	if (!PG_ARGISNULL(3))
		request.lease_us = mq_duration_arg(MQ_ARG(3), "lease", false);
	mq_result_begin(&result.rows, fcinfo);
	mq_check_message_columns(result.rows.set->setDesc, 0);

	mq_open_topic(MQ_ARG(0), MQ_ACCESS_CONSUME, &topic);
	group = mq_open_group(&topic, MQ_ARG(1), MQ_ACCESS_CONSUME, MQ_USE_GROUP);
	if (request.lease_us != 0)
		refuse_broadcast(group);
	mq_consumer_arg(MQ_ARG(4), group, &consumer);
	request.consumer = NameStr(consumer);
	result.topic = CStringGetTextDatum(NameStr(topic.name));

	mq_pull_messages(topic.store, group, &request);
	keep_heap(MemoryContextMemAllocated(
		result.rows.set->econtext->ecxt_per_query_memory, true));
	mq_client_check_if_late();
	return (Datum) 0;
}

/* For a call that begins with topic, group and id. */
static MqMember *
open_member(FunctionCallInfo fcinfo, const MqGroup **group,
			const pg_uuid_t **id)
{
	MqMember *member = mq_open_member(MQ_ARG(0), MQ_ARG(1), MQ_ACCESS_CONSUME,
									  group);

	*id = DatumGetUUIDP(mq_required(MQ_ARG(2), "id"));
	refuse_broadcast(*group);
	return member;
}

static int64
attempt_arg(NullableDatum arg)
{
	return mq_optional_integer_arg(arg, "attempt", 1, PG_INT64_MAX,
								   MQ_ANY_ATTEMPT);
}

Datum
mq_ack(PG_FUNCTION_ARGS)
{
	const MqGroup *group;
	const pg_uuid_t *id;
	MqMember *member = open_member(fcinfo, &group, &id);

	PG_RETURN_BOOL(mq_lease_end(member, id, attempt_arg(MQ_ARG(3))));
}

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

/* The fourth argument is the delay. */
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

Datum
mq_nack(PG_FUNCTION_ARGS)
{
	MqNack nack = {.attempt = attempt_arg(MQ_ARG(6)),
				   .dead = DatumGetBool(mq_required(MQ_ARG(5), "dead"))};

	if (!PG_ARGISNULL(4))
		nack.reason = mq_text_prefix(PG_GETARG_DATUM(4), MQ_MAX_REASON_BYTES);
	PG_RETURN_BOOL(hand_back(fcinfo, nack));
}

Datum
mq_release(PG_FUNCTION_ARGS)
{
	MqNack nack = {.attempt = attempt_arg(MQ_ARG(4)), .is_release = true};

	PG_RETURN_BOOL(hand_back(fcinfo, nack));
}
