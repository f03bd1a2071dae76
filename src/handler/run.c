/*
 * run.c
 *	  The transactions that one process runs in a row for one task.
 *
 * As a rule a batch is one transaction: pull without a lease, call, commit.
 * Nothing is logged before that, so if the transaction is lost:
 *
 * - to a serialization failure or a deadlock, it is tried again a few times;
 * - in a way that only one message can be to blame for, that is noted in the
 *	 task as its "lost call", and the group's next transaction nacks it;
 * - otherwise, and after a crash of the server, the group is in "careful mode"
 *	 until it has got past all that was under way.  Each message is then leased
 *	 in a transaction of its own, and handled and acknowledged in a second.  If
 *	 that takes the server down, the lease runs out and counts as a failure.
 */
#include "postgres.h"

#include "commands/trigger.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/interrupt.h"
#include "storage/lmgr.h"
#include "tcop/utility.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

#include "backend/consume/wait.h"
#include "backend/lock.h"
#include "datum/args.h"
#include "handler/run.h"
#include "handler/session.h"
#include "schema/topics.h"
#include "shared/notify.h"

/* While other tasks wait, a run ends after this long. */
#define RUN_MS 50

/* For a group that is locked, or whose work a pull could not get. */
#define RETRY_MS 50

static void
end_run(MqRun *run, MqInstant wanted_at)
{
	run->is_over = true;
	run->wanted_at = wanted_at;
}

/*
 * Whether the run should end, because the process is to exit or other tasks
 * wait.  Without the lock the answer may be a moment old, which does no harm.
 */
static bool
must_give_way(const MqHandlerBatch *batch)
{
	const MqRun *run = (const MqRun *) batch;

	return run->slot->is_leaving ||
		   (mq_task_list->is_contended &&
			mq_instant() - run->began_at > MQ_MS(RUN_MS));
}

static void
refuse_function(MqRun *run, const char *problem)
{
	run->is_broken = true;
	ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					errmsg_internal("%s", problem)));
}

static void
find_function(MqHandlerBatch *batch)
{
	MqRun *run = (MqRun *) batch;

	run->function = mq_find_handler(batch->row);
	if (run->function.problem)
		refuse_function(run, run->function.problem);
	batch->takes_array = run->function.takes_array;

	/* What this pull leaves may be worth another process. */
	if (run->seen.running < batch->row->handler.workers)
		mq_notify_launcher(&batch->topic->subscribers);
}

/*
 * Call the handler by OID.  Its name could have come to mean a function that
 * nobody has checked.
 */
static void
call_function(MqHandlerBatch *batch, Datum argument)
{
	LOCAL_FCINFO(fcinfo, 1);
	PgStat_FunctionCallUsage usage;
	FmgrInfo function;
	int level = mq_call_begin(mq_duration_us(&batch->row->handler.timeout));

	fmgr_info(((MqRun *) batch)->function.function, &function);
	InitFunctionCallInfoData(*fcinfo, &function, 1, InvalidOid, NULL, NULL);
	fcinfo->args[0] = (NullableDatum){argument, false};
	pgstat_init_function_usage(fcinfo, &usage);
	(void) FunctionCallInvoke(fcinfo);
	pgstat_end_function_usage(&usage, true);
	mq_call_end(level);
}

/*
 * After a failed call: whether to undo the whole transaction, and not just
 * nack the call's message.
 */
static bool
ends_batch(MqHandlerBatch *batch, ErrorData *error)
{
	MqRun *run = (MqRun *) batch;

	mq_call_failed();
	if (run->slot->must_stop)
		return true;
	if (!SearchSysCacheExists1(PROCOID,
							   ObjectIdGetDatum(run->function.function)))
		refuse_function(run,
						psprintf("handler %s was dropped while it was in use",
								 batch->row->handler.name));
	if (mq_call_timed_out())
		error->message = pstrdup(MQ_TIMED_OUT);
	if (batch->progress.is_leased)
		return false;

	/*
	 * With one timeout after another, a batch would keep its locks for hours.
	 */
	if (mq_call_timed_out())
		return ++run->timeouts > 1;
	return error->sqlerrcode == ERRCODE_QUERY_CANCELED ||
		   mq_is_conflict(error);
}

static const MqCaller in_background = {find_function, call_function,
									   ends_batch, must_give_way};

/*
 * Begin a transaction, and read the group's row and the topic's owner afresh.
 * False, with the run ended, if the group is not to be handled here and now.
 */
