/*
 * flow.c
 *	  Whether a group, and a key, may have another message now.
 *
 * A pull asks, takes its message and is charged for it under one hold of the
 * group's lock, so no race passes a limit.  What is out is counted by the
 * pending entries; under such a limit a pull without a lease makes transient
 * ones.  The index gives the room back as an entry is released or runs out.
 * share_queues needs no entry: a message locks its key until its pull ends.
 *
 * A rate is kept as the time at which all deliveries so far will have been paid
 * for.  Each adds one interval to that, and may go while it is less than a burst
 * of intervals ahead.  A rollback gets no refund: its messages may have been
 * acted on.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "clock.h"
#include "pending/flow.h"

#define BURST_PARTS 10

/* A pull that is late by so small a part of an interval is on schedule. */
#define LENIENCY_PARTS 10

/* A tenth of the shortest burst, so waiting this long loses none of the rate. */
#define GATHER_NS (10 * INT64CONST(1000000))

int32
mq_rate_burst(MqRate rate)
{
	return Max(rate.count / BURST_PARTS, 1);
}

static int64
interval_of(MqRate rate)
{
	return (rate.seconds * INT64CONST(1000000000) + rate.count - 1) /
		   rate.count;
}

static int64
allowed_at(MqRate rate, int64 paid_at)
{
	return paid_at - (mq_rate_burst(rate) - 1) * interval_of(rate);
}

/* No debt is more than a burst, unless the rate was lower when it was made. */
static bool
is_over_rate(MqRate rate, MqDebt *debt)
{
	debt->paid_at = Min(debt->paid_at, debt->grew_at + mq_rate_burst(rate) *
														   interval_of(rate));
	return allowed_at(rate, debt->paid_at) > mq_nanoseconds();
}

static void
pay(MqRate rate, MqDebt *debt)
{
	int64 now = mq_nanoseconds();

	if (now - debt->paid_at > interval_of(rate) / LENIENCY_PARTS)
		debt->paid_at = now;
	debt->paid_at += interval_of(rate);
	debt->grew_at = now;
}

/* Whether the limits keep an MqKeyUse for each key that is busy. */
static bool
uses_keys(const MqLimits *limits)
{
	return limits->max_per_key != 0 || limits->rate_per_key.count != 0;
}

/* For any message. */
MqObstacle
mq_group_obstacle(const MqFlow *flow)
{
	MqPendingSet *set = mq_set_of(flow->group);
	int32 max = flow->limits.max_leased;

	if (max != 0 && set->out >= max &&
		set->out - mq_holder_credit(flow->holder, flow->group, 0) >= max)
		return MQ_AT_MAX_LEASED;
	if (flow->limits.rate.count != 0 &&
		is_over_rate(flow->limits.rate, &set->debt))
		return MQ_AT_RATE;
	return MQ_NO_OBSTACLE;
}

/*
 * The one rule for keys: may the message at an offset go now?  Whatever removes
 * an obstacle wakes the key: see mq_set_wake_key().
 */
MqObstacle
mq_key_obstacle(const MqFlow *flow, MqOrderKey key, int64 offset)
{
	MqPendingSet *set = mq_set_of(flow->group);
	const MqLimits *limits = &flow->limits;
	MqKeyLock *lock;
	MqKeyUse *use;

	if (flow->by_key && mq_before_in_key(set, flow->holder, key, offset,
										 flow->now) == MQ_ONE_IS_OUT)
		return MQ_BEHIND_IN_KEY;
	if (limits->share_queues &&
		(lock = mq_key_lock_find(set->key_locks, key.hash)) &&
		lock->owner != flow->holder->process)
	{
		lock->is_wanted = true;
		return MQ_KEY_IN_PULL;
	}
	if (!uses_keys(limits) || !(use = mq_key_use(&set->keys, key.hash)))
		return MQ_NO_OBSTACLE;
	if (limits->max_per_key != 0 && use->out >= limits->max_per_key &&
		use->out - mq_holder_credit(flow->holder, flow->group, key.hash) >=
			limits->max_per_key)
		return MQ_AT_MAX_PER_KEY;
	if (limits->rate_per_key.count == 0 ||
		!is_over_rate(limits->rate_per_key, &use->debt))
		return MQ_NO_OBSTACLE;
	mq_key_use_set_timer(&set->keys, use,
						 allowed_at(limits->rate_per_key, use->debt.paid_at));
	return MQ_AT_RATE_PER_KEY;
}

/*
 * Whether a message has to be held, although it is pulled without a lease.  Its
 * key's lock is enough to keep the order, as long as no message is pending.
 */
bool
mq_flow_needs_entry(const MqFlow *flow, bool has_key)
{
	const MqPendingSet *set = mq_set_of(flow->group);
	const MqLimits *limits = &flow->limits;

	if (limits->max_leased != 0 || (has_key && limits->max_per_key != 0))
		return true;
	return has_key && flow->by_key &&
		   !(limits->share_queues && set->total == set->transient);
}

/* Whether mq_lock_key_for_pull() would not be refused. */
bool
mq_flow_has_room(const MqFlow *flow, uint64 key_hash)
{
	const MqPendingSet *set = mq_set_of(flow->group);

	return !mq_flow_locks_key(flow, key_hash) ||
		   mq_key_locks_have_room(set->key_locks, &set->keys.charge);
}

