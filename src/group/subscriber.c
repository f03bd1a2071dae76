/*
 * subscriber.c
 *	  A topic's subscribers: its groups, and the consumers of broadcast groups.
 *
 * A backend enters a subscriber, and so draws on the budget, before it logs an
 * operation on it.  If none commits, the last to unpin it frees it again.  Any
 * other is freed by the writer alone, which therefore needs no pin.
 */
#include "postgres.h"

#include "nodes/pg_list.h"

#include "group/subscriber.h"

#define FREED_PER_SWEEP 10000

/* A few idle ones stay among the active, to spare busy groups the coming back. */
#define MAX_IDLE 16

MqPendingSet mq_no_pending;

static int
compare_subscribers(const void *a, const void *b)
{
	const MqSubscriberImage *left = &((const MqSubscriber *) a)->durable;
	const MqSubscriberImage *right = &((const MqSubscriber *) b)->durable;

	if (left->group != right->group)
		return MQ_COMPARE(left->group, right->group);
	return strncmp(left->consumer, right->consumer, NAMEDATALEN);
}

static const MqTreeOrder by_name = {offsetof(MqSubscriber, links),
									compare_subscribers};
static const MqTreeOrder active_by_name = {offsetof(MqSubscriber,
													active_links),
										   compare_subscribers};

void
mq_subscribers_init(MqSubscribers *all, uint32 topic, int queues, int tranche)
{
	LWLockInitialize(&all->lock, tranche);
	LWLockInitialize(&all->expiry_lock, tranche);
	all->tree = all->active = InvalidDsaPointer;
	all->topic = topic;
	all->queues = queues;
	all->account = 0;
	all->owner = InvalidOid;
	all->has_handlers = all->has_unlogged = false;
	all->logged_at = 0;
	pg_atomic_init_u32(&all->has_new_totals, 0);
	pg_atomic_init_u32(&all->is_notified, 0);
	SpinLockInit(&all->sweep_mutex);
	all->to_sweep = InvalidDsaPointer;
}

size_t
mq_subscriber_size(int queues, bool is_consumer)
{
	return offsetof(MqSubscriber, bookmarks) + queues * sizeof(MqBookmark) +
		   (is_consumer ? 0 : sizeof(MqPendingSet));
}

static MqShare
share_of(const char *consumer)
{
	return consumer[0] ? MQ_SHARE_CONSUMERS : MQ_SHARE_TOPICS;
}

/* A NULL consumer sorts after all of the group's. */
static void
make_probe(MqSubscriber *probe, uint64 group, const char *consumer)
{
	probe->block.self = InvalidDsaPointer;
	probe->durable.group = group;
	if (consumer)
		strlcpy(probe->durable.consumer, consumer, NAMEDATALEN);
	else
		memset(probe->durable.consumer, 0xFF, NAMEDATALEN);
}

static MqSubscriber *
find(MqSubscribers *all, uint64 group, const char *consumer)
{
	MqSubscriber probe;
	MqSubscriber *found;

	Assert(LWLockHeldByMe(&all->lock));
	make_probe(&probe, group, consumer);
	found = mq_tree_first_from(all->tree, &by_name, &probe);
	return found && compare_subscribers(found, &probe) == 0 ? found : NULL;
}

/* Make the memory for one: only an operation, or an image, makes it exist. */
MqSubscriber *
mq_subscriber_add(MqSubscribers *all, uint64 group, const char *consumer,
				  MqNeed need)
{
	MqCharge charge = {all->account, 0};
	MqSubscriber *subscriber =
		mq_area_allocate_for(&charge, share_of(consumer),
							 mq_subscriber_size(all->queues,
												consumer[0] != '\0'),
							 need);

	Assert(LWLockHeldByMeInMode(&all->lock, LW_EXCLUSIVE));
	subscriber->charge = charge;
	subscriber->is_consumer = consumer[0] != '\0';
	subscriber->topic = all->topic;
	subscriber->queues = all->queues;
	if (!subscriber->is_consumer)
		mq_set_of(subscriber)->charge.account =
			mq_set_of(subscriber)->keys.charge.account = charge.account;
	pg_atomic_init_u32(&subscriber->pins, 0);
	pg_atomic_init_u64(&subscriber->last_changer, 0);
	LWLockInitialize(&subscriber->lock, all->lock.tranche);
	subscriber->durable.group = group;
	strlcpy(subscriber->durable.consumer, consumer, NAMEDATALEN);
	mq_tree_insert(&all->tree, &by_name, subscriber);
	return subscriber;
}

