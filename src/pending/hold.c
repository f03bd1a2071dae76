/*
 * hold.c
 *	  How a transaction takes hold of pending messages, and lets go.
 *
 * To change a message, a transaction holds its entry as it would a row:
 *
 * 1. It takes a hold, and keeps the change to itself.  Others see the entry as
 *	  committed, and leave it alone.
 * 2. Whoever wants the same message by its id waits for the holder's xid, and
 *	  looks again.  A pull has no xid to wait for until it announces its
 *	  commit: that lease is nobody else's so far.
 * 3. After the commit it publishes the change; after a rollback it lets go.
 *	  Neither can fail, and both come before the xid's lock is released.
 *
 * A crash leaves nothing of this: the pending queue is the truth.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/timestamp.h"

#include "array.h"
#include "pending/hold.h"
#include "settings.h"

/* Fewer entries than this stay in the cache, in whatever order. */
#define MIN_SORTED_HOLDS 2048

typedef struct CreditKey
{
	const MqSubscriber *group;
	uint64 hash; /* 0 for the whole group */
} CreditKey;

typedef struct Credit
{
	CreditKey key;
	int count;
} Credit;

/* Take the lock, with every lease and every key's timer that has run out ended. */
MqPendingSet *
mq_group_lock_at(MqSubscriber *group, TimestampTz now)
{
	LWLockAcquire(&group->lock, LW_EXCLUSIVE);
	for (int step = 1; mq_set_end_lease(mq_set_of(group), now) ||
					   mq_set_end_timer(mq_set_of(group));
		 step++)
	{
		if (step % MQ_STEPS_PER_LOCK != 0)
			continue;
		LWLockRelease(&group->lock);
		CHECK_FOR_INTERRUPTS();
		LWLockAcquire(&group->lock, LW_EXCLUSIVE);
	}
	return mq_set_of(group);
}

bool
mq_is_own(const MqPending *entry, const MqHolder *holder)
{
	return holder && entry->holder != 0 && entry->holder == holder->process;
}

bool
mq_is_anothers(const MqPending *entry, const MqHolder *holder)
{
	return entry->holder != 0 && !mq_is_own(entry, holder);
}

/* An entry as a holder sees it. */
MqChange
mq_view_of(const MqPending *entry, const MqHolder *holder)
{
	MqChange view;

	if (!mq_is_own(entry, holder))
		return (MqChange){.delivery = entry->delivery};
	view = holder->holds[entry->hold - 1].change;
	view.delivery.address.position = entry->delivery.address.position;
	if (view.from_commit_us != 0)
		view.delivery.due_at = GetCurrentTimestamp() + view.from_commit_us;
	return view;
}

/* Comes before the lock: after this, there is room for a hold. */
void
mq_holder_prepare(MqHolder *holder)
{
	CHECK_FOR_INTERRUPTS();
	holder->holds = mq_grow_array(holder->context, holder->holds,
								  holder->count, sizeof(MqHold));
}

/* What others can wait for.  Comes before the lock. */
TransactionId
mq_holder_xid(MqHolder *holder)
{
	holder->took_xid |= !TransactionIdIsValid(GetTopTransactionIdIfAny());
	return GetCurrentTransactionId();
}

MqChange *
mq_take_hold(MqSubscriber *group, MqHolder *holder, MqPending *entry,
			 TransactionId xid)
{
	MqHold *hold = &holder->holds[holder->count];

	Assert(LWLockHeldByMeInMode(&group->lock, LW_EXCLUSIVE));
	Assert(!mq_is_anothers(entry, holder));
	*hold = (MqHold){.group = group,
					 .entry = entry,
					 .replaces = entry->holder != 0 ? entry->hold : 0,
					 .old_xid = entry->holder_xid,
					 .change = mq_view_of(entry, holder),
					 .old_place = entry->place};
	if (hold->replaces == 0)
	{
		mq_set_hold(mq_set_of(group), entry, holder->process);
		entry->is_logging = false;
	}
	else
	{
		holder->holds[hold->replaces - 1].replaced = true;
		hold->first_at = holder->holds[hold->replaces - 1].first_at;
		mq_set_of(group)->arrivals++;
	}
	entry->hold = ++holder->count;
	mq_set_wake_key(mq_set_of(group), entry);
	if (!TransactionIdIsValid(entry->holder_xid))
		entry->holder_xid = xid;
	return &hold->change;
}

