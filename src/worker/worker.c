/*
 * worker.c
 *	  The background worker: the only process that writes the store's files.
 *
 * It runs rounds of jobs.  It is in the process array, which the checkpoint
 * gate needs, but connects to no database and starts no transaction.  An
 * ERROR ends one job, not the worker.
 *
 * A job does one bounded slice of its work and returns true if there is no
 * more for now.  It may fail at any point with an ERROR, and is then started
 * again later.  "asked" says that a backend is waiting for it.
 *
 * The urgent jobs are those that sends, reads and timers wait for.  They also
 * run in the middle of any other job that yields: see yield.h.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xloginsert.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/bgworker.h"
#include "postmaster/interrupt.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "clock.h"
#include "compat.h"
#include "log/request.h"
#include "log/ring.h"
#include "log/unconfirmed.h"
#include "log/write/indexer.h"
#include "log/write/state.h"
#include "settings.h"
#include "shared/store_clock.h"
#include "store/files/window.h"
#include "worker/future_leases.h"
#include "worker/gate.h"
#include "worker/id_filters.h"
#include "worker/launch.h"
#include "worker/open.h"
#include "worker/pending_records.h"
#include "worker/prepared.h"
#include "worker/rebuild.h"
#include "worker/registration.h"
#include "worker/retention/holders.h"
#include "worker/retention/retention.h"
#include "worker/space.h"
#include "worker/timers.h"
#include "worker/verdict.h"
#include "worker/worker.h"
#include "worker/write_back.h"
#include "yield.h"

#define WORKER_NAME "mqstore worker"
#define ROUND_MS 50
#define HURRIED_ROUND_MS 5
#define RETRY_MS 1000

#define EVERY_ROUND 0
#define WHEN_ASKED (-1)
#define NO_REQUEST MQ_REQUESTS
#define URGENT true
#define NOT_URGENT false

#define INDEX_STEP_BYTES ((uint64) 256 * 1024)

typedef enum Phase
{
	ALWAYS,
	GATED, /* once the start mark is made */
	OPEN
} Phase;

typedef struct Job
{
	bool (*run)(bool asked);
	const char *activity; /* for pg_stat_activity, if it can take long */
	Phase phase;
	int interval_ms;
	MqRequest request;
	bool is_urgent;
} Job;

typedef struct JobState
{
	MqInstant due;
	uint64 ticket;		   /* the requests that this run answers */
	MemoryContext context; /* reset after each run */
	bool running;
	bool unfinished;
	bool failed;
} JobState;

static bool drain(bool asked);
static bool update_index(bool asked);