static bool
begin_transaction(MqRun *run)
{
	MqTask *task = run->task;
	Oid relation = run->seen.relation;
	const char *name = NameStr(run->seen.name);
	MqGroupRow *row;
	MqTopic *topic;
	List *rows;
	Oid owner;

	/* 1. A process is too scarce to wait for a lock here. */
	mq_session_begin();
	if (!ConditionalLockRelationOid(relation, RowShareLock) ||
		!mq_try_lock_group(relation, name, MQ_USE_GROUP))
	{
		end_run(run, mq_instant() + MQ_MS(RETRY_MS));
		return false;
	}

	/* 2. The launcher has no catalog, and may be behind it. */
	rows = mq_is_topic(relation) ? mq_group_rows(relation, name) : NIL;
	row = rows ? linitial(rows) : NULL;
	if (!row || row->group.id != run->seen.group || !row->group.has_handler ||
		row->group.paused)
	{
		end_run(run, MQ_NEVER);
		return false;
	}
	topic = mq_topic_for_writing(relation);
	owner = mq_topic_owner(relation);

	/* 3. Update the task with what the catalog says. */
	if (run->seen.tenant.owner != owner ||
		run->seen.workers != row->handler.workers || run->seen.needs_care)
	{
		LWLockAcquire(&mq_task_list->lock, LW_EXCLUSIVE);

		/*
		 * Careful mode must reach every message of the lost batch.  That may
		 * all be from one queue, while single pulls go round the queues.
		 */
		if (task->needs_care)
			task->careful = (int64) row->handler.batch * topic->head.queues;
		task->needs_care = false;
		run->seen.careful = task->careful;
		task->workers = row->handler.workers;
		mq_task_set_owner(task, owner);
		LWLockRelease(&mq_task_list->lock);
		mq_wake_launcher();
	}

	/* 4. This process cannot become another role. */
	if (owner != run->slot->tenant.owner)
	{
		end_run(run, 0);
		return false;
	}

	PreventCommandIfReadOnly("a handler");
	mq_batch_begin(&run->batch, topic, row);
	pgstat_report_activity(STATE_RUNNING,
						   psprintf("%s for group \"%s\" of topic \"%s\"",
									row->handler.name, name,
									get_rel_name(relation)));
	return true;
}

/*
 * Needs the lock.  False if there is no suspect, or the task has one already.
 */
static bool
note_lost_call(MqRun *run, bool is_release, const char *reason)
{
	MqLostCall *lost = &run->task->lost;

	if (run->batch.progress.suspect.attempt == 0 || lost->attempt != 0)
		return false;
	*lost = run->batch.progress.suspect;
	lost->is_release = is_release;
	mq_copy_message(lost->reason, reason);
	return true;
}

static void
forget_transaction(MqRun *run)
{
	run->batch.progress = (MqBatchProgress){0};
	run->is_broken = run->has_conflict = run->is_drained = false;
	run->timeouts = 0;
}

static void
commit(MqRun *run)
{
	MqHandlerBatch *batch = &run->batch;
	const MqBatchProgress *progress = &batch->progress;
	MqTask *task = run->task;

	/*
	 * 1. Deferred triggers are user code, and so need the timeout and the
	 * reset.
	 */
	if (progress->has_called)
	{
		int level = mq_call_begin(
			mq_duration_us(&batch->row->handler.timeout));

		if (progress->pulled == 1 && progress->handled == 1)
			mq_batch_suspect(batch, &progress->last);
		AfterTriggerFireDeferred();
		mq_call_end(level);
	}

	/*
	 * 2. Commit.  That can fail through no fault of a message, so name no
	 * suspect: careful mode will find one if it happens again.
	 */
	mq_batch_suspect(batch, NULL);
	mq_session_commit();

	/* 3. Only now does what was done count. */
	LWLockAcquire(&mq_task_list->lock, LW_EXCLUSIVE);
	task->handled += progress->handled;
	task->failed += progress->failed;
	if (progress->has_called)
		task->setbacks = task->conflicts = 0;
	if (progress->error[0] != '\0')
		mq_task_note_error(task, progress->error);
	if ((progress->has_nacked_lost || run->is_drained) &&
		memcmp(&task->lost.id, &batch->lost.id, UUID_LEN) == 0 &&
		task->lost.attempt == batch->lost.attempt)
		task->lost.attempt = 0;
	if (progress->is_leased && !progress->has_called && run->is_over)
		(void) note_lost_call(run, true, "");
	task->careful = run->is_drained ?
						0 :
						Max(task->careful - progress->is_leased, 0);
	LWLockRelease(&mq_task_list->lock);
	forget_transaction(run);
}

/* After an empty pull: end the run, and say when the next is worth while. */
static void
look_ahead(MqRun *run)
{
	const MqHandlerBatch *batch = &run->batch;
	MqLook look = {.topic = batch->topic,
				   .group = &batch->row->group,
				   .consumer = "",
				   .rejected = palloc0(batch->topic->head.queues *
									   sizeof(MqRejected)),
				   .due_at = DT_NOEND};

	/*
	 * Work that shows up now has most likely just arrived, and has notified
	 * the launcher, so there is no hurry.
	 */
	end_run(run, mq_wait_look(&look) ? mq_instant() + MQ_MS(RETRY_MS) :
									   mq_instant_at(look.due_at));
	run->is_drained = run->wanted_at == MQ_NEVER && run->seen.running == 1;
}