/* Release the lock, and wait for a rival if there is one. */
bool
mq_unlock_and_wait(MqSubscriber *group, TransactionId rival)
{
	LWLockRelease(&group->lock);
	if (TransactionIdIsValid(rival))
		XactLockTableWait(rival, NULL, NULL, XLTW_None);
	return TransactionIdIsValid(rival);
}

/* The holder's own entry for a message, or NULL.  Needs the lock. */
MqPending *
mq_find_own(const MqPendingSet *set, const MqHolder *holder,
			const MqDelivery *delivery)
{
	MqPending *entry = mq_set_first_with_id(set, &delivery->id,
											&delivery->address);

	for (; entry && mq_address_compare(&entry->delivery.address,
									   &delivery->address) == 0;
		 entry = mq_set_next_with_id(set, entry))
		if (mq_is_own(entry, holder))
			return entry;
	return NULL;
}

/*
 * Hold a message that the holder has pulled, whether or not it was pending.
 * NULL if it was not, and has expired: the worker raises min_offset before it
 * looks for pending messages to keep, so under the lock one sees the other.
 */
MqChange *
mq_hold_pulled(MqSubscriber *group, MqHolder *holder,
			   const MqDelivery *delivery, pg_atomic_uint64 *min_offset,
			   bool is_transient)
{
	MqPendingSet *set = mq_set_of(group);
	MqPending *entry = mq_find_own(set, holder, delivery);
	bool is_new = !entry || entry->is_transient;
	MqChange *change;

	if (is_new && !is_transient &&
		set->total - set->transient >= mq_max_pending)
		ereport(
			ERROR,
			(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
			 errmsg(
				 "a group cannot have more than %d leased, retrying and dead messages",
				 mq_max_pending),
			 errhint(
				 "Acknowledge leases with mq_ack(), remove dead letters with mq_discard(), or raise mqstore.max_pending.")));
	if (!entry &&
		delivery->address.offset < (int64) pg_atomic_read_u64(min_offset))
		return NULL;
	if (!entry)
		entry = mq_set_add(set, delivery, MQ_MAY_REFUSE);
	if (is_new)
	{
		set->transient += is_transient - entry->is_transient;
		entry->is_transient = is_transient;
	}
	change = mq_take_hold(group, holder, entry, InvalidTransactionId);
	mq_set_note_pull(set, entry);
	*change = (MqChange){.delivery = *delivery};
	change->delivery.address = entry->delivery.address;
	change->delivery.key_hash = entry->delivery.key_hash;
	return change;
}

/*
 * Whether an earlier message of a key is leased, retrying or in another's open
 * pull, or has failed during ours.  One that the holder has rightly pulled
 * vouches for all before it, unless its hold is in doubt.  So does one that it
 * has leased as its key's first and acked, or a loop of those would be quadratic.
 */
MqKeyState
mq_before_in_key(MqPendingSet *set, const MqHolder *holder, MqOrderKey key,
				 int64 offset, TimestampTz now)
{
	const MqPending *entry;

	for (; key.hash != 0 && (entry = mq_set_before_in_key(set, key, offset));
		 offset = entry->delivery.address.offset)
	{
		MqChange view = mq_view_of(entry, holder);
		MqPendingState state = mq_delivery_state(&view.delivery, now);

		if (!mq_is_own(entry, holder))
			return MQ_ONE_IS_OUT;
		if (view.was_pulled && entry->hold > holder->doubted &&
			(state == MQ_NOT_PENDING || entry->hold > holder->pull_start))
			return state == MQ_NOT_PENDING ? MQ_NONE_IS_OUT : MQ_IN_THIS_PULL;
		if (state == MQ_LEASED || state == MQ_RETRYING ||
			(view.was_nacked && entry->hold > holder->pull_start))
			return MQ_ONE_IS_OUT;
		if (state == MQ_NOT_PENDING &&
			holder->holds[entry->hold - 1].first_at >
				Max(holder->doubted, holder->reopened))
			break;
	}
	return MQ_NONE_IS_OUT;
}

