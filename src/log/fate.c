/*
 * fate.c
 *	  What has become of the transaction that wrote a record.
 *
 * "Running?" is asked of a snapshot first, and pg_xact second.  The
 * store outlives wraparound, so ages are compared in 64 bits.
 */
#include "postgres.h"

#include "access/transam.h"
#include "storage/lwlock.h"
#include "utils/snapmgr.h"

#include "compat.h"
#include "log/fate.h"

static uint64
next_xid(void)
{
	return U64FromFullTransactionId(ReadNextFullTransactionId());
}

/* Whether its low 32 bits still mean this transaction. */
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

static bool
is_running(uint64 xid, Snapshot snapshot)
{
	return XidInMVCCSnapshot((TransactionId) xid, snapshot) && is_recent(xid);
}

/*
 * pg_xact forgets only if the worker was away for a whole vacuum
 * cycle.  An extra message is then the lesser harm.
 */
static bool
did_commit(uint64 xid)
{
	bool known = is_recent(xid);
	bool committed = true;

	LWLockAcquire(XactTruncationLock, LW_SHARED);
	known = known &&
			!TransactionIdPrecedes((TransactionId) xid, MQ_OLDEST_CLOG_XID);
	if (known)
		committed = TransactionIdDidCommit((TransactionId) xid);
	LWLockRelease(XactTruncationLock);

	if (!known)
		ereport(
			LOG,
			(errmsg(
				"the outcome of transaction %llu is no longer known; mqstore takes it as committed",
				(unsigned long long) xid)));
	return committed;
}

MqFate
mq_fate_of_xid(MqJudge *judge, uint64 xid)
{
	if (xid != judge->xid)
	{
		if (is_running(xid, judge->snapshot))
			judge->fate = MQ_RUNNING;
		else
			judge->fate = did_commit(xid) ? MQ_COMMITTED : MQ_ABORTED;
		judge->xid = xid;
	}
	return judge->fate;
}

/*
 * For a message whose entry was not a hole when read after "decided": before
 * that position, it can only be too new for the snapshot.
 */
MqFate
mq_fate(MqJudge *judge, const MqMessage *message, uint64 decided)
{
	if (message->address.position >= decided && !message->is_settled)
		return mq_fate_of_xid(judge, message->xid);
	if (message->xid == judge->xid && judge->fate == MQ_COMMITTED)
		return MQ_COMMITTED;
	if (message->xid != 0 && is_running(message->xid, judge->snapshot))
		return MQ_RUNNING;
	return MQ_COMMITTED;
}
