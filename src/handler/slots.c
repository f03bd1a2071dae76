/*
 * slots.c
 *	  The launcher's side of starting and stopping processes.
 *
 * A command that needs a database to itself (to drop, copy, rename or move it)
 * locks out new connections, and then gives the old ones five seconds to go.
 * So that lock is the sign to make way, whatever the command, and only a role
 * that may run it can keep handlers off.
 *
 * The launcher also times the calls.  The server's own timeouts follow the
 * system's clock, so a step of it would stretch them or set them off.
 */
#include "postgres.h"

#include <signal.h>

#include "catalog/pg_database.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "storage/lock.h"
#include "utils/memutils.h"

#include "handler/slots.h"
#include "settings.h"
#include "worker/registration.h"

#define PROCESS_NAME "mqstore handler"

/* From cancelling a handler to terminating it. */
#define GRACE_MS 1000

/*
 * A busy process exits after so long, for a new one to get its role's
 * settings.
 */
#define LIFETIME_MS 60000

/* By slot.  NULL for a process that an earlier launcher has started. */
static BackgroundWorkerHandle **handles;

static BackgroundWorkerHandle **
handle_of(const MqHandlerSlot *slot)
{
	if (!handles)
		handles = MemoryContextAllocZero(TopMemoryContext,
										 max_worker_processes *
											 sizeof(BackgroundWorkerHandle *));
	return &handles[slot - mq_task_list->slots];
}

static bool
has_ended(const MqHandlerSlot *slot)
{
	BackgroundWorkerHandle *handle = *handle_of(slot);
	pid_t pid;

	return slot->pid == 0 &&
		   (!handle || GetBackgroundWorkerPid(handle, &pid) == BGWH_STOPPED);
}

/*
 * Free a slot.  A process that has yet to start finds another generation
 * there, and exits.
 */
static void
vacate(MqHandlerSlot *slot)
{
	BackgroundWorkerHandle **handle = handle_of(slot);

	if (DsaPointerIsValid(slot->task))
		mq_task_back_off(mq_area_address(slot->task));
	mq_slot_end_run(slot, 0);
	*slot = (MqHandlerSlot){.generation = slot->generation + 1};
	pg_atomic_init_u64(&slot->call_deadline, MQ_NEVER);
	if (*handle)
		pfree(*handle);
	*handle = NULL;
}

/* Have a slot's process commit what it has done, and exit. */
void
mq_slot_retire(MqHandlerSlot *slot)
{
	if (slot->latch && !slot->is_leaving)
		SetLatch(slot->latch);
	slot->is_leaving = true;
}

/*
 * Free the slots of processes that have ended, and retire those that are too
 * old or too many.  Returns how many slots are taken.
 */
int
mq_slots_tidy(void)
{
	MqInstant now = mq_instant();
	int taken = 0;
	int staying = 0;

	mq_foreach_slot(slot)
	{
		if (slot->is_taken && has_ended(slot))
			vacate(slot);
		if (!slot->is_taken)
			continue;
		taken++;
		if (now - slot->taken_at > MQ_MS(LIFETIME_MS) ||
			(!slot->is_leaving && ++staying > mq_max_handler_workers))
			mq_slot_retire(slot);
	}
	return taken;
}

static bool
register_process(const MqHandlerSlot *slot)
{
	BackgroundWorker process = mq_registration(PROCESS_NAME,
											   "mq_handler_main");
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	bool is_registered;

	process.bgw_main_arg = Int32GetDatum(slot - mq_task_list->slots);
	process.bgw_notify_pid = MyProcPid;
	memcpy(process.bgw_extra, &slot->generation, sizeof(slot->generation));
	is_registered = RegisterDynamicBackgroundWorker(&process, handle_of(slot));
	MemoryContextSwitchTo(caller);
	return is_registered;
}

/* Start a process for a task.  False if the server has no slot for one. */
bool
mq_slot_start(MqTask *task)
{
	mq_foreach_slot(slot)
	{
		if (slot->is_taken)
			continue;
		if (!register_process(slot))
			break;
		slot->is_taken = true;
		slot->tenant.database = task->tenant.database;
		slot->taken_at = mq_instant();
		mq_slot_assign(slot, task);
		return true;
	}
	return false;
}

/* Whether a new connection to a database would have to wait. */
bool
mq_database_is_locked(Oid database)
{
	LOCKTAG tag;

	SET_LOCKTAG_OBJECT(tag, InvalidOid, DatabaseRelationId, database, 0);
	if (LockAcquire(&tag, RowExclusiveLock, true, true) ==
		LOCKACQUIRE_NOT_AVAIL)
		return true;
	(void) LockRelease(&tag, RowExclusiveLock, true);
	return false;
}

/*
 * Have a slot's process undo its transaction, and exit.  While we hold the
 * lock, its pid cannot have passed to another process.
 */
void
mq_slot_stop(MqHandlerSlot *slot)
{
	MqInstant now = mq_instant();

	if (!slot->must_stop)
		slot->stopped_at = now;
	slot->must_stop = true;
	mq_slot_retire(slot);
	if (slot->pid != 0 && DsaPointerIsValid(slot->task))
		(void) kill(slot->pid, now - slot->stopped_at > MQ_MS(GRACE_MS) ?
								   SIGTERM :
								   SIGINT);
}

/*
 * Signal the processes that are in a command's way, or whose call is overdue.
 * Only the launcher takes slots, so it can read that much without the lock.
 */
void
mq_slots_poll(void)
{
	mq_foreach_slot(slot)
	{
		MqInstant deadline;
		bool must_stop;

		if (!slot->is_taken)
			continue;
		must_stop = slot->must_stop ||
					mq_database_is_locked(slot->tenant.database);
		deadline = pg_atomic_read_u64(&slot->call_deadline);
		LWLockAcquire(&mq_task_list->lock, LW_EXCLUSIVE);
		if (must_stop)
			mq_slot_stop(slot);
		else if (slot->pid != 0 && deadline <= mq_instant())
			(void) kill(slot->pid, SIGUSR2);
		LWLockRelease(&mq_task_list->lock);
	}
}
