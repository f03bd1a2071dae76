/*
 * xact_status.c
 *	  What has become of the transaction that wrote a record.
 *
 * "Running?" is asked of a snapshot first, and pg_xact second.  The
 * store outlives wraparound, so ages are compared in 64 bits.
 *
 * pg_xact can forget a transaction that the worker has been unable to decide
 * for a whole cycle of vacuum.  Unless recovery has saved its outcome (see
 * undecided.c), that is an ERROR until the operator says what to assume.
 */
#include "postgres.h"

#include "access/slru.h"
#include "access/transam.h"
#include "access/xact.h"
#include "storage/lwlock.h"
#include "storage/procarray.h"
#include "utils/snapmgr.h"

#include "compat.h"
#include "log/unconfirmed.h"
#include "log/xact_status.h"
#include "settings.h"
#include "shared/shared.h"
#include "store/files/directory.h"
#include "store/layout.h"
#include "store/outcomes.h"

#define MAX_XIDS_TO_CHECK 1000

/* pg_xact has two bits for each. */
#define XIDS_PER_FILE ((uint64) BLCKSZ * 4 * SLRU_PAGES_PER_SEGMENT)

static uint64
next_xid(void)
{
	return U64FromFullTransactionId(ReadNextFullTransactionId());
}

/* Whether a 64-bit xid is so recent that its low 32 bits still mean it. */
static bool
is_recent(uint64 xid)
{
	return next_xid() - xid <= PG_INT32_MAX;
}

uint64
mq_widen_xid(TransactionId xid)
{
	uint64 next = next_xid();

	return next - (uint32) ((uint32) next - xid);
}

bool
mq_is_running(uint64 xid, Snapshot snapshot)
{
	return XidInMVCCSnapshot((TransactionId) xid, snapshot) && is_recent(xid);
}

/* A subtransaction ends with its parent, so these are enough. */
static int
listed_xids(Snapshot snapshot, const TransactionId **xids)
{
	*xids = snapshot->takenDuringRecovery ? snapshot->subxip : snapshot->xip;
	return snapshot->takenDuringRecovery ? snapshot->subxcnt :
										   (int) snapshot->xcnt;
}

/* Whether one that a snapshot lists as running, below a bound, has ended since. */
bool
mq_listed_has_ended(Snapshot snapshot, uint64 bound)
{
	const TransactionId *listed;
	int count = listed_xids(snapshot, &listed);

	for (int i = 0; i < count; i++)
		if (mq_widen_xid(listed[i]) < bound &&
			!TransactionIdIsInProgress(listed[i]))
			return true;
	return false;
}

/*
 * True if no verdict has spoken of a transaction that is running for a
 * snapshot.  False also where that would take long to find out.
 */
bool
mq_snapshot_is_current(Snapshot snapshot)
{
	uint64 bound = mq_get(&mq_shared->xid_bound);
	uint64 next = next_xid();
	uint64 xmax = mq_widen_xid(snapshot->xmax);
	const TransactionId *listed;
	int count = listed_xids(snapshot, &listed);

	bound = Min(bound, next);
	if (Max(bound, xmax) - xmax + count > MAX_XIDS_TO_CHECK ||
		mq_shared->unconfirmed.count > 0 ||
		mq_listed_has_ended(snapshot, bound))
		return false;
	for (uint64 xid = xmax; xid < bound; xid++)
		if (!TransactionIdIsInProgress((TransactionId) xid))
			return false;
	return true;
}

static bool
has_xact_file(uint64 xid)
{
	char path[MQ_PATH_SIZE];

	snprintf(path, sizeof(path), "pg_xact/%04X",
			 (unsigned) ((TransactionId) xid / XIDS_PER_FILE));
	return mq_path_exists(path);
}

/*
 * Call once, when the state is loaded.  After a crash the server can believe
 * that it has files which vacuum removed, and recovery reads those as zeros.
 */