static void
move_charges(void *item, void *argument)
{
	MqSubscriber *subscriber = item;
	const MqSubscribers *all = argument;

	LWLockAcquire(&subscriber->lock, LW_EXCLUSIVE);
	mq_charge_move(&subscriber->charge, all->account);
	if (!subscriber->is_consumer)
	{
		mq_charge_move(&mq_set_of(subscriber)->charge, all->account);
		mq_charge_move(&mq_set_of(subscriber)->keys.charge, all->account);
	}
	LWLockRelease(&subscriber->lock);
}

/* Put their topic's charge on an owner's account, and theirs with it. */
void
mq_subscribers_assign(MqSubscribers *all, MqCharge *charge, Oid database,
					  Oid owner)
{
	LWLockAcquire(&all->lock, LW_EXCLUSIVE);
	mq_charge_assign(charge, database, owner);
	all->account = charge->account;
	all->owner = owner;
	mq_tree_visit(all->tree, &by_name, NULL, NULL, move_charges, all);
	LWLockRelease(&all->lock);
}

/* Free up to *budget blocks of it; true once all are gone. */
static bool
free_contents(MqSubscriber *subscriber, int *budget)
{
	for (int q = 0; q < subscriber->queues; q++)
		if (!mq_bookmark_free(&subscriber->bookmarks[q], budget))
			return false;
	return subscriber->is_consumer ||
		   mq_set_free(mq_set_of(subscriber), budget);
}

static void
release_memory(MqSubscriber *subscriber)
{
	int budget = PG_INT32_MAX;

	Assert(mq_set_of(subscriber)->total == 0);
	Assert(!DsaPointerIsValid(subscriber->open_seeks));
	(void) free_contents(subscriber, &budget);
	mq_area_free_for(&subscriber->charge,
					 share_of(subscriber->durable.consumer), subscriber,
					 mq_subscriber_size(subscriber->queues,
										subscriber->is_consumer));
}

static void
set_active(MqSubscribers *all, MqSubscriber *subscriber, bool is_active)
{
	Assert(LWLockHeldByMeInMode(&all->lock, LW_EXCLUSIVE));
	if (is_active && !subscriber->is_active)
		mq_tree_insert(&all->active, &active_by_name, subscriber);
	else if (!is_active && subscriber->is_active)
		mq_tree_remove(&all->active, &active_by_name, subscriber);
	subscriber->is_active = is_active;
}

static void
remove_subscriber(MqSubscribers *all, MqSubscriber *subscriber)
{
	set_active(all, subscriber, false);
	mq_tree_remove(&all->tree, &by_name, subscriber);
	release_memory(subscriber);
}

/* For one that is pinned; or for the writer, once it has loaded its messages. */
void
mq_subscriber_activate(MqSubscribers *all, MqSubscriber *subscriber)
{
	LWLockAcquire(&all->lock, LW_EXCLUSIVE);
	set_active(all, subscriber, true);
	LWLockRelease(&all->lock);
}

/* Find or add one.  Returns with the lock of them all, in either mode. */
static MqSubscriber *
lock_and_enter(MqSubscribers *all, uint64 group, const char *consumer,
			   MqNeed need)
{
	MqSubscriber *subscriber;

	LWLockAcquire(&all->lock, LW_SHARED);
	subscriber = find(all, group, consumer);
	if (subscriber)
		return subscriber;
	LWLockRelease(&all->lock);
	LWLockAcquire(&all->lock, LW_EXCLUSIVE);
	subscriber = find(all, group, consumer);
	return subscriber ? subscriber :
						mq_subscriber_add(all, group, consumer, need);
}

/*
 * On a primary.  NULL if there is none and it may not enter.  Only a caller that
 * may enter may go on to take ranges, or to add pending messages.
 */
