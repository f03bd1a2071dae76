/*
 * parallel.c
 *	  Reading a topic in the workers of a parallel query.
 *
 * A parallel scan is handed out in chunks.  Each has the same fraction of every
 * queue, so that it covers about one stretch of the commitlog.
 *
 * A transaction's own sends and removals are known to its backend alone.  So no
 * worker may read a topic that its transaction has changed.  Both sides go by
 * the table's lock, which they can both see, and which a savepoint gives back
 * with the changes.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "storage/proc.h"

#include "backend/read/parallel.h"
#include "log/request.h"

/* A chunk has at most about so much. */
#define CHUNK_ENTRIES 8192
#define CHUNK_BYTES (INT64CONST(4) * 1024 * 1024)

Size
mq_parallel_scan_size(int queues)
{
	return offsetof(MqParallelScan, queues) + queues * sizeof(MqOffsetRange);
}

/* For the leader.  The topic is NULL if the store has never heard of it. */
void
mq_parallel_scan_init(MqParallelScan *scan, MqTopic *topic)
{
	int64 entries = 0;

	pg_atomic_init_u64(&scan->next_chunk, 0);
	scan->chunks = 0;
	if (!topic)
		return;
	mq_wait_for_topic(topic);
	for (int q = 0; q < topic->head.queues; q++)
	{
		scan->queues[q] = mq_bounds_range(topic, q, &MQ_WHOLE_TOPIC);
		entries += scan->queues[q].to - scan->queues[q].from;
	}
	scan->chunks = 1 + Max(entries / CHUNK_ENTRIES,
						   mq_topic_bytes(topic) / CHUNK_BYTES);
}

bool
mq_parallel_scan_next(MqParallelScan *scan, uint64 *chunk)
{
	*chunk = pg_atomic_fetch_add_u64(&scan->next_chunk, 1);
	return *chunk < scan->chunks;
}

static int64
start_of_chunk(const MqParallelScan *scan, uint64 chunk, MqOffsetRange whole)
{
	uint64 length = whole.to - whole.from;

	/* length * chunk / chunks, without the overflow */
	return whole.from + length / scan->chunks * chunk +
		   length % scan->chunks * chunk / scan->chunks;
}

MqOffsetRange
mq_parallel_scan_range(const MqParallelScan *scan, uint64 chunk, int queue)
{
	return (
		MqOffsetRange){start_of_chunk(scan, chunk, scan->queues[queue]),
					   start_of_chunk(scan, chunk + 1, scan->queues[queue])};
}

/* Whether this transaction may have sent to a topic, or removed from it. */
bool
mq_may_have_changed(Relation table)
{
	return CheckRelationLockedByMe(table, RowExclusiveLock, true);
}

static bool
leader_may_have_changed(Oid relation)
{
	VirtualTransactionId leader;
	VirtualTransactionId *holders;
	LOCKTAG tag;
	bool found = false;
	int count;

	GET_VXID_FROM_PGPROC(leader, *MyProc->lockGroupLeader);
	SET_LOCKTAG_RELATION(tag, MyDatabaseId, relation);
	holders = GetLockConflicts(&tag, ShareLock, &count);
	for (int i = 0; i < count; i++)
		found |= VirtualTransactionIdEquals(holders[i], leader);
	pfree(holders);
	return found;
}

/*
 * No plan gives such a scan to a worker, but a function that is marked PARALLEL
 * SAFE can make one there.
 */
void
mq_check_parallel_read(const MqTopic *topic)
{
	static uint32 last_checked; /* a worker lives for one statement */

	if (!IsParallelWorker() || topic->id == last_checked ||
		RecoveryInProgress())
		return;
	if (leader_may_have_changed(topic->head.relation))
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_TRANSACTION_STATE),
			 errmsg("cannot read topic \"%s\" in a parallel worker",
					topic->head.name),
			 errdetail(
				 "The transaction has changed the topic, and a worker would not see that."),
			 errhint("Mark the function that reads it PARALLEL RESTRICTED.")));
	last_checked = topic->id;
}
