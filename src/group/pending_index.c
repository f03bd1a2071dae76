/*
 * pending_index.c
 *	  The indexes over a group's pending messages.
 *
 * Leased, retrying and dead messages are indexed by their state first, so that a
 * search for one kind never walks over the others.  Memory is taken when an
 * entry is added, so that releasing one, after the commit, cannot fail.
 *
 * Most leases are acknowledged before anybody asks for them in order.  So a new
 * entry is unsorted: it can be found by its id, and enters the other trees only
 * when one of them is searched, or it fails, or many newer ones have come.
 */
#include "postgres.h"

#include "access/transam.h"

#include "clock.h"
#include "group/pending_index.h"

/* Bounds what one search may have to put into the trees first. */
#define MAX_UNSORTED 1024

const MqPendingState mq_indexed_states[MQ_INDEXED_STATES] = {MQ_LEASED,
															 MQ_RETRYING,
															 MQ_DEAD};

static int
compare_addresses(const void *a, const void *b)
{
	const MqPending *left = a;
	const MqPending *right = b;

	if (left->indexed_as != right->indexed_as)
		return left->indexed_as - right->indexed_as;
	return mq_address_compare(&left->delivery.address,
							  &right->delivery.address);
}

static int
compare_keys(const void *a, const void *b)
{
	const MqDelivery *left = &((const MqPending *) a)->delivery;
	const MqDelivery *right = &((const MqPending *) b)->delivery;

	if (left->key_hash != right->key_hash)
		return MQ_COMPARE(left->key_hash, right->key_hash);
	return mq_address_compare(&left->address, &right->address);
}

/* Those that are behind their keys come last, and by key. */
static int
compare_times(const void *a, const void *b)
{
	const MqPending *left = a;
	const MqPending *right = b;

	if (left->is_behind != right->is_behind)
		return left->is_behind - right->is_behind;
	if (left->is_behind)
		return compare_keys(a, b);
	if (left->indexed_as == right->indexed_as &&
		left->delivery.due_at != right->delivery.due_at)
		return MQ_COMPARE(left->delivery.due_at, right->delivery.due_at);
	return compare_addresses(a, b);
}

static const MqTreeOrder by_key = {offsetof(MqPending, by_key), compare_keys};
static const MqTreeOrder by_address = {offsetof(MqPending, by_address),
									   compare_addresses};
static const MqTreeOrder by_due = {offsetof(MqPending, by_due), compare_times};

static void
enter_key(MqPendingSet *set, MqPending *entry)
{
	if (entry->delivery.key_hash != 0)
		mq_tree_insert(&set->by_key, &by_key, entry);
}

static MqTreeLinks *
unsorted_links(dsa_pointer pointer)
{
	return &((MqPending *) mq_area_address(pointer))->by_address;
}

static void
join_unsorted(MqPendingSet *set, MqPending *entry)
{
	dsa_pointer older = set->newest_unsorted;

	entry->by_address = (MqTreeLinks){older, InvalidDsaPointer};
	*(DsaPointerIsValid(older) ? &unsorted_links(older)->right :
								 &set->oldest_unsorted) = entry->block.self;
	set->newest_unsorted = entry->block.self;
	entry->is_unsorted = true;
	set->unsorted++;
}

static void
leave_unsorted(MqPendingSet *set, MqPending *entry)
{
	dsa_pointer older = entry->by_address.left;
	dsa_pointer newer = entry->by_address.right;

	Assert(entry->is_unsorted && entry->indexed_as == MQ_LEASED);
	*(DsaPointerIsValid(older) ? &unsorted_links(older)->right :
								 &set->oldest_unsorted) = newer;
	*(DsaPointerIsValid(newer) ? &unsorted_links(newer)->left :
								 &set->newest_unsorted) = older;
	entry->is_unsorted = false;
	set->unsorted--;
}

