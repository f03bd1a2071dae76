/*
 * take.c
 *	  Taking one queue's unread messages.
 *
 * 1. Under the group's lock, find the first stretch of free offsets.
 * 2. Without it, read on to the next message that is for the group.
 * 3. Under it again, take the offsets up to that message if they are still free,
 *	  and hold the message if a lease, its key or a limit needs that.
 *
 * Nothing is taken that the caller may not read, so whenever it stops, there is
 * nothing to give back.  Two shortcuts spare the lock for each message, where
 * the messages need no holds:
 *
 * - Nobody else takes from a queue that we have claimed.  Only the first message
 *	 of a stretch goes through the third step; for the others the range grows.
 * - In a shared queue, a caller who has promised to read on gets a batch: the
 *	 second step copies many messages, and the third takes them all at once.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "backend/consume/move.h"
#include "backend/consume/take.h"
#include "backend/read/visibility.h"
#include "backend/xact.h"
#include "pending/keys.h"
#include "log/request.h"

/* For a larger message, the lock costs less than the copy. */
#define MAX_BATCHED_BYTES 4096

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

/* Renews the view.  Returns the bookmark, or NULL if another has claimed it. */
static MqBookmark *
lock_queue(MqTaker *taker)
{
	MqSubscriber *subscriber = taker->member->subscriber;
	MqBookmark *bookmark = &subscriber->bookmarks[taker->queue];

	/* Only keys and limits depend on which leases have run out. */
	if (taker->flow.by_key || mq_has_limits(&taker->flow.limits))
		(void) mq_group_lock_at(subscriber, taker->flow.now);
	else
		LWLockAcquire(&subscriber->lock, LW_EXCLUSIVE);
	taker->view = mq_member_view(taker->member, taker->queue);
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
	return mq_set_of(subscriber)->total == mq_set_of(subscriber)->transient &&
		   !mq_waits_for_keys(subscriber);
}

