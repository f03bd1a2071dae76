/*
 * request.c
 *	  Waiting for the worker, and asking things of it.
 *
 * Every wait can be cancelled.  A busy worker is waited for as long as it
 * takes, like a slow disk; an absent or failing one only for a short time.
 * A caller holds no LWLock, since the worker may need it.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "miscadmin.h"
#include "storage/pmsignal.h"
#include "utils/wait_event.h"

#include "clock.h"
#include "compat.h"
#include "fault.h"
#include "log/request.h"
#include "log/write/identity.h"
#include "log/write/state.h"

#define PATIENCE_MS 10000
#define NAP_MS 100

uint32
mq_wait_event(MqWaitEvent event)
{
	static const char *const names[MQ_WAIT_EVENTS] = {"MqstoreWorkerMain",
													  "MqstoreWorker",
													  "MqstoreApply",
													  "MqstoreMessage",
													  "MqstoreLauncherMain",
													  "MqstoreHandlerMain"};
	static uint32 events[MQ_WAIT_EVENTS];

	if (events[event] == 0)
		events[event] = mq_wait_event_new(names[event]);
	return events[event];
}

void
mq_require_library(void)
{
	if (IsBinaryUpgrade)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot use the message store during pg_upgrade")));
	if (!mq_shared)
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg(
				 "mqstore must be loaded through \"shared_preload_libraries\""),
			 errhint(
				 "Add mqstore to \"shared_preload_libraries\" and restart the server.")));
	mq_state_load();
}

static void
report_not_ready(int elevel)
{
	MqStatus status = mq_status();

	ConditionVariableCancelSleep();
	if (mq_state() == MQ_REBUILDING)
		ereport(elevel,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg(
					 "the message store is restoring lost consumequeue files"),
				 errhint("The view mq_progress shows how far it has got.")));
	else if (!IsUnderPostmaster)
		ereport(
			elevel,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("cannot write to the message store in single-user mode")));
	else
		ereport(
			elevel,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("the mqstore worker is not ready"),
			 status.last_error[0] ?
				 errdetail("Its last error was: %s.", status.last_error) :
				 0,
			 errhint(
				 "See the server log, and check that \"max_worker_processes\" leaves room for it.")));
}

/*
 * The postmaster of 15 chooses how long to sleep before it takes its signals.
 * A worker that exits just then stays away for a minute, unless it is woken.
 */
static void
remind_postmaster(void)
{
	if (MQ_POSTMASTER_OVERSLEEPS && mq_status().worker_pid == 0)
		SendPostmasterSignal(PMSIGNAL_BACKGROUND_WORKER_CHANGE);
}

/*
 * Sleep until the worker makes progress, or for a moment.  "trouble" says that
 * it cannot help just now.  *trouble_since is when that began, or 0.  False,
 * without sleeping, once that is too long ago.
 */
static bool
nap(MqWaitEvent event, bool trouble, MqInstant *trouble_since)
{
	if (!trouble)
		*trouble_since = 0;
	else if (*trouble_since == 0)
		*trouble_since = mq_instant();
	else if (!IsUnderPostmaster || mq_ms_since(*trouble_since) >= PATIENCE_MS)
		return false;
	else
		remind_postmaster();
	(void) ConditionVariableTimedSleep(&mq_shared->progress, NAP_MS,
									   mq_wait_event(event));
	return true;
}

static void
refuse_missing_store(void)
{
	MqState state = mq_state();

	if (mq_store_is_newer())
		mq_report_newer_store(ERROR);
	if (state == MQ_REFUSED)
		mq_report_refusal(ERROR);
	if (state == MQ_DAMAGED)
		ereport(
			ERROR,
			(errcode(ERRCODE_DATA_CORRUPTED),
			 errmsg("file \"%s\" is damaged at offset %llu: %s",
					mq_shared->damage.path,
					(unsigned long long) mq_shared->damage.offset,
					mq_shared->damage.problem),
			 errdetail(
				 "The message store stays closed without a sound checkpoint."),
			 errhint(
				 "Restore the cluster from a backup, or fail over to a standby.")));
	if (state == MQ_ABSENT)
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg(
				 "this database has topics, but the directory \"%s\" has no message store",
				 MQ_DIR),
			 errhint(
				 "Stop the server and put that directory back. To go on with empty topics instead, call mq_rebuild().")));
}

