/*
 * unconfirmed.c
 *	  Offsets that the worker has given out, and no synchronous standby has yet.
 *
 * A send is hidden from readers until its commit has reached the synchronous
 * standbys, so its offset survives a failover.  A delayed or prepared message
 * gets its offset from the worker, which has no commit and must not wait.  So:
 *
 * 1. Between appending such messages and applying them, it lists the batch
 *	  in shared memory.
 * 2. To readers, a listed batch is a running transaction until the standbys
 *	  have confirmed its WAL.  They look for themselves, since a later commit
 *	  that they can see must not be held up.
 * 3. The worker strikes off what is confirmed, and wakes those who wait.
 *
 * With the list nearly full, messages stay delayed or prepared.  A restart of
 * the server empties it, just as it shows the commits that were waiting.
 */
#include "postgres.h"

#include <limits.h>

#include "access/xact.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "replication/syncrep.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
#include "utils/wait_event.h"

#include "clock.h"
#include "log/unconfirmed.h"
#include "shared/topic.h"

/* One slice of a job may go into the WAL in a few pieces. */
#define SPARE_BATCHES 4

#define BACKEND_PATIENCE_MS 1000

/* The worker's: when the list last began or moved. */
static MqInstant progressed_at;

static bool
has_synchronous_standbys(void)
{
	return SyncRepStandbyNames != NULL && SyncRepStandbyNames[0] != '\0';
}

/* The worker waits for what a commit with the server's settings would. */
static bool
wants_confirmation(void)
{
	return SyncRepRequested() && has_synchronous_standbys();
}

static bool
is_confirmed(const MqBatch *batch)
{
	XLogRecPtr confirmed;

	LWLockAcquire(SyncRepLock, LW_SHARED);
	confirmed = WalSndCtl->lsn[batch->wait_mode];
	LWLockRelease(SyncRepLock);
	return confirmed >= batch->lsn || !has_synchronous_standbys();
}

/* The last listed batch that begins at or before a position. */
static bool
find_batch(uint64 position, MqBatch *batch)
{
	MqUnconfirmed *list = &mq_shared->unconfirmed;
	int i;

	pg_read_barrier();
	if (likely(list->count == 0))
		return false;
	SpinLockAcquire(&mq_shared->mutex);
	for (i = list->count - 1; i >= 0 && list->batches[i].from > position; i--)
		;
	if (i >= 0)
		*batch = list->batches[i];
	SpinLockRelease(&mq_shared->mutex);
	return i >= 0;
}

/*
 * Whether the worker's record at a position still waits for the standbys.  Ask
 * only after reading the record.
 */
bool
mq_is_unconfirmed(uint64 position)
{
	MqBatch batch;

	return find_batch(position, &batch) && position < batch.to &&
		   !is_confirmed(&batch);
}

/* Give what is listed now a moment to become readable.  Not cancellable. */
void
mq_wait_for_confirmation(void)
{
	MqInstant start = mq_instant();
	MqBatch last;

	if (!find_batch(PG_UINT64_MAX, &last))
		return;
	HOLD_CANCEL_INTERRUPTS();
	while (mq_is_unconfirmed(last.from) &&
		   mq_ms_since(start) < BACKEND_PATIENCE_MS)
		(void) ConditionVariableTimedSleep(&mq_shared->progress,
										   BACKEND_PATIENCE_MS / 10,
										   WAIT_EVENT_SYNC_REP);
	RESUME_CANCEL_INTERRUPTS();
	ConditionVariableCancelSleep();
}

bool
mq_unconfirmed_is_full(void)
{
	return mq_shared->unconfirmed.count >= MQ_MAX_UNCONFIRMED - SPARE_BATCHES;
}

/*
 * List the positions that the worker's last WAL record has taken.  Cannot
 * fail: with no room left, the last batch grows.
 */
void
mq_unconfirmed_add(uint64 from, uint64 to)
{
	MqUnconfirmed *list = &mq_shared->unconfirmed;
	MqBatch batch = {from, to, XactLastRecEnd,
					 synchronous_commit == SYNCHRONOUS_COMMIT_REMOTE_WRITE ?
						 SYNC_REP_WAIT_WRITE :
						 SYNC_REP_WAIT_FLUSH};

	Assert(mq_get(&mq_shared->applied) <= from && from < to);
	if (!wants_confirmation())
		return;
	if (list->count == 0)
		progressed_at = mq_instant();
	SpinLockAcquire(&mq_shared->mutex);
	if (list->count == MQ_MAX_UNCONFIRMED)
		batch.from = list->batches[--list->count].from;
	list->batches[list->count++] = batch;
	SpinLockRelease(&mq_shared->mutex);
}

/* A job of the worker. */
bool
mq_note_confirmations(bool asked)
{
	MqUnconfirmed *list = &mq_shared->unconfirmed;
	uint64 from = list->batches[0].from;
	int done = 0;

	(void) asked;

	/* Only flushed WAL is sent. */
	if (list->count > 0)
		XLogFlush(list->batches[list->count - 1].lsn);
	while (done < list->count &&
		   (!wants_confirmation() || is_confirmed(&list->batches[done])))
		done++;
	if (done == 0)
		return true;

	SpinLockAcquire(&mq_shared->mutex);
	list->count -= done;
	memmove(list->batches, list->batches + done,
			list->count * sizeof(MqBatch));
	SpinLockRelease(&mq_shared->mutex);
	progressed_at = mq_instant();

	ConditionVariableBroadcast(&mq_shared->progress);
	mq_foreach_topic(topic)
		if (mq_get(&topic->appended) > from)
			mq_topic_wake(topic);
	return true;
}

/* Nothing wakes the worker for a confirmation: it looks ever less often. */
long
mq_confirmation_sleep_ms(void)
{
	if (mq_shared->unconfirmed.count == 0)
		return LONG_MAX;
	return mq_ms_since(progressed_at) / 4 + 1;
}
