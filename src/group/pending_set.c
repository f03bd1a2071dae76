/*
 * pending_set.c
 *	  The indexes over a group's pending messages.
 *
 * Leased, retrying and dead messages are in three lanes, so that a search for
 * one kind never walks over the others.  Memory is taken when an entry is
 * added, so that releasing one, which happens after the commit, cannot fail.
 */
#include "postgres.h"

#include "access/transam.h"

#include "group/pending_set.h"

static int
compare_ids(const void *a, const void *b)
{
	const MqDelivery *left = &((const MqPending *) a)->delivery;
	const MqDelivery *right = &((const MqPending *) b)->delivery;
	int order = memcmp(&left->id, &right->id, UUID_LEN);

	return order != 0 ? order :
						mq_address_compare(&left->address, &right->address);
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
mq_set_before_in_key(const MqPendingSet *set, MqOrderKey key, int64 offset)
{
	MqPending probe = {
		.delivery = {.address = {.queue = key.queue, .offset = offset},
					 .key_hash = key.hash}};

	return if_has_key(mq_tree_previous(set->by_key, &by_key, &probe), key);
}

/* The entry itself may be dead. */
MqPending *
mq_set_next_in_key(const MqPendingSet *set, const MqPending *entry)
{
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
enter_key(MqPendingSet *set, MqPending *entry)
{
	if (entry->delivery.key_hash != 0)
		mq_tree_insert(&set->by_key, &by_key, entry);
}

static void
leave_key(MqPendingSet *set, MqPending *entry)
{
	mq_set_wake_key(set, entry);
	if (entry->delivery.key_hash != 0)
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
	if (entry->lane == MQ_DEAD)
	{
		set->arrivals++;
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
	if (state != MQ_DEAD)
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
	mq_tree_insert(&set->by_address, &by_address, entry);
	enter_key(set, entry);
	set->counts[MQ_NOT_PENDING]++;
	set->total++;
	set->arrivals++;
	return entry;
}

void
mq_set_hold(MqPendingSet *set, MqPending *entry, int32 holder)
{
	Assert(entry->holder == 0 && holder != 0);
	if (entry->counted_as == MQ_LEASED || entry->counted_as == MQ_RETRYING)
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

/* Let go of a held or new entry, as given.  MQ_NOT_PENDING frees it. */
void
mq_set_release(MqPendingSet *set, MqPending *entry, const MqDelivery *delivery)
{
	Assert(entry->holder != 0 || entry->counted_as == MQ_NOT_PENDING);
	Assert(mq_address_compare(&entry->delivery.address, &delivery->address) ==
		   0);
	Assert(entry->delivery.key_hash == delivery->key_hash);
	set->transient -= entry->is_transient;
	entry->is_transient = false;
	if (delivery->state == MQ_NOT_PENDING)
	{
		if (entry->lane != MQ_DEAD)
			leave_key(set, entry);
		mq_tree_remove(&set->by_id, &by_id, entry);
		mq_tree_remove(&set->by_address, &by_address, entry);
		set->counts[entry->counted_as]--;
		set->total--;
		mq_area_free(MQ_SHARE_PENDING, entry, sizeof(MqPending));
		return;
	}
	entry->delivery = *delivery;
	entry->holder = 0;
	entry->holder_xid = InvalidTransactionId;
	file_as(set, entry, mq_delivery_state(delivery, DT_NOBEGIN));
}

/* Move one lease that has run out to its new lane; false if there is none. */
bool
mq_set_end_lease(MqPendingSet *set, TimestampTz now)
{
	MqPending *entry = mq_set_first_due(set, MQ_LEASED);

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
mq_set_first_in_lane(const MqPendingSet *set, MqPendingState lane, int queue,
					 int64 offset)
{
	MqPending probe = {.delivery.address = {.queue = queue, .offset = offset},
					   .lane = lane};

	return if_in_lane(mq_tree_first_from(set->by_address, &by_address, &probe),
					  lane);
}

MqPending *
mq_set_next_in_lane(const MqPendingSet *set, const MqPending *entry)
{
	return if_in_lane(mq_tree_next(set->by_address, &by_address, entry),
					  entry->lane);
}

/* Of those that nobody holds, and that are not behind their keys. */
MqPending *
mq_set_first_due(const MqPendingSet *set, MqPendingState lane)
{
	MqPending probe = {.delivery.due_at = DT_NOBEGIN, .lane = lane};
	MqPending *entry = mq_tree_first_from(set->by_due, &by_due, &probe);

	return entry && !entry->is_behind ? if_in_lane(entry, lane) : NULL;
}

MqPending *
mq_set_first_behind(const MqPendingSet *set)
{
	MqPending probe = {.is_behind = true};

	return mq_tree_first_from(set->by_due, &by_due, &probe);
}
