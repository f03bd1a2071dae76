/*
 * list.c
 *	  Counting and listing a group's pending messages, and what the worker does
 *	  with those that it has listed.
 *
 * The group is pinned, and each function takes its lock for itself.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "array.h"
#include "pending/list.h"
#include "pending/rules.h"

/* In an ordered group, only the first of each queue is waiting for a pull. */
static TimestampTz
oldest_due_at(MqSubscriber *group, const MqHolder *holder, bool ordered,
			  TimestampTz now)
{
	MqFlow flow = {.group = group,
				   .holder = unconstify(MqHolder *, holder),
				   .now = now};
	TimestampTz oldest = ordered ? DT_NOEND : mq_pending_next_due(group, now);

	for (int q = 0; ordered && q < group->queues; q++)
	{
		TimestampTz due = mq_pending_next_due_in(&flow, q, &(MqResume){0});

		if (due != DT_NOBEGIN)
			oldest = Min(oldest, due);
	}
	return oldest <= now ? oldest : DT_NOEND;
}

MqPendingCounts
mq_pending_count(MqSubscriber *group, const MqHolder *holder, bool ordered,
				 TimestampTz now)
{
	MqPendingCounts result;

	memcpy(result.counts, mq_group_lock_at(group, now)->counts,
		   sizeof(result.counts));
	LWLockRelease(&group->lock);

	/* Nobody else changes an entry that we hold. */
	for (int i = 0; holder && i < holder->count; i++)
	{
		const MqHold *hold = &holder->holds[i];
		MqDelivery view;

		if (hold->group != group || hold->replaced)
			continue;
		view = mq_view_of(hold->entry, holder).delivery;
		result.counts[hold->entry->counted_as]--;
		result.counts[mq_delivery_state(&view, now)]++;
	}
	result.oldest_due_at = oldest_due_at(group, holder, ordered, now);
	return result;
}

static MqPendingInfo
describe(const MqPending *entry, const MqHolder *holder)
{
	MqChange view = mq_view_of(entry, holder);

	return (MqPendingInfo){.delivery = view.delivery,
						   .place = entry->place,
						   .holder = entry->holder,
						   .is_own = mq_is_own(entry, holder),
						   .note = view.note,
						   .is_logging = entry->holder != 0 &&
										 entry->is_logging,
						   .is_expected = mq_is_expected(entry)};
}

/* Needs the lock, and releases it. */
static int
copy_entries(MqSubscriber *group, const MqHolder *holder, MqPendingWalk walk,
			 MqAddress *after, MqPendingInfo *infos, int max)
{
	const MqPending *entry;
	int count = 0;

	while (count < max && (entry = mq_set_walk_next(mq_set_of(group), &walk)))
	{
		infos[count++] = describe(entry, holder);
		*after = entry->delivery.address;
	}
	LWLockRelease(&group->lock);
	return count;
}

/*
 * Copy up to so many entries after *after, which then names the last.  Some
 * may be MQ_NOT_PENDING: new to a transaction, or ended by the holder.  With
 * only_dead, others may be left out.
 */
int
mq_pending_list(MqSubscriber *group, const MqHolder *holder, bool only_dead,
				MqAddress *after, MqPendingInfo *infos, int max)
{
	MqPendingSet *set = mq_set_of(group);
	MqPendingWalk walk;

	/* Ending the leases that have run out can take long, and the worker need not. */
	if (only_dead)
		(void) mq_group_lock_at(group, GetCurrentTimestamp());
	else
		LWLockAcquire(&group->lock, LW_EXCLUSIVE);
	walk = mq_set_walk(set, after, !only_dead || (holder && holder->count > 0),
					   true);
	return copy_entries(group, holder, walk, after, infos, max);
}

