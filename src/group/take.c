/*
 * take.c
 *	  Taking a queue's unread messages one by one, beside other pulls.
 *
 * 1. Under the group's lock, find the queue's first free offset.
 * 2. Without the lock, read the message there.
 * 3. Under it again, take the offset if it is still free, and hold the message.
 *	  Then go on with the second step, for as long as the offsets were free.
 *
 * With order by key, the third step also wants it to be still the first, and
 * parks it if its key is out.  So each message is judged after all before it,
 * whichever pulls do that, and one that is given back comes first again.  A
 * parked message is set free in the first step, when its key and turn have come.
 *
 * The group is pinned.  Each exported function takes its lock, and the others
 * that look at the group need it.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "group/take.h"

/* The first parked offset of a queue whose key is not out, and that key. */
static int64
first_ready(MqPendingSet *set, const MqHolder *holder, MqOrderKey *key,
			TimestampTz now)
{
	int64 offset;

	while ((offset = mq_parked_first_ready(&set->parked, key)) !=
			   PG_INT64_MAX &&
		   mq_key_is_out(set, holder, *key, offset, now))
		mq_parked_set_ready(&set->parked, *key, false);
	return offset;
}

/* Only keys depend on which leases have run out. */
static void
lock_group(const MqTaker *taker)
{
	if (taker->by_key)
		(void) mq_group_lock_at(taker->group, taker->now);
	else
		LWLockAcquire(&taker->group->lock, LW_EXCLUSIVE);
}

static bool
is_claimed_by_another(const MqTaker *taker)
{
	int32 claimant = taker->group->bookmarks[taker->queue].claimed_by;

	return claimant != 0 && claimant != taker->holder->process;
}

static int64
first_unread(const MqTaker *taker)
{
	return Max(taker->group->bookmarks[taker->queue].durable.offset,
			   (int64) pg_atomic_read_u64(taker->min_offset));
}

static int64
first_free(const MqTaker *taker, int64 from, int64 *end)
{
	MqBookmark *bookmark = &taker->group->bookmarks[taker->queue];
	int64 start = first_unread(taker);

	Assert(LWLockHeldByMeInMode(&taker->group->lock, LW_EXCLUSIVE));
	start = bookmark->ahead.scan_from = mq_ahead_next_free(&bookmark->ahead,
														   start, end);
	return from > start ? mq_ahead_next_free(&bookmark->ahead, from, end) :
						  start;
}

/* The first free offset from one on, or MQ_QUEUE_IS_CLAIMED.  So are all to *end. */
int64
mq_take_next_free(const MqTaker *taker, int64 from, int64 *end)
{
	MqBookmark *bookmark = &taker->group->bookmarks[taker->queue];
	bool is_unparked;
	int64 offset;

	do
	{
		MqOrderKey key = {.queue = taker->queue};
		MqPendingSet *set = &taker->group->pending;
		int64 ready = PG_INT64_MAX;

		CHECK_FOR_INTERRUPTS();
		lock_group(taker);
		offset = is_claimed_by_another(taker) ? MQ_QUEUE_IS_CLAIMED :
												first_free(taker, from, end);
		if (taker->by_key)
			ready = first_ready(set, taker->holder, &key, taker->now);
		is_unparked = ready <= offset;
		if (is_unparked)
		{
			mq_parked_remove_first(&set->parked, key);
			mq_ahead_unpark(&bookmark->ahead, bookmark->durable.offset, ready);
		}
		LWLockRelease(&taker->group->lock);
	} while (is_unparked);
	return offset;
}

/* Of a free range.  The holder has room for it. */
static void
add_range(const MqTaker *taker, int64 from, int64 to)
{
	MqHolder *holder = taker->holder;

	while (from < to)
	{
		int64 end = mq_ahead_take(&taker->group->bookmarks[taker->queue].ahead,
								  from, to);

		if (holder->range_count > taker->first_range &&
			holder->ranges[holder->range_count - 1].to == from)
			holder->ranges[holder->range_count - 1].to = end;
		else
			holder->ranges[holder->range_count++] =
				(MqRange){taker->group, taker->queue, from, end};
		from = end;
	}
}

/* Offsets that hold nothing for the group.  False unless it got them all. */
bool
mq_take_unwanted(const MqTaker *taker, int64 from, int64 to)
{
	int64 end = from;

	mq_holder_prepare(taker->holder);
	LWLockAcquire(&taker->group->lock, LW_EXCLUSIVE);
	if (is_claimed_by_another(taker) || first_free(taker, from, &end) != from)
		end = from;
	add_range(taker, from, Min(to, end));
	LWLockRelease(&taker->group->lock);
	return end >= to;
}

static bool
may_park(bool is_alone)
{
	return !is_alone && mq_parked_has_room();
}

