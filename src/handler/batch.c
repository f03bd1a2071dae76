/*
 * batch.c
 *	  Calling a handler for the messages of one transaction.
 *
 * This is the loop of the server's processes (run.c) and of mq_consume
 * (consume.c).  Each call has a subtransaction, and one that fails is followed
 * by a nack.  If it had several messages, their halves are tried instead.  An
 * error that is more than a failure of its call is raised, and undoes the
 * batch.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/pg_type.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/typcache.h"

#include "array.h"
#include "backend/consume/lease.h"
#include "backend/consume/pull.h"
#include "backend/consume/pulled.h"
#include "backend/remove/removed.h"
#include "datum/row.h"
#include "handler/batch.h"
#include "schema/handler_function.h"
#include "store/files/readers.h"

/* A lease has to last from one transaction to the next. */
#define MIN_LEASE_US (2 * USECS_PER_SEC)

/* A pulled message. */
typedef struct Pulled
{
	MqDelivery delivery; /* its id, address and attempt */
	Datum row;
} Pulled;

/* An open pull, with what it takes to make rows of its messages. */
typedef struct Source
{
	MqPull *pull;
	Snapshot snapshot;
	TupleDesc descriptor;
	Datum topic;
	MemoryContext scratch;
} Source;

/*
 * Whether an error is one that only a new transaction, with a new snapshot and
 * no locks, can get past.
 */
bool
mq_is_conflict(const ErrorData *error)
{
	return error->sqlerrcode == ERRCODE_T_R_SERIALIZATION_FAILURE ||
		   error->sqlerrcode == ERRCODE_T_R_DEADLOCK_DETECTED;
}

/*
 * Note the message to blame if the transaction is lost now; NULL for none.  A
 * leased message stays the suspect, since its lease has to be ended anyway.
 */
void
mq_batch_suspect(MqHandlerBatch *batch, const MqDelivery *delivery)
{
	MqLostCall *suspect = &batch->progress.suspect;

	if (batch->progress.is_leased)
		return;
	suspect->attempt = delivery ? delivery->attempt : 0;
	if (delivery)
		suspect->id = delivery->id;
}

/* In each transaction.  The caller has locked the group, and owns the row. */
void
mq_batch_begin(MqHandlerBatch *batch, MqTopic *topic, MqGroupRow *row)
{
	mq_use_handlers_order(&row->group);
	batch->topic = topic;
	batch->row = row;
	batch->member = mq_group_member(topic, &row->group, batch->consumer);
}

/* Nack the lost call's message, if it is leased or we have pulled it again. */
static bool
nack_lost_call(MqHandlerBatch *batch)
{
	const MqLostCall *lost = &batch->lost;
	MqNack nack = {.attempt = lost->attempt,
				   .reason = lost->reason,
				   .is_release = lost->is_release};

	if (lost->attempt == 0 || batch->progress.has_nacked_lost ||
		!mq_lease_nack(batch->member, &batch->row->group, &lost->id, &nack))
		return false;
	batch->progress.has_nacked_lost = true;
	batch->progress.failed += !lost->is_release;
	return true;
}

static Source
begin_pull(MqHandlerBatch *batch, int64 max_messages, int64 lease_us)
{
	MqPullRequest request = {.max_messages = max_messages,
							 .lease_us = lease_us,
							 .consumer = batch->consumer,
							 .can_wait = lease_us == 0};
	Source source =
		{.snapshot = RegisterSnapshot(GetTransactionSnapshot()),
		 .descriptor = lookup_rowtype_tupdesc_copy(mq_message_type(), -1),
		 .topic = CStringGetTextDatum(get_rel_name(batch->row->topic)),
		 .scratch = AllocSetContextCreate(batch->context, "mqstore row",
										  ALLOCSET_DEFAULT_SIZES)};

	mq_check_message_columns(source.descriptor, 0);
	(void) nack_lost_call(batch);
	source.pull = mq_pull_begin(batch->topic, &batch->row->group, &request);
	return source;
}

static void
end_pull(const Source *source)
{
	mq_pull_end(source->pull);
	UnregisterSnapshot(source->snapshot);
}