void
mq_find_oldest_outcome(void)
{
	uint64 next = next_xid();
	uint64 xid = mq_widen_xid(MQ_OLDEST_CLOG_XID);

	xid -= xid % XIDS_PER_FILE;
	while (xid + XIDS_PER_FILE <= next && !has_xact_file(xid))
		xid += XIDS_PER_FILE;
	mq_shared->oldest_outcome = xid;
}

/* False if nothing knows any more.  One that is running has not committed. */
bool
mq_find_outcome(uint64 xid, bool *committed)
{
	bool known = is_recent(xid) && xid >= mq_shared->oldest_outcome;

	LWLockAcquire(XactTruncationLock, LW_SHARED);
	known = known &&
			!TransactionIdPrecedes((TransactionId) xid, MQ_OLDEST_CLOG_XID);
	if (known)
		*committed = TransactionIdDidCommit((TransactionId) xid);
	LWLockRelease(XactTruncationLock);
	return known || mq_outcomes_find(xid, committed);
}

/* Whether asking for its status would be an ERROR. */
bool
mq_status_is_unknown(uint64 xid)
{
	bool committed;

	return mq_unknown_outcome == MQ_ASSUME_NOTHING &&
		   !mq_find_outcome(xid, &committed);
}

void
mq_report_unknown_status(int elevel, uint64 xid)
{
	ereport(
		elevel,
		(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		 errmsg("the outcome of transaction %llu is no longer known",
				(unsigned long long) xid),
		 errdetail(
			 "It used the message store, and was removed from pg_xact before the mqstore worker could record how it ended."),
		 errhint(
			 "Set mqstore.unknown_outcome to \"committed\" or \"aborted\", and reload.")));
}

static bool
did_commit(uint64 xid)
{
	bool committed;

	if (mq_find_outcome(xid, &committed))
		return committed;
	if (mq_unknown_outcome == MQ_ASSUME_NOTHING)
		mq_report_unknown_status(ERROR, xid);
	committed = mq_unknown_outcome == MQ_ASSUME_COMMITTED;
	ereport(
		WARNING,
		(errmsg(
			"taking transaction %llu as %s, since its outcome is no longer known",
			(unsigned long long) xid, committed ? "committed" : "aborted")));
	return committed;
}

/*
 * A transaction's status for a snapshot.  Our own counts as committed, since a
 * restore reads what it has appended before its commit.
 */
MqXactStatus
mq_xact_status(MqVisibility *visibility, uint64 xid)
{
	if (xid == visibility->xid)
		return visibility->status;
	if (TransactionIdIsCurrentTransactionId((TransactionId) xid) &&
		is_recent(xid))
		visibility->status = MQ_COMMITTED;
	else if (mq_is_running(xid, visibility->snapshot))
		visibility->status = MQ_RUNNING;
	else
		visibility->status = did_commit(xid) ? MQ_COMMITTED : MQ_ABORTED;
	visibility->xid = xid;
	return visibility->status;
}

/*
 * Whether a stored message has been sent, for a snapshot.  Backends, which must
 * mind removals too, ask mq_message_visibility().
 */
MqXactStatus
mq_sender_status(MqVisibility *visibility, const MqMessage *message)
{
	const MqAddress *address = &message->address;

	Assert(!message->is_own_send);

	/* No verdict speaks of a prepared send. */
	if (address->queue == MQ_PREPARED_QUEUE ||
		(!message->is_settled &&
		 !mq_was_decided(message->decided, address->position, message->xid)))
		return mq_xact_status(visibility, message->xid);

	/* An offset that the worker gave out must first reach the standbys. */
	if (message->is_settled && address->queue >= 0 &&
		!visibility->ignores_standbys && mq_is_unconfirmed(address->position))
		return MQ_RUNNING;

	/*
	 * Had it aborted, its entry would have been a tombstone.  So pg_xact, which
	 * may have forgotten it, is not needed: it can only be too new.
	 */
	if (message->xid == visibility->xid && visibility->status == MQ_COMMITTED)
		return MQ_COMMITTED;
	return message->xid != 0 &&
				   mq_is_running(message->xid, visibility->snapshot) ?
			   MQ_RUNNING :
			   MQ_COMMITTED;
}