/* The same without those that have been filed as dead. */
int
mq_pending_list_live(MqSubscriber *group, const MqHolder *holder,
					 MqAddress *after, MqPendingInfo *infos, int max)
{
	LWLockAcquire(&group->lock, LW_EXCLUSIVE);
	return copy_entries(group, holder,
						mq_set_walk(mq_set_of(group), after, true, false),
						after, infos, max);
}

/* Likewise the entry at an address, if there is one. */
bool
mq_pending_at(MqSubscriber *group, const MqHolder *holder,
			  const MqAddress *address, MqPendingInfo *info)
{
	MqAddress before = {.queue = address->queue,
						.offset = address->offset - 1};

	return mq_pending_list(group, holder, false, &before, info, 1) == 1 &&
		   mq_address_compare(&info->delivery.address, address) == 0;
}

static MqDelivery *
add_view(MqDelivery *all, size_t *count, const MqPending *entry,
		 const MqHolder *holder)
{
	all = mq_grow_array(CurrentMemoryContext, all, *count, sizeof(MqDelivery));
	all[(*count)++] = mq_view_of(entry, holder).delivery;
	return all;
}

/*
 * In no order: so many leases and retries that are due first, and all those that
 * are not kept by time.  Lowers *horizon to when the first of the rest is due.
 */
MqDelivery *
mq_pending_earliest(MqSubscriber *group, const MqHolder *holder,
					TimestampTz now, size_t wanted, size_t *count,
					TimestampTz *horizon)
{
	static const MqPendingState states[] = {MQ_LEASED, MQ_RETRYING};
	MqPendingSet *set = mq_group_lock_at(group, now);
	MqDelivery *all = NULL;
	const MqPending *entry;

	*count = 0;
	for (size_t i = 0; i < lengthof(states); i++)
	{
		entry = mq_set_first_due(set, states[i]);
		for (size_t taken = 0; entry && taken < wanted;
			 taken++, entry = mq_set_next_due(set, entry))
			all = add_view(all, count, entry, holder);
		if (entry)
			*horizon = Min(*horizon, entry->delivery.due_at);
	}
	for (entry = mq_set_first_behind(set); entry;
		 entry = mq_set_next_due(set, entry))
		all = add_view(all, count, entry, holder);
	for (entry = NULL; (entry = mq_set_next_held(set, entry));)
		all = add_view(all, count, entry, holder);
	LWLockRelease(&group->lock);
	return all;
}

typedef struct IdSearch
{
	const MqHolder *holder;
	const pg_uuid_t *id;
	List *matches;
} IdSearch;

static void
match_id(const MqSubscriber *group, void *argument)
{
	IdSearch *search = argument;

	if (!group->exists)
		return;
	mq_pending_require(group);
	for (const MqPending *entry =
			 mq_set_first_with_id(mq_set_of(group), search->id, NULL);
		 entry; entry = mq_set_next_with_id(mq_set_of(group), entry))
	{
		MqPendingMatch *match = palloc0(sizeof(MqPendingMatch));

		match->group = group->durable.group;
		match->info = describe(entry, search->holder);
		if (mq_is_anothers(entry, search->holder))
			match->rival = entry->holder_xid;
		search->matches = lappend(search->matches, match);
	}
}

/*
 * An MqPendingMatch for each entry with an id, in all of a topic's groups.  As
 * in mq_pending_list(), some may be MQ_NOT_PENDING.
 */
List *
mq_pending_with_id(MqSubscribers *all, const MqHolder *holder,
				   const pg_uuid_t *id)
{
	IdSearch search = {holder, id, NIL};

	mq_subscribers_visit_active(all, match_id, &search);
	return search.matches;
}

/* Needs the lock. */
static MqPending *
find_again(const MqPendingSet *set, const MqPendingInfo *info)
{
	const MqAddress *address = &info->delivery.address;
	MqPending *entry = mq_set_first_with_id(set, &info->delivery.id, address);

	return entry &&
				   mq_address_compare(&entry->delivery.address, address) == 0 ?
			   entry :
			   NULL;
}

