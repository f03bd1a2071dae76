/*
 * sql_wait.c
 *	  mq_wait and mq_wait_any.
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "api/sql/sql_wait.h"
#include "backend/consume/wait.h"
#include "backend/lock.h"
#include "datum/args.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_wait);
PG_FUNCTION_INFO_V1(mq_wait_any);

#define LOCK_RETRY_MS 20
#define PASS_INTERVAL_MS 1000
#define MAX_TOPICS 1000
#define NONE (-1)

enum
{
	ARG_TOPICS,
	ARG_GROUP,
	ARG_TIMEOUT,
	ARG_CONSUMER
};

typedef struct Wanted
{
	NullableDatum name;
	MqRejected *rejected;
	uint64 catalog_changes; /* when that was made */
} Wanted;

typedef struct Wait
{
	/* What the caller asks for. */
	Wanted *topics;
	int count;
	NullableDatum group;
	NullableDatum consumer;
	bool is_for_handler;

	MemoryContext context; /* outlasts each look */
	bool is_in_line;
	bool is_last_look;
	bool should_pass;
	MqInstant deadline;
	MqInstant wake_at;
	MqInstant pass_at; /* when rejected messages are next passed */
} Wait;

static void
retry_soon(Wait *wait)
{
	MqInstant soon = mq_instant() + MQ_MS(LOCK_RETRY_MS);

	wait->wake_at = Min(wait->wake_at, soon);
}

/*
 * Whoever is changing the group wakes us before the change can be seen, and
 * may take longer than our timeout: so do not queue for the lock, but retry.
 */
static LOCKMODE
try_lock_group(Oid topic, const char *name, Wait *wait)
{
	if (mq_try_lock_group(topic, name, MQ_KEEP_GROUP))
		return MQ_KEEP_GROUP;
	retry_soon(wait);
	return mq_try_lock_group(topic, name, MQ_USE_GROUP) ? MQ_USE_GROUP :
														  NoLock;
}

static MqRejected *
rejected_of(Wait *wait, Wanted *wanted, int queues)
{
	if (wanted->rejected && wanted->catalog_changes == mq_catalog_changes)
		return wanted->rejected;
	if (wanted->rejected)
		pfree(wanted->rejected);
	wanted->catalog_changes = mq_catalog_changes;
	return wanted->rejected = MemoryContextAllocZero(wait->context,
													 queues *
														 sizeof(MqRejected));
}

/*
 * Whether one topic has a message for the group.  It leaves no lock behind, so
 * that a waiter keeps no DROP or seek waiting.  If the answer is not needed,
 * it only checks the arguments.
 */
static bool
look_at(Wait *wait, int index, bool is_needed)
{
	MqLook look = {.is_last = wait->is_last_look, .due_at = DT_NOEND};
	MqTopicRef topic;
	MqGroup group;
	NameData name;
	NameData consumer;
	LOCKMODE mode;
	MqInstant due_at;
	bool ready;

	/*
	 * Do not queue for the topic's lock.  We may be the first waiter of other
	 * topics, and those behind us count on us to wake them.
	 */
	if (!mq_try_open_topic(wait->topics[index].name, MQ_ACCESS_WAIT, &topic))
	{
		retry_soon(wait);
		return false;
	}
	mq_name_arg(wait->group, "consumer_group", &name);
	mode = try_lock_group(topic.relation, NameStr(name), wait);
	look.topic = topic.store;
	group = *mq_open_group(&topic, wait->group, MQ_ACCESS_WAIT, NoLock);
	if (wait->is_for_handler)
		mq_use_handlers_order(&group);
	look.group = &group;
	mq_consumer_arg(wait->consumer, look.group, &consumer);
	look.consumer = NameStr(consumer);
	look.rejected = rejected_of(wait, &wait->topics[index], topic.queues);
	if (wait->is_in_line)
		mq_wait_watch(index, &look);

	if (wait->should_pass && mode == MQ_KEEP_GROUP)
		look.passes = makeStringInfo();
	ready = is_needed && mode != NoLock && mq_wait_look(&look);
	due_at = mq_instant_at(look.due_at);
	if (look.has_rejected)
		due_at = Min(due_at, wait->pass_at);
	if (due_at < wait->wake_at && wait->is_in_line && mq_wait_is_first(index))
		wait->wake_at = due_at;
	if (mode != NoLock)
		mq_unlock_group(topic.relation, NameStr(name), mode);
	mq_unlock_topic(&topic, MQ_ACCESS_WAIT);
	return ready;
}

