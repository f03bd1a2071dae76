/*
 * rules.c
 *	  A group's leased, retrying and dead messages, and the rules for them.
 *
 * The set is an index of the topic's pending queue, loaded when the store
 * opens and kept current by those who commit.  It exists on a primary only.
 * The group is pinned, and each function takes its lock for itself.
 * hold.c says how a transaction changes a message.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/timestamp.h"

#include "group/offset_bits.h"
#include "group/owner.h"
#include "pending/keys.h"
#include "pending/rules.h"
#include "settings.h"

/*
 * A lease that was seen to run out has given its room to others.  It stays over,
 * even if the clock has been set back since.
 */
static bool
is_wanted(const MqPending *entry, const MqHolder *holder,
		  const MqDelivery *delivery, MqWanted wanted)
{
	bool is_over = !mq_is_own(entry, holder) && entry->counted_as != MQ_LEASED;
	MqPendingState state = mq_delivery_state(delivery,
											 is_over ? DT_NOEND :
													   GetCurrentTimestamp());

	if (wanted == MQ_ANY_LEASE)
		return delivery->state == MQ_LEASED ||
			   delivery->state == MQ_LEASED_LAST;
	if (wanted == MQ_RETRY)
		return state == MQ_RETRYING;
	return state == (wanted == MQ_DEAD_LETTER ? MQ_DEAD : MQ_LEASED);
}

/*
 * Where to look first among the entries with an id.  INSERT lets ids repeat, and
 * each call would otherwise walk over all that the holder has dealt with.
 */
static MqPending *
last_held_with_id(MqSubscriber *group, const MqHolder *holder,
				  const pg_uuid_t *id)
{
	const MqHold *last = holder->count > 0 ?
							 &holder->holds[holder->count - 1] :
							 NULL;

	return last && last->group == group &&
				   memcmp(&last->entry->delivery.id, id, UUID_LEN) == 0 ?
			   last->entry :
			   NULL;
}

/* A message that is in some state.  May wait, like an UPDATE. */
MqChange *
mq_pending_hold_id(MqSubscriber *group, MqHolder *holder, const pg_uuid_t *id,
				   MqWanted wanted, int64 attempt)
{
	TransactionId xid = mq_holder_xid(holder);
	TransactionId rival;
	MqChange *change = NULL;

	if (wanted == MQ_DEAD_LETTER)
		holder->reopened = holder->count;
	do
	{
		MqPending *resume;
		MqPending *entry;

		mq_holder_prepare(holder);
		rival = InvalidTransactionId;
		LWLockAcquire(&group->lock, LW_EXCLUSIVE);
		resume = last_held_with_id(group, holder, id);
		entry = resume ? resume :
						 mq_set_first_with_id(mq_set_of(group), id, NULL);
		while (entry)
		{
			MqDelivery view = mq_view_of(entry, holder).delivery;

			if (mq_is_anothers(entry, holder))
				rival = entry->holder_xid;
			else if (is_wanted(entry, holder, &view, wanted) &&
					 (attempt == MQ_ANY_ATTEMPT || attempt == view.attempt))
				change = mq_take_hold(group, holder, entry, xid);
			if (change || TransactionIdIsValid(rival))
				break;

			/* Go round once, to where we began. */
			entry = mq_set_next_with_id(mq_set_of(group), entry);
			if (!entry && resume)
				entry = mq_set_first_with_id(mq_set_of(group), id, NULL);
			if (entry == resume)
				break;
		}
	} while (mq_unlock_and_wait(group, rival));
	return change;
}

/* Needs the lock. */
static MqChange *
hold_for_pull(const MqFlow *flow, MqPending *entry)
{
	MqChange *change = mq_take_hold(flow->group, flow->holder, entry,
									InvalidTransactionId);

	mq_set_note_pull(mq_set_of(flow->group), entry);
	mq_flow_charge(flow, entry->delivery.key_hash, entry);
	change->delivery = mq_delivery_at(change->delivery, flow->now);
	return change;
}

/* The retry, or expired lease, that has been due for longest and may go. */
MqChange *
mq_pending_hold_due(const MqFlow *flow, bool *is_at_limit)
{
	MqChange *change = NULL;
	bool is_due;

	do
	{
		MqPending *entry;

		mq_holder_prepare(flow->holder);
		entry = mq_set_first_due(mq_group_lock_at(flow->group, flow->now),
								 MQ_RETRYING);
		is_due = entry && entry->delivery.due_at <= flow->now;
		*is_at_limit = is_due && mq_group_obstacle(flow) != MQ_NO_OBSTACLE;
		if (is_due && !*is_at_limit && mq_admit_retry(flow, entry))
			change = hold_for_pull(flow, entry);
		LWLockRelease(&flow->group->lock);
	} while (is_due && !change && !*is_at_limit);
	return change;
}