static void
sort_entry(MqPendingSet *set, MqPending *entry)
{
	leave_unsorted(set, entry);
	mq_tree_insert(&set->by_address, &by_address, entry);
	enter_key(set, entry);
	if (entry->holder == 0 && entry->counted_as == MQ_LEASED)
		mq_tree_insert(&set->by_due, &by_due, entry);
}

static void
sort_all(MqPendingSet *set)
{
	while (set->unsorted > 0)
		sort_entry(set, mq_area_address(set->oldest_unsorted));
	set->unsorted_due_at = DT_NOEND;
}

static MqPending *
if_has_key(MqPending *entry, MqOrderKey key)
{
	return entry && entry->delivery.key_hash == key.hash &&
				   entry->delivery.address.queue == key.queue ?
			   entry :
			   NULL;
}

/* The last entry of a key before an offset, or NULL. */
MqPending *
mq_set_before_in_key(MqPendingSet *set, MqOrderKey key, int64 offset)
{
	MqPending probe = {
		.delivery = {.address = {.queue = key.queue, .offset = offset},
					 .key_hash = key.hash}};

	sort_all(set);
	return if_has_key(mq_tree_previous(set->by_key, &by_key, &probe), key);
}

/* The entry itself may be dead. */
MqPending *
mq_set_next_in_key(MqPendingSet *set, const MqPending *entry)
{
	sort_all(set);
	return if_has_key(mq_tree_next(set->by_key, &by_key, entry),
					  mq_key_of(&entry->delivery));
}

/* Take a retry out of the due ones, or put it back.  Nobody holds it. */
void
mq_set_put_behind(MqPendingSet *set, MqPending *entry, bool is_behind)
{
	Assert(entry->holder == 0 && entry->indexed_as == MQ_RETRYING);
	Assert(entry->is_behind != is_behind);
	mq_tree_remove(&set->by_due, &by_due, entry);
	entry->is_behind = is_behind;
	set->behind += is_behind ? 1 : -1;
	mq_tree_insert(&set->by_due, &by_due, entry);
}

/* In each queue, the first retry and the first parked message of a key. */
static void
wake_hash(MqPendingSet *set, uint64 hash)
{
	MqPending probe = {.delivery.key_hash = hash, .is_behind = true};
	MqPending *retry;

	while (set->behind > 0 &&
		   (retry = mq_tree_first_from(set->by_due, &by_due, &probe)) &&
		   retry->delivery.key_hash == hash)
	{
		probe.delivery.address.queue = retry->delivery.address.queue + 1;
		mq_set_put_behind(set, retry, false);
	}
	if (!mq_parked_is_empty(&set->parked))
		mq_parked_wake(&set->parked, hash);
}

/*
 * What waits for an entry's key may be free: the next pull will see.  Each
 * message that it takes wakes the key again, for the one after.
 */
void
mq_set_wake_key(MqPendingSet *set, const MqPending *entry)
{
	if (entry->delivery.key_hash != 0)
		wake_hash(set, entry->delivery.key_hash);
}

/* A message's pull has ended, under share_queues.  Cannot fail. */
void
mq_set_unlock_key(MqPendingSet *set, uint64 hash)
{
	if (mq_key_unlock(&set->key_locks, &set->keys.charge, hash))
		wake_hash(set, hash);
}

/* What waits for the keys that a process has locked need not wait for itself. */
void
mq_set_wake_keys_of(MqPendingSet *set, int32 owner)
{
	for (MqKeyLock *lock = NULL;
		 (lock = mq_key_lock_after(set->key_locks, lock));)
		if (lock->is_wanted && lock->owner == owner)
			wake_hash(set, lock->hash);
}

/* Run one key's timer that is due; false if there is none. */
bool
mq_set_end_timer(MqPendingSet *set)
{
	MqKeyUse *use = DsaPointerIsValid(set->keys.by_timer) ?
						mq_key_use_next_timer(&set->keys) :
						NULL;
	int64 now = use ? mq_nanoseconds() : 0;

	if (!use || use->timer_at > now)
		return false;
	wake_hash(set, use->hash);
	mq_key_use_set_timer(&set->keys, use,
						 use->debt.paid_at > now ? use->debt.paid_at : 0);
	mq_key_use_free_if_idle(&set->keys, use);
	return true;
}

