/*
 * gate.c
 *	  Making sure that every checkpoint contains a mark.
 *
 * A checkpoint lets the server recycle WAL, and has no hook.  But it waits,
 * twice, until each process with a delayChkptFlags bit has changed its virtual
 * transaction id.  The worker keeps both bits set and changes its id only
 * after looking at the redo pointer, so one such look falls wholly inside each
 * checkpoint, and finds that a mark is due.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "pgstat.h"
#include "storage/proc.h"
#include "storage/sinvaladt.h"

#include "clock.h"
#include "compat.h"
#include "fault.h"
#include "log/write/apply.h"
#include "log/write/mark.h"
#include "shared/shared.h"
#include "store/checkpoint.h"
#include "worker/gate.h"
#include "worker/retention/policy.h"
#include "worker/write_back.h"

#define GATE_FLAGS (DELAY_CHKPT_START | DELAY_CHKPT_COMPLETE)
#define MAX_FAILED_MARKS 10
#define HURRY_MS 200
#define MARK_SPACING_MS 200

/* Marks that nobody waits for write no more WAL than this. */
#define MARK_BYTES_PER_MS 256

typedef struct Gate
{
	bool is_closed;
	XLogRecPtr marked_redo; /* the redo pointer before the last mark */
	MqInstant marked_at;
	uint32 marked_bytes;
	int failed_marks; /* in a row, since that pointer moved */
} Gate;

static Gate gate;

bool
mq_gate_is_closed(void)
{
	return gate.is_closed;
}

/* A checkpoint that has just had its mark will soon wait again. */
bool
mq_gate_is_in_a_hurry(void)
{
	return mq_ms_since(gate.marked_at) < HURRY_MS;
}

static void
let_checkpoint_pass(void)
{
	pg_memory_barrier();
	MQ_MY_LXID = GetNextLocalTransactionId();
	pg_memory_barrier();
}

/* From here on, the worker may not exit without mq_gate_leave(). */
void
mq_gate_close(void)
{
	Assert(!gate.is_closed);
	let_checkpoint_pass();
	if (!MQ_FAULT_SKIPS("gate"))
		MyProc->delayChkptFlags |= GATE_FLAGS;
	pg_memory_barrier();
	gate.is_closed = true;
}

/*
 * The caller holds no LWLock.  Yields.  After an ERROR a checkpoint goes on
 * waiting, so a crash finds all the WAL since the last mark.
 */
void
mq_gate_mark(void)
{
	XLogRecPtr redo = GetRedoRecPtr();

	Assert(gate.is_closed);

	/* Only a checkpoint cannot do without it. */
	if (redo != gate.marked_redo && ++gate.failed_marks > MAX_FAILED_MARKS)
		ereport(PANIC, (errcode(ERRCODE_IO_ERROR),
						errmsg("could not make a mark for the message store"),
						errdetail("The last error was: %s.",
								  mq_status().last_error)));
	pgstat_report_activity(STATE_RUNNING, "syncing files for a mark");
	gate.marked_bytes = mq_mark(WARNING);
	pgstat_report_activity(STATE_IDLE, "waiting for work");
	pgstat_report_wal(false);
	gate.failed_marks = 0;
	gate.marked_redo = redo;
	gate.marked_at = mq_instant();
}

/* Whether the last mark is long enough ago, for its size, to make another. */
bool
mq_gate_has_rested(void)
{
	return mq_ms_since(gate.marked_at) >=
		   gate.marked_bytes / MARK_BYTES_PER_MS;
}

static bool
mark_is_due(void)
{
	if (GetRedoRecPtr() != gate.marked_redo && !MQ_FAULT_SKIPS("gate"))
		return true;
	return mq_mark_wanted && (mq_gate_has_rested() || mq_space_is_short()) &&
		   mq_ms_since(gate.marked_at) >= MARK_SPACING_MS;
}

/* A job.  A checkpoint passes only here, and only once it has had its mark. */
bool
mq_gate_round(bool asked)
{
	if (asked || mark_is_due())
	{
		if (!mq_write_back_for_mark())
			return false;
		mq_gate_mark();
	}
	let_checkpoint_pass();
	return true;
}

/* The last mark: later checkpoints have only the checkpoint file to go by. */
void
mq_gate_leave(void)
{
	Assert(gate.is_closed && mq_state() != MQ_OPEN);
	(void) mq_mark(ERROR);
	if (!mq_shared->needs_repair)
		mq_abort_file_remove();
	MyProc->delayChkptFlags &= ~GATE_FLAGS;
	MQ_MY_LXID = InvalidLocalTransactionId;
	gate.is_closed = false;
}
