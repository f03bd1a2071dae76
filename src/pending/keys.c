/*
 * keys.c
 *	  The messages that wait for their keys.
 *
 * A pull that minds keys judges a message only when it is the first free one of
 * its queue, so each is judged after all before it, whichever pulls do that.  If
 * it has to wait, it is parked: it stays unread, and pulls step over it.  When
 * its key may be free again, its offset is set free, and it is judged anew.  A
 * retry that has to wait is put behind the due ones in the same way.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"

#include "pending/keys.h"
#include "group/offset_bits.h"

/* In place of the rules, once messages have been made to wait by different ones. */
#define MIXED_RULES 0

/* Stands for the settings that decide whether a key waits, but for its order. */
static uint64
rules_of(const MqFlow *flow)
{
	const MqLimits *limits = &flow->limits;
	int32 rules[] = {flow->ordered, limits->share_queues, limits->max_per_key,
					 limits->rate_per_key.count, limits->rate_per_key.seconds};

	return hash_bytes_extended((const unsigned char *) rules, sizeof(rules),
							   0) |
		   1;
}

/* Comes before a message is made to wait. */
static void
note_deferral(const MqFlow *flow)
{
	MqPendingSet *set = mq_set_of(flow->group);
	uint64 rules = rules_of(flow);
	bool is_first = !mq_waits_for_keys(flow->group);

	set->waiting_rules = is_first || set->waiting_rules == rules ? rules :
																   MIXED_RULES;
	set->waits_for_order = flow->by_key || (!is_first && set->waits_for_order);
	set->deferrals++;
	flow->holder->deferrals++;
}

/*
 * Under other settings, or for a handler's order that a plain pull does not keep.
 * What waits for a plain pull would wait for a handler too, so the two do not
 * keep setting the same messages free for each other.
 */
bool
mq_keys_wait_by_other_rules(const MqFlow *flow)
{
	const MqPendingSet *set = mq_set_of(flow->group);

	return mq_waits_for_keys(flow->group) &&
		   (set->waiting_rules != rules_of(flow) ||
			(set->waits_for_order && !flow->by_key));
}

/*
 * Before a pull.  A key that this transaction is done with is still out for the
 * others, who may have made its messages wait since our last pull.
 */
void
mq_prepare_keys(const MqFlow *flow)
{
	MqHolder *holder = flow->holder;
	MqSubscriber *group = flow->group;
	uint32 by_others = mq_set_of(group)->deferrals - holder->deferrals;

	mq_flow_count_keys(flow);
	if (mq_keys_wait_by_other_rules(flow))
		mq_forget_keys(group);
	if (by_others == holder->deferrals_seen || !mq_waits_for_keys(group))
		return;
	holder->deferrals_seen = by_others;
	if (holder->has_locked_keys)
	{
		LWLockAcquire(&group->lock, LW_EXCLUSIVE);
		mq_set_wake_keys_of(mq_set_of(group), holder->process);
		LWLockRelease(&group->lock);
	}
	for (int i = 0; i < holder->count; i++)
	{
		if (holder->holds[i].group != group || holder->holds[i].replaced)
			continue;
		CHECK_FOR_INTERRUPTS();
		LWLockAcquire(&group->lock, LW_EXCLUSIVE);
		mq_set_wake_key(mq_set_of(group), holder->holds[i].entry);
		LWLockRelease(&group->lock);
	}
}

/*
 * What is parked goes with the committed bookmark, and not with a seek's.  In an
 * ordered group nothing may overtake.
 */
static bool
may_park(const MqFlow *flow, const MqView *view)
{
	return view->seek == 0 && !flow->ordered && mq_parked_has_room();
}

/* For the first free message of its queue, which has a key. */
MqKeyAdmission
mq_admit_key(const MqFlow *flow, const MqView *view,
			 const MqDelivery *delivery)
{
	MqPendingSet *set = mq_set_of(flow->group);
	MqOrderKey key = mq_key_of(delivery);
	int64 offset = delivery->address.offset;

	if ((view->seek != 0 || mq_parked_first(&set->parked, key) >= offset) &&
		mq_key_obstacle(flow, key, offset) == MQ_NO_OBSTACLE)
		return MQ_KEY_GOES;
	if (!may_park(flow, view))
		return MQ_KEY_STOPS_QUEUE;

	/* In this order, a failure leaves at worst a message that is parked in vain. */
	note_deferral(flow);
	mq_parked_add(&set->parked, key, offset);
	return mq_bitmap_park(&flow->group->bookmarks[key.queue].bitmap, offset) ?
			   MQ_KEY_PARKED :
			   MQ_KEY_STOPS_QUEUE;
}

