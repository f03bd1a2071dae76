/*
 * claim.c
 *	  The sole right to take from one of a subscriber's queues, until a
 *	  transaction ends.
 *
 * A claim is a field, not a heavyweight lock: that would belong to a portal
 * and not to the transaction, and take a slot of the server's lock table for
 * each queue.  Nobody waits for a claim.  Its owner passes its ranges before
 * it lets go, so the next one goes on behind them.
 *
 * The subscriber is pinned, and each function but the last takes its lock.
 */
#include "postgres.h"

#include "group/claim.h"

static int32 *
owner_of(MqSubscriber *subscriber, int queue)
{
	Assert(queue >= MQ_NEW_CONSUMER && queue < subscriber->queues);
	return queue == MQ_NEW_CONSUMER ? &subscriber->created_by :
									  &subscriber->bookmarks[queue].claimed_by;
}

/* Without the lock: certain only as to whether it is the caller. */
int32
mq_claimant(const MqSubscriber *subscriber, int queue)
{
	return *(volatile int32 *) owner_of(unconstify(MqSubscriber *, subscriber),
										queue);
}

/* False if it is claimed already. */
bool
mq_claim_take(MqSubscriber *subscriber, int queue, int32 process)
{
	int32 *owner = owner_of(subscriber, queue);
	bool is_free;

	LWLockAcquire(&subscriber->lock, LW_EXCLUSIVE);
	is_free = *owner == 0;
	if (is_free)
		*owner = process;
	LWLockRelease(&subscriber->lock);
	return is_free;
}

/* The claimant is not just looking, so waiters and views take notice. */
void
mq_claim_keep(MqSubscriber *subscriber, int queue, TimestampTz now)
{
	MqBookmark *bookmark = &subscriber->bookmarks[queue];

	LWLockAcquire(&subscriber->lock, LW_EXCLUSIVE);
	Assert(bookmark->claimed_by != 0);
	if (bookmark->claimed_at == 0)
		bookmark->claimed_at = now;
	LWLockRelease(&subscriber->lock);
}

void
mq_claim_release(MqSubscriber *subscriber, int queue)
{
	LWLockAcquire(&subscriber->lock, LW_EXCLUSIVE);
	Assert(*owner_of(subscriber, queue) != 0);
	*owner_of(subscriber, queue) = 0;
	if (queue != MQ_NEW_CONSUMER)
		subscriber->bookmarks[queue].claimed_at = 0;
	LWLockRelease(&subscriber->lock);
}

/* A new consumer counts once its creator has published all its bookmarks. */
bool
mq_subscriber_exists(const MqSubscriber *subscriber, int32 process)
{
	Assert(LWLockHeldByMe(unconstify(LWLock *, &subscriber->lock)));
	return subscriber->exists &&
		   (subscriber->created_by == 0 || subscriber->created_by == process);
}
