/*
 * subscriber.c
 *	  A topic's subscribers: its groups, and the consumers of broadcast groups.
 *
 * An operation arrives twice: from the backend that commits it, and later in
 * a verdict, which is all that redo sees.  Versions make the order of arrival
 * irrelevant.  For that, a dropped subscriber stays until the verdicts have
 * passed everything that named it.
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
	all->tree = all->active = InvalidDsaPointer;
	all->topic = topic;
	all->queues = queues;
	all->account = 0;
	all->owner = InvalidOid;
	all->has_handlers = all->has_unlogged = false;
	all->logged_at = 0;
	pg_atomic_init_u32(&all->is_notified, 0);
	pg_atomic_init_u32(&all->wants_sweep, 0);
}

size_t
mq_subscriber_size(int queues)
{
	return offsetof(MqSubscriber, bookmarks) + queues * sizeof(MqBookmark);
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

/* Make the memory for one: only an operation makes it exist. */
static MqSubscriber *
add(MqSubscribers *all, uint64 group, const char *consumer, MqNeed need)
{
	MqCharge charge = {all->account, 0};
	MqSubscriber *subscriber =
		mq_area_allocate_for(&charge, share_of(consumer),
							 mq_subscriber_size(all->queues), need);

	Assert(LWLockHeldByMeInMode(&all->lock, LW_EXCLUSIVE));
	subscriber->pending.charge = charge;
	subscriber->pending.keys.charge.account = charge.account;
	subscriber->topic = all->topic;
	subscriber->queues = all->queues;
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
	mq_charge_move(&subscriber->pending.charge, all->account);
	mq_charge_move(&subscriber->pending.keys.charge, all->account);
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
	return mq_set_free(&subscriber->pending, budget);
}

static void
release_memory(MqSubscriber *subscriber)
{
	int budget = PG_INT32_MAX;

	Assert(subscriber->pending.total == 0);
	(void) free_contents(subscriber, &budget);
	mq_area_free_for(&subscriber->pending.charge,
					 share_of(subscriber->durable.consumer), subscriber,
					 mq_subscriber_size(subscriber->queues));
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
	return subscriber ? subscriber : add(all, group, consumer, need);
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
		subscriber->durable.version == 0 && subscriber->pending.total == 0)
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
		   subscriber->pending.total == 0 && !subscriber->pending.is_unloaded;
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

/* This and its callers need the subscriber's lock, exclusive. */
static void
set_existence(MqSubscriber *subscriber, bool exists, uint64 version)
{
	Assert(LWLockHeldByMeInMode(&subscriber->lock, LW_EXCLUSIVE));
	if (version <= subscriber->durable.version)
		return;
	if (exists && !subscriber->exists)
		subscriber->began = version;
	subscriber->durable.version = version;
	subscriber->exists = exists;
}

static void
drop(MqSubscriber *subscriber, uint64 version)
{
	set_existence(subscriber, false, version);
	for (int q = 0; q < subscriber->queues; q++)
		if (version > subscriber->bookmarks[q].durable.version)
			mq_bookmark_set(&subscriber->bookmarks[q],
							(MqBookmarkImage){.version = version});
}

static void
drop_with_group(void *item, void *version)
{
	MqSubscriber *subscriber = item;

	LWLockAcquire(&subscriber->lock, LW_EXCLUSIVE);
	drop(subscriber, *(const uint64 *) version);
	LWLockRelease(&subscriber->lock);
}

static void
move(MqSubscriber *subscriber, const MqOp *op, uint64 version, MqNeed need)
{
	MqBookmark *bookmark = &subscriber->bookmarks[op->queue];
	MqBookmarkImage *durable = &bookmark->durable;

	/* Only a seek has a version: passing adds up, and outranks nothing. */
	set_existence(subscriber, true, version);
	if (version <= durable->version)
		return;
	switch (op->kind)
	{
		case MQ_OP_BOOKMARK:
			mq_bookmark_set(bookmark,
							(MqBookmarkImage){op->offset, version,
											  Max(op->value, durable->missed),
											  durable->last_pull_at});
			break;
		case MQ_OP_PASS:
			mq_bookmark_pass(bookmark, op->offset, op->offset + op->value,
							 need);
			durable->version = Max(durable->version, 1);
			break;
		default:
			/* MQ_OP_ADVANCE and MQ_OP_MISS, from the WAL of 1.0 and 1.1. */
			(void) mq_bookmark_expire(bookmark, 0, op->offset,
									  op->kind == MQ_OP_MISS &&
											  durable->version != 0 ?
										  PG_INT64_MAX :
										  0);
	}
}

