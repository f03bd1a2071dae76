/*
 * turn.c
 *	  One process's turn with one group: its transactions, and their failures.
 *
 * As a rule a batch is one transaction: pull without a lease, call, commit.
 * Nothing is on record before that, so if the transaction is lost:
 *
 * - to a serialization failure or a deadlock, it is tried again a few times;
 * - and only one message can be at fault, it is left on the board, and the
 *	 group's next transaction nacks it;
 * - otherwise, and after a crash of the server, the group is handled with care
 *	 until it has got past all that was under way.  Each message is then leased
 *	 in a transaction of its own, and handled and acknowledged in a second.  If
 *	 that takes the server down, the lease runs out and counts as a failure.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/interrupt.h"
#include "storage/lmgr.h"
#include "tcop/utility.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "backend/consume/lease.h"
#include "backend/consume/wait.h"
#include "backend/lock.h"
#include "datum/args.h"
#include "handler/batch.h"
#include "handler/session.h"
#include "handler/turn.h"
#include "schema/topics.h"
#include "shared/notify.h"

/* While others wait, no batch begins later in a turn than this. */
#define TURN_MS 50

/* For a group that is locked, or whose work a pull could not get. */
#define RETRY_MS 50

/* A lease has to last from one transaction to the next. */
#define MIN_LEASE_US (2 * USECS_PER_SEC)

/* So many in a row are put down to other transactions. */
#define MAX_CONFLICTS 5

typedef struct Turn
{
	MqSeat *seat;
	MqDuty *duty; /* stays while the seat has it */
	MqDuty seen;  /* as the batch began */
	TimestampTz began_at;
	TimestampTz wanted_at; /* if the turn ended now */
	bool is_over;
	bool has_settled; /* the lost call */
	bool is_drained;  /* nothing is left to do, now or later */
	MqHandlerBatch batch;
} Turn;

static MqProgressNote note;

static void
end_turn(Turn *turn, TimestampTz wanted_at)
{
	turn->is_over = true;
	turn->wanted_at = wanted_at;
}

static TimestampTz
soon(void)
{
	return TimestampTzPlusMilliseconds(GetCurrentTimestamp(), RETRY_MS);
}

/* False if the turn is over. */
static bool
begin_batch(Turn *turn)
{
	MqDuty *duty = turn->duty;
	bool is_up = TimestampDifferenceExceeds(turn->began_at,
											GetCurrentTimestamp(), TURN_MS);

	LWLockAcquire(&mq_board->lock, LW_EXCLUSIVE);
	turn->is_over |= turn->seat->is_leaving || duty->is_gone ||
					 duty->running > duty->workers ||
					 (is_up && mq_board->is_contended);

	/* The pull will see all that has made it wanted so far. */
	if (!turn->is_over && duty->running == duty->workers)
		duty->wanted_at = DT_NOEND;
	turn->seen = *duty;
	LWLockRelease(&mq_board->lock);
	return !turn->is_over;
}

/* The row as last committed, or NULL if the group is not to be handled. */
static const MqGroupRow *
current_row(const MqDuty *duty)
{
	List *rows = mq_is_topic(duty->relation) ?
					 mq_group_rows(duty->relation, NameStr(duty->name)) :
					 NIL;
	const MqGroupRow *row = rows ? linitial(rows) : NULL;

	return row && row->group.id == duty->group && row->group.has_handler &&
				   !row->group.paused ?
			   row :
			   NULL;
}

static void
share_settings(Turn *turn, Oid owner)
{
	const MqHandlerSettings *handler = &turn->batch.row->handler;
	MqDuty *duty = turn->duty;

	if (turn->seen.owner == owner && turn->seen.workers == handler->workers &&
		!turn->seen.needs_care)
		return;
	LWLockAcquire(&mq_board->lock, LW_EXCLUSIVE);
	duty->owner = owner;
	duty->workers = handler->workers;

	/* Single pulls go round the queues, and a batch may be all from one. */
	if (duty->needs_care)
		duty->careful = (int64) handler->batch *
						turn->batch.topic->head.queues;
	duty->needs_care = false;
	turn->seen.careful = duty->careful;
	mq_duty_line_up(duty);
	LWLockRelease(&mq_board->lock);
	mq_wake_launcher();
}