MqSubscriber *
mq_subscriber_pin(MqSubscribers *all, uint64 group, const char *consumer,
				  bool may_enter)
{
	MqSubscriber *subscriber;
	bool was_idle;

	if (may_enter)
		subscriber = lock_and_enter(all, group, consumer, MQ_MAY_REFUSE);
	else
	{
		LWLockAcquire(&all->lock, LW_SHARED);
		subscriber = find(all, group, consumer);
	}
	if (subscriber)
		pg_atomic_fetch_add_u32(&subscriber->pins, 1);
	was_idle = may_enter && !subscriber->is_active;
	LWLockRelease(&all->lock);
	if (was_idle)
		mq_subscriber_activate(all, subscriber);
	return subscriber;
}

/*
 * The caller has a pin or the lock of them all.  One without a version is not for
 * the writer to free, and must stay out of its list.
 */
static void
ask_for_sweep(MqSubscribers *all, MqSubscriber *subscriber)
{
	if (subscriber->durable.version == 0)
		return;
	SpinLockAcquire(&all->sweep_mutex);
	if (!subscriber->is_to_sweep)
	{
		subscriber->is_to_sweep = true;
		subscriber->next_to_sweep = all->to_sweep;
		all->to_sweep = subscriber->block.self;
	}
	SpinLockRelease(&all->sweep_mutex);
}

/* At the end of a transaction.  The writer ends the keys' timers if no pull does. */
void
mq_subscriber_has_pulled(MqSubscribers *all, MqSubscriber *subscriber)
{
	if (DsaPointerIsValid(mq_set_of(subscriber)->keys.by_timer))
		ask_for_sweep(all, subscriber);
}

/* Cannot fail. */
void
mq_subscriber_unpin(MqSubscribers *all, MqSubscriber *subscriber)
{
	/* A version never goes back to 0, so no lock is needed to see that. */
	if (subscriber->durable.version != 0)
	{
		pg_atomic_fetch_sub_u32(&subscriber->pins, 1);
		return;
	}
	LWLockAcquire(&all->lock, LW_EXCLUSIVE);
	if (pg_atomic_sub_fetch_u32(&subscriber->pins, 1) == 0 &&
		subscriber->durable.version == 0 && mq_set_of(subscriber)->total == 0)
		remove_subscriber(all, subscriber);
	LWLockRelease(&all->lock);
}

/* One subscriber of a group or, for a NULL consumer, all of them. */
static void
walk_group(MqSubscribers *all, uint64 group, const char *consumer,
		   MqTreeVisitor visitor, void *argument)
{
	MqSubscriber from;
	MqSubscriber to;

	make_probe(&from, group, consumer ? consumer : "");
	make_probe(&to, group, consumer);
	LWLockAcquire(&all->lock, LW_SHARED);
	mq_tree_visit(all->tree, &by_name, &from, &to, visitor, argument);
	LWLockRelease(&all->lock);
}

typedef struct Visit
{
	MqSubscriberVisitor visitor;
	void *argument;
} Visit;

static void
visit_locked(void *item, void *argument)
{
	MqSubscriber *subscriber = item;
	const Visit *visit = argument;

	LWLockAcquire(&subscriber->lock, LW_SHARED);
	visit->visitor(subscriber, visit->argument);
	LWLockRelease(&subscriber->lock);
}

/*
 * Look at one subscriber or, for a NULL consumer, at all of a group's, whether
 * or not they exist.  This needs no pin, and so works on a standby.
 */
void
mq_subscribers_visit(MqSubscribers *all, uint64 group, const char *consumer,
					 MqSubscriberVisitor visitor, void *argument)
{
	walk_group(all, group, consumer, visit_locked,
			   &(Visit){visitor, argument});
}

/* The same for all of a topic's. */
void
mq_subscribers_visit_all(MqSubscribers *all, MqSubscriberVisitor visitor,
						 void *argument)
{
	LWLockAcquire(&all->lock, LW_SHARED);
	mq_tree_visit(all->tree, &by_name, NULL, NULL, visit_locked,
				  &(Visit){visitor, argument});
	LWLockRelease(&all->lock);
}