static const Job jobs[] = {
	{drain, NULL, GATED, EVERY_ROUND, NO_REQUEST, URGENT},
	{mq_open_store, NULL, ALWAYS, EVERY_ROUND, MQ_REQUEST_CREATE, NOT_URGENT},
	{mq_measure_space, NULL, GATED, ROUND_MS, NO_REQUEST, NOT_URGENT},
	{mq_make_room, NULL, OPEN, EVERY_ROUND, MQ_REQUEST_ROOM, URGENT},
	{mq_note_confirmations, NULL, OPEN, EVERY_ROUND, NO_REQUEST, URGENT},
	{mq_fire_timers, NULL, OPEN, EVERY_ROUND, NO_REQUEST, URGENT},
	{mq_finish_prepared, NULL, OPEN, ROUND_MS, MQ_REQUEST_PREPARED, URGENT},
	{update_index, NULL, GATED, EVERY_ROUND, NO_REQUEST, URGENT},
	{mq_watch_clock, NULL, OPEN, ROUND_MS, NO_REQUEST, NOT_URGENT},
	{mq_decide, NULL, OPEN, ROUND_MS, NO_REQUEST, NOT_URGENT},
	{mq_settle_new_topics, NULL, OPEN, 250, NO_REQUEST, NOT_URGENT},
	{mq_delete_dropped, NULL, OPEN, 200, NO_REQUEST, NOT_URGENT},
	{mq_end_future_leases, NULL, OPEN, 250, NO_REQUEST, NOT_URGENT},
	{mq_watch_restores, NULL, OPEN, 250, NO_REQUEST, NOT_URGENT},
	{mq_tidy_groups, NULL, OPEN, 250, NO_REQUEST, NOT_URGENT},
	{mq_tend_id_filters, NULL, OPEN, 100, NO_REQUEST, NOT_URGENT},
	{mq_keep_launcher, NULL, OPEN, EVERY_ROUND, NO_REQUEST, NOT_URGENT},
	{mq_write_back, NULL, OPEN, EVERY_ROUND, NO_REQUEST, NOT_URGENT},
	{mq_retain, NULL, OPEN, ROUND_MS, NO_REQUEST, NOT_URGENT},
	{mq_expire_now, "expiring messages", OPEN, WHEN_ASKED, MQ_REQUEST_EXPIRE,
	 NOT_URGENT},
	{mq_rebuild_store, "rebuilding", OPEN, WHEN_ASKED, MQ_REQUEST_REBUILD,
	 NOT_URGENT},
	{mq_gate_round, NULL, GATED, EVERY_ROUND, MQ_REQUEST_FLUSH, NOT_URGENT},
};

static JobState job_states[lengthof(jobs)];

/* An ERROR may have left files open, and scans of hash tables. */
static bool needs_cleanup;

void
mq_worker_register(void)
{
	BackgroundWorker worker = mq_registration(WORKER_NAME, "mq_worker_main");

	worker.bgw_restart_time = 1;
	RegisterBackgroundWorker(&worker);
}

static bool
drain(bool asked)
{
	(void) asked;
	mq_ring_drain();
	return true;
}

/*
 * All that was applied since the last time, so that the index does not fall
 * behind, and then as much of any backlog as a slice allows.
 */
static bool
update_index(bool asked)
{
	static uint64 last_applied;
	uint64 applied = mq_get(&mq_shared->applied);
	uint64 bytes = last_applied != 0 ? applied - last_applied : 0;

	(void) asked;
	last_applied = applied;
	bytes = Min(bytes, MQ_RING_BYTES);
	for (; !mq_indexer_catch_up(bytes + INDEX_STEP_BYTES); bytes = 0)
		if (mq_yield_is_due())
			return false;
	return true;
}

/* What aborting a transaction would do.  A lasting error is logged once. */
static ErrorData *
recover_from_error(const JobState *state)
{
	TimestampTz now = GetCurrentTimestamp();
	ErrorData *error;

	/* First, since copying the error needs memory too. */
	if (geterrcode() == ERRCODE_OUT_OF_MEMORY)
		(void) mq_windows_shrink();
	MemoryContextSwitchTo(state->context);
	MemoryContextReset(state->context);
	error = CopyErrorData();
	if (!state->failed || strncmp(mq_status().last_error, error->message,
								  MQ_ERROR_SIZE - 1) != 0)
		EmitErrorReport();
	FlushErrorState();
	LWLockReleaseAll();
	ConditionVariableCancelSleep();
	pgstat_report_wait_end();
	XLogResetInsertion();
	needs_cleanup = true;
	if (error->sqlerrcode == ERRCODE_DISK_FULL)
		mq_release_reserve_file();

	SpinLockAcquire(&mq_shared->mutex);
	strlcpy(mq_shared->status.last_error, error->message, MQ_ERROR_SIZE);
	mq_shared->status.last_error_at = now;
	SpinLockRelease(&mq_shared->mutex);
	return error;
}