/* The next message to call the handler for, with its row in that context. */
static bool
pull_next(MqHandlerBatch *batch, const Source *source, MemoryContext context,
		  Pulled *pulled)
{
	MemoryContext caller = CurrentMemoryContext;
	Datum values[MQ_COLUMNS];
	bool nulls[MQ_COLUMNS];
	MqMessage message;
	int32 attempt;
	bool found;

	do
	{
		MemoryContextReset(source->scratch);
		MemoryContextSwitchTo(source->scratch);
		mq_begin_reading();
		found = mq_pull_next(source->pull, source->snapshot, &message,
							 &attempt);
		if (found)
		{
			mq_row_of(&message,
					  &(MqRowSource){source->topic, attempt, MQ_ALL_COLUMNS},
					  values, nulls);
			MemoryContextSwitchTo(context);
			*pulled = (Pulled){{.id = message.head.id,
								.address = message.address,
								.attempt = attempt},
							   HeapTupleGetDatum(
								   heap_form_tuple(source->descriptor, values,
												   nulls))};
		}
		mq_end_reading();
		MemoryContextSwitchTo(caller);
	} while (found &&
			 memcmp(&pulled->delivery.id, &batch->lost.id, UUID_LEN) == 0 &&
			 nack_lost_call(batch));

	if (!found)
		return false;
	batch->progress.last = pulled->delivery;
	if (batch->progress.pulled++ == 0)
		batch->caller->prepare(batch);
	return true;
}

/*
 * Remove from the array the messages that are no longer ours to handle,
 * because an earlier call removed or nacked them, or a nack put them back.
 * Returns how many are left.
 */
static int
keep_in_hand(const MqHandlerBatch *batch, Pulled *messages, int count)
{
	int kept = 0;

	/*
	 * A call has dropped the group: nothing would ever retire a nack's record.
	 */
	if (batch->member->last_drop != 0)
		return 0;
	for (int i = 0; i < count; i++)
		if (!mq_is_removed(batch->topic, &messages[i].delivery.address) &&
			(batch->row->group.broadcast ||
			 mq_pulled_is_in_hand(batch->member, &messages[i].delivery)))
			messages[kept++] = messages[i];
	return kept;
}

static Datum
argument_of(const MqHandlerBatch *batch, const Pulled *messages, int count)
{
	Datum *rows;

	if (!batch->takes_array)
		return messages[0].row;
	rows = palloc(count * sizeof(Datum));
	for (int i = 0; i < count; i++)
		rows[i] = messages[i].row;
	return PointerGetDatum(
		construct_array(rows, count,
						HeapTupleHeaderGetTypeId(
							(HeapTupleHeader) DatumGetPointer(rows[0])),
						-1, false, TYPALIGN_DOUBLE));
}

/* One call, in a subtransaction.  Returns its error, or NULL. */
static ErrorData *
try_call(MqHandlerBatch *batch, const Pulled *messages, int count)
{
	MemoryContext context = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	int level = GetCurrentTransactionNestLevel();
	ErrorData *volatile error = NULL;

	BeginInternalSubTransaction(NULL);
	MemoryContextSwitchTo(context);
	PG_TRY();
	{
		batch->caller->call(batch, argument_of(batch, messages, count));
		ReleaseCurrentSubTransaction();
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(context);
		error = CopyErrorData();
		FlushErrorState();
		while (GetCurrentTransactionNestLevel() > level)
			RollbackAndReleaseCurrentSubTransaction();
	}
	PG_END_TRY();
	MemoryContextSwitchTo(context);
	CurrentResourceOwner = owner;
	return error;
}

/*
 * Call the handler for some messages, and nack each that fails.  Resets the
 * current memory context.  The recursion halves "count", so it is at most 20
 * deep.
 */
