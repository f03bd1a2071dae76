/*
 * take.c
 *	  Taking one queue's unread messages, one by one.
 *
 * 1. Under the group's lock, find the first stretch of free offsets.
 * 2. Without it, read on to the next message that is for the group.
 * 3. Under it again, take the offsets up to that message if they are still free,
 *	  and hold the message if a lease, its key or a limit needs that.
 *
 * Nothing is taken ahead of the row that is delivered, so whenever the caller
 * stops, there is nothing to give back.
 *
 * Nobody else takes from a queue that we have claimed.  If its messages need no
 * holds either, only the first of a stretch goes through the third step.  For the
 * others the range simply grows, with no lock.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "backend/consume/move.h"
#include "backend/consume/take.h"
#include "backend/read/visibility.h"
#include "backend/xact.h"
#include "pending/keys.h"
#include "log/request.h"

/* What has come since will not be taken, so a pull cannot feed itself. */
void
mq_taker_open(MqTaker *taker, int queue)
{
	MqTopic *topic = taker->member->topic;

	taker->queue = queue;
	taker->end = mq_queue_end(topic, queue);
	mq_cursor_open(&taker->cursor, topic, queue, 0, &taker->group->filter,
				   taker->visibility);
	taker->cursor.is_for_pull = true;
	mq_taker_look_again(taker);
}

/* Forget the stretch, since the transaction has done something else meanwhile. */
void
mq_taker_look_again(MqTaker *taker)
{
	taker->cursor.end = taker->cursor.offset;
}

/* Returns the queue's bookmark, or NULL if another has claimed it. */
static MqBookmark *
lock_queue(const MqTaker *taker)
{
	MqSubscriber *subscriber = taker->member->subscriber;
	MqBookmark *bookmark = &subscriber->bookmarks[taker->queue];

	/* Only keys and limits depend on which leases have run out. */
	if (taker->flow.by_key || mq_has_limits(&taker->flow.limits))
		(void) mq_group_lock_at(subscriber, taker->flow.now);
	else
		LWLockAcquire(&subscriber->lock, LW_EXCLUSIVE);
	return bookmark->claimed_by == 0 || bookmark->claimed_by == mq_me() ?
			   bookmark :
			   NULL;
}

/*
 * Whether our claim alone keeps each key in order: no message is pending or
 * parked, so none can be out but in our own hands.  Needs the lock.
 */
static bool
claim_keeps_order(const MqSubscriber *subscriber)
{
	return subscriber->pending.total == subscriber->pending.transient &&
		   !mq_waits_for_keys(subscriber);
}

/* Step 1.  False if there is none that this pull may take. */
static bool
find_stretch(MqTaker *taker)
{
	MqSubscriber *subscriber = taker->member->subscriber;
	MqTopic *topic = taker->member->topic;
	MqCursor *cursor = &taker->cursor;
	const MqFlow *flow = &taker->flow;
	const MqBookmark *bookmark;
	bool has_unparked;

	taker->view = mq_member_view(taker->member, taker->queue);
	taker->range = NULL;
	do
	{
		CHECK_FOR_INTERRUPTS();
		bookmark = lock_queue(taker);
		cursor->offset =
			mq_bookmark_first_free(&subscriber->bookmarks[taker->queue],
								   &taker->view, &cursor->end);
		has_unparked = bookmark && mq_minds_keys(flow) &&
					   taker->view.seek == 0 &&
					   mq_unpark_before(flow, taker->queue, cursor->offset);
		taker->needs_lock = !bookmark || bookmark->claimed_by == 0 ||
							taker->is_leased || mq_has_limits(&flow->limits) ||
							(flow->by_key && !claim_keeps_order(subscriber));
		LWLockRelease(&subscriber->lock);
	} while (has_unparked);
	if (!bookmark || cursor->offset >= taker->end)
		return false;

	/* The worker may have yet to write what has committed. */
	if (cursor->offset >= mq_queue_next(topic, taker->queue))
		mq_wait_for_topic(topic);
	cursor->end = Min(Min(cursor->end, taker->end),
					  mq_queue_next(topic, taker->queue));
	cursor->blocked = false;
	return cursor->offset < cursor->end;
}

/* Step 2.  With MQ_TAKEN, the cursor stands at a message that we may take. */
static MqTaken
read_next(MqTaker *taker, MqMessage *message, MqDelivery *delivery)
{
	MqCursor *cursor = &taker->cursor;
	bool found = mq_cursor_find(cursor, message);

	/* It leaps over what has expired, also beyond the stretch. */
	cursor->offset = Min(cursor->offset, cursor->end);
	*delivery = (MqDelivery){.address.queue = taker->queue};
	if (!found)
		return cursor->blocked ? MQ_QUEUE_STOPS : MQ_LOOK_AGAIN;
	if (!mq_taker_has_room(taker, message))
		return MQ_PULL_IS_FULL;

	/* At the limit, an error would also undo the deliveries that relieve it. */
	if (!taker->is_first && taker->needs_lock &&
		(taker->is_leased ? mq_pending_is_full(taker->member->subscriber) :
							!mq_pending_has_room(taker->member->subscriber)))
		return MQ_PULL_IS_FULL;
	*delivery = (MqDelivery){.id = message->head.id,
							 .address = message->address,
							 .key_hash = mq_order_hash(message),
							 .attempt = 1};
	return MQ_TAKEN;
}