static bool
is_readable(void)
{
	MqState state = mq_state();

	if (state == MQ_RECOVERING)
		return !IsUnderPostmaster || RecoveryInProgress();
	return state == MQ_OPEN || state == MQ_CLOSED;
}

static bool
is_open(void)
{
	return mq_state() == MQ_OPEN;
}

static bool
wait_until(bool (*ready)(void))
{
	MqInstant since = 0;

	while (!ready() && nap(MQ_WAIT_WORKER, true, &since))
		;
	if (since != 0)
		ConditionVariableCancelSleep();
	return ready();
}

static void
require(bool (*ready)(void))
{
	mq_require_library();
	if (likely(ready()))
		return;
	refuse_missing_store();
	if (!wait_until(ready))
		report_not_ready(ERROR);
}

void
mq_require_readable(void)
{
	require(is_readable);
}

void
mq_require_open(void)
{
	require(is_open);
}

/*
 * mq_require_open() for callers that can do without the store: no wait, no
 * error.
 */
bool
mq_store_is_open(void)
{
	if (!mq_shared || IsBinaryUpgrade)
		return false;
	mq_state_load();
	return is_open();
}

static bool
wait_for_position(uint64 position)
{
	MqInstant since = 0;
	bool patient = true;

	if (mq_get(&mq_shared->applied) >= position)
		return true;
	ConditionVariablePrepareToSleep(&mq_shared->progress);
	mq_wake_worker();
	while (patient && mq_get(&mq_shared->applied) < position)
		patient = nap(MQ_WAIT_APPLY,
					  pg_atomic_read_u32(&mq_shared->apply_failing) != 0,
					  &since);
	ConditionVariableCancelSleep();
	return patient;
}

/* Wait until the records before a position are in the files. */
void
mq_wait_for_position(uint64 position)
{
	if (!wait_for_position(position))
		report_not_ready(ERROR);
}

void
mq_wait_for_ring(void)
{
	mq_wait_for_position(mq_get(&mq_shared->reserved));
}

/* The same for one topic's queue entries, however busy the others are. */
void
mq_wait_for_topic(MqTopic *topic)
{
	uint64 appended = mq_get(&topic->appended);
	uint64 reserved = mq_get(&mq_shared->reserved);

	/* Beyond "reserved" it is still being appended, so has not committed. */
	mq_wait_for_position(Min(appended, reserved));
}

/* Having seen a tombstone, wait for the rest of the record that makes it. */
void
mq_wait_while_half_applied(void)
{
	pg_read_barrier();
	if (!mq_file_is_writer())
		mq_wait_for_position(mq_get(&mq_shared->steps_end));
}

/* Have the worker do a job from its start, and pass on its error, if any. */
bool
mq_request(MqRequest request, int elevel)
{
	MqRequestQueue *queue = &mq_shared->requests[request];
	uint64 ticket = pg_atomic_add_fetch_u64(&queue->asked, 1);
	MqInstant since = 0;
	char error[MQ_ERROR_SIZE];
	int sqlstate;

	Assert(!mq_file_is_writer() && !LWLockHeldByMe(&mq_shared->append_lock));
	mq_wake_worker();
	while (mq_get(&queue->served) < ticket)
	{
		bool trouble = !is_open() ||
					   pg_atomic_read_u32(&mq_shared->apply_failing) != 0;

		if (!nap(MQ_WAIT_WORKER, trouble, &since))
		{
			report_not_ready(elevel);
			return false;
		}
	}
	ConditionVariableCancelSleep();

	SpinLockAcquire(&mq_shared->mutex);
	sqlstate = queue->sqlstate;
	memcpy(error, queue->error, sizeof(error));
	SpinLockRelease(&mq_shared->mutex);
	if (sqlstate != 0)
		ereport(
			elevel,
			(errcode(sqlstate), errmsg_internal("%s", error),
			 sqlstate == ERRCODE_DISK_FULL ?
				 errhint(
					 "Free some disk space, or lower mqstore.retention and call mq_expire().") :
				 0));
	return sqlstate == 0;
}