/* The error is in the job's memory context. */
static ErrorData *
try_job(const Job *job, JobState *state, bool asked)
{
	MemoryContext caller = MemoryContextSwitchTo(state->context);
	ErrorData *volatile error = NULL;

	Assert(!state->running);
	state->running = true;
	mq_begin_slice();
	PG_TRY();
	{
		state->unfinished = !job->run(asked);
	}
	PG_CATCH();
	{
		/* Even if this fails too, into a job that has yielded. */
		state->running = false;
		error = recover_from_error(state);
		state->unfinished = false;
	}
	PG_END_TRY();
	state->running = false;
	MemoryContextSwitchTo(caller);

	/* Hold back nobody's vacuum. */
	MyProc->xmin = InvalidTransactionId;
	return error;
}

static bool
is_asked(const Job *job, const JobState *state)
{
	return job->request != NO_REQUEST &&
		   state->ticket > mq_get(&mq_shared->requests[job->request].served);
}

static void
run_job(const Job *job, JobState *state, MqInstant now)
{
	bool asked = is_asked(job, state);
	ErrorData *error;

	if (!asked && !state->unfinished &&
		(job->interval_ms == WHEN_ASKED || now < state->due))
		return;
	if (job->activity)
		pgstat_report_activity(STATE_RUNNING, job->activity);
	error = try_job(job, state, asked);
	if (job->activity)
		pgstat_report_activity(STATE_IDLE, "waiting for work");

	if (asked && !state->unfinished)
		mq_request_answer(job->request, state->ticket, error);
	if (job->run == drain && state->failed != (error != NULL))
		pg_atomic_write_u32(&mq_shared->apply_failing, error != NULL);
	state->failed = error != NULL;
	state->due = now + MQ_MS(error && job->run != drain ? RETRY_MS :
														  job->interval_ms);
	MemoryContextReset(state->context);
}

/* Jobs that append count on finding their earlier records applied. */
static bool
may_run(const Job *job)
{
	if (job->phase == OPEN)
		return mq_state() == MQ_OPEN &&
			   pg_atomic_read_u32(&mq_shared->apply_failing) == 0;
	return job->phase == ALWAYS || mq_gate_is_closed();
}

static bool
takes_part(size_t number, bool only_urgent)
{
	return (jobs[number].is_urgent || !only_urgent) &&
		   !job_states[number].running;
}

static void
run_jobs(bool only_urgent)
{
	MqInstant now = mq_instant();

	/* Before the drain, so that an answer covers what its asker appended. */
	for (size_t i = 0; i < lengthof(jobs); i++)
		if (takes_part(i, only_urgent) && jobs[i].request != NO_REQUEST &&
			!job_states[i].unfinished)
			job_states[i].ticket = mq_get(
				&mq_shared->requests[jobs[i].request].asked);

	for (size_t i = 0; i < lengthof(jobs); i++)
		if (takes_part(i, only_urgent) && may_run(&jobs[i]))
			run_job(&jobs[i], &job_states[i], now);
}

static void
run_urgent_jobs(void)
{
	run_jobs(true);
}

static bool
has_more_to_do(const Job *job, const JobState *state)
{
	return may_run(job) &&
		   (state->unfinished ||
			(job->request != NO_REQUEST &&
			 state->ticket <
				 mq_get(&mq_shared->requests[job->request].asked)));
}

/* Returns how long the worker may sleep. */
static long
run_round(void)
{
	TimestampTz now;
	long sleep_ms;

	run_jobs(false);

	/* Only now: a job that has yielded may have had some of its own. */
	if (needs_cleanup)
	{
		AtEOXact_Files(false);
		AtEOXact_HashTables(false);
		needs_cleanup = false;
	}

	for (size_t i = 0; i < lengthof(jobs); i++)
		if (has_more_to_do(&jobs[i], &job_states[i]))
			return 0;
	if (!mq_gate_is_closed())
		return RETRY_MS;

	now = GetCurrentTimestamp();
	sleep_ms = mq_gate_is_in_a_hurry() ? HURRIED_ROUND_MS : ROUND_MS;
	sleep_ms = Min(sleep_ms, mq_flush_interval_ms);
	sleep_ms = Min(sleep_ms, mq_confirmation_sleep_ms());
	if (mq_next_timer() < TimestampTzPlusMilliseconds(now, sleep_ms))
		sleep_ms = Max(TimestampDifferenceMilliseconds(now, mq_next_timer()),
					   1);
	return sleep_ms;
}

