/*
 * batch.c
 *	  Calling a handler for the messages of one transaction.
 *
 * Each call has a subtransaction, and one that fails is followed by a nack.
 * If it had several messages, their halves are tried instead.  What cannot be
 * dealt with here is raised, and undoes the whole batch: a function that has
 * gone, an error in a deferred trigger, and the cases in ends_batch().
 */
#include "postgres.h"

#include "access/xact.h"
#include "commands/trigger.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "pgstat.h"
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
#include "backend/read/removed.h"
#include "datum/args.h"
#include "datum/row.h"
#include "handler/batch.h"
#include "handler/session.h"

typedef struct Gathering
{
	MqHandlerBatch *batch;
	TupleDesc descriptor;
	Datum topic;
	MemoryContext scratch;
} Gathering;

/* NULL for none. */
void
mq_note_suspect(MqProgressNote *note, const MqParcel *parcel)
{
	note->suspect.attempt = parcel ? parcel->delivery.attempt : 0;
	if (parcel)
		note->suspect.id = parcel->delivery.id;
}

/* A leased message stays the suspect, for its lease has to be ended. */
static void
acquit(MqProgressNote *note)
{
	if (!note->is_on_record)
		mq_note_suspect(note, NULL);
}

static void
gather(const MqMessage *message, int32 attempt, void *argument)
{
	Gathering *gathering = argument;
	MqHandlerBatch *batch = gathering->batch;
	MemoryContext caller = MemoryContextSwitchTo(gathering->scratch);
	Datum values[MQ_COLUMNS];
	bool nulls[MQ_COLUMNS];

	mq_row_of(message,
			  &(MqRowSource){gathering->topic, attempt, MQ_ALL_COLUMNS},
			  values, nulls);
	MemoryContextSwitchTo(batch->context);
	batch->parcels = mq_grow_array(batch->context, batch->parcels,
								   batch->count, sizeof(MqParcel));
	batch->parcels[batch->count++] =
		(MqParcel){{.id = message->head.id,
					.address = message->address,
					.attempt = attempt},
				   HeapTupleGetDatum(
					   heap_form_tuple(gathering->descriptor, values, nulls))};
	MemoryContextSwitchTo(caller);
	MemoryContextReset(gathering->scratch);
}

void
mq_batch_pull(MqHandlerBatch *batch, int max, int64 lease_us)
{
	Gathering gathering = {batch,
						   lookup_rowtype_tupdesc(mq_message_type(), -1),
						   CStringGetTextDatum(
							   get_rel_name(batch->row->topic)),
						   AllocSetContextCreate(batch->context, "mqstore row",
												 ALLOCSET_DEFAULT_SIZES)};
	MqPullRequest request = {.max_messages = max,
							 .lease_us = lease_us,
							 .consumer = "handler",
							 .emit = gather,
							 .argument = &gathering};

	mq_check_message_columns(gathering.descriptor, 0);
	batch->parcels = NULL;
	PushActiveSnapshot(GetTransactionSnapshot());
	request.snapshot = GetActiveSnapshot();
	mq_pull_messages(batch->topic, &batch->row->group, &request);
	PopActiveSnapshot();
	ReleaseTupleDesc(gathering.descriptor);
}

void
mq_batch_find_function(MqHandlerBatch *batch)
{
	batch->function = mq_find_handler(batch->row);
	if (!batch->function.problem)
		return;
	batch->note->is_blameless = true;
	ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					errmsg_internal("%s", batch->function.problem)));
}

static Datum
argument_of(const MqHandlerBatch *batch, const MqParcel *parcels, int count)
{
	Datum *rows;

	if (!batch->function.takes_array)
		return parcels[0].row;
	rows = palloc(count * sizeof(Datum));
	for (int i = 0; i < count; i++)
		rows[i] = parcels[i].row;
	return PointerGetDatum(construct_array(rows, count,
										   batch->function.message_type, -1,
										   false, TYPALIGN_DOUBLE));
}

/* By OID: a name could have come to mean a function that nobody has checked. */
static void
invoke(const MqHandlerBatch *batch, Datum argument)
{
	LOCAL_FCINFO(fcinfo, 1);
	PgStat_FunctionCallUsage usage;
	FmgrInfo function;
	int level = mq_call_begin(mq_duration_us(&batch->row->handler.timeout));

	fmgr_info(batch->function.function, &function);
	InitFunctionCallInfoData(*fcinfo, &function, 1, InvalidOid, NULL, NULL);
	fcinfo->args[0] = (NullableDatum){argument, false};
	pgstat_init_function_usage(fcinfo, &usage);
	(void) FunctionCallInvoke(fcinfo);
	pgstat_end_function_usage(&usage, true);
	mq_call_end(level);
}

/* Only a new transaction gets past it, with a new snapshot and no locks. */
bool
mq_is_conflict(int sqlstate)
{
	return sqlstate == ERRCODE_T_R_SERIALIZATION_FAILURE ||
		   sqlstate == ERRCODE_T_R_DEADLOCK_DETECTED;
}

