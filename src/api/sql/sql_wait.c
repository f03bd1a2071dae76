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
	FunctionCallInfo fcinfo;
	MemoryContext context; /* outlasts each look */
	Wanted *topics;
	int count;
	bool is_for_handler;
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
 * Leaves no lock behind, so that a waiter keeps no DROP or seek waiting.  If
 * the answer is not needed, it only checks the arguments.
 */
static bool
look_at(Wait *wait, int index, bool is_needed)
{
	FunctionCallInfo fcinfo = wait->fcinfo;
	MqLook look = {.due_at = DT_NOEND};
	MqTopicRef topic;
	MqGroup group;
	NameData name;
	NameData consumer;
	LOCKMODE mode;
	MqInstant due_at;
	bool ready;

	/* Queueing here would keep the lines of our other topics asleep. */
	if (!mq_try_open_topic(wait->topics[index].name, MQ_ACCESS_WAIT, &topic))
	{
		retry_soon(wait);
		return false;
	}
	mq_name_arg(MQ_ARG(ARG_GROUP), "consumer_group", &name);
	mode = try_lock_group(topic.relation, NameStr(name), wait);
	look.topic = topic.store;
	group = *mq_open_group(&topic, MQ_ARG(ARG_GROUP), MQ_ACCESS_WAIT, NoLock);
	if (wait->is_for_handler)
		mq_use_handlers_order(&group);
	look.group = &group;
	mq_consumer_arg(MQ_ARG(ARG_CONSUMER), look.group, &consumer);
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

/* The first look reports a wrong name, wherever it stands. */
static int
first_ready(Wait *wait)
{
	MqInstant now = mq_instant();
	int ready = NONE;

	wait->is_last_look = now >= wait->deadline;

	/* Not at every look, or each rejected message would cost a record. */
	wait->should_pass = wait->is_last_look || now >= wait->pass_at;
	if (wait->should_pass)
		wait->pass_at = now + MQ_MS(PASS_INTERVAL_MS);
	for (int i = 0; i < wait->count && (ready == NONE || !wait->is_in_line);
		 i++)
		if (look_at(wait, i, ready == NONE))
			ready = i;
	return ready;
}

/* A busy consumer never has to get in line, so the first look does not. */
static int
wait_for_any(FunctionCallInfo fcinfo, Wanted *topics, int count,
			 bool is_for_handler)
{
	int64 timeout = mq_duration_us(
		DatumGetIntervalP(mq_required(MQ_ARG(ARG_TIMEOUT), "timeout")));
	MqInstant now = mq_instant();
	MqInstant deadline = now + timeout;
	Wait wait = {.fcinfo = fcinfo,
				 .context = CurrentMemoryContext,
				 .topics = topics,
				 .count = count,
				 .is_for_handler = is_for_handler,
				 .deadline = deadline,
				 .wake_at = deadline,
				 .pass_at = now + MQ_MS(PASS_INTERVAL_MS)};
	MemoryContext scratch = AllocSetContextCreate(wait.context, "mq_wait",
												  ALLOCSET_DEFAULT_SIZES);
	int ready;

	if (timeout < 0)
		(void) mq_duration_arg(MQ_ARG(ARG_TIMEOUT), "timeout", true);
	MemoryContextSwitchTo(scratch);
	while ((ready = first_ready(&wait)) == NONE && !wait.is_last_look)
	{
		MemoryContextReset(scratch);
		if (wait.is_in_line)
			mq_wait_sleep(wait.wake_at);
		else
			mq_wait_begin(count);
		wait.is_in_line = true;
		wait.wake_at = deadline;
	}
	mq_wait_end(ready != NONE);
	MemoryContextSwitchTo(wait.context);
	MemoryContextDelete(scratch);
	return ready;
}

Datum
mq_wait(PG_FUNCTION_ARGS)
{
	Wanted topic = {.name = MQ_ARG(ARG_TOPICS)};

	PG_RETURN_BOOL(wait_for_any(fcinfo, &topic, 1, false) != NONE);
}

void
mq_wait_as_handler(NullableDatum topic, NullableDatum group,
				   NullableDatum consumer, int64 timeout_us)
{
	LOCAL_FCINFO(fcinfo, ARG_CONSUMER + 1);
	Interval timeout = {.time = timeout_us};

	MQ_ARG(ARG_GROUP) = group;
	MQ_ARG(ARG_TIMEOUT) = (NullableDatum){IntervalPGetDatum(&timeout), false};
	MQ_ARG(ARG_CONSUMER) = consumer;
	(void) wait_for_any(fcinfo, &(Wanted){.name = topic}, 1, true);
}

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
	ready = wait_for_any(fcinfo, topics, count, false);
	if (ready == NONE)
		PG_RETURN_NULL();
	PG_RETURN_TEXT_P(DatumGetTextPCopy(names[ready]));
}