/* An entry's pull has ended, and perhaps it is not out any more either. */
static void
give_key_room(MqPendingSet *set, MqPending *entry, bool is_out)
{
	MqKeyUse *use;

	if (entry->is_in_pull)
		mq_set_unlock_key(set, entry->delivery.key_hash);
	entry->is_in_pull = false;
	if (!entry->is_counted || is_out)
		return;
	use = mq_key_use(&set->keys, entry->delivery.key_hash);
	use->out--;
	entry->is_counted = false;
	mq_key_use_free_if_idle(&set->keys, use);
	mq_set_wake_key(set, entry);
}

static void
leave_key(MqPendingSet *set, MqPending *entry)
{
	mq_set_wake_key(set, entry);
	if (entry->delivery.key_hash != 0 && !entry->is_unsorted)
		mq_tree_remove(&set->by_key, &by_key, entry);
}

static void
count_as(MqPendingSet *set, MqPending *entry, MqPendingState state)
{
	set->counts[entry->counted_as]--;
	set->counts[state]++;
	entry->counted_as = state;
}

/* The entry is not in by_due. */
static void
reindex(MqPendingSet *set, MqPending *entry, MqPendingState state)
{
	if (entry->indexed_as == state)
		return;
	Assert(!entry->is_unsorted);
	if (entry->indexed_as == MQ_DEAD)
	{
		set->arrivals++;
		set->redrives++;
		enter_key(set, entry);
	}
	else if (state == MQ_DEAD)
	{
		/* No plain count, which could repeat after the set has been emptied. */
		set->deaths = hash_combine64(set->deaths,
									 entry->delivery.address.position);
		leave_key(set, entry);
	}
	set->out += (state == MQ_LEASED) - (entry->indexed_as == MQ_LEASED);
	mq_tree_remove(&set->by_address, &by_address, entry);
	entry->indexed_as = state;
	mq_tree_insert(&set->by_address, &by_address, entry);
}

/* The entry is not in by_due, and goes there if it belongs. */
static void
file_as(MqPendingSet *set, MqPending *entry, MqPendingState state)
{
	give_key_room(set, entry, state == MQ_LEASED);
	count_as(set, entry, state);
	reindex(set, entry, state);
	if (entry->is_unsorted)
		set->unsorted_due_at = Min(set->unsorted_due_at,
								   entry->delivery.due_at);
	else if (state != MQ_DEAD)
		mq_tree_insert(&set->by_due, &by_due, entry);
}

/* Add an entry that counts as not pending until it is released. */
MqPending *
mq_set_add(MqPendingSet *set, const MqDelivery *delivery, MqNeed need)
{
	MqPending *entry = mq_area_allocate_for(&set->charge, MQ_SHARE_PENDING,
											sizeof(MqPending), need);

	entry->delivery = *delivery;
	entry->delivery.state = entry->counted_as = MQ_NOT_PENDING;
	entry->indexed_as = MQ_LEASED;
	mq_id_index_add(set, entry);
	if (set->unsorted == MAX_UNSORTED)
		sort_entry(set, mq_area_address(set->oldest_unsorted));
	join_unsorted(set, entry);
	set->counts[MQ_NOT_PENDING]++;
	set->total++;
	set->out++;
	set->arrivals++;
	return entry;
}

static MqTreeLinks *
held_links(dsa_pointer pointer)
{
	return &((MqPending *) mq_area_address(pointer))->by_due;
}

static void
join_held(MqPendingSet *set, MqPending *entry)
{
	entry->by_due = (MqTreeLinks){InvalidDsaPointer, set->held};
	if (DsaPointerIsValid(set->held))
		held_links(set->held)->left = entry->block.self;
	set->held = entry->block.self;
}