static void
handle(MqHandlerBatch *batch, Pulled *messages, int count)
{
	MqBatchProgress *progress = &batch->progress;
	ErrorData *error;
	MqNack nack;

	/* 1. Call the handler.  Should the process end, the suspect is to blame. */
	CHECK_FOR_INTERRUPTS();
	MemoryContextReset(CurrentMemoryContext);
	if (count == 0)
		return;
	progress->has_called = true;
	mq_batch_suspect(batch, count == 1 ? &messages[0].delivery : NULL);
	error = try_call(batch, messages, count);
	mq_batch_suspect(batch, NULL);
	if (!error)
	{
		progress->handled += count;
		return;
	}

	/* 2. It may not be the messages' fault: the function may have gone, say. */
	AcceptInvalidationMessages();
	if (batch->caller->ends_batch(batch, error))
		ReThrowError(error);

	/* 3. Find the message that fails. */
	if (count > 1)
	{
		Pulled *rest = messages + count / 2;

		handle(batch, messages, keep_in_hand(batch, messages, count / 2));
		handle(batch, rest, keep_in_hand(batch, rest, count - count / 2));
		return;
	}

	/* 4. Nack it.  A group that keeps order takes back those behind it. */
	nack = (MqNack){.attempt = messages[0].delivery.attempt,
					.reason = error->message ? error->message : ""};
	(void) mq_lease_nack(batch->member, &batch->row->group,
						 &messages[0].delivery.id, &nack);
	progress->failed++;
	mq_copy_message(progress->error, nack.reason);
}

static MemoryContext
enter_call_context(const MqHandlerBatch *batch)
{
	return MemoryContextSwitchTo(
		AllocSetContextCreate(batch->context, "mqstore call",
							  ALLOCSET_DEFAULT_SIZES));
}

/*
 * Pull without a lease, and call the handler.  If the batch may have to end
 * after any call, each message is handled as it is pulled, and none has to go
 * back.
 */
void
mq_batch_run(MqHandlerBatch *batch, int64 max_messages)
{
	const MqCaller *ops = batch->caller;
	Source source = begin_pull(batch, max_messages, 0);
	MemoryContext rows = AllocSetContextCreate(batch->context, "mqstore rows",
											   ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = enter_call_context(batch);
	bool gathers = batch->takes_array || !ops->gives_way;
	Pulled *gathered = NULL;
	Pulled message;
	int count = 0;

	/*
	 * Until the first message, takes_array is the last transaction's.  The
	 * promise binds us even if the handler has been replaced since.
	 */
	if (gathers && batch->lost.attempt == 0)
		mq_pull_promise_all(source.pull);
	while (pull_next(batch, &source, rows, &message))
	{
		if (gathers || batch->takes_array)
		{
			gathered = mq_grow_array(rows, gathered, count, sizeof(Pulled));
			gathered[count++] = message;
			continue;
		}
		handle(batch, &message, 1);
		MemoryContextReset(rows);
		if (ops->gives_way(batch))
			break;
	}
	end_pull(&source);
	if (batch->takes_array)
		handle(batch, gathered, count);
	else
		for (int i = 0; i < count; i++)
			handle(batch, &gathered[i], keep_in_hand(batch, &gathered[i], 1));
	MemoryContextSwitchTo(caller);
}

/*
 * Lease one message, for the next transaction to handle.  Whatever ends that
 * one, even a crash of the server, can then be counted as the message's
 * failure.
 */
void
mq_batch_lease(MqHandlerBatch *batch)
{
	int64 delay_us = mq_interval_us(&batch->row->group.retry_delays[0]);
	Source source = begin_pull(batch, 1, Max(delay_us, MIN_LEASE_US));
	Pulled message;

	if (pull_next(batch, &source, batch->context, &message))
	{
		batch->leased = message.delivery;
		batch->leased_row = message.row;
	}
	end_pull(&source);
}

/*
 * Call the handler for that message, and acknowledge it unless it has failed.
 */
void
mq_batch_run_leased(MqHandlerBatch *batch)
{
	Pulled message = {batch->leased, batch->leased_row};
	const MqDelivery *delivery = &message.delivery;
	MemoryContext caller;

	/*
	 * Extending the lease holds the message.  The ack or nack below replaces
	 * that change.
	 */
	if (!mq_lease_extend(batch->member, &delivery->id, delivery->attempt,
						 USECS_PER_DAY))
		return;
	batch->caller->prepare(batch);
	caller = enter_call_context(batch);
	handle(batch, &message, 1);
	MemoryContextSwitchTo(caller);
	(void) mq_lease_end(batch->member, &delivery->id, delivery->attempt);
}