/* Learn where a listed message and its record are now; false if it is gone. */
bool
mq_pending_refresh(MqSubscriber *group, MqPendingInfo *info)
{
	const MqPending *entry;

	LWLockAcquire(&group->lock, LW_SHARED);
	entry = find_again(mq_set_of(group), info);
	if (entry)
	{
		info->delivery.address = entry->delivery.address;
		info->place = entry->place;
	}
	LWLockRelease(&group->lock);
	return entry != NULL;
}

/* Likewise, if its record is the same and no commit is about to replace that. */
static MqPending *
find_unchanged(const MqPendingSet *set, const MqPendingInfo *seen)
{
	MqPending *entry = find_again(set, seen);

	return entry && !(entry->holder != 0 && entry->is_logging) &&
				   entry->place.size == seen->place.size &&
				   entry->place.offset == seen->place.offset ?
			   entry :
			   NULL;
}

/*
 * Have the mover say where a listed message and its record now are, unless it
 * has changed: then the result is false.  The mover runs under the lock, so
 * that no transaction comes in between, and must not wait.  One that holds the
 * message learns of it when it commits.
 */
bool
mq_pending_move(MqSubscriber *group, const MqPendingInfo *seen,
				MqPendingMover mover, void *argument)
{
	MqPendingInfo moved = *seen;
	MqPending *entry;

	LWLockAcquire(&group->lock, LW_EXCLUSIVE);
	entry = find_unchanged(mq_set_of(group), seen);
	if (entry && mover(&moved, argument))
	{
		entry->delivery.address.position = moved.delivery.address.position;
		entry->place = moved.place;
	}
	LWLockRelease(&group->lock);
	return entry != NULL;
}

static void
add_if_pending(const MqSubscriber *group, void *argument)
{
	MqGroupIds *found = argument;

	if ((!group->exists && group->durable.version != 0) ||
		(mq_set_of(group)->total == 0 && !mq_set_of(group)->is_unloaded))
		return;
	found->ids = mq_grow_array(CurrentMemoryContext, found->ids, found->count,
							   sizeof(uint64));
	found->ids[found->count++] = group->durable.group;
}

/* In order.  They include those that an open transaction is creating. */
MqGroupIds
mq_pending_groups(MqSubscribers *all)
{
	MqGroupIds found = {0};

	mq_groups_visit(all, add_if_pending, &found);
	return found;
}

/* Forget a listed message that cannot be read, unless it has changed or is held. */
void
mq_pending_abandon(MqSubscriber *group, const MqPendingInfo *seen)
{
	MqDelivery gone = seen->delivery;
	MqPending *entry;

	gone.state = MQ_NOT_PENDING;
	LWLockAcquire(&group->lock, LW_EXCLUSIVE);
	entry = find_unchanged(mq_set_of(group), seen);
	if (entry && entry->holder == 0)
	{
		mq_set_hold(mq_set_of(group), entry, -1);
		mq_set_release(mq_set_of(group), entry, &gone);
	}
	LWLockRelease(&group->lock);
}

/* Add what a record says, before the store opens. */
void
mq_pending_load(MqSubscriber *group, const MqPendingInfo *info)
{
	MqPending *entry;

	LWLockAcquire(&group->lock, LW_EXCLUSIVE);
	entry = mq_set_add(mq_set_of(group), &info->delivery, MQ_IS_LOGGED);
	entry->place = info->place;
	mq_set_release(mq_set_of(group), entry, &info->delivery);
	LWLockRelease(&group->lock);
}

/* Undo that: to load them again, or because they do not fit. */
void
mq_pending_unload(MqSubscriber *group, bool for_good)
{
	int budget = PG_INT32_MAX;

	LWLockAcquire(&group->lock, LW_EXCLUSIVE);
	(void) mq_set_free(mq_set_of(group), &budget);
	mq_set_of(group)->is_unloaded = for_good;
	LWLockRelease(&group->lock);
}
