/*
 * subscriber.h
 *	  A topic's subscribers: its groups, and the consumers of broadcast groups.
 */
#ifndef MQ_SUBSCRIBER_H
#define MQ_SUBSCRIBER_H

#include "storage/lwlock.h"

#include "group/ahead.h"
#include "group/pending_set.h"
#include "store/image.h"

/* Where a subscriber stands in one queue, and who is moving it. */
typedef struct MqBookmark
{
	MqBookmarkImage durable;
	int32 claimed_by;		/* process number + 1, or 0 */
	TimestampTz claimed_at; /* 0 while the claimant is only looking */
	int64 excused_by;		/* the first offset whose rise last moved it up */
	MqAhead ahead;
} MqBookmark;

typedef struct MqSubscriber
{
	MqBlock block;
	MqTreeLinks links;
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
	int32 created_by;	 /* claims a broadcast consumer that does not exist */
	int32 next_queue;	 /* where the next pull begins to look */
	MqPendingSet pending;
	MqBookmark bookmarks[FLEXIBLE_ARRAY_MEMBER];
} MqSubscriber;

typedef struct MqSubscribers
{
	LWLock lock; /* covers the tree, and so keeps a subscriber from going */
	MqTree tree; /* by group, then consumer */
	uint32 topic;
	int32 queues;
	pg_atomic_uint32 wants_sweep;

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

extern void mq_subscribers_init(MqSubscribers *all, uint32 topic, int queues,
								int tranche);
extern size_t mq_subscriber_size(int queues);

extern MqSubscriber *mq_subscriber_pin(MqSubscribers *all, uint64 group,
									   const char *consumer, bool may_enter);
extern void mq_subscriber_unpin(MqSubscribers *all, MqSubscriber *subscriber);
extern void mq_subscribers_visit(MqSubscribers *all, uint64 group,
								 const char *consumer,
								 MqSubscriberVisitor visitor, void *argument);
extern void mq_subscribers_visit_all(MqSubscribers *all,
									 MqSubscriberVisitor visitor,
									 void *argument);
extern void mq_groups_visit(MqSubscribers *all, MqSubscriberVisitor visitor,
							void *argument);
extern void mq_subscribers_apply(MqSubscribers *all, const MqOp *op,
								 const char *name, uint64 version);

/* For the writer. */
typedef int64 (*MqExcuser)(int64 offset, void *argument);

extern void mq_subscribers_excuse(MqSubscribers *all, int queue, int64 end,
								  MqExcuser excuser, void *argument);
extern MqSubscriber *mq_group_from(MqSubscribers *all, uint64 group);
extern bool mq_new_group_has_pending(MqSubscribers *all);
extern MqUnread *mq_subscribers_unread(MqSubscribers *all);
extern uint32 mq_subscribers_capture(MqSubscribers *all, StringInfo buffer);
extern void mq_subscribers_restore(MqSubscribers *all,
								   const MqTopicImage *image);
extern void mq_subscribers_sweep(MqSubscribers *all, uint64 decided);
extern bool mq_subscribers_free(MqSubscribers *all, int *budget);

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

/* How many messages expired before they were read, and are not yet counted. */
static inline int64
mq_bookmark_behind(const MqBookmarkImage *bookmark, int64 min_offset)
{
	return bookmark->version != 0 ? Max(min_offset - bookmark->offset, 0) : 0;
}

/* The same as committed, less what was passed out of turn.  Needs the lock. */
static inline int64
mq_bookmark_missing(const MqBookmark *bookmark, int64 min_offset)
{
	int64 behind = mq_bookmark_behind(&bookmark->durable, min_offset);

	return behind > 0 ?
			   behind - mq_ahead_count(&bookmark->ahead,
									   bookmark->durable.offset, min_offset) :
			   0;
}

#endif
