/*
 * sql_pull.c
 *	  mq_pull and mq_next.
 */
#include "postgres.h"

#include "nodes/execnodes.h"
#include "utils/builtins.h"

#include "api/held_cursor.h"
#include "api/query/full_run.h"
#include "api/sql/sql_pull.h"
#include "api/undone_cursor.h"
#include "backend/consume/client.h"
#include "backend/consume/lease.h"
#include "backend/consume/pull.h"
#include "backend/lock.h"
#include "backend/xact.h"
#include "datum/args.h"
#include "schema/group_options.h"
#include "schema/topics.h"
#include "store/files/readers.h"

PG_FUNCTION_INFO_V1(mq_pull);
PG_FUNCTION_INFO_V1(mq_next);

typedef struct Pulling
{
	MqStream stream;
	MqPull *pull;			 /* NULL once it has ended */
	MqCursorGuard *guard;	 /* or NULL */
	MqPullingCursor *cursor; /* likewise */
	EState *estate;
	uint64 *count; /* in mq_pull_counts */

	/* To take the locks again, should a savepoint have taken them with it. */
	uint64 epoch;
	MqTopic *topic;
	MqGroup group; /* without what it points to */
	Datum group_name;
} Pulling;

MqPullCounts mq_pull_counts;

/*
 * Refuse to pull in an EvalPlanQual recheck.  A statement that finds its row
 * changed computes it again, so the first pull for that row would be consumed,
 * and its result dropped.
 */
static void
refuse_recheck(const EState *estate)
{
	if (estate && estate->es_epq_active)
		ereport(
			ERROR,
			(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			 errmsg("could not serialize access due to concurrent update"),
			 errdetail(
				 "Computing the changed row again would pull other messages."),
			 errhint(
				 "Retry the transaction, or lock the row before pulling.")));
}

/*
 * For a call that begins with topic and group.  Fills in the request's
 * consumer.
 */
static const MqGroup *
open_group(Pulling *pulling, FunctionCallInfo fcinfo,
		   NullableDatum consumer_arg, MqPullRequest *request)
{
	NameData *consumer = palloc(sizeof(NameData));
	ExprContext *context = ((ReturnSetInfo *) fcinfo->resultinfo)->econtext;
	const MqGroup *group;
	MqTopicRef topic;

	pulling->estate = context->ecxt_estate;
	refuse_recheck(pulling->estate);
	mq_open_topic(MQ_ARG(0), MQ_ACCESS_CONSUME, &topic);
	group = mq_open_group(&topic, MQ_ARG(1), MQ_ACCESS_CONSUME, MQ_USE_GROUP);
	if (request->lease_us != 0)
		mq_refuse_broadcast(group);
	pulling->cursor = mq_cursor_begins_pull(context, request->lease_us != 0);
	pulling->count = request->lease_us != 0 ? &mq_pull_counts.leased :
											  &mq_pull_counts.consumed;
	mq_consumer_arg(consumer_arg, group, consumer);
	request->consumer = NameStr(*consumer);

	pulling->stream.source = (MqRowSource){.topic = CStringGetTextDatum(
											   NameStr(topic.name)),
										   .columns = MQ_ALL_COLUMNS};
	pulling->epoch = mq_xact_epoch;
	pulling->topic = topic.store;
	pulling->group = *group;
	pulling->group_name = CStringGetTextDatum(group->name);
	return group;
}

/* mq_pull(topic, consumer_group, max_messages, lease, consumer) */
static MqStream *
begin_pull(FunctionCallInfo fcinfo)
{
	Pulling *pulling = palloc0(sizeof(Pulling));
	MqPullRequest request = {.max_messages = mq_integer_arg(MQ_ARG(2),
															"max_messages", 1,
															PG_INT64_MAX)};
	const MqGroup *group;

	if (!PG_ARGISNULL(3))
		request.lease_us = mq_duration_arg(MQ_ARG(3), "lease", false);
	group = open_group(pulling, fcinfo, MQ_ARG(4), &request);
	if (request.lease_us == 0)
		pulling->guard = mq_guard_cursor(pulling->estate,
										 request.max_messages);
	pulling->pull = mq_pull_begin(pulling->topic, group, &request);
	return &pulling->stream;
}

/*
 * mq_next(topic, consumer_group, lease, done, attempts, max_messages,
 * consumer)
 */