typedef struct ActiveVisit
{
	Visit visit;
	int idle_count;
} ActiveVisit;

/* Then only a new pin, which needs the lock of them all, can change that. */
static bool
is_idle(MqSubscriber *subscriber)
{
	bool is_pinned = pg_atomic_read_u32(&subscriber->pins) > 0;

	pg_read_barrier();
	return !is_pinned && subscriber->open_ranges == 0 &&
		   mq_set_of(subscriber)->total == 0 &&
		   !mq_set_of(subscriber)->is_unloaded;
}

static void
visit_active(void *subscriber, void *argument)
{
	ActiveVisit *visit = argument;

	visit_locked(subscriber, &visit->visit);
	visit->idle_count += is_idle(subscriber);
}

static void
collect_idle(void *subscriber, void *list)
{
	if (is_idle(subscriber))
		*(List **) list = lappend(*(List **) list, subscriber);
}

/*
 * The same for at least those that have open ranges or pending messages, however
 * many others there are.  They join when they are pinned, and leave here.
 */
void
mq_subscribers_visit_active(MqSubscribers *all, MqSubscriberVisitor visitor,
							void *argument)
{
	ActiveVisit visit = {.visit = {visitor, argument}};
	List *idle = NIL;
	ListCell *cell;

	LWLockAcquire(&all->lock, LW_SHARED);
	mq_tree_visit(all->active, &active_by_name, NULL, NULL, visit_active,
				  &visit);
	LWLockRelease(&all->lock);
	if (visit.idle_count <= MAX_IDLE)
		return;

	LWLockAcquire(&all->lock, LW_EXCLUSIVE);
	mq_tree_visit(all->active, &active_by_name, NULL, NULL, collect_idle,
				  &idle);
	foreach(cell, idle)
		set_active(all, lfirst(cell), false);
	LWLockRelease(&all->lock);
	list_free(idle);
}

/* The same for its groups, however many broadcast consumers they have. */
void
mq_groups_visit(MqSubscribers *all, MqSubscriberVisitor visitor,
				void *argument)
{
	MqSubscriber probe;
	MqSubscriber *found;

	make_probe(&probe, 0, "");
	LWLockAcquire(&all->lock, LW_SHARED);
	while ((found = mq_tree_first_from(all->tree, &by_name, &probe)))
	{
		if (found->durable.consumer[0] == '\0')
			visit_locked(found, &(Visit){visitor, argument});
		make_probe(&probe, found->durable.group, NULL);
	}
	LWLockRelease(&all->lock);
}

/* Whether a truncation, say, has taken all that it had parked.  Needs the lock. */
static bool
has_parked_in_vain(const MqSubscriber *subscriber)
{
	if (mq_parked_is_empty(&mq_set_of(subscriber)->parked))
		return false;
	for (int q = 0; q < subscriber->queues; q++)
		if (!mq_bitmap_is_empty(&subscriber->bookmarks[q].bitmap))
			return false;
	return true;
}

typedef struct Change
{
	MqSubscribers *all;
	MqSubscriberChanger changer;
	void *argument;
} Change;

static void
change_locked(void *item, void *argument)
{
	MqSubscriber *subscriber = item;
	const Change *change = argument;

	LWLockAcquire(&subscriber->lock, LW_EXCLUSIVE);
	change->changer(subscriber, change->argument);
	if (!subscriber->exists || has_parked_in_vain(subscriber))
		ask_for_sweep(change->all, subscriber);
	LWLockRelease(&subscriber->lock);
}

/* As mq_subscribers_visit(), for an operation, or the writer, to move bookmarks. */
void
mq_subscribers_change(MqSubscribers *all, uint64 group, const char *consumer,
					  MqSubscriberChanger changer, void *argument)
{
	walk_group(all, group, consumer, change_locked,
			   &(Change){all, changer, argument});
}

/* The same for one that an operation names, which is added if need be. */
void
mq_subscriber_enter_and_change(MqSubscribers *all, uint64 group,
							   const char *consumer,
							   MqSubscriberChanger changer, void *argument)
{
	change_locked(lock_and_enter(all, group, consumer, MQ_IS_LOGGED),
				  &(Change){all, changer, argument});
	LWLockRelease(&all->lock);
}

