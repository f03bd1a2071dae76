/*
 * pending_index.h
 *	  The indexes over a group's pending messages.
 *
 * For src/pending, which has the rules.  Every function needs the group's lock,
 * exclusive unless its MqPendingSet is const.
 */
#ifndef MQ_PENDING_INDEX_H
#define MQ_PENDING_INDEX_H

#include "group/key_lock.h"
#include "group/key_use.h"
#include "group/parked.h"
#include "store/delivery.h"

typedef struct MqPending
{
	MqBlock block;
	MqTreeLinks by_id;	 /* in one cache line with the id */
	MqDelivery delivery; /* as committed; MQ_NOT_PENDING if nothing is yet */
	MqPendingPlace place;

	int32 holder;			  /* process number + 1 of who is changing it */
	int32 hold;				  /* the holder's own number for the change */
	TransactionId holder_xid; /* set once the holder is worth waiting for */

	/* MqPendingStates, but never MQ_LEASED_LAST. */
	uint8 counted_as;	   /* its state when that was last looked at */
	uint8 indexed_as;	   /* the same, but MQ_LEASED while in an open pull */
	bool is_behind;		   /* a retry that was found to wait for its key */
	bool is_transient : 1; /* only keeps its key while a pull is open */
	bool is_counted : 1;   /* in its key's "out" */
	bool is_in_pull : 1;   /* has locked its key */
	bool is_logging : 1;  /* its holder is committing, so it cannot be moved */
	bool is_unsorted : 1; /* in by_id alone */

	MqTreeLinks
		by_address;		/* while it is unsorted: the older, and the newer */
	MqTreeLinks by_due; /* while it is held: its neighbours in "held" */
	MqTreeLinks by_key;
} MqPending;

typedef struct MqPendingSet
{
	MqTree by_id;
	MqTree by_address; /* within each state */
	MqTree by_due;	   /* likewise; only those neither dead nor held */
	MqTree by_key;	   /* those with one, but for the dead */
	dsa_pointer held;  /* a list of those that are */
	MqParked parked;
	MqCharge charge; /* for the entries */

	/* For src/pending/flow.c and keys.c.  None of it is logged. */
	MqKeyUses keys;
	MqKeyLocks key_locks; /* on the same charge */
	int64 out;			  /* entries that are indexed as leased */
	int64 paid_at;		  /* for the group's rate */
	uint64
		waiting_rules; /* by which the messages were made to wait for keys */
	uint32 deferrals;  /* how often one was */
	bool counts_keys;  /* every lease is counted for its key */
	bool waits_for_order; /* a deferral was by a pull that keeps order */

	/* A list of the entries that the last three trees still lack. */
	dsa_pointer oldest_unsorted;
	dsa_pointer newest_unsorted;
	int unsorted;
	TimestampTz unsorted_due_at; /* no lease among them ends before */

	int64 total;
	int64 transient;
	int64 behind;
	int64 counts[MQ_PENDING_STATES];

	/* Grows whenever a message may have come to be first in its queue. */
	uint64 arrivals;

	/* Grows whenever a dead letter has come to count for its key again. */
	uint32 redrives;

	/* It did not fit when the store opened, and is in the files alone. */
	bool is_unloaded;

	/* Changes whenever a message has become a dead letter. */
	uint64 deaths;
} MqPendingSet;

#define MQ_INDEXED_STATES 3

extern const MqPendingState mq_indexed_states[MQ_INDEXED_STATES];

typedef struct MqPendingWalk
{
	MqPending *next[MQ_INDEXED_STATES];
} MqPendingWalk;

extern MqPending *mq_set_add(MqPendingSet *set, const MqDelivery *delivery,
							 MqNeed need);
extern void mq_set_hold(MqPendingSet *set, MqPending *entry, int32 holder);
extern void mq_set_note_pull(MqPendingSet *set, MqPending *entry);
extern void mq_set_note_commit(MqPendingSet *set, MqPending *entry,
							   const MqDelivery *delivery);
extern void mq_set_release(MqPendingSet *set, MqPending *entry,
						   const MqDelivery *delivery);
extern bool mq_set_end_lease(MqPendingSet *set, TimestampTz now);
extern bool mq_set_end_timer(MqPendingSet *set);
extern void mq_set_put_behind(MqPendingSet *set, MqPending *entry,
							  bool is_behind);
extern void mq_set_wake_key(MqPendingSet *set, const MqPending *entry);
extern void mq_set_unlock_key(MqPendingSet *set, uint64 hash);
extern void mq_set_wake_keys_of(MqPendingSet *set, int32 owner);
extern bool mq_set_free(MqPendingSet *set, int *budget);

extern MqPending *mq_set_first_with_id(const MqPendingSet *set,
									   const pg_uuid_t *id,
									   const MqAddress *address);
extern MqPending *mq_set_next_with_id(const MqPendingSet *set,
									  const MqPending *entry);
extern MqPending *mq_set_first_in_state(MqPendingSet *set,
										MqPendingState state, int queue,
										int64 offset);
extern MqPending *mq_set_next_in_state(MqPendingSet *set,
									   const MqPending *entry);
extern MqPending *mq_set_dead_before(const MqPendingSet *set, int queue,
									 int64 offset);
extern MqPending *mq_set_first_due(MqPendingSet *set, MqPendingState state);
extern MqPending *mq_set_first_behind(const MqPendingSet *set);
extern MqPending *mq_set_next_due(const MqPendingSet *set,
								  const MqPending *entry);
extern MqPending *mq_set_next_held(const MqPendingSet *set,
								   const MqPending *entry);
extern MqPending *mq_set_before_in_key(MqPendingSet *set, MqOrderKey key,
									   int64 offset);
extern MqPending *mq_set_next_in_key(MqPendingSet *set,
									 const MqPending *entry);
extern MqPendingWalk mq_set_walk(MqPendingSet *set, const MqAddress *after,
								 bool with_live, bool with_dead);
extern MqPending *mq_set_walk_next(MqPendingSet *set, MqPendingWalk *walk);

static inline MqOrderKey
mq_key_of(const MqDelivery *delivery)
{
	return (MqOrderKey){delivery->key_hash, delivery->address.queue};
}

#endif