/* Begin a transaction.  A process is too scarce to wait for a lock here. */
static bool
open_group(Turn *turn)
{
	MqHandlerBatch *batch = &turn->batch;
	Oid relation = turn->seen.relation;
	Oid owner;

	mq_session_begin();
	if (!ConditionalLockRelationOid(relation, RowShareLock) ||
		!mq_try_lock_group(relation, NameStr(turn->seen.name), MQ_USE_GROUP))
	{
		end_turn(turn, soon());
		return false;
	}
	batch->row = current_row(&turn->seen);
	if (!batch->row)
	{
		end_turn(turn, DT_NOEND);
		return false;
	}
	batch->topic = mq_topic_for_writing(relation);
	owner = mq_topic_owner(relation);
	share_settings(turn, owner);
	if (owner != turn->seat->owner)
	{
		end_turn(turn, DT_NOBEGIN);
		return false;
	}
	PreventCommandIfReadOnly("a handler");
	batch->member = mq_group_member(batch->topic, &batch->row->group, "");
	pgstat_report_activity(STATE_RUNNING,
						   psprintf("%s for group \"%s\" of topic \"%s\"",
									batch->row->handler.name,
									batch->row->group.name,
									get_rel_name(relation)));
	return true;
}

/* It is either still leased, or has to be pulled again first. */
static void
settle_lost_call(Turn *turn)
{
	const MqLostCall *lost = &turn->seen.lost;
	MqNack nack = {.attempt = lost->attempt,
				   .reason = lost->reason,
				   .is_release = lost->is_release};

	turn->has_settled = lost->attempt != 0 &&
						mq_lease_nack(turn->batch.member,
									  &turn->batch.row->group, &lost->id,
									  &nack);
	note.failed += turn->has_settled && !lost->is_release;
}

/* After an empty pull. */
static void
look_ahead(Turn *turn)
{
	const MqHandlerBatch *batch = &turn->batch;
	MqLook look = {batch->topic, &batch->row->group, "",
				   palloc0(batch->topic->head.queues * sizeof(MqBarren)),
				   DT_NOEND};

	/* Most likely it has just arrived, and has made the group wanted too. */
	end_turn(turn, mq_wait_look(&look) ? soon() : look.due_at);
	turn->is_drained = turn->wanted_at == DT_NOEND && turn->seen.running == 1;
}

/* Needs the lock.  False if the place is taken. */
static bool
leave_suspect(MqDuty *duty, bool is_release, const char *reason)
{
	if (note.suspect.attempt == 0 || duty->lost.attempt != 0)
		return false;
	duty->lost = note.suspect;
	duty->lost.is_release = is_release;
	mq_note_message(duty->lost.reason, reason);
	return true;
}

static void
commit(Turn *turn)
{
	MqDuty *duty = turn->duty;
	const MqLostCall *lost = &turn->seen.lost;

	mq_session_commit();
	LWLockAcquire(&mq_board->lock, LW_EXCLUSIVE);
	duty->handled += note.handled;
	duty->failed += note.failed;
	if (note.has_called)
		duty->setbacks = duty->conflicts = 0;
	if (note.error[0] != '\0')
		mq_duty_note_error(duty, note.error);
	if ((turn->has_settled || turn->is_drained) &&
		memcmp(&duty->lost.id, &lost->id, UUID_LEN) == 0 &&
		duty->lost.attempt == lost->attempt)
		duty->lost.attempt = 0;
	if (note.is_on_record && !note.has_called && turn->is_over)
		(void) leave_suspect(duty, true, "");
	duty->careful = turn->is_drained ?
						0 :
						Max(duty->careful - note.is_on_record, 0);
	LWLockRelease(&mq_board->lock);
	turn->has_settled = turn->is_drained = false;
	note = (MqProgressNote){0};
}

/* The second of the two transactions for one message. */
static void
handle_leased(Turn *turn)
{
	MqHandlerBatch *batch = &turn->batch;
	const MqDelivery *delivery = &batch->parcels[0].delivery;

	/* The extension is never committed; it holds the message for us. */
	if (!mq_lease_extend(batch->member, &delivery->id, delivery->attempt,
						 mq_duration_us(&batch->row->handler.timeout) +
							 USECS_PER_DAY))
		return;
	mq_batch_find_function(batch);
	note.is_blameless = false;
	mq_batch_run(batch);
	(void) mq_lease_end(batch->member, &delivery->id, delivery->attempt);
}

static int64
lease_of(const MqGroup *group)
{
	int64 delay_us = mq_interval_us(&group->retry_delays[0]);

	return Max(delay_us, MIN_LEASE_US);
}