void
mq_subscribers_change_all(MqSubscribers *all, MqSubscriberChanger changer,
						  void *argument)
{
	LWLockAcquire(&all->lock, LW_SHARED);
	mq_tree_visit(all->tree, &by_name, NULL, NULL, change_locked,
				  &(Change){all, changer, argument});
	LWLockRelease(&all->lock);
}

/* The first group that exists, from an id on, or NULL. */
MqSubscriber *
mq_group_from(MqSubscribers *all, uint64 group)
{
	MqSubscriber probe;
	MqSubscriber *found;

	make_probe(&probe, group, "");
	LWLockAcquire(&all->lock, LW_SHARED);
	while ((found = mq_tree_first_from(all->tree, &by_name, &probe)) &&
		   (found->durable.consumer[0] != '\0' || !found->exists))
		make_probe(&probe, found->durable.group, NULL);
	LWLockRelease(&all->lock);
	return found;
}

/* Free up to *budget blocks; true once all are gone.  None is pinned. */
bool
mq_subscribers_free(MqSubscribers *all, int *budget)
{
	all->active = all->to_sweep = InvalidDsaPointer;
	while (*budget > 0 && DsaPointerIsValid(all->tree))
	{
		MqSubscriber *subscriber = mq_tree_dismantle(&all->tree, &by_name);

		if (free_contents(subscriber, budget))
			release_memory(subscriber);
		else
		{
			/* It was first, so it can go back on top. */
			subscriber->links = (MqTreeLinks){.right = all->tree};
			all->tree = subscriber->block.self;
		}
		(*budget)--;
	}
	return !DsaPointerIsValid(all->tree);
}

/* What no pull may come to free.  True if some of it is left. */
static bool
free_left_over(MqSubscriber *subscriber)
{
	MqPendingSet *set = mq_set_of(subscriber);
	int budget = FREED_PER_SWEEP;
	bool has_more;

	LWLockAcquire(&subscriber->lock, LW_EXCLUSIVE);
	for (int i = 0; i < FREED_PER_SWEEP && mq_set_end_timer(set); i++)
		;
	has_more = (has_parked_in_vain(subscriber) &&
				!mq_parked_free(&set->parked, &budget)) ||
			   DsaPointerIsValid(set->keys.by_timer);
	LWLockRelease(&subscriber->lock);
	return has_more;
}

/* For one that looks dropped.  False if something can still name it. */
static bool
free_dropped(MqSubscribers *all, MqSubscriber *subscriber, uint64 decided)
{
	bool is_unused;

	LWLockAcquire(&all->lock, LW_EXCLUSIVE);
	is_unused = pg_atomic_read_u32(&subscriber->pins) == 0;
	pg_read_barrier();
	is_unused = is_unused && !subscriber->exists && !subscriber->is_to_sweep &&
				mq_set_of(subscriber)->total == 0 &&
				subscriber->durable.version < decided;
	if (is_unused)
		remove_subscriber(all, subscriber);
	LWLockRelease(&all->lock);
	return is_unused;
}

/* Free some of the dropped ones, of the keys' timers, and of what is parked in vain. */
void
mq_subscribers_sweep(MqSubscribers *all, uint64 decided)
{
	int budget = FREED_PER_SWEEP;
	dsa_pointer next;

	SpinLockAcquire(&all->sweep_mutex);
	next = all->to_sweep;
	all->to_sweep = InvalidDsaPointer;
	SpinLockRelease(&all->sweep_mutex);
	while (DsaPointerIsValid(next))
	{
		MqSubscriber *subscriber = mq_area_address(next);
		bool has_more;

		/* Before we look, so that whoever gives it more to free lists it again. */
		SpinLockAcquire(&all->sweep_mutex);
		next = subscriber->next_to_sweep;
		subscriber->is_to_sweep = false;
		SpinLockRelease(&all->sweep_mutex);

		has_more = free_left_over(subscriber);
		if (!subscriber->exists)
			has_more = budget-- <= 0 ||
					   !free_dropped(all, subscriber, decided);
		if (has_more)
			ask_for_sweep(all, subscriber);
	}
}
