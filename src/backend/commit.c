/*
 * commit.c
 *	  Committing, or rolling back, what a backend has done in the store.
 *
 * Sends, reservations, moves, claims, holds, pulled messages and removals are
 * each kept in a list that only grows, so a savepoint is just their lengths.
 * Committing goes in three steps:
 *
 * 1. Before the commit record, append all of it under the transaction's id.
 *	  If anything fails from here on, verdicts void what was appended.
 * 2. The server writes and flushes the commit record, and with it ours.
 * 3. Before the locks go, publish bookmarks and pending messages in shared
 *	  memory, and then give up the claims.  This cannot fail.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "storage/proc.h"

#include "backend/citus.h"
#include "backend/commit.h"
#include "backend/consume/member.h"
#include "backend/consume/move.h"
#include "backend/consume/pulled.h"
#include "backend/consume/wait.h"
#include "backend/remove/remove.h"
#include "backend/send/buffer.h"
#include "backend/send/reserve.h"
#include "backend/xact.h"
#include "compat.h"
#include "fault.h"
#include "log/request.h"
#include "pending/records.h"
#include "settings.h"

typedef struct Savepoint
{
	int level;
	MqBufferMark buffer;
	int reservations;
	int moves;
	int claims;
	int holds;
	int pulled;
	MqRemovalMark removals;
} Savepoint;

/* One for each open subtransaction that began after we joined. */
static Savepoint *savepoints;
static int savepoint_count;

/* The deepest that began before, when all the lists were empty; or 1. */
static int empty_level = 1;

/* The session's synchronous_commit while we override it, or -1. */
static int own_commit_level = -1;

/* Whether this transaction counts in mq_shared->finishers. */
static bool is_finisher;

/*
 * COMMIT PREPARED gives up its locks before the worker has queued its
 * messages.  Whoever waited for one of those locks could send first, and
 * break a key's order.  So from before it until its end, senders let the
 * worker go ahead.
 */
void
mq_commit_prepared_begins(void)
{
	if (is_finisher || !mq_shared->has_prepared)
		return;
	is_finisher = true;
	pg_atomic_fetch_add_u32(&mq_shared->finishers, 1);
}

static void
follow_prepared_sends(void)
{
	if (pg_atomic_read_u32(&mq_shared->finishers) > 0)
		mq_request_briefly(MQ_REQUEST_PREPARED);
}

/* A hold or reservation takes an xid as a row lock would, but writes no WAL. */
static bool
wrote_only_to_store(void)
{
	return !TransactionIdIsValid(GetTopTransactionIdIfAny()) ||
		   ((mq_holder_so_far()->took_xid || mq_xact_took_xid()) &&
			XLogRecPtrIsInvalid(XactLastRecEnd));
}

static void
before_commit(void)
{
	bool only_store = wrote_only_to_store();
	bool sends = mq_buffer_length() > 0;
	MemoryContext caller;
	uint64 xid;

	if (!sends && !mq_has_consumed() && !mq_has_removed())
		return;
	if (mq_citus_is_loaded && mq_citus_before_commit())
		only_store = false;
	xid = U64FromFullTransactionId(GetTopFullTransactionId());
	caller = MemoryContextSwitchTo(mq_xact_context);
	if (sends)
	{
		follow_prepared_sends();
		mq_buffer_append(xid, false);

		/* It can apply them while the commit waits for the disk. */
		if (mq_xact_has_waiters())
			mq_wake_worker();
	}

	/*
	 * A verdict may end between any two of these records.  In this order, a
	 * standby then has a message both unread and pending, and never as neither.
	 */
	mq_pending_append(mq_holder_so_far(), xid);
	mq_pulled_pass();
	mq_moves_append(xid);
	mq_pending_retire(mq_holder_so_far(), xid);
	mq_removals_append(xid);
	MemoryContextSwitchTo(caller);

	if (only_store && mq_flush_disk_type == MQ_ASYNC_FLUSH)
	{
		own_commit_level = synchronous_commit;
		synchronous_commit = SYNCHRONOUS_COMMIT_OFF;
	}

	/* From here it may wait for a lock or a standby, with its snapshot. */
	mq_processes[MQ_MY_PROC_NUMBER].reads_no_more = MQ_MY_LXID;
	MQ_FAULT("commit_before");
}

static void
before_prepare(void)
{
	if (mq_has_removed() || mq_buffer_mark().withdrawn > 0)
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg(
				 "cannot PREPARE a transaction that has removed, cancelled or rescheduled messages"),
			 errhint("Only sending can be prepared.")));
	if (mq_has_consumed())
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg(
				 "cannot PREPARE a transaction that has consumed messages or changed topics or groups"),
			 errhint("Only sending can be prepared.")));
	if (mq_buffer_length() > 0)
	{
		mq_shared->has_prepared = true;
		mq_buffer_append(U64FromFullTransactionId(GetTopFullTransactionId()),
						 true);
	}
}

