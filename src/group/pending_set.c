/*
 * pending_set.c
 *	  The indexes over a group's pending messages.
 *
 * Leased, retrying and dead messages are in three lanes, so that a search for
 * one kind never walks over the others.  Memory is taken when an entry is
 * added, so that releasing one, which happens after the commit, cannot fail.
 *
 * Most leases are acknowledged before anybody asks for them in order.  So a new
 * entry is young: it can be found by its id, and enters the other trees only
 * when one of them is searched, or it fails, or many newer ones have come.
 */
#include "postgres.h"

#include "access/transam.h"
#include "port/pg_bswap.h"

#include "group/pending_set.h"

/* Bounds what one search may have to put into the trees first. */
#define MAX_YOUNG 1024

static inline uint64
id_half(const pg_uuid_t *id, int half)
{
	uint64 bytes;

	memcpy(&bytes, id->data + half * sizeof(bytes), sizeof(bytes));
	return pg_ntoh64(bytes);
}

static int
compare_ids(const void *a, const void *b)
{
	const MqDelivery *left = &((const MqPending *) a)->delivery;
	const MqDelivery *right = &((const MqPending *) b)->delivery;

	for (int half = 0; half < 2; half++)
		if (id_half(&left->id, half) != id_half(&right->id, half))
			return id_half(&left->id, half) < id_half(&right->id, half) ? -1 :
																		  1;
	return mq_address_compare(&left->address, &right->address);
}

static int
compare_addresses(const void *a, const void *b)
{
	const MqPending *left = a;
	const MqPending *right = b;

	if (left->lane != right->lane)
		return left->lane - right->lane;
	return mq_address_compare(&left->delivery.address,
							  &right->delivery.address);
}

