/*
 * hold.h
 *	  How a transaction takes hold of pending messages, and lets go.
 */
#ifndef MQ_HOLD_H
#define MQ_HOLD_H

#include "utils/hsearch.h"

#include "group/subscriber.h"

/* A long job lets others have the lock after so many entries. */
#define MQ_STEPS_PER_LOCK 256

/* A loop over holds or groups prefetches so many items ahead. */
#define MQ_PREFETCH_DISTANCE 6

/* What a pending message is to become. */
typedef struct MqChange
{
	MqDelivery delivery;
	int64 from_commit_us; /* if not 0, due no sooner after the commit */
	MqDeliveryNote note;  /* lasts the transaction */
	bool was_pulled;	  /* and not changed since */
	bool was_nacked;	  /* by this transaction */
} MqChange;

/* Holds are numbered from 1, and each links to the one it replaces. */
typedef struct MqHold
{
	MqSubscriber *group;
	MqPending *entry;
	int replaces;
	bool replaced;
	int first_at; /* the hold by which it was pulled as its key's first, or 0 */
	bool frees_group; /* for these two, see mq_holder_credit() */
	bool frees_key;
	TransactionId old_xid;
	MqChange change;
	MqPendingPlace old_place;
	MqPendingPlace new_place; /* filled in by whoever logs the change */
} MqHold;

/* A hold, with what it is sorted by. */
typedef struct MqSortedHold
{
	const MqHold *hold;
	uint32 topic;
	uint64 group;
	MqAddress address;
} MqSortedHold;

/* One transaction's holds. */
typedef struct MqHolder
{
	int32 process; /* its number + 1 */
	MemoryContext context;
	MqHold *holds;
	int count;
	int pull_start; /* so many holds are older than the present pull */
	int doubted;	/* and so many are in doubt: see mq_holder_doubt() */
	int reopened; /* so many are older than its last redrive or unleased nack */
	MqSortedHold *sorted; /* at commit, if they are many; else NULL */
	HTAB *credits;		  /* see mq_holder_credit() */
	int credited;		  /* so many holds are counted there */
	uint32 deferrals; /* how often it has made a message wait for its key */
	uint32 deferrals_seen; /* by others, as of its last pull: see keys.c */
	bool has_locked_keys;  /* under share_queues */
	bool took_xid; /* the transaction had none until a hold needed one */
} MqHolder;

/* Of the messages of a key that come before some offset. */
typedef enum MqKeyState
{
	MQ_NONE_IS_OUT,
	MQ_IN_THIS_PULL, /* one is leased by the present pull, so the next may follow */
	MQ_ONE_IS_OUT
} MqKeyState;

/* Whether its commit leaves the message pending. */
static inline bool
mq_hold_needs_record(const MqHold *hold)
{
	return !hold->replaced && hold->change.delivery.state != MQ_NOT_PENDING;
}

/* In the order of their addresses, if they have been sorted. */
static inline const MqHold *
mq_sorted_hold(const MqHolder *holder, int index)
{
	return holder->sorted ? holder->sorted[index].hold : &holder->holds[index];
}

/*
 * Searches for what is out stop at a message that the holder has pulled, or
 * handed back, in order.  Call this when its holds no longer prove that much.
 */
static inline void
mq_holder_doubt(MqHolder *holder)
{
	holder->doubted = holder->count;
}

extern void mq_holder_sort(MqHolder *holder);

/* These take the group's lock for themselves, and cannot fail. */
extern void mq_pending_announce(const MqHolder *holder, uint64 xid);
extern void mq_pending_publish(MqHolder *holder);
extern void mq_pending_roll_back(MqHolder *holder, int count);

/* The rest is for this folder.  Before the group's lock: */
extern void mq_holder_prepare(MqHolder *holder);
extern TransactionId mq_holder_xid(MqHolder *holder);
extern MqPendingSet *mq_group_lock_at(MqSubscriber *group, TimestampTz now);

/* With it.  The holder may be NULL where it is const. */
extern bool mq_is_own(const MqPending *entry, const MqHolder *holder);
extern bool mq_is_anothers(const MqPending *entry, const MqHolder *holder);
extern MqChange mq_view_of(const MqPending *entry, const MqHolder *holder);
extern MqPending *mq_find_own(const MqPendingSet *set, const MqHolder *holder,
							  const MqDelivery *delivery);
extern MqKeyState mq_before_in_key(MqPendingSet *set, const MqHolder *holder,
								   MqOrderKey key, int64 offset,
								   TimestampTz now);
extern int mq_holder_credit(MqHolder *holder, const MqSubscriber *group,
							uint64 hash);
extern MqChange *mq_take_hold(MqSubscriber *group, MqHolder *holder,
							  MqPending *entry, TransactionId xid);
extern MqChange *mq_hold_pulled(MqSubscriber *group, MqHolder *holder,
								const MqDelivery *delivery,
								pg_atomic_uint64 *min_offset,
								bool is_transient);
extern bool mq_unlock_and_wait(MqSubscriber *group, TransactionId rival);

#endif