static void
finish(bool committed)
{
	mq_processes[MQ_MY_PROC_NUMBER].reads_no_more = InvalidLocalTransactionId;
	if (own_commit_level >= 0)
		synchronous_commit = own_commit_level;
	own_commit_level = -1;

	if (committed)
	{
		MQ_FAULT("commit_after");

		/*
		 * Another could end a lease as soon as we let go of it, and the message
		 * would then look unread again unless its offset had been passed.
		 */
		mq_moves_publish();
		MQ_FAULT("commit_half_published");
		mq_pending_publish(mq_holder_so_far());
	}
	mq_pulled_end(committed);
	mq_pending_roll_back(mq_holder_so_far(), 0);
	mq_moves_end();
	mq_removals_end(committed);
	mq_members_end(committed);
	mq_buffer_end(committed);
	mq_reservations_end();
	mq_wait_end(false);
	mq_xact_wake_waiters();
	savepoints = NULL;
	savepoint_count = 0;
}

static void
on_transaction(XactEvent event, void *argument)
{
	bool has_joined = mq_xact_has_joined();

	(void) argument;
	switch (event)
	{
		case XACT_EVENT_PRE_COMMIT:
		case XACT_EVENT_PRE_PREPARE:
			mq_removals_finish();
			mq_xact_begin_commit();
			if (has_joined && event == XACT_EVENT_PRE_COMMIT)
				before_commit();
			else if (has_joined)
				before_prepare();
			if (mq_buffer_length() > 0)
				mq_buffer_check_conflicts();
			mq_buffer_close();
			break;
		case XACT_EVENT_PARALLEL_PRE_COMMIT:
			break;
		default:
			if (has_joined)
				finish(event == XACT_EVENT_COMMIT ||
					   event == XACT_EVENT_PREPARE);
			mq_topics_unpin_all();
			mq_xact_end();
			empty_level = 1;
			if (is_finisher)
				pg_atomic_fetch_sub_u32(&mq_shared->finishers, 1);
			is_finisher = false;
	}
}

static void
begin_savepoint(int level)
{
	if (!mq_xact_has_joined())
	{
		empty_level = level;
		return;
	}
	savepoints = mq_xact_grow(savepoints, savepoint_count, sizeof(Savepoint));
	savepoints[savepoint_count++] = (Savepoint){level,
												mq_buffer_mark(),
												mq_reservation_count(),
												mq_move_count(),
												mq_claim_count(),
												mq_holder_so_far()->count,
												mq_pulled_count(),
												mq_removal_mark()};
}

static void
roll_back_to(const Savepoint *savepoint)
{
	mq_buffer_roll_back(savepoint->buffer);
	mq_reservations_truncate(savepoint->reservations);

	/* Ranges first, or a key would be free while its message looked taken. */
	mq_pulled_truncate(savepoint->pulled);
	mq_pending_roll_back(mq_holder_so_far(), savepoint->holds);
	mq_removals_roll_back(savepoint->removals);
	mq_moves_truncate(savepoint->moves);
	mq_claims_truncate(savepoint->claims);
	mq_xact_wake_waiters();
}

/* A subtransaction that is neither kind failed to begin, and did nothing. */
static void
end_savepoint(int level, SubTransactionId parent, bool committed)
{
	const Savepoint *savepoint = NULL;
	const Savepoint empty = {0};

	if (savepoint_count > 0 && savepoints[savepoint_count - 1].level == level)
		savepoint = &savepoints[--savepoint_count];
	else if (level <= empty_level)
		savepoint = &empty;
	empty_level = Min(empty_level, level - 1);
	if (committed && savepoint)
		mq_moves_merge(savepoint->moves, parent);
	if (committed)
		return;
	mq_xact_epoch++;
	mq_wait_end(false);
	if (savepoint && mq_xact_has_joined())
		roll_back_to(savepoint);
}

static void
on_subtransaction(SubXactEvent event, SubTransactionId id,
				  SubTransactionId parent, void *argument)
{
	int level = GetCurrentTransactionNestLevel();

	(void) id;
	(void) argument;
	if (event == SUBXACT_EVENT_START_SUB)
		begin_savepoint(level);
	else if (event != SUBXACT_EVENT_PRE_COMMIT_SUB)
		end_savepoint(level, parent, event == SUBXACT_EVENT_COMMIT_SUB);
}

void
mq_commit_install(void)
{
	RegisterXactCallback(on_transaction, NULL);
	RegisterSubXactCallback(on_subtransaction, NULL);
}