/* The same for a job that will be done anyway: a second is all we give it. */
void
mq_request_briefly(MqRequest request)
{
	MqRequestQueue *queue = &mq_shared->requests[request];
	uint64 ticket = pg_atomic_add_fetch_u64(&queue->asked, 1);
	MqInstant start = mq_instant();

	mq_wake_worker();
	HOLD_CANCEL_INTERRUPTS();
	while (mq_get(&queue->served) < ticket && mq_ms_since(start) < 1000)
		(void) ConditionVariableTimedSleep(&mq_shared->progress, NAP_MS,
										   mq_wait_event(MQ_WAIT_WORKER));
	RESUME_CANCEL_INTERRUPTS();
	ConditionVariableCancelSleep();
}

/* The worker's side: all requests up to a ticket are over. */
void
mq_request_answer(MqRequest request, uint64 ticket, const ErrorData *error)
{
	MqRequestQueue *queue = &mq_shared->requests[request];

	Assert(mq_file_is_writer() && ticket <= mq_get(&queue->asked));
	SpinLockAcquire(&mq_shared->mutex);
	queue->sqlstate = error ? error->sqlerrcode : 0;
	strlcpy(queue->error, error ? error->message : "", MQ_ERROR_SIZE);
	SpinLockRelease(&mq_shared->mutex);
	mq_publish(&queue->served, ticket);
	ConditionVariableBroadcast(&mq_shared->progress);
}

/* The worker resumes the ring whether or not its mark succeeds. */
static void
wait_out_pause(void)
{
	while (mq_ring_is_paused())
		ConditionVariableSleep(&mq_shared->progress,
							   mq_wait_event(MQ_WAIT_WORKER));
	ConditionVariableCancelSleep();
}

/*
 * Append whole records, waiting for the worker where that is needed.  After
 * an ERROR some may be in the log, as those of an aborted transaction.
 */
void
mq_append(char *data, size_t length, MqPriority priority)
{
	bool refused = false;

	Assert(priority != MQ_FOR_WORKER && CritSectionCount == 0);
	while (length > 0)
	{
		MqStall stall;
		size_t taken = mq_ring_append(data, length, priority, &stall);

		data += taken;
		length -= taken;
		MQ_FAULT("append_after");
		if (length > 0)
			CHECK_FOR_INTERRUPTS();
		if (stall == MQ_STALL_CLOSED)
			mq_require_open();
		else if (stall == MQ_STALL_PAUSED)
			wait_out_pause();
		else if (stall == MQ_STALL_RING)
		{
			pg_atomic_fetch_add_u64(&mq_shared->ring_waits, 1);
			mq_wait_for_position(Min(mq_get(&mq_shared->applied) + 1,
									 mq_get(&mq_shared->reserved)));
		}
		else if (stall == MQ_STALL_ROOM)
		{
			/*
			 * The worker may have failed to get room for somebody else.  So
			 * the error is ours only if it comes twice, and we got nowhere in
			 * between.
			 */
			refused = !mq_request(MQ_REQUEST_ROOM,
								  refused && taken == 0 ? ERROR : DEBUG1);
		}
	}
}

/* Append small records if that can be done.  Never fails for the store. */
bool
mq_try_append(char *data, size_t length)
{
	while (length > 0)
	{
		MqStall stall;
		size_t taken = mq_ring_append(data, length, MQ_FOR_CONSUMING, &stall);

		data += taken;
		length -= taken;
		if (stall == MQ_STALL_PAUSED)
			wait_out_pause();
		if ((stall == MQ_STALL_CLOSED && !wait_until(is_open)) ||
			(stall == MQ_STALL_RING &&
			 !wait_for_position(mq_get(&mq_shared->reserved))) ||
			(stall == MQ_STALL_ROOM && !mq_request(MQ_REQUEST_ROOM, DEBUG1)))
			return false;
	}
	return true;
}
