/*
 * launcher.c
 *	  The process that shares out the handlers' processes.
 *
 * Groups that may have work stand in one line.  The first gets an idle process
 * of its database and owner, or a new one.  If there is neither, an idle one
 * of another kind is retired, and the busy ones end their turns and so go to
 * the end of the line.  Starting a process costs as much as many turns, so a
 * young one may serve groups of its own kind out of turn.
 *
 * The launcher connects to no database and runs no user code.  All that it
 * knows is on the board, so after an error it exits, and the store's worker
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
#include "handler/seats.h"
#include "handler/survey.h"
#include "log/request.h"
#include "settings.h"

#define POLL_MS 100 /* for a database's lock, and for a free worker slot */
#define MEMORY_RETRY_MS 1000
#define MAX_SLEEP_MS 60000 /* so that a jump of the clock is noticed */
#define YOUTH_MS 200
#define MAX_OVERTAKEN 1000

typedef struct Launcher
{
	TimestampTz now;
	TimestampTz wake_at;
	TimestampTz survey_at; /* of everything */
	TimestampTz poll_at;
	int processes;
	TimestampTz warned_at;
} Launcher;

static TimestampTz
in_ms(const Launcher *launcher, int milliseconds)
{
	return TimestampTzPlusMilliseconds(launcher->now, milliseconds);
}

static bool
is_idle(const MqSeat *seat)
{
	return seat->is_taken && !seat->is_leaving &&
		   !DsaPointerIsValid(seat->duty);
}

/* Where an owner is not known, the process finds out. */
static bool
suits(const MqSeat *seat, const MqDuty *duty)
{
	return seat->database == duty->database &&
		   (seat->owner == duty->owner || !OidIsValid(seat->owner) ||
			!OidIsValid(duty->owner));
}

/* Always the first that suits, so that those not needed come to exit. */
static bool
give_to_idle(MqDuty *duty)
{
	mq_foreach_seat(seat)
		if (is_idle(seat) && suits(seat, duty))
		{
			mq_seat_assign(seat, duty);
			return true;
		}
	return false;
}

static void
warn_of_shortage(Launcher *launcher)
{
	if (!TimestampDifferenceExceeds(launcher->warned_at, launcher->now,
									MAX_SLEEP_MS))
		return;
	launcher->warned_at = launcher->now;
	ereport(WARNING,
			(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
			 errmsg(
				 "could not start an mqstore handler: no worker slot is free"),
			 errhint("Raise \"max_worker_processes\".")));
}

/* Lets go of the lock for a moment.  Only the launcher drops duties. */
static bool
give_to_new(Launcher *launcher, MqDuty *duty)
{
	bool is_locked;

	if (launcher->processes >= mq_max_handler_workers)
		return false;
	LWLockRelease(&mq_board->lock);
	is_locked = mq_database_is_locked(duty->database);
	LWLockAcquire(&mq_board->lock, LW_EXCLUSIVE);
	if (is_locked)
	{
		duty->not_before = in_ms(launcher, POLL_MS);
		mq_duty_line_up(duty);
	}
	else if (mq_seat_start(duty))
		launcher->processes++;
	else
	{
		launcher->wake_at = Min(launcher->wake_at, in_ms(launcher, POLL_MS));
		warn_of_shortage(launcher);
		return false;
	}
	return true;
}

static void
serve_out_of_turn(const Launcher *launcher, MqSeat *seat)
{
	MqDuty *duty = mq_next_in_line(NULL);

	for (int i = 0;
		 duty && duty->ready_at <= launcher->now && i < MAX_OVERTAKEN;
		 i++, duty = mq_next_in_line(duty))
		if (suits(seat, duty))
		{
			mq_seat_assign(seat, duty);
			return;
		}
}

