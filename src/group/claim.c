/*
 * claim.c
 *	  The right to move a subscriber's bookmark, until a transaction ends.
 *
 * A claim is a field, not a heavyweight lock: that would belong to a portal
 * and not to the transaction, and take a slot of the server's lock table for
 * each queue.  Nobody waits for a claim.  Its owner publishes the bookmark
 * before it lets go, so the next one finds it current.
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

/* The claimant has moved the bookmark, so waiters and views take notice. */
void
mq_claim_keep(MqSubscriber *subscriber, int queue, TimestampTz now,
			  bool has_delivered)
{
	MqBookmark *bookmark = &subscriber->bookmarks[queue];

	LWLockAcquire(&subscriber->lock, LW_EXCLUSIVE);
	Assert(bookmark->claimed_by != 0);
	if (bookmark->claimed_at == 0)
		bookmark->claimed_at = now;
	if (has_delivered)
	{
		bookmark->durable.last_pull_at = now;
		subscriber->next_queue = (queue + 1) % subscriber->queues;
	}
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

/* As committed. */
MqBookmark
mq_bookmark_of(MqSubscriber *subscriber, int queue)
{
	MqBookmark bookmark;

	LWLockAcquire(&subscriber->lock, LW_SHARED);
	bookmark = subscriber->bookmarks[queue];
	LWLockRelease(&subscriber->lock);
	return bookmark;
}

/* A new consumer counts once its creator has published all its bookmarks. */
bool
mq_subscriber_exists(const MqSubscriber *subscriber, int32 process)
{
	Assert(LWLockHeldByMe(unconstify(LWLock *, &subscriber->lock)));
	return subscriber->exists &&
		   (subscriber->created_by == 0 || subscriber->created_by == process);
}