/*
 * The index of the first topic that is ready, or NONE.  The first look visits
 * all topics, so that a wrong name is reported wherever it stands.
 */
static int
first_ready(Wait *wait)
{
	MqInstant now = mq_instant();
	int ready = NONE;

	wait->is_last_look = now >= wait->deadline;

	/*
	 * Pass the messages that the group's filter rejects only now and then, or
	 * each would cost a record.
	 */
	wait->should_pass = wait->is_last_look || now >= wait->pass_at;
	if (wait->should_pass)
		wait->pass_at = now + MQ_MS(PASS_INTERVAL_MS);
	for (int i = 0; i < wait->count && (ready == NONE || !wait->is_in_line);
		 i++)
		if (look_at(wait, i, ready == NONE))
			ready = i;
	return ready;
}

/*
 * Wait until a topic is ready, and return its index; NONE at the timeout.  We
 * join the waiters only after a first look, so a busy consumer never has to.
 */
static int
wait_for_any(Wait *wait, int64 timeout_us)
{
	MqInstant now = mq_instant();
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext,
												  "mq_wait",
												  ALLOCSET_DEFAULT_SIZES);
	int ready;

	wait->wake_at = wait->deadline = now + timeout_us;
	wait->pass_at = now + MQ_MS(PASS_INTERVAL_MS);
	wait->context = MemoryContextSwitchTo(scratch);
	while ((ready = first_ready(wait)) == NONE && !wait->is_last_look)
	{
		MemoryContextReset(scratch);
		if (wait->is_in_line)
			mq_wait_sleep(wait->wake_at);
		else
			mq_wait_begin(wait->count);
		wait->is_in_line = true;
		wait->wake_at = wait->deadline;
	}
	mq_wait_end(ready != NONE);
	MemoryContextSwitchTo(wait->context);
	MemoryContextDelete(scratch);
	return ready;
}

/* The same, with the other arguments of mq_wait or mq_wait_any. */
static int
wait_as_called(FunctionCallInfo fcinfo, Wanted *topics, int count)
{
	Wait wait = {.topics = topics,
				 .count = count,
				 .group = MQ_ARG(ARG_GROUP),
				 .consumer = MQ_ARG(ARG_CONSUMER)};
	int64 timeout_us = mq_duration_us(
		DatumGetIntervalP(mq_required(MQ_ARG(ARG_TIMEOUT), "timeout")));

	/* Unlike other durations it has no upper limit, so check only this one. */
	if (timeout_us < 0)
		(void) mq_duration_arg(MQ_ARG(ARG_TIMEOUT), "timeout", true);
	return wait_for_any(&wait, timeout_us);
}

/* mq_wait(topic, consumer_group, timeout, consumer) */
Datum
mq_wait(PG_FUNCTION_ARGS)
{
	Wanted topic = {.name = MQ_ARG(ARG_TOPICS)};

	PG_RETURN_BOOL(wait_as_called(fcinfo, &topic, 1) != NONE);
}

void
mq_wait_as_handler(NullableDatum topic, NullableDatum group,
				   NullableDatum consumer, int64 timeout_us)
{
	Wanted wanted = {.name = topic};
	Wait wait = {.topics = &wanted,
				 .count = 1,
				 .group = group,
				 .consumer = consumer,
				 .is_for_handler = true};

	(void) wait_for_any(&wait, timeout_us);
}

/* mq_wait_any(topics, consumer_group, timeout, consumer) */
Datum
mq_wait_any(PG_FUNCTION_ARGS)
{
	int count;
	Datum *names = mq_array_arg(MQ_ARG(ARG_TOPICS), "topics", &count);
	Wanted *topics;
	int ready;

	if (count == 0)
		mq_invalid_argument(errmsg("topics must not be empty"));
	if (count > MAX_TOPICS)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("%d topics are more than the limit of %d",
							   count, MAX_TOPICS)));
	topics = palloc0(count * sizeof(Wanted));
	for (int i = 0; i < count; i++)
		topics[i].name.value = names[i];
	ready = wait_as_called(fcinfo, topics, count);
	if (ready == NONE)
		PG_RETURN_NULL();
	PG_RETURN_TEXT_P(DatumGetTextPCopy(names[ready]));
}
