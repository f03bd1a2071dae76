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

	if (left->lane == right->lane &&
		left->delivery.due_at != right->delivery.due_at)
		return MQ_COMPARE(left->delivery.due_at, right->delivery.due_at);
	return compare_addresses(a, b);
}

static const MqTreeOrder by_id = {offsetof(MqPending, by_id), compare_ids};
static const MqTreeOrder by_address = {offsetof(MqPending, by_address),
									   compare_addresses};
static const MqTreeOrder by_due = {offsetof(MqPending, by_due), compare_times};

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
		set->arrivals++;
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
	if (delivery->state == MQ_NOT_PENDING)
	{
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

/* Of those that nobody holds. */
MqPending *
mq_set_first_due(const MqPendingSet *set, MqPendingState lane)
{
	MqPending probe = {.delivery.due_at = DT_NOBEGIN, .lane = lane};

	return if_in_lane(mq_tree_first_from(set->by_due, &by_due, &probe), lane);
}