/*
 * The first message of a queue, after an address, that is leased, retrying or
 * in another's hands.  Needs the lock.
 */
static MqPending *
first_in_order(MqPendingSet *set, const MqHolder *holder, MqAddress after,
			   MqResume *resume, TimestampTz now)
{
	bool is_from_start = after.offset < 0;
	MqPending *entry;
	MqPendingWalk walk;

	if (resume->arrivals != set->arrivals)
		*resume = (MqResume){0, set->arrivals};
	after.offset = Max(after.offset, resume->offset - 1);
	walk = mq_set_walk(set, &after, true, false);
	while ((entry = mq_set_walk_next(set, &walk)) &&
		   entry->delivery.address.queue == after.queue)
	{
		MqDelivery view = mq_view_of(entry, holder).delivery;
		MqPendingState state = mq_delivery_state(&view, now);

		if (!mq_is_own(entry, holder) || state == MQ_LEASED ||
			state == MQ_RETRYING)
			return entry;
		if (is_from_start)
			resume->offset = view.address.offset;
	}
	return NULL;
}

/* When an ordered group's entry may go; DT_NOEND if time alone does not say. */
static TimestampTz
due_in_order(const MqFlow *flow, const MqPending *entry)
{
	if (entry->holder != 0 ||
		mq_key_obstacle(flow, mq_key_of(&entry->delivery),
						entry->delivery.address.offset) != MQ_NO_OBSTACLE)
		return DT_NOEND;
	return entry->delivery.due_at;
}

/*
 * In an ordered group's queue, the first pending message after *after, which
 * then names it.  If that may not go, the queue is blocked.
 */
MqChange *
mq_pending_hold_in_order(const MqFlow *flow, MqAddress *after,
						 MqResume *resume, bool *is_blocked)
{
	MqChange *change = NULL;
	MqPending *entry;

	mq_holder_prepare(flow->holder);
	entry = first_in_order(mq_group_lock_at(flow->group, flow->now),
						   flow->holder, *after, resume, flow->now);
	*is_blocked = entry && (due_in_order(flow, entry) > flow->now ||
							mq_group_obstacle(flow) != MQ_NO_OBSTACLE);
	if (entry && !*is_blocked)
	{
		*after = entry->delivery.address;
		change = hold_for_pull(flow, entry);
	}
	LWLockRelease(&flow->group->lock);
	return change;
}

/* The next entry of its queue in the state of a lease, or NULL.  Needs the lock. */
static MqPending *
next_out(MqPendingSet *set, const MqPending *entry)
{
	const MqAddress *address = &entry->delivery.address;
	MqPending *next = mq_set_first_in_state(set, MQ_LEASED, address->queue,
											address->offset + 1);

	return next && next->delivery.address.queue == address->queue ? next :
																	NULL;
}

/*
 * The next of those that has its key.  Retries of the key can lie in between,
 * as can leases of other keys, and either may be many.  So two walks take
 * turns, and the shorter decides.
 */
static MqPending *
next_out_in_key(MqPendingSet *set, MqPending *entry)
{
	MqPending *in_key = entry;
	MqPending *in_state = entry;

	while ((in_key = mq_set_next_in_key(set, in_key)) &&
		   in_key->indexed_as != MQ_LEASED)
	{
		in_state = next_out(set, in_state);
		if (!in_state ||
			in_state->delivery.key_hash == entry->delivery.key_hash)
			return in_state;
	}
	return in_key;
}

/*
 * Whether the holder has handed an entry back, and with it all that is behind.
 * A later pull may have passed a dead one.
 */
static bool
took_followers(const MqPending *entry, const MqChange *view,
			   const MqHolder *holder)
{
	return mq_is_own(entry, holder) && entry->hold > holder->doubted &&
		   (view->delivery.state == MQ_RETRYING ||
			(view->was_nacked && entry->hold > holder->pull_start));
}

/*
 * The next message that is out behind the one held last, in its queue or with
 * its key.  May wait.
 */
MqChange *
mq_pending_hold_follower(MqSubscriber *group, MqHolder *holder, bool by_key)
{
	MqPending *last = holder->holds[holder->count - 1].entry;
	TransactionId xid = mq_holder_xid(holder);
	TransactionId rival;
	MqChange *change = NULL;

	do
	{
		TimestampTz now = GetCurrentTimestamp();
		MqPendingSet *set;

		mq_holder_prepare(holder);
		rival = InvalidTransactionId;
		set = mq_group_lock_at(group, now);
		for (MqPending *entry = last;
			 (entry = by_key ? next_out_in_key(set, entry) :
							   next_out(set, entry));)
		{
			MqChange view = mq_view_of(entry, holder);

			if (mq_is_anothers(entry, holder))
				rival = entry->holder_xid;
			else if (took_followers(entry, &view, holder))
				break;
			else if (mq_delivery_state(&view.delivery, now) == MQ_LEASED ||
					 (by_key && view.was_pulled))
				change = mq_take_hold(group, holder, entry, xid);
			if (change || TransactionIdIsValid(rival))
				break;
		}
	} while (mq_unlock_and_wait(group, rival));
	return change;
}