static MqStream *
begin_next(FunctionCallInfo fcinfo)
{
	Pulling *pulling = palloc0(sizeof(Pulling));
	MqPullRequest request = {.lease_us = mq_duration_arg(MQ_ARG(2), "lease",
														 false),
							 .max_messages = mq_integer_arg(MQ_ARG(5),
															"max_messages", 1,
															PG_INT64_MAX)};
	int count = 0;
	int attempt_count = 0;
	Datum *done = PG_ARGISNULL(3) ? NULL :
									mq_array_arg(MQ_ARG(3), "done", &count);
	Datum *attempts = PG_ARGISNULL(4) ?
						  NULL :
						  mq_array_arg(MQ_ARG(4), "attempts", &attempt_count);
	const MqGroup *group;
	MqMember *member;

	if (!PG_ARGISNULL(4) && attempt_count != count)
		mq_invalid_argument(
			errmsg("done has %d elements, but attempts has %d", count,
				   attempt_count),
			errhint(
				"Pass each message's attempt at the place of its id, or leave attempts out."));
	group = open_group(pulling, fcinfo, MQ_ARG(6), &request);
	member = mq_group_member(pulling->topic, group, request.consumer);

	/*
	 * Begin the pull first, since it copies the group.  The cached one may not
	 * survive an ack, which can wait.
	 */
	pulling->pull = mq_pull_begin(pulling->topic, group, &request);
	for (int i = 0; i < count; i++)
		(void) mq_lease_end(member, DatumGetUUIDP(done[i]),
							attempts ?
								mq_integer_arg((NullableDatum){attempts[i],
															   false},
											   "attempts", 1, PG_INT64_MAX) :
								MQ_ANY_ATTEMPT);
	return &pulling->stream;
}

static void
end_pull(MqStream *stream)
{
	Pulling *pulling = (Pulling *) stream;

	if (!pulling->pull)
		return;
	mq_pull_end(pulling->pull);
	pulling->pull = NULL;
	mq_client_check_if_late();
}

/*
 * False if the names have come to mean another topic or group, or a setting has
 * changed that would have waited for this pull.
 */
static bool
lock_again(Pulling *pulling)
{
	const MqGroup *group;
	MqTopicRef topic;

	pulling->epoch = mq_xact_epoch;
	mq_open_topic((NullableDatum){pulling->stream.source.topic, false},
				  MQ_ACCESS_CONSUME, &topic);
	if (topic.store != pulling->topic)
		return false;
	group = mq_open_group(&topic, (NullableDatum){pulling->group_name, false},
						  MQ_ACCESS_CONSUME, MQ_USE_GROUP);
	return group->id == pulling->group.id &&
		   group->ordered == pulling->group.ordered &&
		   !mq_change_waits_for_pulls(&pulling->group, group);
}

static bool
next_row(MqStream *stream, Snapshot snapshot, Datum *values, bool *nulls)
{
	Pulling *pulling = (Pulling *) stream;
	MqMessage message;
	bool found = false;

	if (pulling->pull &&
		(pulling->epoch == mq_xact_epoch || lock_again(pulling)))
	{
		if (mq_is_in_full_run(pulling->estate))
			mq_pull_promise_all(pulling->pull);
		mq_begin_reading();
		found = mq_pull_next(pulling->pull, snapshot, &message,
							 &stream->source.attempt);
		if (found)
			mq_row_of(&message, &stream->source, values, nulls);
		mq_end_reading();
	}
	if (!found)
	{
		end_pull(stream);
		return false;
	}
	++*pulling->count;
	if (pulling->cursor)
		mq_cursor_has_pulled(pulling->cursor);
	if (pulling->guard)
		mq_guard_note_row(pulling->guard, mq_pull_counts.consumed);
	return true;
}

const MqStreamKind mq_pull_stream = {mq_pull, 0, begin_pull, next_row,
									 end_pull};
const MqStreamKind mq_next_stream = {mq_next, 0, begin_next, next_row,
									 end_pull};

Datum
mq_pull(PG_FUNCTION_ARGS)
{
	return mq_stream_call(&mq_pull_stream, fcinfo);
}

Datum
mq_next(PG_FUNCTION_ARGS)
{
	return mq_stream_call(&mq_next_stream, fcinfo);
}