static int
compare_times(const void *a, const void *b)
{
	const MqPending *left = a;
	const MqPending *right = b;

	if (left->is_behind != right->is_behind)
		return left->is_behind - right->is_behind;
	if (left->lane == right->lane &&
		left->delivery.due_at != right->delivery.due_at)
		return MQ_COMPARE(left->delivery.due_at, right->delivery.due_at);
	return compare_addresses(a, b);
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

static const MqTreeOrder by_key = {offsetof(MqPending, by_key), compare_keys};
static const MqTreeOrder by_id = {offsetof(MqPending, by_id), compare_ids};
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
young_links(dsa_pointer pointer)
{
	return &((MqPending *) mq_area_address(pointer))->by_address;
}

static void
join_young(MqPendingSet *set, MqPending *entry)
{
	dsa_pointer older = set->newest_young;

	entry->by_address = (MqTreeLinks){older, InvalidDsaPointer};
	*(DsaPointerIsValid(older) ? &young_links(older)->right :
								 &set->oldest_young) = entry->block.self;
	set->newest_young = entry->block.self;
	entry->is_young = true;
	set->young++;
}

static void
leave_young(MqPendingSet *set, MqPending *entry)
{
	dsa_pointer older = entry->by_address.left;
	dsa_pointer newer = entry->by_address.right;

	Assert(entry->is_young && entry->lane == MQ_LEASED);
	*(DsaPointerIsValid(older) ? &young_links(older)->right :
								 &set->oldest_young) = newer;
	*(DsaPointerIsValid(newer) ? &young_links(newer)->left :
								 &set->newest_young) = older;
	entry->is_young = false;
	set->young--;
}

static void
mature(MqPendingSet *set, MqPending *entry)
{
	leave_young(set, entry);
	mq_tree_insert(&set->by_address, &by_address, entry);
	enter_key(set, entry);
	if (entry->holder == 0 && entry->counted_as == MQ_LEASED)
		mq_tree_insert(&set->by_due, &by_due, entry);
}

static void
mature_all(MqPendingSet *set)
{
	while (set->young > 0)
		mature(set, mq_area_address(set->oldest_young));
	set->young_due_at = DT_NOEND;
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

	mature_all(set);
	return if_has_key(mq_tree_previous(set->by_key, &by_key, &probe), key);
}

/* The entry itself may be dead. */
MqPending *
mq_set_next_in_key(MqPendingSet *set, const MqPending *entry)
{
	mature_all(set);
	return if_has_key(mq_tree_next(set->by_key, &by_key, entry),
					  mq_key_of(&entry->delivery));
}

/* Take a retry out of the due ones, or put it back.  Nobody holds it. */
void
mq_set_put_behind(MqPendingSet *set, MqPending *entry, bool is_behind)
{
	Assert(entry->holder == 0 && entry->lane == MQ_RETRYING);
	Assert(entry->is_behind != is_behind);
	mq_tree_remove(&set->by_due, &by_due, entry);
	entry->is_behind = is_behind;
	set->behind += is_behind ? 1 : -1;
	mq_tree_insert(&set->by_due, &by_due, entry);
}

/* What waits behind an entry may be free: the next pull will see. */
void
mq_set_wake_key(MqPendingSet *set, const MqPending *entry)
{
	MqPending *next;

	if (entry->delivery.key_hash == 0)
		return;
	if (set->behind > 0 && (next = mq_set_next_in_key(set, entry)) &&
		next->is_behind)
		mq_set_put_behind(set, next, false);
	if (!mq_parked_is_empty(&set->parked))
		mq_parked_set_ready(&set->parked, mq_key_of(&entry->delivery), true);
}

static void
leave_key(MqPendingSet *set, MqPending *entry)
{
	mq_set_wake_key(set, entry);
	if (entry->delivery.key_hash != 0 && !entry->is_young)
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
change_lane(MqPendingSet *set, MqPending *entry, MqPendingState lane)
{
	if (entry->lane == lane)
		return;
	Assert(!entry->is_young);
	if (entry->lane == MQ_DEAD)
	{
		set->arrivals++;
		set->redrives++;
		enter_key(set, entry);
	}
	else if (lane == MQ_DEAD)
		leave_key(set, entry);
	mq_tree_remove(&set->by_address, &by_address, entry);
	entry->lane = lane;
	mq_tree_insert(&set->by_address, &by_address, entry);
}

/* The entry is not in by_due, and goes there if it belongs. */
static void
file_as(MqPendingSet *set, MqPending *entry, MqPendingState state)
{
	count_as(set, entry, state);
	change_lane(set, entry, state);
	if (entry->is_young)
		set->young_due_at = Min(set->young_due_at, entry->delivery.due_at);
	else if (state != MQ_DEAD)
		mq_tree_insert(&set->by_due, &by_due, entry);
}

/* Add an entry that counts as not pending until it is released. */
MqPending *
mq_set_add(MqPendingSet *set, const MqDelivery *delivery, MqNeed need)
{
	MqPending *entry = mq_area_allocate(MQ_SHARE_PENDING, sizeof(MqPending),
										need);

	entry->delivery = *delivery;
	entry->delivery.state = entry->counted_as = MQ_NOT_PENDING;
	entry->lane = MQ_LEASED;
	mq_tree_insert(&set->by_id, &by_id, entry);
	if (set->young == MAX_YOUNG)
		mature(set, mq_area_address(set->oldest_young));
	join_young(set, entry);
	set->counts[MQ_NOT_PENDING]++;
	set->total++;
	set->arrivals++;
	return entry;
}

void
mq_set_hold(MqPendingSet *set, MqPending *entry, int32 holder)
{
	Assert(entry->holder == 0 && holder != 0);
	if (!entry->is_young &&
		(entry->counted_as == MQ_LEASED || entry->counted_as == MQ_RETRYING))
		mq_tree_remove(&set->by_due, &by_due, entry);
	set->behind -= entry->is_behind;
	entry->is_behind = false;
	entry->holder = holder;
}

/* Its holder is pulling it again. */
void
mq_set_note_pull(MqPendingSet *set, MqPending *entry)
{
	Assert(entry->holder != 0);
	change_lane(set, entry, MQ_LEASED);
}

/* Do a part of its release, as given, ahead of the rest.  It stays held. */
void
mq_set_note_commit(MqPendingSet *set, MqPending *entry,
				   const MqDelivery *delivery)
{
	Assert(entry->holder != 0);
	if (!entry->is_young && delivery->state != MQ_NOT_PENDING)
		change_lane(set, entry, mq_delivery_state(delivery, DT_NOBEGIN));
}

static void
remove_entry(MqPendingSet *set, MqPending *entry)
{
	if (entry->lane != MQ_DEAD)
		leave_key(set, entry);
	mq_tree_remove(&set->by_id, &by_id, entry);
	if (entry->is_young)
		leave_young(set, entry);
	else
		mq_tree_remove(&set->by_address, &by_address, entry);
	set->counts[entry->counted_as]--;
	set->total--;
	mq_area_free(MQ_SHARE_PENDING, entry, sizeof(MqPending));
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
	set->transient -= entry->is_transient;
	entry->is_transient = false;
	if (state == MQ_NOT_PENDING)
	{
		remove_entry(set, entry);
		return;
	}
	if (entry->is_young && state != MQ_LEASED)
		mature(set, entry);
	entry->delivery = *delivery;
	entry->holder = 0;
	entry->holder_xid = InvalidTransactionId;
	file_as(set, entry, state);
}

/* Leaves out the young. */
static MqPending *
first_due(const MqPendingSet *set, MqPendingState lane)
{
	MqPending probe;
	MqPending *entry;

	if (set->counts[lane] == 0 || !DsaPointerIsValid(set->by_due))
		return NULL;
	probe = (MqPending){.delivery.due_at = DT_NOBEGIN, .lane = lane};
	entry = mq_tree_first_from(set->by_due, &by_due, &probe);
	return entry && !entry->is_behind && entry->lane == lane ? entry : NULL;
}

/* Move one lease that has run out to its new lane; false if there is none. */
bool
mq_set_end_lease(MqPendingSet *set, TimestampTz now)
{
	MqPending *entry;

	if (set->young_due_at <= now)
		mature_all(set);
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
	if (!mq_parked_free(&set->parked, budget))
		return false;
	for (; *budget > 0; (*budget)--)
	{
		MqPending *entry = mq_tree_dismantle(&set->by_id, &by_id);

		if (!entry)
		{
			*set = (MqPendingSet){0};
			return true;
		}
		mq_area_free(MQ_SHARE_PENDING, entry, sizeof(MqPending));
	}
	return false;
}

static MqPending *
if_has_id(MqPending *entry, const pg_uuid_t *id)
{
	return entry && memcmp(&entry->delivery.id, id, UUID_LEN) == 0 ? entry :
																	 NULL;
}

/* INSERT lets ids repeat.  With an address, start no earlier than there. */
MqPending *
mq_set_first_with_id(const MqPendingSet *set, const pg_uuid_t *id,
					 const MqAddress *address)
{
	MqPending probe = {.delivery.id = *id};

	if (address)
		probe.delivery.address = *address;
	return if_has_id(mq_tree_first_from(set->by_id, &by_id, &probe), id);
}

MqPending *
mq_set_next_with_id(const MqPendingSet *set, const MqPending *entry)
{
	return if_has_id(mq_tree_next(set->by_id, &by_id, entry),
					 &entry->delivery.id);
}

static MqPending *
if_in_lane(MqPending *entry, MqPendingState lane)
{
	return entry && entry->lane == lane ? entry : NULL;
}

/* From an offset of a queue on.  The result may be in a later queue. */
MqPending *
mq_set_first_in_lane(MqPendingSet *set, MqPendingState lane, int queue,
					 int64 offset)
{
	MqPending probe = {.delivery.address = {.queue = queue, .offset = offset},
					   .lane = lane};

	mature_all(set);
	return if_in_lane(mq_tree_first_from(set->by_address, &by_address, &probe),
					  lane);
}

MqPending *
mq_set_next_in_lane(MqPendingSet *set, const MqPending *entry)
{
	mature_all(set);
	return if_in_lane(mq_tree_next(set->by_address, &by_address, entry),
					  entry->lane);
}

/* Of those that nobody holds, and that are not behind their keys. */
MqPending *
mq_set_first_due(MqPendingSet *set, MqPendingState lane)
{
	if (lane == MQ_LEASED)
		mature_all(set);
	return first_due(set, lane);
}

MqPending *
mq_set_first_behind(const MqPendingSet *set)
{
	MqPending probe = {.is_behind = true};

	return mq_tree_first_from(set->by_due, &by_due, &probe);
}
