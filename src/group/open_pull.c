/*
 * open_pull.c
 *	  Which new messages each open transaction has pulled.
 *
 * A remover waits for just those who have its messages: otherwise two consumers
 * that delete what they pull would deadlock.  So each process keeps ranges of
 * offsets in a slot of its own, which no other pull touches.
 *
 * A pull says that it is reading before it looks for removals, and a remover
 * enters its removals before it looks here.  Either the pull stops at the
 * message, or the remover sits out the reading and finds the range.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/proc.h"
#include "storage/shmem.h"
#include "storage/spin.h"
#include "utils/wait_event.h"

#include "compat.h"
#include "group/offset_bits.h"
#include "group/open_pull.h"
#include "store/files/readers.h"

/* With more, ranges are widened, and a remover may wait without need. */
#define MAX_RANGES 32

typedef struct Slot
{
	slock_t mutex;
	uint32 reading; /* the topic of a pull that is under way, or 0 */
	uint32 pulls;	/* begun so far */
	int count;
	MqOpenPull ranges[MAX_RANGES];
} Slot;

static Slot *slots;

/* Of the pull that is under way; not in the slot yet. */
static MqOpenPull current;

Size
mq_open_pulls_size(void)
{
	return CACHELINEALIGN(MaxBackends * sizeof(Slot));
}

/* Needs AddinShmemInitLock. */
void
mq_open_pulls_start(void)
{
	bool found;

	slots = ShmemInitStruct("mqstore pulls", mq_open_pulls_size(), &found);
	for (int i = 0; !found && i < MaxBackends; i++)
	{
		slots[i] = (Slot){0};
		SpinLockInit(&slots[i].mutex);
	}
}

static Slot *
my_slot(void)
{
	Assert(MQ_MY_PROC_NUMBER < MaxBackends);
	return &slots[MQ_MY_PROC_NUMBER];
}

/* The range of a full slot that grows least by taking in another. */
static MqOpenPull *
nearest_range(Slot *slot, const MqOpenPull *range)
{
	MqOpenPull *nearest = &slot->ranges[MAX_RANGES - 1];

	for (int i = 0; i < MAX_RANGES; i++)
	{
		if (slot->ranges[i].topic != range->topic)
			continue;
		nearest = &slot->ranges[i];
		if (nearest->queue == range->queue || nearest->queue == MQ_EVERY_QUEUE)
			break;
	}
	return nearest;
}

static void
widen(MqOpenPull *range, const MqOpenPull *by)
{
	if (range->topic != by->topic)
		range->topic = MQ_EVERY_TOPIC;
	if (range->queue != by->queue)
		range->queue = MQ_EVERY_QUEUE;
	range->from = Min(range->from, by->from);
	range->to = Max(range->to, by->to);
}

/* Move the current range into the slot, and say what is read from now on. */
static void
publish(uint32 reading)
{
	Slot *slot = my_slot();
	bool is_full = slot->count == MAX_RANGES;
	MqOpenPull *nearest = is_full ? nearest_range(slot, &current) : NULL;

	SpinLockAcquire(&slot->mutex);
	if (current.from < current.to && is_full)
		widen(nearest, &current);
	else if (current.from < current.to)
		slot->ranges[slot->count++] = current;
	slot->pulls += reading != slot->reading;
	slot->reading = reading;
	SpinLockRelease(&slot->mutex);
	current.from = current.to = 0;
}

void
mq_open_pull_begin(uint32 topic)
{
	current = (MqOpenPull){.topic = topic};
	GET_VXID_FROM_PGPROC(current.transaction, *MyProc);
	publish(topic);
	mq_begin_reading();
	pg_memory_barrier();
}

void
mq_open_pull_add(const MqAddress *address)
{
	Assert(my_slot()->reading != 0);
	if (current.to != 0 &&
		(address->queue != current.queue || address->offset < current.from))
		publish(current.topic);
	if (current.to == 0)
	{
		current.queue = address->queue;
		current.from = address->offset;
	}
	current.to = Max(current.to, address->offset + 1);
}

void
mq_open_pull_end(void)
{
	mq_end_reading();
	publish(0);
}

int
mq_open_pull_count(void)
{
	return my_slot()->count;
}

/* Also ends a pull that has failed. */
void
mq_open_pulls_truncate(int count)
{
	Slot *slot = my_slot();

	if (slot->count == count && slot->reading == 0)
		return;
	SpinLockAcquire(&slot->mutex);
	slot->count = count;
	slot->pulls++;
	slot->reading = 0;
	SpinLockRelease(&slot->mutex);
}

static void
nap(void)
{
	(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
					 1, PG_WAIT_EXTENSION);
	ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
}

static void
copy_slot(Slot *slot, Slot *copy)
{
	SpinLockAcquire(&slot->mutex);
	memcpy(copy, slot,
		   offsetof(Slot, ranges) + slot->count * sizeof(MqOpenPull));
	SpinLockRelease(&slot->mutex);
}

/* MqOpenPull pointers.  Waits for the pulls that are reading the topic now. */
List *
mq_open_pulls_of_others(uint32 topic)
{
	List *pulls = NIL;

	pg_memory_barrier();
	for (Slot *slot = slots; slot < slots + MaxBackends; slot++)
	{
		Slot copy;

		if (slot == my_slot())
			continue;
		copy_slot(slot, &copy);
		for (uint32 seen = copy.pulls;
			 copy.reading == topic && copy.pulls == seen;
			 copy_slot(slot, &copy))
			nap();
		for (int i = 0; i < copy.count; i++)
			if (copy.ranges[i].topic == topic ||
				copy.ranges[i].topic == MQ_EVERY_TOPIC)
				pulls = lappend(pulls,
								memcpy(palloc(sizeof(MqOpenPull)),
									   &copy.ranges[i], sizeof(MqOpenPull)));
	}
	return pulls;
}

/* Whether it may have any of some offsets: bit n stands for first + n. */
bool
mq_open_pull_has(const MqOpenPull *pull, int queue, int64 first, uint64 bits)
{
	return (pull->queue == queue || pull->queue == MQ_EVERY_QUEUE) &&
		   (bits & mq_bits_between(first, pull->from, pull->to)) != 0;
}

/* Of a process, by its number + 1; invalid if its transaction is ending. */
VirtualTransactionId
mq_transaction_of(int32 process)
{
	VirtualTransactionId transaction;

	GET_VXID_FROM_PGPROC(transaction, *GetPGProcByNumber(process - 1));
	return transaction;
}

/* For one that may have no xid.  After an invalid one, the caller looks again. */
void
mq_wait_for_transaction(VirtualTransactionId transaction)
{
	if (VirtualTransactionIdIsValid(transaction))
		(void) VirtualXactLock(transaction, true);
	else
		nap();
}