static void
pull_and_handle(Turn *turn)
{
	MqHandlerBatch *batch = &turn->batch;
	bool is_careful = turn->seen.careful > 0;

	mq_batch_pull(batch, is_careful ? 1 : batch->row->handler.batch,
				  is_careful ? lease_of(&batch->row->group) : 0);
	settle_lost_call(turn);
	if (batch->count == 0)
	{
		if (!turn->has_settled)
			look_ahead(turn);
		return;
	}
	mq_batch_find_function(batch);

	/* What this pull has left may be worth another process. */
	if (turn->seen.running < batch->row->handler.workers)
		mq_notify_launcher(&batch->topic->subscribers);
	if (!is_careful)
	{
		mq_batch_run(batch);
		return;
	}
	commit(turn);
	note.is_on_record = note.is_blameless = true;
	mq_note_suspect(&note, batch->parcels);
	if (open_group(turn))
		handle_leased(turn);
}

/* Needs the lock.  Whether the batch is to come again as if nothing had been. */
static bool
excuse_conflict(MqDuty *duty)
{
	bool is_excused = note.has_conflict && !note.is_on_record &&
					  duty->conflicts < MAX_CONFLICTS;

	duty->conflicts = is_excused ? duty->conflicts + 1 : 0;
	return is_excused;
}

/*
 * The transaction is lost, by an error or with the process, and the turn with
 * it.  Cannot fail.
 */
void
mq_turn_cut_short(MqSeat *seat, const char *error)
{
	MqDuty *duty;

	if (mq_call_timed_out())
		error = MQ_TIMED_OUT;
	LWLockAcquire(&mq_board->lock, LW_EXCLUSIVE);
	duty = mq_area_address(seat->duty);
	if (duty && (seat->must_stop || note.is_blameless) && note.is_on_record)
		(void) leave_suspect(duty, true, "");
	if (duty && !seat->must_stop && !excuse_conflict(duty))
	{
		mq_duty_note_error(duty, error);
		if (note.is_blameless || !leave_suspect(duty, false, error))
		{
			duty->needs_care |= note.has_called && !note.is_blameless;
			mq_duty_set_back(duty);
		}
	}
	mq_seat_relieve(seat, DT_NOBEGIN);
	LWLockRelease(&mq_board->lock);
	note = (MqProgressNote){0};
}

/* In a PG_CATCH.  An error that lasts is logged once. */
static void
recover(const Turn *turn)
{
	char message[MQ_ERROR_SIZE];
	const ErrorData *error;

	HOLD_INTERRUPTS();
	MemoryContextSwitchTo(turn->batch.context);
	error = CopyErrorData();
	mq_note_message(message, error->message ? error->message : "");
	note.has_conflict = mq_is_conflict(error->sqlerrcode);
	if (!turn->seat->must_stop &&
		(turn->seen.setbacks == 0 ||
		 strcmp(message, turn->seen.last_error) != 0))
		EmitErrorReport();
	mq_session_abort();
	FlushErrorState();
	mq_call_failed();
	mq_turn_cut_short(turn->seat, message);
	RESUME_INTERRUPTS();
}

static void
run_batch(Turn *turn)
{
	MemoryContextReset(turn->batch.context);
	turn->batch.count = 0;
	if (ConfigReloadPending)
	{
		ConfigReloadPending = false;
		ProcessConfigFile(PGC_SIGHUP);
	}
	if (open_group(turn))
		pull_and_handle(turn);
	commit(turn);
	pgstat_report_stat(false);
}

static void
run_turn(Turn *turn)
{
	while (begin_batch(turn))
		run_batch(turn);
	LWLockAcquire(&mq_board->lock, LW_EXCLUSIVE);
	mq_seat_relieve(turn->seat, turn->wanted_at);
	LWLockRelease(&mq_board->lock);
}

/* The seat has a duty, and is idle afterwards. */
void
mq_take_turn(MqSeat *seat)
{
	MemoryContext context = AllocSetContextCreate(TopMemoryContext,
												  "mqstore turn",
												  ALLOCSET_SMALL_SIZES);
	Turn *turn = MemoryContextAlloc(context, sizeof(Turn));

	*turn = (Turn){.seat = seat,
				   .duty = mq_area_address(seat->duty),
				   .began_at = GetCurrentTimestamp(),
				   .wanted_at = DT_NOBEGIN,
				   .batch = {.context =
								 AllocSetContextCreate(context,
													   "mqstore batch",
													   ALLOCSET_DEFAULT_SIZES),
							 .seat = seat,
							 .note = &note}};
	PG_TRY();
	{
		run_turn(turn);
	}
	PG_CATCH();
	{
		recover(turn);
	}
	PG_END_TRY();
	MemoryContextSwitchTo(TopMemoryContext);
	MemoryContextDelete(context);
	mq_wake_launcher();
}