/* A message that the holder has pulled: see mq_hold_pulled(). */
MqChange *
mq_pending_hold_message(MqSubscriber *group, MqHolder *holder,
						const MqDelivery *delivery,
						pg_atomic_uint64 *min_offset)
{
	MqChange *change;

	mq_holder_prepare(holder);
	holder->reopened = holder->count;
	LWLockAcquire(&group->lock, LW_EXCLUSIVE);
	change = mq_hold_pulled(group, holder, delivery, min_offset, false);
	LWLockRelease(&group->lock);
	return change;
}

/* Needs the lock. */
static void
hold_to_end(MqSubscriber *group, MqHolder *holder, MqPending *entry,
			TransactionId xid)
{
	MqChange *change = mq_take_hold(group, holder, entry, xid);

	*change = (MqChange){.delivery = change->delivery};
	change->delivery.state = MQ_NOT_PENDING;
}

static void
forget_in_state(MqSubscriber *group, MqHolder *holder, MqPendingState state,
				int queue, int64 offset)
{
	MqPending *entry = NULL;

	do
	{
		mq_holder_prepare(holder);
		LWLockAcquire(&group->lock, LW_EXCLUSIVE);
		entry = entry ? mq_set_next_in_state(mq_set_of(group), entry) :
						mq_set_first_in_state(mq_set_of(group), state, queue,
											  offset);
		while (entry && mq_is_anothers(entry, holder))
			entry = mq_set_next_in_state(mq_set_of(group), entry);
		if (entry && entry->delivery.address.queue != queue)
			entry = NULL;
		if (entry)
			hold_to_end(group, holder, entry, InvalidTransactionId);
		LWLockRelease(&group->lock);
	} while (entry);
}

/*
 * End each queue's messages from an offset on, or else all.  The caller is
 * alone with the group.  Time only moves an entry to a later state.
 */
void
mq_pending_forget(MqSubscriber *group, MqHolder *holder,
				  const int64 *from_offsets)
{
	for (int q = 0; q < group->queues && mq_pending_total(group) > 0; q++)
		for (int i = 0; i < MQ_INDEXED_STATES; i++)
			forget_in_state(group, holder, mq_indexed_states[i], q,
							from_offsets ? from_offsets[q] : 0);
}

/* The same for all messages of some groups, which may be very many. */
void
mq_pending_forget_all(List *groups, MqHolder *holder)
{
	int count = list_length(groups);

	for (int i = 0; i < count; i++)
	{
		if (i + 3 * MQ_PREFETCH_DISTANCE < count)
		{
			/* Without the lock, but a stale pointer only fetches in vain. */
			dsa_pointer first =
				mq_set_of(list_nth(groups, i + MQ_PREFETCH_DISTANCE))->by_id;

			mq_group_prefetch(list_nth(groups, i + 3 * MQ_PREFETCH_DISTANCE));
			mq_group_prefetch_set(
				list_nth(groups, i + 2 * MQ_PREFETCH_DISTANCE));
			if (first < mq_area_bytes)
				mq_prefetch_for_change(mq_area_base + first,
									   sizeof(MqPending));
		}
		mq_pending_forget(list_nth(groups, i), holder, NULL);
	}
}

/* The next of some offsets that the holder has not ended.  Needs the lock. */
static MqPending *
next_to_remove(MqPendingSet *set, const MqHolder *holder,
			   const MqAddress *after, int64 first, uint64 bits)
{
	MqPendingWalk walk = mq_set_walk(set, after, true, true);
	MqPending *entry;

	while ((entry = mq_set_walk_next(set, &walk)) &&
		   entry->delivery.address.queue == after->queue &&
		   entry->delivery.address.offset < first + MQ_WORD_OFFSETS)
		if ((bits & mq_offset_bit(entry->delivery.address.offset)) &&
			(!mq_is_own(entry, holder) ||
			 mq_view_of(entry, holder).delivery.state != MQ_NOT_PENDING))
			return entry;
	return NULL;
}

/*
 * End the messages at some offsets of a queue (see offset_bits.h), and return
 * how many there were.  Waits for whoever holds one, an open pull included.
 */
