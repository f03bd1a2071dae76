/*
 * subscriber.h
 *	  A topic's subscribers: its groups, and the consumers of broadcast groups.
 */
#ifndef MQ_SUBSCRIBER_H
#define MQ_SUBSCRIBER_H

#include "storage/lwlock.h"
#include "storage/spin.h"

#include "clock.h"
#include "group/bookmark.h"
#include "group/pending_index.h"
#include "store/image.h"

typedef struct MqSubscriber
{
	MqBlock block;
	MqTreeLinks links;
	MqTreeLinks active_links;
	dsa_pointer next_to_sweep;
	bool is_active;	  /* in that tree; under the lock of them all */
	bool is_to_sweep; /* in that list; under its mutex */
	bool is_consumer;
	uint32 topic;
	int32 queues;
	pg_atomic_uint32 pins; /* transactions that hold a pointer to it */

	/* The highest xid that has tried to commit a change, on this server. */
	pg_atomic_uint64 last_changer;

	/* Covers the rest, but for the group and consumer that name it. */
	LWLock lock;
	MqSubscriberImage durable;
	bool exists;		 /* else it was dropped, or is not committed yet */
	bool new_goes_first; /* at the next pull, ahead of retries */
	bool has_new_totals; /* of missed messages, which redo cannot know */
	int32 created_by;	 /* claims a broadcast consumer that does not exist */
	int32 next_queue;	 /* where the next pull begins to look */
	int32 open_ranges;	 /* in all of its queues */
	uint32 seeks;		 /* that have committed since the server started */
	int64 unwarned;		 /* expired unread, and no pull has been told */
	int64 unlogged;		 /* the same, for the server's log */
	uint64 began;	 /* the version that made it exist, or 0 if not known */
	MqCharge charge; /* for this block, and the next field's */
	MqTree open_seeks;

	/* In a group, its MqPendingSet follows these. */
	MqBookmark bookmarks[FLEXIBLE_ARRAY_MEMBER];
} MqSubscriber;

typedef struct MqSubscribers
{
	LWLock lock; /* covers the tree, and so keeps a subscriber from going */
	LWLock expiry_lock; /* comes first: see open_seek.c */
	MqTree tree;		/* by group, then consumer */
	MqTree active; /* those that may have open ranges or pending messages */
	uint32 topic;
	int32 queues;
	volatile Oid owner; /* of the topic, as last seen in the catalog */
	int account;
	slock_t sweep_mutex;
	dsa_pointer to_sweep; /* a list of those that may have something to free */
	volatile bool has_unlogged;		 /* see log/write/missed.c */
	pg_atomic_uint32 has_new_totals; /* one of them */
	MqInstant logged_at;

	/* See shared/notify.c. */
	volatile bool has_handlers; /* or has had, since the server started */
	pg_atomic_uint32 is_notified;
} MqSubscribers;

/* The first offset of a queue that a keep_unread group has yet to read. */
typedef struct MqUnread
{
	int64 offset; /* PG_INT64_MAX for none */
	NameData group;
} MqUnread;

/* Called with the subscriber's lock, shared. */
typedef void (*MqSubscriberVisitor)(const MqSubscriber *subscriber,
									void *argument);

/* Called with it exclusive. */
typedef void (*MqSubscriberChanger)(MqSubscriber *subscriber, void *argument);

extern MqPendingSet mq_no_pending;

extern void mq_subscribers_init(MqSubscribers *all, uint32 topic, int queues,
								int tranche);
extern size_t mq_subscriber_size(int queues, bool is_consumer);

extern void mq_subscribers_assign(MqSubscribers *all, MqCharge *charge,
								  Oid database, Oid owner);
extern MqSubscriber *mq_subscriber_pin(MqSubscribers *all, uint64 group,
									   const char *consumer, bool may_enter);
extern void mq_subscriber_has_pulled(MqSubscribers *all,
									 MqSubscriber *subscriber);
extern void mq_subscriber_unpin(MqSubscribers *all, MqSubscriber *subscriber);
extern void mq_subscribers_visit(MqSubscribers *all, uint64 group,
								 const char *consumer,
								 MqSubscriberVisitor visitor, void *argument);
extern void mq_subscribers_visit_all(MqSubscribers *all,
									 MqSubscriberVisitor visitor,
									 void *argument);
extern void mq_subscribers_visit_active(MqSubscribers *all,
										MqSubscriberVisitor visitor,
										void *argument);
extern void mq_groups_visit(MqSubscribers *all, MqSubscriberVisitor visitor,
							void *argument);

/* For the writer, and for operations. */
extern void mq_subscribers_change(MqSubscribers *all, uint64 group,
								  const char *consumer,
								  MqSubscriberChanger changer, void *argument);
extern void mq_subscriber_enter_and_change(MqSubscribers *all, uint64 group,
										   const char *consumer,
										   MqSubscriberChanger changer,
										   void *argument);
extern void mq_subscribers_change_all(MqSubscribers *all,
									  MqSubscriberChanger changer,
									  void *argument);
extern void mq_subscriber_activate(MqSubscribers *all,
								   MqSubscriber *subscriber);
extern MqSubscriber *mq_group_from(MqSubscribers *all, uint64 group);
extern MqSubscriber *mq_subscriber_add(MqSubscribers *all, uint64 group,
									   const char *consumer, MqNeed need);
extern void mq_subscribers_sweep(MqSubscribers *all, uint64 decided);
extern bool mq_subscribers_free(MqSubscribers *all, int *budget);

/*
 * A broadcast consumer has no pending messages and no limits, and there may be
 * very many.  So all of them have one empty set, in each process's own memory.
 */
static inline MqPendingSet *
mq_set_of(const MqSubscriber *subscriber)
{
	return subscriber->is_consumer ?
			   &mq_no_pending :
			   (MqPendingSet *) &unconstify(MqSubscriber *, subscriber)
				   ->bookmarks[subscriber->queues];
}

/*
 * For a loop over very many groups: two steps, some iterations apart, that fetch
 * what a change to one's pending messages touches.
 */
static inline void
mq_group_prefetch(const MqSubscriber *group)
{
	mq_prefetch_for_change(group, offsetof(MqSubscriber, durable.consumer));
}

static inline void
mq_group_prefetch_set(const MqSubscriber *group)
{
	mq_prefetch_for_change(mq_set_of(group), sizeof(MqPendingSet));
}

/* Before the change is logged.  It tells a dump which groups have stood still. */
static inline void
mq_subscriber_will_change(MqSubscriber *subscriber, uint64 xid)
{
	uint64 last = pg_atomic_read_u64(&subscriber->last_changer);

	while (
		last < xid &&
		!pg_atomic_compare_exchange_u64(&subscriber->last_changer, &last, xid))
		;
}

/* Messages have expired unread.  Needs the subscriber's lock, exclusive. */
static inline void
mq_note_missed(MqSubscribers *all, MqSubscriber *subscriber, int64 count)
{
	subscriber->unwarned += count;
	subscriber->unlogged += count;
	if (count > 0)
		all->has_unlogged = true;
}

#endif