static MqTaken
park(const MqTaker *taker, MqOrderKey key, int64 offset)
{
	if (!may_park(taker->is_alone))
		return MQ_QUEUE_STOPS;

	/* In this order, an error leaves at worst a message that is parked in vain. */
	mq_parked_add(&taker->group->pending.parked, key, offset);
	mq_ahead_park(&taker->group->bookmarks[taker->queue].ahead, offset);
	return MQ_LOOK_AGAIN;
}

static bool
is_next(const MqTaker *taker, int64 offset, bool has_turn)
{
	int64 end;

	if (has_turn)
		return first_free(taker, 0, &end) == offset;
	return offset >= first_unread(taker) &&
		   mq_ahead_is_free(&taker->group->bookmarks[taker->queue].ahead,
							offset);
}

static MqTaken
take_locked(const MqTaker *taker, const MqDelivery *delivery,
			MqChange **change)
{
	MqSubscriber *group = taker->group;
	int64 offset = delivery->address.offset;
	MqOrderKey key = mq_key_of(delivery);
	bool has_turn = taker->by_key && key.hash != 0;

	if (is_claimed_by_another(taker))
		return MQ_QUEUE_STOPS;
	if (!taker->is_alone && !is_next(taker, offset, has_turn))
		return MQ_LOOK_AGAIN;
	if (has_turn && ((!taker->is_alone &&
					  mq_parked_first(&group->pending.parked, key) < offset) ||
					 mq_key_is_out(&group->pending, taker->holder, key, offset,
								   taker->now)))
		return park(taker, key, offset);

	if ((taker->is_leased || has_turn) &&
		!(*change = mq_hold_pulled(group, taker->holder, delivery,
								   taker->min_offset, !taker->is_leased)))
		return MQ_LOOK_AGAIN;
	if (!taker->is_alone)
		add_range(taker, offset, offset + 1);
	group->bookmarks[taker->queue].durable.last_pull_at = taker->now;
	group->next_queue = (taker->queue + 1) % group->queues;
	return MQ_TAKEN;
}

/* If it has to be held, for a lease or for its key, *change is set. */
MqTaken
mq_take_message(const MqTaker *taker, const MqDelivery *delivery,
				MqChange **change)
{
	MqTaken taken;

	*change = NULL;
	if (taker->is_alone && !taker->is_leased && !taker->by_key)
		return MQ_TAKEN;
	mq_holder_prepare(taker->holder);
	lock_group(taker);
	taken = take_locked(taker, delivery, change);
	LWLockRelease(&taker->group->lock);
	return taken;
}

/* For those who only look: the first free offset from one on. */
int64
mq_first_free(MqSubscriber *group, int queue, int64 from, int64 *end)
{
	LWLockAcquire(&group->lock, LW_SHARED);
	from = mq_ahead_next_free(&group->bookmarks[queue].ahead, from, end);
	LWLockRelease(&group->lock);
	return from;
}

/* Likewise: a queue's first parked offset whose key is free, or PG_INT64_MAX. */
int64
mq_first_ready(MqSubscriber *group, const MqHolder *holder, int queue,
			   TimestampTz now)
{
	MqOrderKey key = {.queue = queue};
	int64 offset;

	if (mq_parked_is_empty(&group->pending.parked))
		return PG_INT64_MAX;
	offset = first_ready(mq_group_lock_at(group, now), holder, &key, now);
	LWLockRelease(&group->lock);
	return offset;
}

/* Likewise: whether a free message has to wait for its key, yet cannot be parked. */
bool
mq_stops_queue(MqSubscriber *group, const MqHolder *holder,
			   const MqMessage *message, bool is_alone, TimestampTz now)
{
	MqOrderKey key = {mq_order_hash(message), message->address.queue};
	bool is_out;

	if (may_park(is_alone))
		return false;
	is_out = mq_key_is_out(mq_group_lock_at(group, now), holder, key,
						   message->address.offset, now);
	LWLockRelease(&group->lock);
	return is_out;
}

/*
 * Forget what waits for a key, after a seek or without order by key.  This can
 * be cancelled or rolled back.  So the offsets are set free first: the keys
 * that are left only have messages parked in vain.
 */
void
mq_forget_keys(MqSubscriber *group)
{
	MqPendingSet *set = &group->pending;

	for (int q = 0; q < group->queues && !mq_parked_is_empty(&set->parked);
		 q++)
	{
		LWLockAcquire(&group->lock, LW_EXCLUSIVE);
		mq_ahead_unpark_all(&group->bookmarks[q].ahead);
		LWLockRelease(&group->lock);
	}
	while (set->behind > 0 || !mq_parked_is_empty(&set->parked))
	{
		int budget = MQ_STEPS_PER_LOCK;

		CHECK_FOR_INTERRUPTS();
		LWLockAcquire(&group->lock, LW_EXCLUSIVE);
		for (; budget > 0 && set->behind > 0; budget--)
			mq_set_put_behind(set, mq_set_first_behind(set), false);
		(void) mq_parked_free(&set->parked, &budget);
		LWLockRelease(&group->lock);
	}
}