int
mq_pending_remove(MqSubscriber *group, MqHolder *holder, int queue,
				  int64 first, uint64 bits)
{
	MqAddress after = {.queue = queue, .offset = first - 1};
	TransactionId xid = GetCurrentTransactionId();
	int before = holder->count;

	for (;;)
	{
		VirtualTransactionId puller;
		MqPending *entry;

		mq_holder_prepare(holder);
		LWLockAcquire(&group->lock, LW_EXCLUSIVE);
		entry = next_to_remove(mq_set_of(group), holder, &after, first, bits);
		if (!entry)
			break;
		after.offset = entry->delivery.address.offset - 1;
		if (!mq_is_anothers(entry, holder))
		{
			hold_to_end(group, holder, entry, xid);
			LWLockRelease(&group->lock);
			continue;
		}
		puller = mq_transaction_of(entry->holder);
		if (!mq_unlock_and_wait(group, entry->holder_xid))
			mq_wait_for_transaction(puller);
	}
	LWLockRelease(&group->lock);
	return holder->count - before;
}

/* Call before anything that depends on the group's pending messages. */
void
mq_pending_require(const MqSubscriber *group)
{
	if (mq_set_of(group)->is_unloaded)
		ereport(
			ERROR,
			(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
			 errmsg(
				 "the pending messages of group \"%s\" do not fit in mqstore.shared_memory",
				 group->durable.group_name),
			 errdetail("They are kept in the store's files."),
			 errhint(
				 "Raise mqstore.shared_memory and restart the server, or drop the group with mq_unsubscribe().")));
}

/* Without the lock: whatever it misses is not yet committed. */
int64
mq_pending_total(const MqSubscriber *group)
{
	return *(const volatile int64 *) &mq_set_of(group)->total;
}

/* In the budget, for one more entry. */
bool
mq_pending_has_room(const MqSubscriber *group)
{
	return mq_area_has_room_for(&mq_set_of(group)->charge, MQ_SHARE_PENDING,
								mq_area_cost(sizeof(MqPending)));
}

/* Whether one more message would be refused. */
bool
mq_pending_is_full(const MqSubscriber *group)
{
	return mq_pending_total(group) - mq_set_of(group)->transient >=
			   mq_max_pending ||
		   !mq_pending_has_room(group);
}

/* What a holder, not NULL, has made of a message so far; or NULL. */
const MqChange *
mq_pending_own_change(MqSubscriber *group, const MqHolder *holder,
					  const MqDelivery *delivery)
{
	const MqPending *entry;

	if (holder->count == 0)
		return NULL;
	LWLockAcquire(&group->lock, LW_SHARED);
	entry = mq_find_own(mq_set_of(group), holder, delivery);
	LWLockRelease(&group->lock);
	return entry ? &holder->holds[entry->hold - 1].change : NULL;
}

/* When mq_pending_hold_due() may next find one; DT_NOEND for never. */
TimestampTz
mq_pending_next_due(MqSubscriber *group, TimestampTz now)
{
	MqPendingSet *set = mq_group_lock_at(group, now);
	const MqPending *lease = mq_set_first_due(set, MQ_LEASED);
	const MqPending *retry = mq_set_first_due(set, MQ_RETRYING);
	TimestampTz due = Min(lease ? lease->delivery.due_at : DT_NOEND,
						  retry ? retry->delivery.due_at : DT_NOEND);

	LWLockRelease(&group->lock);
	return due;
}

/*
 * The same for a queue of an ordered group: DT_NOEND if a transaction or a limit
 * blocks it, and DT_NOBEGIN if it has nothing pending.
 */
TimestampTz
mq_pending_next_due_in(const MqFlow *flow, int queue, MqResume *resume)
{
	TimestampTz due = DT_NOBEGIN;
	const MqPending *entry;

	if (mq_pending_total(flow->group) == 0)
		return due;
	entry = first_in_order(mq_group_lock_at(flow->group, flow->now),
						   flow->holder,
						   (MqAddress){.queue = queue, .offset = -1}, resume,
						   flow->now);
	if (entry)
		due = due_in_order(flow, entry);
	LWLockRelease(&flow->group->lock);
	return due;
}

/* For the views: whether an ordered queue has messages behind one that may not go. */
bool
mq_pending_holds_back(const MqFlow *flow, const MqView *view, int queue,
					  int64 queue_end)
{
	MqPendingSet *set = mq_group_lock_at(flow->group, flow->now);
	const MqPending *first = first_in_order(set, flow->holder,
											(MqAddress){.queue = queue,
														.offset = -1},
											&(MqResume){0}, flow->now);
	bool result = false;

	if (first && due_in_order(flow, first) > flow->now)
	{
		int64 after = first->delivery.address.offset + 1;
		const MqPending *retry = mq_set_first_in_state(set, MQ_RETRYING, queue,
													   after);
		int64 ignored;

		result = (retry && retry->delivery.address.queue == queue) ||
				 mq_bookmark_next_free(&flow->group->bookmarks[queue], view,
									   after, &ignored) < queue_end;
	}
	LWLockRelease(&flow->group->lock);
	return result;
}
