/*
 * seats.c
 *	  The launcher's side of starting and stopping processes.
 *
 * A command that needs a database to itself (to drop, copy, rename or move it)
 * locks out new connections, and then gives the old ones five seconds to go.
 * So that lock is the sign to make way, whatever the command, and only a role
 * that may run it can keep handlers off.
 */
#include "postgres.h"

#include <signal.h>

#include "catalog/pg_database.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "storage/lock.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "handler/seats.h"
#include "settings.h"
#include "worker/registration.h"

#define PROCESS_NAME "mqstore handler"

/* From cancelling a handler to terminating it. */
#define GRACE_MS 1000

/* So that a busy process too comes to have its role's present settings. */
#define LIFETIME_MS 60000

/* By seat.  NULL for a process that an earlier launcher has started. */
static BackgroundWorkerHandle **handles;

static BackgroundWorkerHandle **
handle_of(const MqSeat *seat)
{
	if (!handles)
		handles = MemoryContextAllocZero(TopMemoryContext,
										 max_worker_processes *
											 sizeof(BackgroundWorkerHandle *));
	return &handles[seat - mq_board->seats];
}

static bool
has_ended(const MqSeat *seat)
{
	BackgroundWorkerHandle *handle = *handle_of(seat);
	pid_t pid;

	return seat->pid == 0 &&
		   (!handle || GetBackgroundWorkerPid(handle, &pid) == BGWH_STOPPED);
}

/* A process that is yet to start finds another generation, and exits. */
static void
vacate(MqSeat *seat)
{
	BackgroundWorkerHandle **handle = handle_of(seat);

	if (DsaPointerIsValid(seat->duty))
		mq_duty_set_back(mq_area_address(seat->duty));
	mq_seat_relieve(seat, DT_NOBEGIN);
	*seat = (MqSeat){.generation = seat->generation + 1};
	if (*handle)
		pfree(*handle);
	*handle = NULL;
}

/* Let it finish its batch, and exit. */
void
mq_seat_retire(MqSeat *seat)
{
	if (seat->latch && !seat->is_leaving)
		SetLatch(seat->latch);
	seat->is_leaving = true;
}

/* Free those whose process has ended, and return how many are taken. */
int
mq_seats_tidy(void)
{
	TimestampTz now = GetCurrentTimestamp();
	int taken = 0;
	int staying = 0;

	mq_foreach_seat(seat)
	{
		if (seat->is_taken && has_ended(seat))
			vacate(seat);
		if (!seat->is_taken)
			continue;
		taken++;
		if (TimestampDifferenceExceeds(seat->taken_at, now, LIFETIME_MS) ||
			(!seat->is_leaving && ++staying > mq_max_handler_workers))
			mq_seat_retire(seat);
	}
	return taken;
}

static bool
register_process(const MqSeat *seat)
{
	BackgroundWorker process = mq_registration(PROCESS_NAME,
											   "mq_handler_main");
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	bool is_registered;

	process.bgw_main_arg = Int32GetDatum(seat - mq_board->seats);
	process.bgw_notify_pid = MyProcPid;
	memcpy(process.bgw_extra, &seat->generation, sizeof(seat->generation));
	is_registered = RegisterDynamicBackgroundWorker(&process, handle_of(seat));
	MemoryContextSwitchTo(caller);
	return is_registered;
}

/* Start a process for a duty.  False if the server has no slot for one. */
bool
mq_seat_start(MqDuty *duty)
{
	mq_foreach_seat(seat)
	{
		if (seat->is_taken)
			continue;
		if (!register_process(seat))
			break;
		seat->is_taken = true;
		seat->database = duty->database;
		seat->taken_at = GetCurrentTimestamp();
		mq_seat_assign(seat, duty);
		return true;
	}
	return false;
}

/* Whether a new connection to it would have to wait. */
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

/* Under the lock, its pid cannot have passed to another process. */
static void
stop(MqSeat *seat)
{
	TimestampTz now = GetCurrentTimestamp();

	if (!seat->must_stop)
		seat->stopped_at = now;
	seat->must_stop = true;
	mq_seat_retire(seat);
	if (seat->pid != 0 && DsaPointerIsValid(seat->duty))
		(void) kill(seat->pid, TimestampDifferenceExceeds(seat->stopped_at,
														  now, GRACE_MS) ?
								   SIGTERM :
								   SIGINT);
}

/* Only the launcher takes seats, so it can read that much without the lock. */
void
mq_seats_make_way(void)
{
	mq_foreach_seat(seat)
	{
		if (!seat->is_taken ||
			!(seat->must_stop || mq_database_is_locked(seat->database)))
			continue;
		LWLockAcquire(&mq_board->lock, LW_EXCLUSIVE);
		stop(seat);
		LWLockRelease(&mq_board->lock);
	}
}
