/*
 * removal_history.c
 *	  Who removed the messages that have lately become tombstones.
 *
 * A tombstone does not say who made it, but an older snapshot has to know.  So
 * a verdict notes its removals here, before it makes their tombstones.  They
 * are numbered from 1, and lie in a ring of fixed size, in which the newest
 * takes the place of the oldest.  Those with one hash of their place form a
 * chain, newest first.  A topic keeps bounds on the removers that it has had,
 * and on those that the ring has forgotten.
 *
 * No snapshot outlives the server, so none of this is stored.  The readers'
 * side is log/read/recall.c.
 */
#include "postgres.h"

#include "access/transam.h"
#include "common/hashfn.h"
#include "port/pg_bitutils.h"
#include "storage/lwlock.h"
#include "storage/shmem.h"
#include "utils/snapmgr.h"

#include "shared/removal_history.h"
#include "shared/removal_set.h"

/* The ring's size is this fraction of the budget, and comes on top of it. */
#define BUDGET_FRACTION 16

#define SLOTS_PER_CHAIN 4

typedef struct Slot
{
	MqPastRemoval removal;
	uint64 next_xid; /* when it was added */
	uint64 previous; /* in its chain, or 0 */
} Slot;

typedef struct History
{
	LWLock lock; /* also covers each topic's bounds */
	uint64 next; /* number */
	MqShedding shedding;
	Slot slots[FLEXIBLE_ARRAY_MEMBER]; /* then the newest of each chain */
} History;

static History *history;

static uint64
capacity(void)
{
	return mq_area_budget() / BUDGET_FRACTION / sizeof(Slot);
}

static uint64
chain_count(void)
{
	return capacity() / SLOTS_PER_CHAIN;
}

static uint64 *
chains(void)
{
	return (uint64 *) &history->slots[capacity()];
}

Size
mq_removal_history_size(void)
{
	return CACHELINEALIGN(sizeof(History) + capacity() * sizeof(Slot) +
						  chain_count() * sizeof(uint64));
}

/* Needs AddinShmemInitLock. */
void
mq_removal_history_start(int tranche)
{
	bool found;

	history = ShmemInitStruct("mqstore removal history",
							  mq_removal_history_size(), &found);
	if (found)
		return;
	LWLockInitialize(&history->lock, tranche);
	history->next = 1;
	history->shedding = (MqShedding){0};
	memset(chains(), 0, chain_count() * sizeof(uint64));
}

/* NULL if the ring does not have it any more, or yet. */
static Slot *
slot_of(uint64 number)
{
	return number > 0 && history->next - number <= capacity() ?
			   &history->slots[(number - 1) % capacity()] :
			   NULL;
}

static uint64 *
chain_of(const MqPastRemoval *removal)
{
	uint64 hash = hash_bytes_uint32_extended(removal->topic, removal->queue) +
				  removal->first / MQ_WORD_OFFSETS;

	return &chains()[hash % chain_count()];
}

static bool
is_same_word(const MqPastRemoval *a, const MqPastRemoval *b)
{
	return a->first == b->first && a->topic == b->topic &&
		   a->queue == b->queue;
}

static void
add_slot(const MqPastRemoval *removal, uint64 next_xid)
{
	Slot *slot = &history->slots[(history->next - 1) % capacity()];
	uint64 *chain = chain_of(removal);
	MqTopic *loser = history->next > capacity() ?
						 mq_topic_by_id(slot->removal.topic) :
						 NULL;

	if (loser)
	{
		mq_ended_include(&loser->removers.forgotten, slot->removal.xid,
						 slot->next_xid);
		pg_atomic_fetch_add_u64(&loser->removers.version, 1);
	}
	*slot = (Slot){*removal, next_xid, *chain};
	*chain = history->next++;
}

typedef struct Adding
{
	MqTopic *topic;
	int64 from;
	int64 to;
	uint64 next_xid;
} Adding;

/*
 * In recovery, a removal that has aborted may still be in the set beside the one
 * that committed.  It ended first, so whoever misses it misses the other too.
 */