static void
configure(MqSubscriber *group, const MqOp *op, const char *name,
		  uint64 version)
{
	set_existence(group, true, version);
	if (version <= group->durable.settings_version)
		return;
	group->durable.settings_version = version;
	group->durable.flags = op->value;
	strlcpy(group->durable.group_name, name, NAMEDATALEN);
}

/* Whether a truncation, say, has taken all that it had parked.  Needs the lock. */
static bool
has_parked_in_vain(const MqSubscriber *subscriber)
{
	if (mq_parked_is_empty(&subscriber->pending.parked))
		return false;
	for (int q = 0; q < subscriber->queues; q++)
		if (!mq_bitmap_is_empty(&subscriber->bookmarks[q].bitmap))
			return false;
	return true;
}

static void
apply_to_one(MqSubscribers *all, const MqOp *op, const char *name,
			 uint64 version, MqNeed need)
{
	MqSubscriber *subscriber =
		lock_and_enter(all, op->id, op->kind == MQ_OP_GROUP ? "" : name,
					   MQ_IS_LOGGED);

	LWLockAcquire(&subscriber->lock, LW_EXCLUSIVE);
	if (op->kind == MQ_OP_GROUP)
		configure(subscriber, op, name, version);
	else if (op->kind == MQ_OP_DROP_CONSUMER)
		drop(subscriber, version);
	else if (op->queue >= 0 && op->queue < all->queues)
		move(subscriber, op, version, need);
	if (has_parked_in_vain(subscriber))
		pg_atomic_write_u32(&all->wants_sweep, 1);
	LWLockRelease(&subscriber->lock);
	LWLockRelease(&all->lock);
}

static void
apply(MqSubscribers *all, const MqOp *op, const char *name, uint64 version,
	  MqNeed need)
{
	Assert(mq_op_is_published(op) && version != 0);
	if (op->kind == MQ_OP_GROUP && (op->value & MQ_GROUP_HANDLER))
		all->has_handlers = true;
	if (op->kind == MQ_OP_DROP_GROUP)
		walk_group(all, op->id, NULL, drop_with_group, &version);
	else
		apply_to_one(all, op, name, version, need);
	if (op->kind == MQ_OP_DROP_GROUP || op->kind == MQ_OP_DROP_CONSUMER)
		pg_atomic_write_u32(&all->wants_sweep, 1);
}

/* For the writer. */
void
mq_subscribers_apply(MqSubscribers *all, const MqOp *op, const char *name,
					 uint64 version)
{
	apply(all, op, name, version, MQ_IS_LOGGED);
}

/*
 * For the backend that has committed it, and has pinned the subscriber that it
 * names.  Cannot fail: see mq_bookmark_release().
 */
void
mq_subscribers_publish(MqSubscribers *all, const MqOp *op, const char *name)
{
	apply(all, op, name, op->version, MQ_MAY_REFUSE);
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
	if (has_parked_in_vain(subscriber))
		pg_atomic_write_u32(&change->all->wants_sweep, 1);
	LWLockRelease(&subscriber->lock);
}