/* Under a rate, most of a batch would be read in vain.  Needs the lock. */
static bool
may_take_batches(const MqTaker *taker)
{
	const MqFlow *flow = &taker->flow;

	return flow->limits.share_queues && !taker->is_leased &&
		   flow->limits.rate.count == 0 && !mq_flow_needs_entry(flow, true);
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
		taker->takes_batches = may_take_batches(taker);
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

static MqDelivery
delivery_of(const MqMessage *message)
{
	return (MqDelivery){.id = message->head.id,
						.address = message->address,
						.key_hash = mq_order_hash(message),
						.attempt = 1};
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
	*delivery = delivery_of(message);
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
	{
		mq_xact_add_topic(topic);
		return MQ_TAKEN;
	}
	if (mq_group_obstacle(flow) != MQ_NO_OBSTACLE ||
		(!taker->is_first && !mq_flow_has_room(flow, delivery->key_hash)))
		return MQ_PULL_IS_FULL;
	if (mq_minds_keys(flow) && delivery->key_hash != 0)
	{
		MqKeyAdmission admission = mq_admit_key(flow, &taker->view, delivery);

		if (admission != MQ_KEY_GOES)
			return admission == MQ_KEY_PARKED ? MQ_PARKED : MQ_QUEUE_STOPS;
	}
	mq_xact_add_topic(topic);
	if ((taker->is_leased ||
		 mq_flow_needs_entry(flow, delivery->key_hash != 0)) &&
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

/* Begin step 3.  Returns with the lock only if the offsets are still free. */
static bool
lock_if_free(MqTaker *taker, int64 from, int64 to)
{
	MqBookmark *bookmark;
	int64 end;

	/*
	 * The topic is added only once something is taken.  If a pull that a limit
	 * refuses woke the handlers, one of those would wake itself without end.
	 */
	mq_xact_will_change(NULL);
	mq_pulled_prepare_next();
	mq_holder_prepare(taker->flow.holder);
	bookmark = lock_queue(taker);

	/* Where keys matter, what another pull has given back comes first again. */
	if (bookmark &&
		from ==
			(mq_minds_keys(&taker->flow) ?
				 mq_bookmark_first_free(bookmark, &taker->view, &end) :
				 mq_bookmark_next_free(bookmark, &taker->view, from, &end)) &&
		to <= end)
		return true;
	LWLockRelease(&taker->member->subscriber->lock);
	mq_taker_look_again(taker);
	return false;
}

/* Of step 3: take offsets that have nothing for the group. */
static void
take_rejected(MqTaker *taker, int64 from, int64 to)
{
	if (from >= to)
		return;
	mq_xact_add_topic(taker->member->topic);
	taker->range = mq_pulled_take(taker->member, &taker->view, from, to,
								  &(MqDelivery){.address.queue = taker->queue},
								  MQ_SKIPPED, false);
}

/* Of step 3: take the offsets before a message, and the message if it may go. */
static MqTaken
take_message(MqTaker *taker, int64 from, const MqMessage *message,
			 const MqDelivery *delivery, MqChange **change)
{
	MqSubscriber *subscriber = taker->member->subscriber;
	MqBookmark *bookmark = &subscriber->bookmarks[taker->queue];
	int64 offset = message->address.offset;
	MqTaken taken = admit(taker, message, delivery, change);

	if (taken != MQ_TAKEN)
	{
		take_rejected(taker, from, offset);
		return taken;
	}
	taker->range = mq_pulled_take(taker->member, &taker->view, from,
								  offset + 1, delivery, taker->outcome,
								  !*change &&
									  mq_flow_locks_key(&taker->flow,
														delivery->key_hash));
	taker->is_first = false;
	if (bookmark->claimed_by != 0 && bookmark->claimed_at == 0)
		bookmark->claimed_at = taker->flow.now;
	bookmark->durable.last_pull_at = taker->flow.now;
	subscriber->next_queue = taker->queue + 1 < subscriber->queues ?
								 taker->queue + 1 :
								 0;
	return MQ_TAKEN;
}

static const char *
copy_part(char **place, const char *part, size_t length)
{
	if (!part)
		return NULL;
	*place += length;
	return memcpy(*place - length, part, length);
}

/* One that outlasts the next read, and the message's expiry. */
static MqMessage *
copy_message(MemoryContext context, const MqMessage *message)
{
	const MqMessageHead *head = &message->head;
	MqMessage *copy = MemoryContextAlloc(context, sizeof(MqMessage) +
													  mq_content_bytes(head));
	char *place = (char *) (copy + 1);

	*copy = *message;
	copy->key = copy_part(&place, message->key, head->key_length);
	copy->tag = copy_part(&place, message->tag, head->tag_length);
	copy->extra_keys = copy_part(&place, message->extra_keys,
								 head->extra_keys_length);
	copy->headers = copy_part(&place, message->headers, head->headers_length);
	copy->body = copy_part(&place, message->body, head->body_length);
	copy->record_flags = NULL;
	mq_confirm_message(message);
	return copy;
}

/*
 * Step 2 for a batch, which begins with the message at the cursor.  Returns how
 * many it has copied, with the cursor just after the last.
 */
static int
read_batch(MqTaker *taker, MqMessage *message)
{
	MqTakenBatch *batch = &taker->batch;
	MqCursor *cursor = &taker->cursor;
	uint64 bytes = mq_content_bytes(&message->head);
	int count = 0;

	MemoryContextReset(batch->context);
	batch->count = batch->next = 0;
	do
	{
		batch->messages[count++] = copy_message(batch->context, message);
		cursor->offset++;
	} while (count < Min(taker->promised, MQ_MAX_TAKEN_BATCH) &&
			 mq_cursor_find(cursor, message) &&
			 mq_content_bytes(&message->head) <= MAX_BATCHED_BYTES &&
			 (bytes += mq_content_bytes(&message->head)) <= taker->bytes_left);
	cursor->offset = batch->messages[count - 1]->address.offset + 1;
	cursor->blocked = false;
	return count;
}

/* The rest of steps 2 and 3 for a batch.  With MQ_TAKEN, returns its first. */
static MqTaken
take_batch(MqTaker *taker, int64 from, MqMessage *message)
{
	MqTakenBatch *batch = &taker->batch;
	int count = read_batch(taker, message);
	MqSubscriber *subscriber = taker->member->subscriber;
	MqDelivery deliveries[MQ_MAX_TAKEN_BATCH];
	MqTaken taken;

	for (int i = 0; i < count; i++)
		deliveries[i] = delivery_of(batch->messages[i]);
	if (!lock_if_free(taker, from, taker->cursor.offset))
		return MQ_LOOK_AGAIN;
	for (int i = 0; i < count; i++)
		mq_key_lock_prefetch(mq_set_of(subscriber)->key_locks,
							 deliveries[i].key_hash);
	taken = may_take_batches(taker) ? MQ_TAKEN : MQ_LOOK_AGAIN;
	for (int i = 0; i < count && (taken == MQ_TAKEN || taken == MQ_PARKED);
		 i++)
	{
		MqMessage *copy = batch->messages[i];
		MqChange *change = NULL;

		mq_pulled_prepare_next();
		taken = take_message(taker, from, copy, &deliveries[i], &change);
		Assert(!change);
		if (taken == MQ_TAKEN)
			batch->messages[batch->count++] = copy;
		from = copy->address.offset + 1;
	}
	LWLockRelease(&subscriber->lock);
	if (taken != MQ_TAKEN && taken != MQ_PARKED)
		mq_taker_look_again(taker);
	if (!mq_taker_owes_rows(taker))
		return taken;
	mq_taker_next_owed(taker, message);
	return MQ_TAKEN;
}

/* Steps 2 and 3. */
static MqTaken
take_locked(MqTaker *taker, MqMessage *message, MqChange **change)
{
	MqCursor *cursor = &taker->cursor;
	int64 from = cursor->offset;
	MqDelivery delivery;
	MqTaken taken = read_next(taker, message, &delivery);

	if (taken != MQ_TAKEN && cursor->offset == from)
		return taken;
	if (taken == MQ_TAKEN && taker->takes_batches && taker->promised > 1 &&
		cursor->offset + 1 < cursor->end &&
		mq_content_bytes(&message->head) <= MAX_BATCHED_BYTES)
		return take_batch(taker, from, message);
	if (!lock_if_free(taker, from, cursor->offset + (taken == MQ_TAKEN)))
		return MQ_LOOK_AGAIN;
	if (taken == MQ_TAKEN)
		taken = take_message(taker, from, message, &delivery, change);
	else
		take_rejected(taker, from, cursor->offset);
	LWLockRelease(&taker->member->subscriber->lock);
	if (taken == MQ_TAKEN)
		cursor->offset++;
	else
		mq_taker_look_again(taker);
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
	} while (taken == MQ_LOOK_AGAIN || taken == MQ_PARKED);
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
							  MQ_SKIPPED, false);
	LWLockRelease(&subscriber->lock);
	return is_free;
}
