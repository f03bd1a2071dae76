/*
 * cancellations.c
 *	  The delayed messages that have lately been taken back.
 *
 * This is to the delayed queue what removal_history.c is to the numbered ones.
 * But that queue soon forgets its tombstones, so each slot has one message with
 * its position.  The ring is apart, so that a busy rescheduler does not make
 * snapshots too old to read the topics' tables.
 *
 * The readers' side is log/read/recall.c.
 */
#include "postgres.h"

#include "access/transam.h"
#include "storage/lwlock.h"
#include "storage/shmem.h"

#include "shared/cancellations.h"
#include "shared/removal_set.h"

/* The ring's size is this fraction of the budget, and comes on top of it. */
#define BUDGET_FRACTION 16

typedef struct Slot
{
	MqCancellation cancellation;
	uint64 next_xid; /* when it was added */
	uint32 topic;
} Slot;

typedef struct Ring
{
	LWLock lock;  /* also covers each topic's cancellers */
	uint64 count; /* ever added */
	Slot slots[FLEXIBLE_ARRAY_MEMBER];
} Ring;

static Ring *ring;

static uint64
capacity(void)
{
	return mq_area_budget() / BUDGET_FRACTION / sizeof(Slot);
}

Size
mq_cancellations_size(void)
{
	return CACHELINEALIGN(sizeof(Ring) + capacity() * sizeof(Slot));
}

/* Needs AddinShmemInitLock. */
void
mq_cancellations_start(int tranche)
{
	bool found;

	ring = ShmemInitStruct("mqstore cancellations", mq_cancellations_size(),
						   &found);
	if (found)
		return;
	LWLockInitialize(&ring->lock, tranche);
	ring->count = 0;
}

typedef struct Remover
{
	int64 offset;
	uint64 position; /* of its CONTROL record */
	uint64 xid;
} Remover;

/* In recovery, one that has aborted may be there before the one that committed. */
static void
find_last(const MqRemoval *removal, void *argument)
{
	Remover *last = argument;

	if (removal->first != MQ_TRUNCATION && !removal->is_decided &&
		removal->position > last->position &&
		mq_removal_has(removal, last->offset))
		*last = (Remover){last->offset, removal->position, removal->xid};
}

/*
 * Call before a verdict makes a tombstone in the delayed queue.  It may be
 * repeated.  The remover, if there is one, has ended and is still in the set.
 */
void
mq_cancellation_add(MqTopic *topic, int64 offset, uint64 position)
{
	Remover remover = {.offset = offset};
	uint64 next_xid;
	MqTopic *loser;
	Slot *slot;

	mq_removals_visit(topic->id, MQ_DELAYED_QUEUE, offset, offset + 1,
					  find_last, &remover);
	if (remover.position == 0)
		return;
	next_xid = U64FromFullTransactionId(ReadNextFullTransactionId());

	LWLockAcquire(&ring->lock, LW_EXCLUSIVE);
	slot = &ring->slots[ring->count % capacity()];
	loser = ring->count++ >= capacity() ? mq_topic_by_id(slot->topic) : NULL;
	if (loser)
		mq_ended_include(&loser->cancellers.forgotten, slot->cancellation.xid,
						 slot->next_xid);
	*slot = (Slot){{remover.xid, position, offset}, next_xid, topic->id};
	mq_ended_include(&topic->cancellers.all, remover.xid, next_xid);
	LWLockRelease(&ring->lock);
}

/* A truncation counts for every snapshot. */
void
mq_cancellations_truncate(MqTopic *topic, int64 end)
{
	LWLockAcquire(&ring->lock, LW_EXCLUSIVE);
	topic->cancellers.truncated_to = Max(topic->cancellers.truncated_to, end);
	LWLockRelease(&ring->lock);
}

MqCancellers
mq_cancellers_of(const MqTopic *topic)
{
	MqCancellers cancellers;

	LWLockAcquire(&ring->lock, LW_SHARED);
	cancellers = topic->cancellers;
	LWLockRelease(&ring->lock);
	return cancellers;
}

/* As mq_removal_history_next(). */
bool
mq_cancellation_next(MqRemovalWalk *walk, MqCancellation *cancellation)
{
	bool found = false;

	LWLockAcquire(&ring->lock, LW_SHARED);
	walk->before = Min(walk->before, ring->count);
	while (!found && walk->before > 0)
	{
		const Slot *slot = &ring->slots[--walk->before % capacity()];

		if (ring->count - walk->before > capacity() ||
			slot->next_xid < walk->xmax)
			walk->before = 0;
		else if (slot->topic == walk->topic)
		{
			*cancellation = slot->cancellation;
			found = true;
		}
	}
	LWLockRelease(&ring->lock);
	return found;
}