/* As mq_subscribers_visit(), for the writer to move bookmarks. */
void
mq_subscribers_change(MqSubscribers *all, uint64 group, const char *consumer,
					  MqSubscriberChanger changer, void *argument)
{
	walk_group(all, group, consumer, change_locked,
			   &(Change){all, changer, argument});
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

typedef struct Capture
{
	StringInfo buffer;
	uint32 count;
} Capture;

static void
capture_passed(const MqSubscriber *subscriber, StringInfo buffer)
{
	int start = -1;

	for (int q = 0; q < subscriber->queues; q++)
	{
		if (mq_bitmap_is_empty(&subscriber->bookmarks[q].bitmap))
			continue;
		if (start < 0)
			start = mq_section_begin(buffer, MQ_SECTION_PASSED);
		mq_bitmap_capture(&subscriber->bookmarks[q].bitmap, q, buffer);
	}
	if (start >= 0)
		mq_section_end(buffer, start);
}

static void
capture_one(const MqSubscriber *subscriber, void *argument)
{
	Capture *capture = argument;
	StringInfo buffer = capture->buffer;
	int start;

	if (!subscriber->exists)
		return;
	start = mq_section_begin(buffer, MQ_SECTION_SUBSCRIBER);
	appendBinaryStringInfo(buffer, (const char *) &subscriber->durable,
						   sizeof(MqSubscriberImage));
	for (int q = 0; q < subscriber->queues; q++)
		appendBinaryStringInfo(buffer,
							   (const char *) &subscriber->bookmarks[q]
								   .durable,
							   sizeof(MqBookmarkImage));
	capture_passed(subscriber, buffer);
	mq_section_end(buffer, start);
	capture->count++;
}

/* Add a section to an image for each that exists, and return how many. */
uint32
mq_subscribers_capture(MqSubscribers *all, StringInfo buffer)
{
	Capture capture = {buffer, 0};

	mq_subscribers_visit_all(all, capture_one, &capture);
	return capture.count;
}

/* Free up to *budget blocks; true once all are gone.  None is pinned. */
bool
mq_subscribers_free(MqSubscribers *all, int *budget)
{
	all->active = InvalidDsaPointer;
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

/* Replace them all, before the store opens: no backend has any pinned. */
void
mq_subscribers_restore(MqSubscribers *all, const MqTopicImage *image)
{
	int budget = PG_INT32_MAX;

	LWLockAcquire(&all->lock, LW_EXCLUSIVE);
	(void) mq_subscribers_free(all, &budget);
	mq_foreach_subscriber_image(from, image)
	{
		MqSubscriber *subscriber = add(all, from->group, from->consumer,
									   MQ_IS_LOGGED);
		const MqPassedImage *passed =
			mq_section_find(mq_subscriber_sections(image, from),
							MQ_SECTION_PASSED);

		subscriber->durable = *from;
		subscriber->exists = true;
		if (from->flags & MQ_GROUP_HANDLER)
			all->has_handlers = true;
		for (int q = 0; q < all->queues; q++)
			subscriber->bookmarks[q].durable = mq_image_bookmarks(from)[q];
		for (size_t i = 0; i < mq_section_size(passed) / sizeof(*passed); i++)
			mq_bitmap_restore(&subscriber->bookmarks[passed[i].queue].bitmap,
							  &passed[i]);
	}
	LWLockRelease(&all->lock);
}

static void
collect_dropped(void *item, void *list)
{
	MqSubscriber *subscriber = item;

	if (!subscriber->exists && subscriber->durable.version != 0)
		*(List **) list = lappend(*(List **) list, subscriber);
}

/* What no pull may come to free. */
static void
free_left_over(void *item, void *all)
{
	MqSubscriber *subscriber = item;
	int budget = FREED_PER_SWEEP;

	LWLockAcquire(&subscriber->lock, LW_EXCLUSIVE);
	for (int i = 0;
		 i < FREED_PER_SWEEP && mq_set_end_timer(&subscriber->pending); i++)
		;
	if ((has_parked_in_vain(subscriber) &&
		 !mq_parked_free(&subscriber->pending.parked, &budget)) ||
		DsaPointerIsValid(subscriber->pending.keys.by_timer))
		pg_atomic_write_u32(&((MqSubscribers *) all)->wants_sweep, 1);
	LWLockRelease(&subscriber->lock);
}

/* Free some of the dropped ones that nothing can name, and of what is parked in vain. */
void
mq_subscribers_sweep(MqSubscribers *all, uint64 decided)
{
	int budget = FREED_PER_SWEEP;
	List *dropped = NIL;
	ListCell *cell;

	if (pg_atomic_read_u32(&all->wants_sweep) == 0)
		return;
	LWLockAcquire(&all->lock, LW_EXCLUSIVE);
	mq_tree_visit(all->tree, &by_name, NULL, NULL, collect_dropped, &dropped);
	pg_atomic_write_u32(&all->wants_sweep, 0);
	mq_tree_visit(all->tree, &by_name, NULL, NULL, free_left_over, all);
	foreach(cell, dropped)
	{
		MqSubscriber *subscriber = lfirst(cell);

		if (pg_atomic_read_u32(&subscriber->pins) > 0 ||
			subscriber->durable.version >= decided ||
			subscriber->pending.total > 0 || budget-- <= 0)
			pg_atomic_write_u32(&all->wants_sweep, 1);
		else
			remove_subscriber(all, subscriber);
	}
	LWLockRelease(&all->lock);
	list_free(dropped);
}