/* The first in line suits no idle process: see that one of them exits. */
static void
make_room(const Launcher *launcher)
{
	bool is_coming = false;

	mq_foreach_seat(seat)
		is_coming |= seat->is_leaving && !DsaPointerIsValid(seat->duty);
	mq_foreach_seat(seat)
	{
		if (is_idle(seat) &&
			(is_coming ||
			 !TimestampDifferenceExceeds(seat->taken_at, launcher->now,
										 YOUTH_MS)))
			serve_out_of_turn(launcher, seat);
		if (is_idle(seat) && !is_coming)
		{
			mq_seat_retire(seat);
			is_coming = true;
		}
	}
}

/* Takes the board's lock, which the functions that it calls need. */
static void
serve_line(Launcher *launcher)
{
	MqDuty *first;

	LWLockAcquire(&mq_board->lock, LW_EXCLUSIVE);
	launcher->processes = mq_seats_tidy();
	launcher->now = GetCurrentTimestamp();
	while ((first = mq_next_in_line(NULL)) &&
		   first->ready_at <= launcher->now &&
		   (give_to_idle(first) || give_to_new(launcher, first)))
		;
	mq_board->is_contended = first && first->ready_at <= launcher->now;
	if (mq_board->is_contended)
		make_room(launcher);
	else if (first)
		launcher->wake_at = Min(launcher->wake_at,
								Min(first->ready_at,
									in_ms(launcher, MAX_SLEEP_MS)));
	LWLockRelease(&mq_board->lock);
}

static void
survey(Launcher *launcher)
{
	bool everything = launcher->survey_at <= launcher->now;
	bool was_short = launcher->survey_at != DT_NOEND &&
					 launcher->survey_at != DT_NOBEGIN;

	if (everything)
		launcher->survey_at = DT_NOEND;
	if (mq_survey(everything) || launcher->survey_at != DT_NOEND)
		return;
	launcher->survey_at = in_ms(launcher, MEMORY_RETRY_MS);
	if (!was_short)
		ereport(WARNING,
				(errcode(ERRCODE_OUT_OF_MEMORY),
				 errmsg("some mqstore handlers wait for shared memory"),
				 errhint("Raise \"mqstore.shared_memory\".")));
}

/* Returns how long the launcher may sleep, or -1. */
static long
run_round(Launcher *launcher)
{
	launcher->now = GetCurrentTimestamp();
	survey(launcher);
	launcher->wake_at = launcher->survey_at;
	if (launcher->poll_at <= launcher->now ||
		launcher->poll_at > in_ms(launcher, POLL_MS))
	{
		mq_seats_make_way();
		launcher->poll_at = in_ms(launcher, POLL_MS);
	}
	serve_line(launcher);
	if (launcher->processes > 0)
		launcher->wake_at = Min(launcher->wake_at, launcher->poll_at);
	return launcher->wake_at == DT_NOEND ?
			   -1 :
			   TimestampDifferenceMilliseconds(launcher->now,
											   launcher->wake_at);
}

static void
step_down(int code, Datum argument)
{
	(void) code;
	(void) argument;
	mq_topics_unpin_all();
	mq_shared->notifications.launcher = NULL;
}

/* A store's worker that was restarted may have asked for a second. */
static bool
take_office(void)
{
	MqNotifications *notifications = &mq_shared->notifications;
	bool is_vacant;

	SpinLockAcquire(&notifications->mutex);
	is_vacant = notifications->launcher == NULL;
	if (is_vacant)
		notifications->launcher = MyLatch;
	SpinLockRelease(&notifications->mutex);
	if (is_vacant)
		before_shmem_exit(step_down, 0);
	return is_vacant;
}

void
mq_launcher_main(Datum argument)
{
	Launcher launcher = {.survey_at = DT_NOBEGIN};

	(void) argument;
	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, SignalHandlerForShutdownRequest);
	pqsignal(SIGINT, SIG_IGN);
	BackgroundWorkerUnblockSignals();
	BackgroundWorkerInitializeConnection(NULL, NULL, 0);
	pgstat_report_appname("mqstore");
	mq_require_library();
	if (!take_office())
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