/*
 * Whether the error at hand is more than a failure of its call.  If one timeout
 * followed another, the batch would keep its process and its locks for hours.
 */
static bool
ends_batch(const MqHandlerBatch *batch)
{
	if (batch->seat->must_stop)
		return true;
	if (batch->note->is_on_record)
		return false;
	if (mq_call_timed_out())
		return ++batch->note->timeouts > 1;
	return geterrcode() == ERRCODE_QUERY_CANCELED ||
		   mq_is_conflict(geterrcode());
}

/* In a PG_CATCH.  Returns the reason, in the current context. */
static const char *
undo_call(const MqHandlerBatch *batch)
{
	MemoryContext caller = CurrentMemoryContext;
	const ErrorData *error;

	if (ends_batch(batch))
	{
		acquit(batch->note);
		PG_RE_THROW();
	}
	error = CopyErrorData();
	FlushErrorState();
	RollbackAndReleaseCurrentSubTransaction();
	MemoryContextSwitchTo(caller);
	mq_call_failed();
	return mq_call_timed_out() ? MQ_TIMED_OUT :
		   error->message	   ? error->message :
								 "";
}

/* Why the call has failed, or NULL. */
static const char *
try_call(const MqHandlerBatch *batch, const MqParcel *parcels, int count)
{
	MemoryContext context = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	const char *volatile reason = NULL;

	BeginInternalSubTransaction(NULL);
	MemoryContextSwitchTo(context);
	PG_TRY();
	{
		invoke(batch, argument_of(batch, parcels, count));
		ReleaseCurrentSubTransaction();
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(context);
		reason = undo_call(batch);
	}
	PG_END_TRY();
	MemoryContextSwitchTo(context);
	CurrentResourceOwner = owner;
	return reason;
}

/* Drop those that a nack, ours or the handler's, or a removal has taken. */
static int
keep_in_hand(const MqHandlerBatch *batch, MqParcel *parcels, int count)
{
	int kept = 0;

	/* A call has dropped the group: nothing would ever retire a nack's record. */
	if (batch->member->last_drop != 0)
		return 0;
	for (int i = 0; i < count; i++)
		if (!mq_is_removed(batch->topic, &parcels[i].delivery.address) &&
			(batch->note->is_on_record ||
			 mq_pulled_is_in_hand(batch->member, &parcels[i].delivery)))
			parcels[kept++] = parcels[i];
	return kept;
}

static void
fail(MqHandlerBatch *batch, const MqDelivery *delivery, const char *reason)
{
	MqNack nack = {.attempt = delivery->attempt, .reason = reason};

	/* Only now is it certain that the fault was the message's. */
	AcceptInvalidationMessages();
	if (mq_find_handler(batch->row).function != batch->function.function)
	{
		batch->note->is_blameless = true;
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("handler %s was dropped while it was in use",
							   batch->row->handler.name)));
	}
	(void) mq_lease_nack(batch->member, &batch->row->group, &delivery->id,
						 &nack);
	batch->note->failed++;
	mq_note_message(batch->note->error, reason);
}

/* Returns how many of them are left to be tried in parts. */
static int
call_for(MqHandlerBatch *batch, MqParcel *parcels, int count)
{
	const char *reason;

	CHECK_FOR_INTERRUPTS();
	count = keep_in_hand(batch, parcels, count);
	if (count == 0)
		return 0;
	batch->note->has_called = true;
	mq_note_suspect(batch->note, count == 1 ? parcels : NULL);
	reason = try_call(batch, parcels, count);
	acquit(batch->note);
	if (!reason)
		batch->note->handled += count;
	else if (count == 1)
		fail(batch, &parcels[0].delivery, reason);
	else
		return count;
	return 0;
}

/* Halving bounds the depth by 20. */
static void
handle(MqHandlerBatch *batch, MqParcel *parcels, int count)
{
	count = call_for(batch, parcels, count);
	MemoryContextReset(CurrentMemoryContext);
	if (count == 0)
		return;
	handle(batch, parcels, count / 2);
	handle(batch, parcels + count / 2, count - count / 2);
}

/* Here and not in the commit, so that the timeout and the reset cover them. */
static void
fire_deferred_triggers(const MqHandlerBatch *batch)
{
	int level = mq_call_begin(mq_duration_us(&batch->row->handler.timeout));

	AfterTriggerFireDeferred();
	mq_call_end(level);
}

void
mq_batch_run(MqHandlerBatch *batch)
{
	MemoryContext caller = MemoryContextSwitchTo(
		AllocSetContextCreate(batch->context, "mqstore call",
							  ALLOCSET_DEFAULT_SIZES));
	int step = batch->function.takes_array ? batch->count : 1;

	for (int i = 0; i < batch->count; i += step)
		handle(batch, &batch->parcels[i], step);
	if (batch->count == 1 && batch->note->handled == 1)
		mq_note_suspect(batch->note, batch->parcels);
	fire_deferred_triggers(batch);

	/* A commit fails for many reasons: blame it only after a second try. */
	acquit(batch->note);
	MemoryContextSwitchTo(caller);
}