static void
announce(int pid, Latch *latch)
{
	SpinLockAcquire(&mq_shared->mutex);
	mq_shared->status.worker_pid = pid;
	mq_shared->worker_latch = latch;
	SpinLockRelease(&mq_shared->mutex);
}

/* Runs while we are still in the process array, holding checkpoints back. */
static void
check_exit(int code, Datum argument)
{
	(void) code;
	(void) argument;
	if (mq_gate_is_closed())
		ereport(
			PANIC,
			(errcode(ERRCODE_CRASH_SHUTDOWN),
			 errmsg("mqstore worker is exiting without a mark"),
			 errdetail(
				 "Crash recovery will bring the message store up to date.")));
	announce(0, NULL);
}

static MemoryContext
create_job_context(void)
{
	return AllocSetContextCreate(TopMemoryContext, "mqstore job",
								 ALLOCSET_DEFAULT_SIZES);
}

static void
close_store(void)
{
	static const Job last_verdict = {.run = mq_decide};
	static const Job last_totals = {.run = mq_log_totals};
	bool was_open = mq_state() == MQ_OPEN;

	/* Nothing may be written after the last mark has begun. */
	mq_yield_to(NULL);
	LWLockAcquire(&mq_shared->append_lock, LW_EXCLUSIVE);
	if (was_open)
		mq_set_state(MQ_CLOSED);
	LWLockRelease(&mq_shared->append_lock);

	/* Worth having, since pg_xact may be gone by the next start. */
	if (was_open)
	{
		JobState state = {.context = create_job_context()};

		while (!try_job(&last_verdict, &state, true) && state.unfinished)
			MemoryContextReset(state.context);
		(void) try_job(&last_totals, &state, true);
	}
	mq_gate_leave();
}

void
mq_worker_main(Datum argument)
{
	int events = 0;

	(void) argument;
	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, SignalHandlerForShutdownRequest);
	pqsignal(SIGINT, PG_SIG_IGN);
	BackgroundWorkerUnblockSignals();
	BackgroundWorkerInitializeConnection(NULL, NULL, 0);
	pgstat_report_appname("mqstore");
	pgstat_report_activity(STATE_IDLE, "waiting for work");

	for (size_t i = 0; i < lengthof(jobs); i++)
		job_states[i].context = create_job_context();
	MemoryContextSwitchTo(create_job_context());
	mq_file_become_writer();
	mq_state_load();
	before_shmem_exit(check_exit, 0);

	/* Whatever the last worker was busy with, its exit mark drained the ring. */
	pg_atomic_write_u32(&mq_shared->apply_failing, 0);
	pg_atomic_write_u32(&mq_shared->rebuild.pid, 0);
	announce(MyProcPid, MyLatch);
	mq_yield_to(run_urgent_jobs);

	while (!ShutdownRequestPending && !(events & WL_POSTMASTER_DEATH))
	{
		long sleep_ms;

		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
		if (ConfigReloadPending)
		{
			ConfigReloadPending = false;
			ProcessConfigFile(PGC_SIGHUP);
		}
		sleep_ms = run_round();
		if (!ShutdownRequestPending)
			events = WaitLatch(MyLatch,
							   WL_LATCH_SET | WL_TIMEOUT | WL_POSTMASTER_DEATH,
							   sleep_ms, mq_wait_event(MQ_WAIT_WORKER_MAIN));
	}
	if (mq_gate_is_closed())
		close_store();

	/* After exit code 0 the postmaster would never start us again. */
	proc_exit(1);
}