static int *
credit_for(MqHolder *holder, const MqSubscriber *group, uint64 hash)
{
	bool found;
	Credit *credit = hash_search(holder->credits, &(CreditKey){group, hash},
								 HASH_ENTER, &found);

	if (!found)
		credit->count = 0;
	return &credit->count;
}

/* Add a hold to the credits, or with a sign of -1 take it out, which cannot fail. */
static void
count_credit(MqHolder *holder, const MqHold *hold, int sign)
{
	const MqHold *old = hold->replaces ? &holder->holds[hold->replaces - 1] :
										 &(MqHold){0};
	int *of_group = credit_for(holder, hold->group, 0);

	if (hold->frees_key != old->frees_key)
		*credit_for(holder, hold->group, hold->entry->delivery.key_hash) +=
			sign * (hold->frees_key - old->frees_key);
	*of_group += sign * (hold->frees_group - old->frees_group);
}

/*
 * How many of the messages that count against a limit, of a key or for 0 of the
 * group, the holder has acked or handed back.  For others they count until the
 * commit.  But it may use their room at once, since whatever undoes them undoes
 * its later pulls too.
 */
int
mq_holder_credit(MqHolder *holder, const MqSubscriber *group, uint64 hash)
{
	HASHCTL control = {.keysize = sizeof(CreditKey),
					   .entrysize = sizeof(Credit),
					   .hcxt = holder->context};

	if (holder->count == 0)
		return 0;
	if (!holder->credits)
		holder->credits = hash_create("mqstore credits", 8, &control,
									  HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	for (; holder->credited < holder->count; holder->credited++)
	{
		MqHold *hold = &holder->holds[holder->credited];
		const MqDelivery *delivery = &hold->change.delivery;
		bool ends = !hold->change.was_pulled && delivery->state != MQ_LEASED &&
					delivery->state != MQ_LEASED_LAST;

		hold->frees_group = ends && hold->entry->indexed_as == MQ_LEASED;
		hold->frees_key = ends && hold->entry->is_counted;
		count_credit(holder, hold, 1);
	}
	return *credit_for(holder, group, hash);
}

static int
compare_holds(const void *a, const void *b)
{
	const MqSortedHold *left = a;
	const MqSortedHold *right = b;

	if (left->topic != right->topic)
		return MQ_COMPARE(left->topic, right->topic);
	if (left->group != right->group)
		return MQ_COMPARE(left->group, right->group);
	return mq_address_compare(&left->address, &right->address);
}

/*
 * For a loop that changes the entries of all holds, and has come to an index.
 * GCC takes a function that only prefetches for pure, and would drop its calls.
 */
static pg_attribute_always_inline void
prefetch_holds(const MqHolder *holder, int index)
{
	const MqHold *next;

	if (index + 2 * MQ_PREFETCH_DISTANCE >= holder->count)
		return;
	next = &holder->holds[index + MQ_PREFETCH_DISTANCE];
	mq_prefetch_for_change(next->entry, sizeof(MqPending));
	if (next->group == holder->holds[index].group)
		return;
	mq_group_prefetch_set(next->group);
	mq_group_prefetch(next[MQ_PREFETCH_DISTANCE].group);
}

/* Before the commit, and after the last hold. */
void
mq_holder_sort(MqHolder *holder)
{
	MqSortedHold *sorted;

	if (holder->count < MIN_SORTED_HOLDS)
		return;
	sorted = MemoryContextAllocHuge(holder->context,
									holder->count * sizeof(MqSortedHold));
	for (int i = 0; i < holder->count; i++)
	{
		const MqHold *hold = &holder->holds[i];

		if (i + MQ_PREFETCH_DISTANCE < holder->count)
			mq_group_prefetch(hold[MQ_PREFETCH_DISTANCE].group);
		sorted[i] = (MqSortedHold){hold, hold->group->topic,
								   hold->group->durable.group,
								   hold->change.delivery.address};
	}
	qsort(sorted, holder->count, sizeof(MqSortedHold), compare_holds);
	holder->sorted = sorted;
}

/* Lock the group of a hold, and return the end of those to deal with under it. */
static int
lock_run(const MqHolder *holder, int first)
{
	MqSubscriber *group = holder->holds[first].group;
	int end = first + 1;

	while (end < holder->count && end - first < MQ_STEPS_PER_LOCK &&
		   holder->holds[end].group == group)
		end++;
	LWLockAcquire(&group->lock, LW_EXCLUSIVE);
	return end;
}

/*
 * Before the holder logs its changes.  The worker may have relocated a held
 * message or its record, and from here on must not.  And others can learn of a
 * lease from the commit, before it is published, so they get an xid to wait for.
 */
void
mq_pending_announce(const MqHolder *holder, uint64 xid)
{
	for (int i = 0; i < holder->count;)
	{
		MqSubscriber *group = holder->holds[i].group;

		mq_subscriber_will_change(group, xid);
		for (int end = lock_run(holder, i); i < end; i++)
		{
			MqHold *hold = &holder->holds[i];

			prefetch_holds(holder, i);
			hold->entry->is_logging = true;
			hold->old_place = hold->entry->place;
			hold->change.delivery.address.position =
				hold->entry->delivery.address.position;
			if (mq_hold_needs_record(hold))
				hold->entry->holder_xid = (TransactionId) xid;
		}
		LWLockRelease(&group->lock);
	}
}

/* In any other order, each would miss the cache all the way down its tree. */
static void
reindex_in_order(const MqHolder *holder)
{
	for (int i = 0; i < holder->count; i++)
	{
		const MqHold *hold = mq_sorted_hold(holder, i);

		if (i + 2 * MQ_PREFETCH_DISTANCE < holder->count)
		{
			mq_prefetch_for_change(
				mq_sorted_hold(holder, i + 2 * MQ_PREFETCH_DISTANCE),
				sizeof(MqHold));
			mq_prefetch_for_change(
				mq_sorted_hold(holder, i + MQ_PREFETCH_DISTANCE)->entry,
				sizeof(MqPending));
		}
		if (!mq_hold_needs_record(hold))
			continue;
		LWLockAcquire(&hold->group->lock, LW_EXCLUSIVE);
		mq_set_note_commit(mq_set_of(hold->group), hold->entry,
						   &hold->change.delivery);
		LWLockRelease(&hold->group->lock);
	}
}

/* After the commit. */
void
mq_pending_publish(MqHolder *holder)
{
	if (holder->sorted)
		reindex_in_order(holder);
	for (int i = 0; i < holder->count;)
	{
		MqSubscriber *group = holder->holds[i].group;

		for (int end = lock_run(holder, i); i < end; i++)
		{
			const MqHold *hold = &holder->holds[i];

			prefetch_holds(holder, i);
			if (hold->replaced)
				continue;
			Assert(mq_is_own(hold->entry, holder) &&
				   hold->entry->hold == i + 1);
			hold->entry->place = hold->new_place;
			mq_set_release(mq_set_of(group), hold->entry,
						   &hold->change.delivery);
		}
		LWLockRelease(&group->lock);
	}
	holder->count = holder->credited = 0;
}

/* Undo all holds but the first so many. */
void
mq_pending_roll_back(MqHolder *holder, int count)
{
	holder->doubted = Min(holder->doubted, count);
	holder->reopened = Min(holder->reopened, count);
	while (holder->credited > count)
		count_credit(holder, &holder->holds[--holder->credited], -1);
	for (; holder->count > count; holder->count--)
	{
		const MqHold *hold = &holder->holds[holder->count - 1];
		MqPending *entry = hold->entry;

		LWLockAcquire(&hold->group->lock, LW_EXCLUSIVE);
		Assert(mq_is_own(entry, holder) && entry->hold == holder->count);
		mq_set_of(hold->group)->arrivals++;
		entry->hold = hold->replaces;
		entry->holder_xid = hold->old_xid;
		if (hold->replaces != 0)
			holder->holds[hold->replaces - 1].replaced = false;
		else
			mq_set_release(mq_set_of(hold->group), entry, &entry->delivery);
		LWLockRelease(&hold->group->lock);
	}
}