static void
leave_held(MqPendingSet *set, MqPending *entry)
{
	MqTreeLinks links = entry->by_due;

	*(DsaPointerIsValid(links.left) ? &held_links(links.left)->right :
									  &set->held) = links.right;
	if (DsaPointerIsValid(links.right))
		held_links(links.right)->left = links.left;
}

/* After NULL, the first. */
MqPending *
mq_set_next_held(const MqPendingSet *set, const MqPending *entry)
{
	dsa_pointer next = entry ? entry->by_due.right : set->held;

	return DsaPointerIsValid(next) ? mq_area_address(next) : NULL;
}

void
mq_set_hold(MqPendingSet *set, MqPending *entry, int32 holder)
{
	Assert(entry->holder == 0 && holder != 0);
	if (!entry->is_unsorted &&
		(entry->counted_as == MQ_LEASED || entry->counted_as == MQ_RETRYING))
		mq_tree_remove(&set->by_due, &by_due, entry);
	set->behind -= entry->is_behind;
	entry->is_behind = false;
	entry->holder = holder;
	join_held(set, entry);
}

/* Its holder is pulling it again. */
void
mq_set_note_pull(MqPendingSet *set, MqPending *entry)
{
	Assert(entry->holder != 0);
	reindex(set, entry, MQ_LEASED);
}

/* Do a part of its release, as given, ahead of the rest.  It stays held. */
void
mq_set_note_commit(MqPendingSet *set, MqPending *entry,
				   const MqDelivery *delivery)
{
	Assert(entry->holder != 0);
	if (!entry->is_unsorted && delivery->state != MQ_NOT_PENDING)
		reindex(set, entry, mq_delivery_state(delivery, DT_NOBEGIN));
}

static void
remove_entry(MqPendingSet *set, MqPending *entry)
{
	give_key_room(set, entry, false);
	if (entry->indexed_as != MQ_DEAD)
		leave_key(set, entry);
	mq_id_index_remove(set, entry);
	if (entry->is_unsorted)
		leave_unsorted(set, entry);
	else
		mq_tree_remove(&set->by_address, &by_address, entry);
	set->counts[entry->counted_as]--;
	set->total--;
	set->out -= entry->indexed_as == MQ_LEASED;
	mq_area_free_for(&set->charge, MQ_SHARE_PENDING, entry, sizeof(MqPending));
}

/* Let go of a held or new entry, as given.  MQ_NOT_PENDING frees it. */
void
mq_set_release(MqPendingSet *set, MqPending *entry, const MqDelivery *delivery)
{
	MqPendingState state = mq_delivery_state(delivery, DT_NOBEGIN);

	Assert(entry->holder != 0 || entry->counted_as == MQ_NOT_PENDING);
	Assert(mq_address_compare(&entry->delivery.address, &delivery->address) ==
		   0);
	Assert(entry->delivery.key_hash == delivery->key_hash);
	if (entry->holder != 0)
		leave_held(set, entry);
	set->transient -= entry->is_transient;
	entry->is_transient = false;
	if (state == MQ_NOT_PENDING)
	{
		remove_entry(set, entry);
		return;
	}
	if (entry->is_unsorted && state != MQ_LEASED)
		sort_entry(set, entry);
	entry->delivery = *delivery;
	entry->holder = 0;
	entry->holder_xid = InvalidTransactionId;
	file_as(set, entry, state);
}

/* Leaves out the unsorted. */
static MqPending *
first_due(const MqPendingSet *set, MqPendingState state)
{
	MqPending probe;
	MqPending *entry;

	if (set->counts[state] == 0 || !DsaPointerIsValid(set->by_due))
		return NULL;
	probe = (MqPending){.delivery.due_at = DT_NOBEGIN, .indexed_as = state};
	entry = mq_tree_first_from(set->by_due, &by_due, &probe);
	return entry && !entry->is_behind && entry->indexed_as == state ? entry :
																	  NULL;
}

