/*
 * keys.c
 *	  Whether a message's key may go now, and the messages that wait for theirs.
 *
 * A pull that minds keys judges a message only when it is the first free one of
 * its queue, so each is judged after all before it, whichever pulls do that.  If
 * it has to wait, it is parked: it stays unread, and pulls step over it.  When
 * its key may be free again, its offset is set free, and it is judged anew.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "pending/keys.h"
#include "group/offset_bits.h"

/* What is parked goes with the committed bookmark, and not with a seek's. */
static bool
may_park(const MqView *view)
{
	return view->seek == 0 && mq_parked_has_room();
}

/* For the first free message of its queue, which has a key. */
MqKeyVerdict
mq_admit_key(MqSubscriber *group, const MqHolder *holder, const MqView *view,
			 const MqDelivery *delivery, TimestampTz now)
{
	MqPendingSet *set = &group->pending;
	MqOrderKey key = mq_key_of(delivery);
	int64 offset = delivery->address.offset;

	if ((view->seek != 0 || mq_parked_first(&set->parked, key) >= offset) &&
		!mq_key_is_out(set, holder, key, offset, now))
		return MQ_KEY_GOES;
	if (!may_park(view))
		return MQ_KEY_STOPS_QUEUE;

	/* In this order, a failure leaves at worst a message that is parked in vain. */
	mq_parked_add(&set->parked, key, offset);
	return mq_bitmap_park(&group->bookmarks[key.queue].bitmap, offset) ?
			   MQ_KEY_PARKED :
			   MQ_KEY_STOPS_QUEUE;
}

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

/* Set the first such offset free, unless it is beyond an end. */
bool
mq_unpark_before(MqSubscriber *group, const MqHolder *holder, int queue,
				 int64 end, TimestampTz now)
{
	MqOrderKey key = {.queue = queue};
	int64 offset = first_ready(&group->pending, holder, &key, now);

	if (offset > end)
		return false;
	mq_parked_remove_first(&group->pending.parked, key);
	mq_bookmark_unpark(&group->bookmarks[queue], offset);
	return true;
}

/* For a waiter: that offset, or PG_INT64_MAX. */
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

/* For a waiter: whether a pull would get MQ_KEY_STOPS_QUEUE for a message. */
bool
mq_stops_queue(MqSubscriber *group, const MqHolder *holder, const MqView *view,
			   const MqMessage *message, TimestampTz now)
{
	MqOrderKey key = {mq_order_hash(message), message->address.queue};
	bool is_out;

	if (may_park(view))
		return false;
	is_out = mq_key_is_out(mq_group_lock_at(group, now), holder, key,
						   message->address.offset, now);
	LWLockRelease(&group->lock);
	return is_out;
}

/*
 * Set free all that waits for a key, after a seek or for a pull that does not
 * mind keys.  Each step leaves the rest in order, so this can be cancelled, and
 * another pull may be parking meanwhile.
 */
void
mq_forget_keys(MqSubscriber *group)
{
	MqPendingSet *set = &group->pending;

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
