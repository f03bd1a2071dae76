/*
 * launcher.c
 *	  The process that shares out the handlers' processes.
 *
 * A tenant is a database and an owner of topics.  The next process goes to the
 * tenant that has the fewest, to equals in rotation, and within a tenant to the
 * task that has waited longest.  While a task waits, the busy processes commit
 * after their current call and ask again, so the wait is about one call.
 *
 * The launcher connects to no database and runs no user code.  All that it
 * knows is on the task list, so after an error it exits, and the store's worker
 * starts another.  With no process and nobody in line, it has no timeout.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/bgworker.h"
#include "postmaster/interrupt.h"
#include "storage/ipc.h"
#include "utils/guc.h"
#include "utils/timestamp.h"

#include "handler/launcher.h"
#include "handler/slots.h"
#include "handler/survey.h"
#include "log/request.h"
#include "settings.h"
#include "compat.h"

/* For a database's lock, an overdue call, and a free worker slot. */
#define POLL_MS 100

/*
 * Also the longest sleep while a task waits for a time on the system's clock.
 */
#define CLOCK_STEP_MS 1000

#define MEMORY_RETRY_MS 1000
#define WARNING_INTERVAL_MS 60000

/* A process is costly to start, so it lives at least so long. */
#define MIN_LIFE_MS 200

/* How long a tenant without a process waits for another's calls to end. */
#define PREEMPT_MS 5000

typedef struct Launcher
{
	MqInstant now;
	MqInstant wake_at;
	MqInstant survey_at; /* of all topics */
	MqInstant poll_at;
	MqInstant warn_at;
	MqInstant preempt_at;
	int64 clock_offset; /* of the system's clock from the monotonic one */
	int processes;
	MqTenant last_served;
} Launcher;

static bool
is_idle(const MqHandlerSlot *slot)
{
	return slot->is_taken && !slot->is_leaving &&
		   !DsaPointerIsValid(slot->task);
}

/* How many processes are working for a tenant. */
static int
share_of(const MqTenant *tenant)
{
	int share = 0;

	mq_foreach_slot(slot)
	{
		const MqTask *task = mq_area_address(slot->task);

		share += task && mq_tenant_compare(&task->tenant, tenant) == 0;
	}
	return share;
}

/* The task that is to get the next process; NULL if none is ready yet. */
static MqTask *
choose_task(Launcher *launcher)
{
	MqTask *best = NULL;
	int best_rank = PG_INT32_MAX;

	for (MqTask *task = mq_first_of_next_tenant(NULL); task;
		 task = mq_first_of_next_tenant(task))
	{
		int rank;

		if (task->ready_at > launcher->now)
		{
			launcher->wake_at = Min(launcher->wake_at,
									Min(task->ready_at,
										launcher->now + MQ_MS(CLOCK_STEP_MS)));
			continue;
		}

		/* Among equal shares, those after the last one served come first. */
		rank = 2 * share_of(&task->tenant) +
			   (mq_tenant_compare(&task->tenant, &launcher->last_served) <= 0);
		if (rank < best_rank)
		{
			best = task;
			best_rank = rank;
		}
	}
	return best;
}

/*
 * Give a task an idle process of its tenant, or a new one.  False if there is
 * neither.  It releases the lock for a moment, which is safe because only the
 * launcher drops tasks.
 */
static bool
serve(Launcher *launcher, MqTask *task)
{
	Oid database = task->tenant.database;
	bool is_locked;

	/*
	 * Always use the first that suits, so that spare ones stay idle and exit.
	 * If the task's owner is not known yet, any process can find it out.
	 */
	mq_foreach_slot(slot)
		if (is_idle(slot) && slot->tenant.database == database &&
			(slot->tenant.owner == task->tenant.owner ||
			 !OidIsValid(task->tenant.owner)))
		{
			mq_slot_assign(slot, task);
			return true;
		}
	if (launcher->processes >= mq_max_handler_workers)
		return false;

	LWLockRelease(&mq_task_list->lock);
	is_locked = mq_database_is_locked(database);
	LWLockAcquire(&mq_task_list->lock, LW_EXCLUSIVE);
	if (is_locked)
	{
		task->not_before = launcher->now + MQ_MS(POLL_MS);
		mq_task_line_up(task);
		return true;
	}
	if (mq_slot_start(task))
	{
		launcher->processes++;
		return true;
	}

	launcher->wake_at = Min(launcher->wake_at, launcher->now + MQ_MS(POLL_MS));
	if (launcher->warn_at <= launcher->now)
	{
		launcher->warn_at = launcher->now + MQ_MS(WARNING_INTERVAL_MS);
		ereport(
			WARNING,
			(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
			 errmsg(
				 "could not start an mqstore handler: no worker slot is free"),
			 errhint("Raise \"max_worker_processes\".")));
	}
	return false;
}

/* Let an idle process go on with its own tenant's work, if there is any. */
static void
keep_busy(const Launcher *launcher, MqHandlerSlot *slot)
{
	MqTask *task = mq_first_of_tenant(slot->tenant);

	if (!task || task->ready_at > launcher->now)
		task = mq_first_of_tenant(
			(MqTenant){slot->tenant.database, InvalidOid});
	if (task && task->ready_at <= launcher->now)
		mq_slot_assign(slot, task);
}

