/*
 * process.c
 *	  A process that runs handlers, for one database and one owner.
 *
 * It runs the tasks that the launcher gives it, and exits after a second
 * without one.  However it ends, short of a crash, it leaves word on the task
 * list of what it was doing.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/bgworker.h"
#include "postmaster/interrupt.h"
#include "storage/ipc.h"
#include "tcop/tcopprot.h"

#include "handler/process.h"
#include "handler/run.h"
#include "handler/session.h"
#include "log/request.h"
#include "schema/handler_function.h"
#include "schema/topics.h"

#define LINGER_MS 1000

/* What the hooks below have to find. */
static struct
{
	MqRun run;
	emit_log_hook_type next_log_hook;
	char last_error[MQ_ERROR_SIZE];
} process = {.last_error = "the handler's process was terminated"};

/* Remember the last error for leave_slot(), since it may end the process. */
static void
on_log(ErrorData *error)
{
	if (error->message && error->elevel >= ERROR)
		mq_copy_message(process.last_error, error->message);
	if (process.next_log_hook)
		process.next_log_hook(error);
}

/* At exit, after the transaction's abort: end the run, and free the slot. */
static void
leave_slot(int code, Datum argument)
{
	MqHandlerSlot *slot = (MqHandlerSlot *) DatumGetPointer(argument);

	(void) code;
	LWLockAcquire(&mq_task_list->lock, LW_EXCLUSIVE);
	slot->is_leaving = true;
	LWLockRelease(&mq_task_list->lock);
	mq_run_abandon(&process.run, process.last_error);
	LWLockAcquire(&mq_task_list->lock, LW_EXCLUSIVE);
	slot->pid = 0;
	slot->latch = NULL;
	LWLockRelease(&mq_task_list->lock);
	mq_wake_launcher();
}

/* False if a new launcher has given the slot up. */
static bool
take_slot(MqHandlerSlot *slot)
{
	uint32 generation;
	bool is_ours;

	memcpy(&generation, MyBgworkerEntry->bgw_extra, sizeof(generation));
	LWLockAcquire(&mq_task_list->lock, LW_EXCLUSIVE);
	is_ours = slot->is_taken && slot->generation == generation;
	if (is_ours)
	{
		slot->pid = MyProcPid;
		slot->latch = MyLatch;
		process.run.slot = slot;
		before_shmem_exit(leave_slot, PointerGetDatum(slot));
	}
	LWLockRelease(&mq_task_list->lock);
	return is_ours;
}

/* Become the owner of the first task's topic, unless it has gone. */
static void
become_owner(MqHandlerSlot *slot)
{
	const MqTask *task = mq_area_address(slot->task);
	Oid owner;

	StartTransactionCommand();
	owner = mq_topic_owner(task->relation);
	if (OidIsValid(owner))
		mq_session_become(owner);
	CommitTransactionCommand();

	LWLockAcquire(&mq_task_list->lock, LW_EXCLUSIVE);
	slot->tenant.owner = owner;
	if (!OidIsValid(owner))
	{
		slot->is_leaving = true;
		mq_slot_end_run(slot, MQ_NEVER);
	}
	LWLockRelease(&mq_task_list->lock);
}

/* False if it is time to exit. */
static bool
wait_for_task(MqHandlerSlot *slot)
{
	MqInstant exit_at = mq_instant() + MQ_MS(LINGER_MS);

	for (;;)
	{
		bool is_late = mq_instant() >= exit_at;
		bool has_task;
		bool is_leaving;

		LWLockAcquire(&mq_task_list->lock, LW_EXCLUSIVE);
		has_task = DsaPointerIsValid(slot->task);
		is_leaving = slot->is_leaving |= is_late && !has_task;
		LWLockRelease(&mq_task_list->lock);
		if (has_task || is_leaving)
			return has_task;

		pgstat_report_activity(STATE_IDLE, NULL);
		(void) WaitLatch(MyLatch,
						 WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
						 LINGER_MS, mq_wait_event(MQ_WAIT_HANDLER_MAIN));
		ResetLatch(MyLatch);
		QueryCancelPending = false;
		CHECK_FOR_INTERRUPTS();
	}
}

void
mq_handler_main(Datum argument)
{
	MqHandlerSlot *slot = &mq_task_list->slots[DatumGetInt32(argument)];

	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();
	mq_area_attach();
	if (!take_slot(slot))
		return;
	process.next_log_hook = emit_log_hook;
	emit_log_hook = on_log;
	mq_session_connect(slot);
	become_owner(slot);
	while (wait_for_task(slot))
		mq_run_task(&process.run);
}