/* The end of the pull must call mq_set_unlock_key(). */
void
mq_lock_key_for_pull(MqHolder *holder, MqPendingSet *set, uint64 key_hash)
{
	mq_key_lock(&set->key_locks, &set->keys.charge, key_hash, holder->process);
	holder->has_locked_keys = true;
}

/*
 * A message is being delivered.  The entry is NULL if it needs none, and the
 * caller then locks its key.
 */
void
mq_flow_charge(const MqFlow *flow, uint64 key_hash, MqPending *entry)
{
	MqPendingSet *set = mq_set_of(flow->group);
	const MqLimits *limits = &flow->limits;
	MqKeyUse *use;

	if (limits->rate.count != 0)
		pay(limits->rate, &set->debt);
	if (entry)
		flow->holder->holds[entry->hold - 1].first_at =
			flow->by_key && mq_before_in_key(set, flow->holder,
											 mq_key_of(&entry->delivery),
											 entry->delivery.address.offset,
											 flow->now) == MQ_NONE_IS_OUT ?
				entry->hold :
				0;
	if (entry && !entry->is_in_pull && mq_flow_locks_key(flow, key_hash))
	{
		mq_lock_key_for_pull(flow->holder, set, key_hash);
		entry->is_in_pull = true;
	}
	if (key_hash == 0 || !uses_keys(limits))
		return;
	Assert(entry || limits->max_per_key == 0);
	use = mq_key_use_enter(&set->keys, key_hash);
	if (limits->max_per_key != 0 && !entry->is_counted)
	{
		entry->is_counted = true;
		use->out++;
	}
	if (limits->rate_per_key.count == 0)
		return;

	/* A timer that is set is no later than this one, and will set the next. */
	pay(limits->rate_per_key, &use->debt);
	if (use->timer_at == 0)
		mq_key_use_set_timer(&set->keys, use, use->debt.paid_at);
}

/*
 * Before a pull or a look: count the leases of each key, if they were taken
 * before a restart or without max_per_key.  Setting that waits for open pulls.
 */
void
mq_flow_count_keys(const MqFlow *flow)
{
	MqPendingSet *set = mq_set_of(flow->group);
	bool counts_keys = flow->limits.max_per_key != 0;
	MqAddress from = {0};

	while (set->counts_keys != counts_keys)
	{
		MqPending *entry = NULL;

		CHECK_FOR_INTERRUPTS();
		LWLockAcquire(&flow->group->lock, LW_EXCLUSIVE);
		if (counts_keys)
			entry = mq_set_first_in_state(set, MQ_LEASED, from.queue,
										  from.offset);
		for (int i = 0; entry && i < MQ_STEPS_PER_LOCK; i++)
		{
			if (entry->delivery.key_hash != 0 && !entry->is_counted)
			{
				mq_key_use_enter(&set->keys, entry->delivery.key_hash)->out++;
				entry->is_counted = true;
			}
			entry = mq_set_next_in_state(set, entry);
		}
		if (entry)
			from = entry->delivery.address;
		else
			set->counts_keys = counts_keys;
		LWLockRelease(&flow->group->lock);
	}
}

static void
lower_to(TimestampTz *due_at, const MqFlow *flow, int64 nanoseconds)
{
	TimestampTz time = flow->now + (nanoseconds - mq_nanoseconds()) / 1000 + 1;

	*due_at = Min(*due_at, time);
}

/*
 * For a waiter: what keeps the whole group from another message.  Lowers *due_at
 * to when time alone may remove that, or else a key's obstacle.
 */
MqObstacle
mq_flow_look(const MqFlow *flow, TimestampTz *due_at)
{
	MqPendingSet *set;
	MqObstacle obstacle;
	const MqPending *lease;
	const MqKeyUse *timer;

	if (!mq_has_limits(&flow->limits))
		return MQ_NO_OBSTACLE;
	set = mq_group_lock_at(flow->group, flow->now);
	obstacle = mq_group_obstacle(flow);
	if (obstacle == MQ_AT_RATE)
		lower_to(due_at, flow,
				 allowed_at(flow->limits.rate, set->debt.paid_at));
	else if ((lease = mq_set_first_due(set, MQ_LEASED)))
		*due_at = Min(*due_at, lease->delivery.due_at);
	if (obstacle == MQ_NO_OBSTACLE &&
		(timer = mq_key_use_next_timer(&set->keys)))
		lower_to(due_at, flow, timer->timer_at);
	LWLockRelease(&flow->group->lock);
	return obstacle;
}

/*
 * Under a high rate there is nearly always room for one more message, and whoever
 * went for that would make a transaction for each.  So one who can wait lets some
 * gather first.  If this returns true, it has lowered *due_at to when they have.
 */
bool
mq_flow_is_gathering(const MqFlow *flow, TimestampTz *due_at)
{
	MqRate rate = flow->limits.rate;
	MqPendingSet *set = mq_set_of(flow->group);
	int64 more = rate.count != 0 ? GATHER_NS / interval_of(rate) - 1 : 0;
	int64 gathered_at;

	if (more <= 0)
		return false;
	LWLockAcquire(&flow->group->lock, LW_EXCLUSIVE);
	(void) is_over_rate(rate, &set->debt);
	gathered_at = allowed_at(rate, set->debt.paid_at) +
				  more * interval_of(rate);
	LWLockRelease(&flow->group->lock);
	if (gathered_at <= mq_nanoseconds())
		return false;
	lower_to(due_at, flow, gathered_at);
	return true;
}
