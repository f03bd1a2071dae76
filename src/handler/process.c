/*
 * process.c
 *	  A process that runs handlers, for one database and one owner.
 *
 * It takes the turns that the launcher gives it, and exits after a second
 * without one.  However it ends, short of a crash, it leaves word on the board
 * of what it was doing.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/bgworker.h"
#include "postmaster/interrupt.h"
#include "storage/ipc.h"
#include "tcop/tcopprot.h"
#include "utils/timestamp.h"

#include "handler/process.h"
#include "handler/session.h"
#include "handler/turn.h"
#include "log/request.h"
#include "schema/handler_function.h"

#define LINGER_MS 1000

static MqSeat *seat;
static emit_log_hook_type next_log_hook;
static char last_words[MQ_ERROR_SIZE] = "the handler's process was terminated";

/* Outside a turn, an ERROR ends the process too. */
static void
on_log(ErrorData *error)
{
	if (error->message && error->elevel >= ERROR)
		mq_note_message(last_words, error->message);
	if (next_log_hook)
		next_log_hook(error);
}

/* Runs after the transaction has been aborted. */
static void
leave_seat(int code, Datum argument)
{
	(void) code;
	(void) argument;
	LWLockAcquire(&mq_board->lock, LW_EXCLUSIVE);
	seat->is_leaving = true;
	LWLockRelease(&mq_board->lock);
	mq_turn_cut_short(seat, last_words);
	LWLockAcquire(&mq_board->lock, LW_EXCLUSIVE);
	seat->pid = 0;
	seat->latch = NULL;
	LWLockRelease(&mq_board->lock);
	mq_wake_launcher();
}

/* False if a new launcher has given the seat up. */
static bool
take_seat(int number)
{
	uint32 generation;
	bool is_ours;

	memcpy(&generation, MyBgworkerEntry->bgw_extra, sizeof(generation));
	seat = &mq_board->seats[number];
	LWLockAcquire(&mq_board->lock, LW_EXCLUSIVE);
	is_ours = seat->is_taken && seat->generation == generation;
	if (is_ours)
	{
		seat->pid = MyProcPid;
		seat->latch = MyLatch;
		before_shmem_exit(leave_seat, 0);
	}
	LWLockRelease(&mq_board->lock);
	return is_ours;
}

/* That of the first duty's topic, unless it has gone. */
static void
become_owner(void)
{
	const MqDuty *duty = mq_area_address(seat->duty);
	Oid owner;

	StartTransactionCommand();
	owner = mq_topic_owner(duty->relation);
	if (OidIsValid(owner))
		mq_session_become(owner);
	CommitTransactionCommand();

	LWLockAcquire(&mq_board->lock, LW_EXCLUSIVE);
	seat->owner = owner;
	if (!OidIsValid(owner))
	{
		seat->is_leaving = true;
		mq_seat_relieve(seat, DT_NOEND);
	}
	LWLockRelease(&mq_board->lock);
}

/* False if it is time to exit. */
static bool
wait_for_duty(void)
{
	TimestampTz since = GetCurrentTimestamp();

	for (;;)
	{
		bool is_late = TimestampDifferenceExceeds(since, GetCurrentTimestamp(),
												  LINGER_MS);
		bool has_duty;
		bool is_leaving;

		LWLockAcquire(&mq_board->lock, LW_EXCLUSIVE);
		has_duty = DsaPointerIsValid(seat->duty);
		is_leaving = seat->is_leaving |= is_late && !has_duty;
		LWLockRelease(&mq_board->lock);
		if (has_duty || is_leaving)
			return has_duty;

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
	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();
	mq_area_attach();
	if (!take_seat(DatumGetInt32(argument)))
		return;
	next_log_hook = emit_log_hook;
	emit_log_hook = on_log;
	mq_session_connect(seat->database);
	become_owner();
	while (wait_for_duty())
		mq_take_turn(seat);
}
