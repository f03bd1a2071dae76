/*
 * consume.c
 *	  mq_consume: the handlers' loop in the caller's session and role.
 *
 * It has run.c's rule for serialization failures and deadlocks.  Any other
 * error that undoes a batch ends the CALL, since there is a client to tell.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_proc.h"
#include "commands/trigger.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"
#include "utils/timestamp.h"

#include "api/sql/sql_wait.h"
#include "backend/consume/client.h"
#include "backend/lock.h"
#include "compat.h"
#include "datum/args.h"
#include "handler/batch.h"
#include "log/request.h"
#include "schema/handler_function.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_consume);

/*
 * The longest wait in one transaction, which keeps its topic's memory pinned.
 */
#define NAP_MS 5000

enum
{
	ARG_TOPIC,
	ARG_GROUP,
	ARG_HANDLER,
	ARG_BATCH,
	ARG_IDLE_EXIT,
	ARG_CONSUMER
};

typedef struct Consume
{
	MqHandlerBatch batch; /* first, so that the callbacks can find the rest */
	NullableDatum topic;
	NullableDatum group;
	NullableDatum consumer;
	const char *handler;
	int64 max_messages;

	Oid function;
	SPIPlanPtr plan; /* of the statement that calls it */
	bool is_broadcast;
	int queues;
	int conflicts; /* in a row */
	int64 careful; /* so many more messages are leased before their call */
} Consume;

/*
 * Make sure that the function exists and may be executed.  We keep its OID
 * through a rename, and look the name up again only if it is dropped.
 */
static void
check_function(Consume *consume)
{
	if (!SearchSysCacheExists1(PROCOID, ObjectIdGetDatum(consume->function)))
		consume->function = mq_function_for_message(consume->handler);
	if (mq_function_aclcheck(consume->function, GetUserId(), ACL_EXECUTE) !=
		ACLCHECK_OK)
		ereport(ERROR, (errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
						errmsg("permission denied for handler %s",
							   mq_function_name(consume->function))));
}

static void
prepare_call(MqHandlerBatch *batch)
{
	Consume *consume = (Consume *) batch;
	MemoryContext caller = CurrentMemoryContext;
	Oid type = mq_message_type();
	const char *sql;

	check_function(consume);
	sql = psprintf("%s %s($1)",
				   get_func_prokind(consume->function) == PROKIND_PROCEDURE ?
					   "CALL" :
					   "SELECT",
				   mq_function_name(consume->function));
	if (consume->plan)
		SPI_freeplan(consume->plan);
	consume->plan = NULL;
	consume->plan = SPI_prepare(sql, 1, &type);
	MemoryContextSwitchTo(caller);
}

static void
call_handler(MqHandlerBatch *batch, Datum argument)
{
	SPIPlanPtr plan = ((Consume *) batch)->plan;
	SPIExecuteOptions options = {.params = makeParamList(1),
								 .dest = None_Receiver};
	ConstraintsSetStmt all_immediate = {.type = T_ConstraintsSetStmt};
	int result;

	options.params->params[0] =
		(ParamExternData){.value = argument,
						  .ptype = SPI_getargtypeid(plan, 0)};
	PushActiveSnapshot(GetTransactionSnapshot());
	result = SPI_execute_plan_extended(plan, &options);
	if (result < 0)
		elog(ERROR, "could not call the handler: %s",
			 SPI_result_code_string(result));

	/* Try the deferred constraints now, so that they fail this call alone. */
	BeginInternalSubTransaction(NULL);
	AfterTriggerSetState(&all_immediate);
	RollbackAndReleaseCurrentSubTransaction();
	PopActiveSnapshot();
}

static bool
ends_batch(MqHandlerBatch *batch, ErrorData *error)
{
	Consume *consume = (Consume *) batch;
	Oid function = consume->function;

	check_function(consume);
	return consume->function != function || consume->is_broadcast ||
		   error->sqlerrcode == ERRCODE_QUERY_CANCELED ||
		   mq_is_conflict(error);
}

static const MqCaller in_session = {prepare_call, call_handler, ends_batch,
									NULL};

static void
open_group(Consume *consume)
{
	NameData *consumer = palloc(sizeof(NameData));
	const MqGroup *group;
	MqTopicRef topic;
	MqGroupRow *row;

	mq_open_topic(consume->topic, MQ_ACCESS_CONSUME, &topic);
	group = mq_open_group(&topic, consume->group, MQ_ACCESS_CONSUME,
						  MQ_USE_GROUP);

	/* A copy, since the handler may empty the cache. */
	row = linitial(mq_group_rows(topic.relation, pstrdup(group->name)));
	mq_consumer_arg(consume->consumer, &row->group, consumer);
	consume->batch.consumer = NameStr(*consumer);
	consume->is_broadcast = row->group.broadcast;
	consume->queues = topic.queues;
	mq_batch_begin(&consume->batch, topic.store, row);
}

/*
 * One transaction.  Returns the conflict that has undone it, or NULL.  SPI can
 * only roll back from a clean state, hence the subtransaction around it all.
 */