/* Move one lease that has run out to its new state; false if there is none. */
bool
mq_set_end_lease(MqPendingSet *set, TimestampTz now)
{
	MqPending *entry;

	if (set->unsorted_due_at <= now)
		sort_all(set);
	entry = first_due(set, MQ_LEASED);
	if (!entry || entry->delivery.due_at > now)
		return false;
	mq_tree_remove(&set->by_due, &by_due, entry);
	file_as(set, entry, mq_delivery_state(&entry->delivery, now));
	return true;
}

/* Free up to *budget entries.  Until it returns true, the set is unusable. */
bool
mq_set_free(MqPendingSet *set, int *budget)
{
	Assert(!DsaPointerIsValid(set->key_locks));
	if (!mq_parked_free(&set->parked, budget) ||
		!mq_key_uses_free(&set->keys, budget))
		return false;
	if (!mq_id_index_free(set, budget))
		return false;
	*set = (MqPendingSet){.charge = set->charge,
						  .keys.charge = set->keys.charge};
	return true;
}

static MqPending *
if_in_state(MqPending *entry, MqPendingState state)
{
	return entry && entry->indexed_as == state ? entry : NULL;
}

/* From an offset of a queue on.  The result may be in a later queue. */
MqPending *
mq_set_first_in_state(MqPendingSet *set, MqPendingState state, int queue,
					  int64 offset)
{
	MqPending probe = {.delivery.address = {.queue = queue, .offset = offset},
					   .indexed_as = state};

	sort_all(set);
	return if_in_state(mq_tree_first_from(set->by_address, &by_address,
										  &probe),
					   state);
}

MqPending *
mq_set_next_in_state(MqPendingSet *set, const MqPending *entry)
{
	sort_all(set);
	return if_in_state(mq_tree_next(set->by_address, &by_address, entry),
					   entry->indexed_as);
}

/* The last dead letter before an offset of a queue, or in an earlier queue. */
MqPending *
mq_set_dead_before(const MqPendingSet *set, int queue, int64 offset)
{
	MqPending probe = {.delivery.address = {.queue = queue, .offset = offset},
					   .indexed_as = MQ_DEAD};

	return if_in_state(mq_tree_previous(set->by_address, &by_address, &probe),
					   MQ_DEAD);
}

/* Of those that nobody holds, and that are not behind their keys. */
MqPending *
mq_set_first_due(MqPendingSet *set, MqPendingState state)
{
	if (state == MQ_LEASED)
		sort_all(set);
	return first_due(set, state);
}

MqPending *
mq_set_first_behind(const MqPendingSet *set)
{
	MqPending probe = {.is_behind = true};

	return mq_tree_first_from(set->by_due, &by_due, &probe);
}

/* What follows a result of either of the last two, and is of the same kind. */
MqPending *
mq_set_next_due(const MqPendingSet *set, const MqPending *entry)
{
	MqPending *next = mq_tree_next(set->by_due, &by_due, entry);

	return next && next->is_behind == entry->is_behind ?
			   if_in_state(next, entry->indexed_as) :
			   NULL;
}

/* Several states at once, in the order of addresses. */
MqPendingWalk
mq_set_walk(MqPendingSet *set, const MqAddress *after, bool with_live,
			bool with_dead)
{
	MqPendingWalk walk = {0};

	for (int i = 0; i < MQ_INDEXED_STATES; i++)
		if (mq_indexed_states[i] == MQ_DEAD ? with_dead : with_live)
			walk.next[i] = mq_set_first_in_state(set, mq_indexed_states[i],
												 after->queue,
												 after->offset + 1);
	return walk;
}

MqPending *
mq_set_walk_next(MqPendingSet *set, MqPendingWalk *walk)
{
	MqPending **first = NULL;
	MqPending *entry;

	for (int i = 0; i < MQ_INDEXED_STATES; i++)
		if (walk->next[i] &&
			(!first || mq_address_compare(&walk->next[i]->delivery.address,
										  &(*first)->delivery.address) < 0))
			first = &walk->next[i];
	if (!first)
		return NULL;
	entry = *first;
	*first = mq_set_next_in_state(set, entry);
	return entry;
}