/* Of step 3: whether the message may go, with its hold.  Needs the lock. */
static MqTaken
admit(MqTaker *taker, const MqMessage *message, const MqDelivery *delivery,
	  MqChange **change)
{
	MqSubscriber *subscriber = taker->member->subscriber;
	MqTopic *topic = taker->member->topic;
	const MqFlow *flow = &taker->flow;
	MqRemover remover;

	/* A remover who has come since the read has not seen our range: see owner.c. */
	if (mq_message_visibility(taker->visibility, MQ_ALL_COMMANDS, topic,
							  message, &remover) != MQ_VISIBLE ||
		remover.xid != 0)
		return MQ_LOOK_AGAIN;
	if (!taker->needs_lock)
		return MQ_TAKEN;
	if (mq_group_obstacle(flow) != MQ_NO_OBSTACLE)
		return MQ_PULL_IS_FULL;
	if (mq_minds_keys(flow) && delivery->key_hash != 0)
	{
		MqKeyVerdict verdict = mq_admit_key(flow, &taker->view, delivery);

		if (verdict != MQ_KEY_GOES)
			return verdict == MQ_KEY_PARKED ? MQ_LOOK_AGAIN : MQ_QUEUE_STOPS;
	}
	if ((taker->is_leased || mq_flow_needs_entry(flow, delivery->key_hash)) &&
		!(*change = mq_hold_pulled(subscriber, flow->holder, delivery,
								   &mq_queue(topic, taker->queue)->min_offset,
								   !taker->is_leased)))
		return MQ_LOOK_AGAIN;
	mq_flow_charge(flow, delivery->key_hash,
				   *change ?
					   flow->holder->holds[flow->holder->count - 1].entry :
					   NULL);
	return MQ_TAKEN;
}

/* Steps 2 and 3. */
static MqTaken
take_locked(MqTaker *taker, MqMessage *message, MqChange **change)
{
	MqSubscriber *subscriber = taker->member->subscriber;
	MqCursor *cursor = &taker->cursor;
	int64 from = cursor->offset;
	MqDelivery delivery;
	MqTaken taken = read_next(taker, message, &delivery);
	MqBookmark *bookmark;
	int64 first_free;
	int64 end;

	if (taken != MQ_TAKEN && cursor->offset == from)
		return taken;
	mq_pulled_prepare(taker->member);
	mq_holder_prepare(taker->flow.holder);
	bookmark = lock_queue(taker);
	if (!bookmark)
	{
		LWLockRelease(&subscriber->lock);
		return MQ_QUEUE_STOPS;
	}

	/* Where keys matter, what another pull has given back comes first again. */
	first_free = mq_minds_keys(&taker->flow) ?
					 mq_bookmark_first_free(bookmark, &taker->view, &end) :
					 mq_bookmark_next_free(bookmark, &taker->view, from, &end);
	if (first_free != from || end < cursor->offset + (taken == MQ_TAKEN))
	{
		LWLockRelease(&subscriber->lock);
		mq_taker_look_again(taker);
		return MQ_LOOK_AGAIN;
	}
	if (taken == MQ_TAKEN)
		taken = admit(taker, message, &delivery, change);
	cursor->offset += taken == MQ_TAKEN;
	if (cursor->offset > from)
		taker->range = mq_pulled_take(taker->member, &taker->view, from,
									  cursor->offset, &delivery,
									  taken == MQ_TAKEN ? taker->outcome :
														  MQ_SKIPPED);
	if (taken == MQ_TAKEN)
	{
		if (bookmark->claimed_by != 0 && bookmark->claimed_at == 0)
			bookmark->claimed_at = taker->flow.now;
		bookmark->durable.last_pull_at = taker->flow.now;
		subscriber->next_queue = (taker->queue + 1) % subscriber->queues;
	}
	else
		mq_taker_look_again(taker);
	LWLockRelease(&subscriber->lock);
	return taken;
}

/* The same for a range that grows. */
static MqTaken
take_unlocked(MqTaker *taker, MqMessage *message)
{
	MqDelivery delivery;
	MqTaken taken;

	Assert(mq_range_end(taker->range) == taker->cursor.offset);
	mq_pulled_prepare(taker->member);
	mq_pulled_begin_growth(taker->range);
	taken = read_next(taker, message, &delivery);
	taker->cursor.offset += taken == MQ_TAKEN;
	mq_pulled_end_growth(taker->member, taker->cursor.offset, &delivery,
						 taken == MQ_TAKEN ? taker->outcome : MQ_SKIPPED);
	return taken;
}

/* The caller is inside a reading bracket.  *change is the message's hold, or NULL. */
MqTaken
mq_take_next(MqTaker *taker, MqMessage *message, MqChange **change)
{
	MqTaken taken;

	*change = NULL;
	do
	{
		if (taker->cursor.offset >= taker->cursor.end && !find_stretch(taker))
			return MQ_QUEUE_STOPS;
		taken = taker->range && !taker->needs_lock ?
					take_unlocked(taker, message) :
					take_locked(taker, message, change);
	} while (taken == MQ_LOOK_AGAIN);
	return taken;
}

/* For a restore: pass some offsets unread.  False unless all of them are free. */
bool
mq_take_offsets(MqMember *member, int queue, int64 from, int64 to)
{
	MqSubscriber *subscriber = member->subscriber;
	MqView view = mq_member_view(member, queue);
	bool is_free;
	int64 end;

	mq_pulled_prepare(member);
	LWLockAcquire(&subscriber->lock, LW_EXCLUSIVE);
	is_free = mq_bookmark_next_free(&subscriber->bookmarks[queue], &view, from,
									&end) == from &&
			  end >= to;
	if (is_free)
		(void) mq_pulled_take(member, &view, from, to,
							  &(MqDelivery){.address.queue = queue},
							  MQ_SKIPPED);
	LWLockRelease(&subscriber->lock);
	return is_free;
}