static ErrorData *
try_transaction(Consume *consume)
{
	MqHandlerBatch *batch = &consume->batch;
	int level = GetCurrentTransactionNestLevel();
	ErrorData *volatile error = NULL;

	PG_TRY();
	{
		BeginInternalSubTransaction(NULL);
		MemoryContextSwitchTo(batch->context);
		open_group(consume);
		if (batch->progress.is_leased)
			mq_batch_run_leased(batch);
		else if (consume->careful > 0 && !consume->is_broadcast)
			mq_batch_lease(batch);
		else
			mq_batch_run(batch, consume->max_messages);
		mq_client_check_if_late();
		ReleaseCurrentSubTransaction();

		/* SPI keeps a failed commit's error in our context, across the abort. */
		MemoryContextSwitchTo(batch->context);
		SPI_commit();
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(batch->context);
		error = CopyErrorData();
		FlushErrorState();
		while (GetCurrentTransactionNestLevel() > level)
			RollbackAndReleaseCurrentSubTransaction();
	}
	PG_END_TRY();
	MemoryContextSwitchTo(batch->context);
	if (error && !mq_is_conflict(error))
		ReThrowError(error);
	if (error)
		SPI_rollback();
	return error;
}

/* False if there was nothing to do. */
static bool
consume_batch(Consume *consume)
{
	MqHandlerBatch *batch = &consume->batch;
	ErrorData *conflict;

	/*
	 * 1. Handle a batch or, in careful mode (see run.c), only lease a message.
	 */
	batch->progress = (MqBatchProgress){0};
	conflict = try_transaction(consume);

	/* 2. Repeat the batch after a conflict; after several, in careful mode. */
	if (conflict)
	{
		if (++consume->conflicts <= MQ_MAX_CONFLICTS)
			return true;
		if (consume->is_broadcast || !batch->progress.has_called)
			ReThrowError(conflict);
		consume->conflicts = 0;
		consume->careful = Min(consume->max_messages, MQ_MAX_HANDLER_BATCH) *
						   consume->queues;
		return true;
	}
	consume->conflicts = batch->lost.attempt = 0;
	if (batch->progress.pulled == 0)
	{
		consume->careful = 0;
		return batch->progress.has_nacked_lost;
	}
	if (consume->careful == 0 || consume->is_broadcast)
		return true;

	/* 3. Handle the leased message.  Now a conflict is its failure. */
	consume->careful--;
	batch->progress = (MqBatchProgress){.is_leased = true};
	conflict = try_transaction(consume);
	if (conflict)
	{
		batch->lost = (MqLostCall){.id = batch->leased.id,
								   .attempt = batch->leased.attempt};
		mq_copy_message(batch->lost.reason,
						conflict->message ? conflict->message : "");
	}
	return true;
}

/*
 * Check and copy a name.  It has to outlast commits, which a toasted value may
 * not.
 */
static NullableDatum
copy_name(NullableDatum arg, const char *what)
{
	NameData name;

	if (arg.isnull)
		return arg;
	mq_name_arg(arg, what, &name);
	return (NullableDatum){CStringGetTextDatum(NameStr(name)), false};
}

Datum
mq_consume(PG_FUNCTION_ARGS)
{
	Consume consume = {.batch.caller = &in_session};
	bool may_commit = fcinfo->context && IsA(fcinfo->context, CallContext) &&
					  !castNode(CallContext, fcinfo->context)->atomic;
	int64 idle_us = PG_ARGISNULL(ARG_IDLE_EXIT) ?
						MQ_NEVER :
						mq_duration_us(PG_GETARG_INTERVAL_P(ARG_IDLE_EXIT));
	MqInstant idle_since = mq_instant();

	mq_require_library();
	consume.handler = mq_short_text_arg(MQ_ARG(ARG_HANDLER), "handler",
										MQ_MAX_HANDLER_NAME,
										ERRCODE_NAME_TOO_LONG);
	if (idle_us < 0)
		mq_invalid_argument(errmsg("idle_exit must not be negative"));
	check_function(&consume);
	consume.topic = copy_name(MQ_ARG(ARG_TOPIC), "topic");
	consume.group = copy_name(MQ_ARG(ARG_GROUP), "consumer_group");
	consume.consumer = copy_name(MQ_ARG(ARG_CONSUMER), "consumer");
	consume.max_messages = mq_integer_arg(MQ_ARG(ARG_BATCH), "batch", 1,
										  PG_INT64_MAX);
	consume.batch.context = AllocSetContextCreate(CurrentMemoryContext,
												  "mqstore batch",
												  ALLOCSET_DEFAULT_SIZES);

	SPI_connect_ext(may_commit ? SPI_OPT_NONATOMIC : 0);
	SPI_commit();
	for (;;)
	{
		int64 left_us;

		CHECK_FOR_INTERRUPTS();
		MemoryContextReset(consume.batch.context);
		if (consume_batch(&consume))
		{
			idle_since = mq_instant();
			continue;
		}
		left_us = idle_us - (mq_instant() - idle_since);
		if (left_us <= 0)
			break;
		mq_wait_as_handler(consume.topic, consume.group, consume.consumer,
						   Min(left_us, MQ_MS(NAP_MS)));
		SPI_commit();
	}
	SPI_finish();
	PG_RETURN_VOID();
}