/* See that a process exits, for a task that no idle one suits. */
static void
make_room(Launcher *launcher, const MqTask *task)
{
	bool is_coming = false;
	MqHandlerSlot *victim = NULL;

	/* 1. Retire one idle process, unless one is exiting anyway. */
	mq_foreach_slot(slot)
		is_coming |= slot->must_stop ||
					 (slot->is_leaving && !DsaPointerIsValid(slot->task));
	mq_foreach_slot(slot)
	{
		if (is_idle(slot) &&
			(is_coming || launcher->now - slot->taken_at < MQ_MS(MIN_LIFE_MS)))
			keep_busy(launcher, slot);
		if (is_idle(slot) && !is_coming)
		{
			mq_slot_retire(slot);
			is_coming = true;
		}
	}

	/*
	 * 2. An owner can make a call last for ever.  So after a while, take a
	 * process from a tenant that has several: the one with the least to undo.
	 */
	if (is_coming || share_of(&task->tenant) > 0)
		launcher->preempt_at = MQ_NEVER;
	else if (launcher->preempt_at == MQ_NEVER)
		launcher->preempt_at = launcher->now + MQ_MS(PREEMPT_MS);
	if (launcher->preempt_at > launcher->now)
		return;
	mq_foreach_slot(slot)
	{
		const MqTask *running = mq_area_address(slot->task);

		if (running && share_of(&running->tenant) > 1 &&
			(!victim || slot->batch_began_at > victim->batch_began_at))
			victim = slot;
	}
	if (victim)
		mq_slot_stop(victim);
}

/* Returns how long the launcher may sleep, in milliseconds, or -1. */
static long
run_round(Launcher *launcher)
{
	int64 clock_offset = GetCurrentTimestamp() - mq_instant();
	bool was_short = launcher->survey_at != MQ_NEVER &&
					 launcher->survey_at != 0;
	bool surveys_all;
	MqTask *task;

	/*
	 * 1. Look at the topics that have changed.  Retries fall due by the
	 * system's clock, so when that has been set, look at them all.
	 */
	launcher->now = mq_instant();
	surveys_all = launcher->survey_at <= launcher->now ||
				  llabs(clock_offset - launcher->clock_offset) >
					  MQ_MS(CLOCK_STEP_MS);
	if (surveys_all)
	{
		launcher->survey_at = MQ_NEVER;
		launcher->clock_offset = clock_offset;
	}
	if (!mq_survey(surveys_all) && launcher->survey_at == MQ_NEVER)
	{
		launcher->survey_at = launcher->now + MQ_MS(MEMORY_RETRY_MS);
		if (!was_short)
			ereport(WARNING,
					(errcode(ERRCODE_OUT_OF_MEMORY),
					 errmsg("some mqstore handlers wait for shared memory"),
					 errhint("Raise \"mqstore.shared_memory\".")));
	}
	launcher->wake_at = launcher->survey_at;

	/* 2. Look after the processes. */
	if (launcher->poll_at <= launcher->now)
	{
		mq_slots_poll();
		launcher->poll_at = launcher->now + MQ_MS(POLL_MS);
	}

	/* 3. Hand them out. */
	LWLockAcquire(&mq_task_list->lock, LW_EXCLUSIVE);
	launcher->processes = mq_slots_tidy();
	launcher->now = mq_instant();
	while ((task = choose_task(launcher)) && serve(launcher, task))
	{
		launcher->last_served = task->tenant;
		launcher->preempt_at = MQ_NEVER;
	}
	mq_task_list->is_contended = task != NULL;
	if (task)
		make_room(launcher, task);
	else
		launcher->preempt_at = MQ_NEVER;
	LWLockRelease(&mq_task_list->lock);

	if (launcher->processes > 0)
		launcher->wake_at = Min(launcher->wake_at, launcher->poll_at);
	if (launcher->wake_at == MQ_NEVER)
		return -1;
	return (Max(launcher->wake_at - launcher->now, 0) + MQ_MS(1) - 1) /
		   MQ_MS(1);
}

static void
unregister_launcher(int code, Datum argument)
{
	(void) code;
	(void) argument;
	mq_topics_unpin_all();
	mq_shared->notifications.launcher = NULL;
}

/*
 * False if a launcher is running already.  A restarted worker of the store may
 * have asked for a second.
 */
static bool
register_launcher(void)
{
	MqNotifications *notifications = &mq_shared->notifications;
	bool is_vacant;

	SpinLockAcquire(&notifications->mutex);
	is_vacant = notifications->launcher == NULL;
	if (is_vacant)
		notifications->launcher = MyLatch;
	SpinLockRelease(&notifications->mutex);
	if (is_vacant)
		before_shmem_exit(unregister_launcher, 0);
	return is_vacant;
}

void
mq_launcher_main(Datum argument)
{
	Launcher launcher = {.preempt_at = MQ_NEVER};

	(void) argument;
	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, SignalHandlerForShutdownRequest);
	pqsignal(SIGINT, PG_SIG_IGN);
	BackgroundWorkerUnblockSignals();
	BackgroundWorkerInitializeConnection(NULL, NULL, 0);
	pgstat_report_appname("mqstore");
	mq_require_library();
	if (!register_launcher())
		return;

	while (!ShutdownRequestPending)
	{
		long sleep_ms;

		CHECK_FOR_INTERRUPTS();
		if (ConfigReloadPending)
		{
			ConfigReloadPending = false;
			ProcessConfigFile(PGC_SIGHUP);
		}
		sleep_ms = run_round(&launcher);
		(void) WaitLatch(MyLatch,
						 WL_LATCH_SET | WL_EXIT_ON_PM_DEATH |
							 (sleep_ms >= 0 ? WL_TIMEOUT : 0),
						 sleep_ms, mq_wait_event(MQ_WAIT_LAUNCHER_MAIN));
		ResetLatch(MyLatch);
	}
}