/* False if the run is over instead. */
static bool
run_batch(MqRun *run)
{
	MqHandlerBatch *batch = &run->batch;
	MqTask *task = run->task;
	bool has_leased = false;

	/*
	 * 1. Clear the wish for a process: our pull will see whatever caused it.
	 */
	LWLockAcquire(&mq_task_list->lock, LW_EXCLUSIVE);
	run->is_over |= task->is_gone || task->running > task->workers ||
					must_give_way(batch);
	if (!run->is_over && task->running == task->workers)
		task->wanted_at = MQ_NEVER;
	run->seen = *task;
	run->slot->batch_began_at = mq_instant();
	LWLockRelease(&mq_task_list->lock);
	if (run->is_over)
		return false;
	batch->lost = run->seen.lost;
	MemoryContextReset(batch->context);
	if (ConfigReloadPending)
	{
		ConfigReloadPending = false;
		ProcessConfigFile(PGC_SIGHUP);
	}

	/* 2. Handle a batch or, in careful mode, only lease a message. */
	if (begin_transaction(run))
	{
		if (run->seen.careful > 0)
			mq_batch_lease(batch);
		else
			mq_batch_run(batch, batch->row->handler.batch);
		has_leased = run->seen.careful > 0 && batch->progress.pulled > 0;
		if (batch->progress.pulled == 0 && !batch->progress.has_nacked_lost)
			look_ahead(run);
	}
	commit(run);

	/* 3. Handle that message. */
	if (has_leased)
	{
		mq_batch_suspect(batch, &batch->leased);
		batch->progress.is_leased = true;
		if (begin_transaction(run))
			mq_batch_run_leased(batch);
		commit(run);
	}
	pgstat_report_stat(false);
	return true;
}

/*
 * The transaction is lost, by an error or with the process, and the run ends
 * with it.  Decides who is to blame.  Cannot fail.
 */
void
mq_run_abandon(MqRun *run, const char *error)
{
	const MqBatchProgress *progress = &run->batch.progress;
	bool is_blameless = run->is_broken || !progress->has_called;
	MqTask *task;

	if (mq_call_timed_out())
		error = MQ_TIMED_OUT;
	LWLockAcquire(&mq_task_list->lock, LW_EXCLUSIVE);
	task = run->task = mq_area_address(run->slot->task);

	/* 1. A leased message that has done nothing wrong is to be released. */
	if (task && progress->is_leased && (is_blameless || run->slot->must_stop))
		(void) note_lost_call(run, true, "");

	/*
	 * 2. After a stop, or one of a few conflicts, the batch just comes again.
	 */
	if (task && !run->slot->must_stop)
		task->conflicts = run->has_conflict && !progress->is_leased &&
								  task->conflicts < MQ_MAX_CONFLICTS ?
							  task->conflicts + 1 :
							  0;

	/* 3. Otherwise blame the one suspect, or find it in careful mode. */
	if (task && !run->slot->must_stop && task->conflicts == 0)
	{
		mq_task_note_error(task, error);
		if (is_blameless || !note_lost_call(run, false, error))
		{
			task->needs_care |= !is_blameless;
			mq_task_back_off(task);
		}
	}
	mq_slot_end_run(run->slot, 0);
	LWLockRelease(&mq_task_list->lock);
	forget_transaction(run);
}

/* In a PG_CATCH.  An error that lasts is logged once. */
static void
recover(MqRun *run)
{
	char message[MQ_ERROR_SIZE];
	const ErrorData *error;

	HOLD_INTERRUPTS();
	MemoryContextSwitchTo(run->batch.context);
	error = CopyErrorData();
	mq_copy_message(message, error->message ? error->message : "");
	run->has_conflict = mq_is_conflict(error);
	if (!run->slot->must_stop && (run->seen.setbacks == 0 ||
								  strcmp(message, run->seen.last_error) != 0))
		EmitErrorReport();
	mq_session_abort();
	FlushErrorState();
	mq_call_failed();
	mq_run_abandon(run, message);
	RESUME_INTERRUPTS();
}

/* The run's slot has a task, and is idle afterwards. */
void
mq_run_task(MqRun *run)
{
	MemoryContext context = AllocSetContextCreate(TopMemoryContext,
												  "mqstore batch",
												  ALLOCSET_DEFAULT_SIZES);

	*run = (MqRun){.batch = {.caller = &in_background,
							 .context = context,
							 .consumer = "handler"},
				   .slot = run->slot,
				   .task = mq_area_address(run->slot->task),
				   .began_at = mq_instant()};
	PG_TRY();
	{
		while (run_batch(run))
			;
		LWLockAcquire(&mq_task_list->lock, LW_EXCLUSIVE);
		mq_slot_end_run(run->slot, run->wanted_at);
		LWLockRelease(&mq_task_list->lock);
	}
	PG_CATCH();
	{
		recover(run);
	}
	PG_END_TRY();
	MemoryContextSwitchTo(TopMemoryContext);
	MemoryContextDelete(context);
	mq_wake_launcher();
}
