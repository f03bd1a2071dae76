/*
 * pending_set.h
 *	  A group's pending messages, as they lie in shared memory.
 */
#ifndef MQ_PENDING_SET_H
#define MQ_PENDING_SET_H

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
	MqTree by_id;	   /* or, above id_level 0, a block of such trees */
	MqTree by_address; /* within each state */
	MqTree by_due;	   /* likewise; only those neither dead nor held */
	MqTree by_key;	   /* those with one, but for the dead */
	dsa_pointer held;  /* a list of the entries that are held */
	MqParked parked;
	MqCharge charge; /* for the entries */

	/* For src/pending/flow.c and keys.c.  None of it is logged. */
	MqKeyUses keys;
	MqKeyLocks key_locks; /* on the same charge */
	int64 out;			  /* entries that are indexed as leased */
	MqDebt debt;		  /* to the group's rate */
	uint64
		waiting_rules; /* by which the messages were made to wait for keys */
	uint32 deferrals;  /* how often one was */
	bool counts_keys;  /* every lease is counted for its key */
	bool waits_for_order; /* a deferral was by a pull that keeps order */

	/* A list of the entries that are in no tree but by_id yet. */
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

	uint8 id_level; /* see id_index.c */

	/* Changes whenever a message has become a dead letter. */
	uint64 deaths;
} MqPendingSet;

/* Whether a commit that is under way brings a new entry. */
static inline bool
mq_is_expected(const MqPending *entry)
{
	return entry->holder != 0 && entry->is_logging &&
		   entry->counted_as == MQ_NOT_PENDING;
}

/* For a loop over very many, which would otherwise wait for each. */
static inline void
mq_prefetch_for_change(const void *start, size_t size)
{
	for (size_t at = 0; at < size; at += 64)
		__builtin_prefetch((const char *) start + at, 1);
}

#endif