/* For a retry that is due.  False if it has been put behind. */
bool
mq_admit_retry(const MqFlow *flow, MqPending *entry)
{
	if (mq_key_obstacle(flow, mq_key_of(&entry->delivery),
						entry->delivery.address.offset) == MQ_NO_OBSTACLE)
		return true;
	note_deferral(flow);
	mq_set_put_behind(mq_set_of(flow->group), entry, true);
	return false;
}

/* The first parked offset of a queue whose key may go, and that key. */
static int64
first_ready(const MqFlow *flow, MqOrderKey *key)
{
	MqParked *parked = &mq_set_of(flow->group)->parked;
	int64 offset;

	while ((offset = mq_parked_first_ready(parked, key)) != PG_INT64_MAX &&
		   mq_key_obstacle(flow, *key, offset) != MQ_NO_OBSTACLE)
	{
		note_deferral(flow);
		mq_parked_set_ready(parked, *key, false);
	}
	return offset;
}

/* Set the first such offset free, unless it is beyond an end. */
bool
mq_unpark_before(const MqFlow *flow, int queue, int64 end)
{
	MqOrderKey key = {.queue = queue};
	int64 offset = first_ready(flow, &key);

	if (offset > end)
		return false;
	mq_parked_remove_first(&mq_set_of(flow->group)->parked, key);
	mq_bookmark_unpark(&flow->group->bookmarks[queue], offset);
	return true;
}

/* For a waiter: that offset, or PG_INT64_MAX. */
int64
mq_first_ready(const MqFlow *flow, int queue)
{
	int64 offset;

	if (mq_parked_is_empty(&mq_set_of(flow->group)->parked))
		return PG_INT64_MAX;
	(void) mq_group_lock_at(flow->group, flow->now);
	offset = first_ready(flow, &(MqOrderKey){.queue = queue});
	LWLockRelease(&flow->group->lock);
	return offset;
}

/* For a waiter: whether a pull would get MQ_KEY_STOPS_QUEUE for a message. */
bool
mq_stops_queue(const MqFlow *flow, const MqView *view,
			   const MqMessage *message)
{
	MqOrderKey key = {mq_order_hash(message), message->address.queue};
	MqObstacle obstacle;

	if (!mq_minds_keys(flow) || may_park(flow, view))
		return false;
	(void) mq_group_lock_at(flow->group, flow->now);
	obstacle = mq_key_obstacle(flow, key, message->address.offset);
	LWLockRelease(&flow->group->lock);
	return obstacle != MQ_NO_OBSTACLE;
}

/* For the views: what one of the messages that were made to wait is waiting for. */
MqObstacle
mq_waiting_keys_obstacle(const MqFlow *flow)
{
	const MqPendingSet *set = mq_group_lock_at(flow->group, flow->now);
	const MqPending *retry = mq_set_first_behind(set);
	MqObstacle obstacle = MQ_NO_OBSTACLE;
	MqOrderKey key;

	if (retry)
		obstacle = mq_key_obstacle(flow, mq_key_of(&retry->delivery),
								   retry->delivery.address.offset);
	if (obstacle == MQ_NO_OBSTACLE && !mq_parked_is_empty(&set->parked))
	{
		int64 offset = mq_parked_any(&set->parked, &key);

		obstacle = mq_key_obstacle(flow, key, offset);
	}
	LWLockRelease(&flow->group->lock);
	return obstacle;
}

/*
 * Set free all that waits for a key, after a seek or for a pull with other
 * rules.  Each step leaves the rest in order, so this can be cancelled, and
 * another pull may be parking meanwhile.
 */
void
mq_forget_keys(MqSubscriber *group)
{
	MqPendingSet *set = mq_set_of(group);

	while (mq_waits_for_keys(group))
	{
		int budget = MQ_STEPS_PER_LOCK;

		CHECK_FOR_INTERRUPTS();
		LWLockAcquire(&group->lock, LW_EXCLUSIVE);
		for (; budget > 0 && set->behind > 0; budget--)
			mq_set_put_behind(set, mq_set_first_behind(set), false);
		for (; budget > 0 && !mq_parked_is_empty(&set->parked); budget--)
		{
			int queue;
			int64 base;
			uint64 bits = mq_parked_remove_any(&set->parked, &queue, &base);

			for (int64 offset = base; offset < base + MQ_WORD_OFFSETS;
				 offset++)
				if (bits & mq_offset_bit(offset))
					mq_bookmark_unpark(&group->bookmarks[queue], offset);
		}
		LWLockRelease(&group->lock);
	}
}