static void
add_if_logged(const MqRemoval *logged, void *argument)
{
	const Adding *adding = argument;
	MqPastRemoval removal = {logged->xid, logged->first, logged->bits,
							 logged->topic, logged->queue};
	Slot *last;

	if (logged->first == MQ_TRUNCATION || logged->position == 0 ||
		logged->is_decided)
		return;
	removal.bits &= mq_bits_between(logged->first, adding->from, adding->to);
	if (removal.bits == 0)
		return;

	LWLockAcquire(&history->lock, LW_EXCLUSIVE);
	last = slot_of(*chain_of(&removal));
	if (last && is_same_word(&last->removal, &removal) &&
		last->removal.xid == removal.xid)
		last->removal.bits |= removal.bits;
	else
		add_slot(&removal, adding->next_xid);
	mq_ended_include(&adding->topic->removers.all, removal.xid,
					 adding->next_xid);
	pg_atomic_fetch_add_u64(&adding->topic->removers.version, 1);
	LWLockRelease(&history->lock);
}

/*
 * Call before a verdict makes tombstones of [from, to) in a numbered queue.  It
 * may be repeated.  The removers have ended, and are still in the set.
 */
void
mq_removal_history_add(MqTopic *topic, int queue, int64 from, int64 to)
{
	Adding adding = {topic, from, to, 0};

	if (!mq_may_have_removals(topic->id))
		return;
	adding.next_xid = U64FromFullTransactionId(ReadNextFullTransactionId());
	mq_removals_visit(topic->id, queue, from, to, add_if_logged, &adding);
}

/*
 * This and the next enclose whatever takes away the bytes of tombstones:
 * erasing records, and publishing segments.  After an ERROR in between, readers
 * only check more often than they need to.
 */
void
mq_shedding_begins(void)
{
	LWLockAcquire(&history->lock, LW_EXCLUSIVE);
	history->shedding.count |= 1;
	history->shedding.before = history->next;
	LWLockRelease(&history->lock);
}

void
mq_shedding_ends(void)
{
	LWLockAcquire(&history->lock, LW_EXCLUSIVE);
	history->shedding.count++;
	LWLockRelease(&history->lock);
}

MqShedding
mq_last_shedding(void)
{
	MqShedding shedding;

	LWLockAcquire(&history->lock, LW_SHARED);
	shedding = history->shedding;
	LWLockRelease(&history->lock);
	return shedding;
}

void
mq_removal_history_bounds(MqTopic *topic, MqEnded *all, MqEnded *forgotten)
{
	LWLockAcquire(&history->lock, LW_SHARED);
	*all = topic->removers.all;
	*forgotten = topic->removers.forgotten;
	LWLockRelease(&history->lock);
}

/*
 * The offsets of a word whose removers a snapshot does not see.  Their xids go
 * into an array of MQ_WORD_OFFSETS.  xmin is the snapshot's, with its epoch.
 */
uint64
mq_removal_history_of_word(uint32 topic, int queue, int64 first,
						   Snapshot snapshot, uint64 xmin, uint64 removers[])
{
	MqPastRemoval word = {.first = first, .topic = topic, .queue = queue};

	LWLockAcquire(&history->lock, LW_SHARED);
	for (const Slot *slot = slot_of(*chain_of(&word));
		 slot && slot->next_xid > xmin; slot = slot_of(slot->previous))
	{
		uint64 bits = slot->removal.bits;

		if (!is_same_word(&slot->removal, &word) || slot->removal.xid < xmin ||
			!XidInMVCCSnapshot((TransactionId) slot->removal.xid, snapshot))
			continue;
		word.bits |= bits;
		for (; bits != 0; bits &= bits - 1)
			removers[pg_rightmost_one_pos64(bits)] = slot->removal.xid;
	}
	LWLockRelease(&history->lock);
	return word.bits;
}

/* False at the end.  A walk begins with "before" as high as it likes. */
bool
mq_removal_history_next(MqRemovalWalk *walk, MqPastRemoval *removal)
{
	bool found = false;

	LWLockAcquire(&history->lock, LW_SHARED);
	walk->before = Min(walk->before, history->next);
	while (!found && walk->before > 0)
	{
		const Slot *slot = slot_of(--walk->before);

		if (!slot || slot->next_xid < walk->xmax)
			walk->before = 0;
		else if (slot->removal.topic == walk->topic)
		{
			*removal = slot->removal;
			found = true;
		}
	}
	LWLockRelease(&history->lock);
	return found;
}
