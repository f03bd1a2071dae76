/*
 * horizon.c
 *	  Which messages every snapshot of a database can see.
 *
 * A snapshot shows only its xmin, which is the oldest transaction that was
 * running anywhere in the cluster.  By that alone, one that stays open in
 * another database would seem to hide everything since, from everybody.  But a
 * transaction that began after a message had its verdict does see it.  So the
 * verdicts and the running transactions are sampled now and then, and for the
 * messages that a sample covers, only the xmins of that sample's survivors count.
 */
#include "postgres.h"

#include "access/transam.h"
#include "miscadmin.h"
#include "storage/proc.h"
#include "storage/procarray.h"
#include "utils/memutils.h"

#include "clock.h"
#include "compat.h"
#include "log/xact_status.h"
#include "shared/verdicts.h"
#include "worker/retention/horizon.h"
#include "worker/snapshot.h"

#define SAMPLE_MS 500

typedef struct Sample
{
	MqInstant taken_at;
	MqCoverage coverage;
	TransactionId xmin;		   /* no later snapshot has a lower one */
	LocalTransactionId *lxids; /* by process number */
} Sample;

/* The one that is used has had time to lose its short transactions. */
static Sample earlier;
static Sample later;

void
mq_horizon_sample(void)
{
	LocalTransactionId *lxids = earlier.lxids;

	if (mq_ms_since(later.taken_at) < SAMPLE_MS)
		return;
	if (!lxids)
		lxids = MemoryContextAlloc(TopMemoryContext,
								   MaxBackends * sizeof(LocalTransactionId));
	earlier = later;
	later.lxids = lxids;
	later.taken_at = mq_instant();
	later.xmin = mq_worker_visibility().snapshot->xmin;
	mq_coverage_read(&later.coverage);
	LWLockAcquire(ProcArrayLock, LW_SHARED);
	for (int i = 0; i < MaxBackends; i++)
		lxids[i] = MQ_LXID_OF(GetPGProcByNumber(i));
	LWLockRelease(ProcArrayLock);
}

static void
lower(uint64 *horizon, TransactionId xmin)
{
	if (TransactionIdIsNormal(xmin))
		*horizon = Min(*horizon, mq_widen_xid(xmin));
}

/* It holds for the messages that had their verdicts before the call. */
MqHorizon
mq_horizon_of(Oid database)
{
	MqHorizon horizon = {PG_UINT64_MAX, PG_UINT64_MAX};
	TransactionId slots_xmin;

	LWLockAcquire(ProcArrayLock, LW_SHARED);
	for (int i = 0; i < MaxBackends; i++)
	{
		const volatile PGPROC *proc = GetPGProcByNumber(i);
		TransactionId xmin = proc->xmin;
		LocalTransactionId lxid = MQ_LXID_OF(proc);

		/* A process without a database speaks for a standby's snapshots. */
		if (proc == MyProc || (proc->statusFlags & PROC_IN_VACUUM) ||
			(OidIsValid(proc->databaseId) && proc->databaseId != database) ||
			(LocalTransactionIdIsValid(lxid) &&
			 mq_processes[i].reads_no_more == lxid))
			continue;
		lower(&horizon.of_all, xmin);

		/* The last is a snapshot that was imported from an older transaction. */
		if (!earlier.lxids || lxid == earlier.lxids[i] ||
			!LocalTransactionIdIsValid(lxid) ||
			TransactionIdPrecedes(xmin, earlier.xmin))
			lower(&horizon.of_old, xmin);
	}
	LWLockRelease(ProcArrayLock);
	ProcArrayGetReplicationSlotXmin(&slots_xmin, NULL);
	lower(&horizon.of_all, slots_xmin);
	lower(&horizon.of_old, slots_xmin);
	return horizon;
}

bool
mq_all_can_see(const MqHorizon *horizon, const MqMessage *message)
{
	uint64 position = message->address.position;

	if (!mq_is_decided(position, message->xid))
		return false;
	return message->xid < horizon->of_all ||
		   (message->xid < horizon->of_old &&
			mq_coverage_has(&earlier.coverage, position, message->xid));
}
