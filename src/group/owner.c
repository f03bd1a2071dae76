/*
 * owner.c
 *	  Finding and waiting for the transactions that have pulled some messages.
 *
 * A remover waits for just those who have its messages: otherwise two consumers
 * that delete what they pull would deadlock.  It has entered its removals
 * before it looks at the ranges.  A pull looks for removals under the lock with
 * which it takes a range, or while the range says that it is growing.  So
 * either the pull stops at the message, or the remover finds it in a range.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/proc.h"
#include "utils/wait_event.h"

#include "group/offset_bits.h"
#include "group/owner.h"

/* Ample for a pull to read one message that is in memory. */
#define MAX_SPINS 1000

typedef struct OwnedRange
{
	VirtualTransactionId transaction;
	int queue;
	int64 from;
	int64 to;
} OwnedRange;

typedef struct Search
{
	int32 process;
	List *ranges;
	bool is_unsure; /* an owner is in the middle of a read, or of its end */
} Search;

static void
nap(void)
{
	(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
					 1, PG_WAIT_EXTENSION);
	ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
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

/* True once any read at the range's end that began before this call is over. */
static bool
outlast_growth(MqRange *range)
{
	int64 seen = mq_range_end(range);
	int spins = 0;

	pg_read_barrier();
	while (pg_atomic_read_u32(&range->is_growing) &&
		   mq_range_end(range) == seen)
	{
		if (++spins == MAX_SPINS)
			return false;
		pg_spin_delay();
	}
	pg_read_barrier();
	return true;
}

static void
copy_ranges(const MqSubscriber *subscriber, void *argument)
{
	Search *search = argument;

	for (int q = 0; q < subscriber->queues && subscriber->open_ranges > 0; q++)
		for (MqRange *range = NULL;
			 (range =
				  mq_bookmark_range_after(&subscriber->bookmarks[q], range));)
		{
			OwnedRange *copy;

			if (range->owner == search->process ||
				range->owner == MQ_COMMITTED_OWNER)
				continue;
			search->is_unsure |= !outlast_growth(range);
			copy = palloc(sizeof(OwnedRange));
			*copy = (OwnedRange){mq_transaction_of(range->owner), q,
								 range->from, mq_range_end(range)};
			search->ranges = lappend(search->ranges, copy);
		}
}

/* What the other processes have taken of a topic, for mq_wait_for_owners(). */
List *
mq_ranges_of_others(MqSubscribers *all, int32 process)
{
	for (;;)
	{
		Search search = {.process = process};

		pg_memory_barrier();
		mq_subscribers_visit_active(all, copy_ranges, &search);
		if (!search.is_unsure)
			return search.ranges;
		list_free_deep(search.ranges);
		nap();
	}
}

/*
 * Wait for the owners of some offsets: bit n stands for first + n.  Returns the
 * ranges that it has not waited for.
 *
 * An owner's lock on its virtual transaction id outlasts its ranges.  If that id
 * was no longer to be had, its transaction had ended but for publishing, and its
 * pending messages are held until then.
 */
List *
mq_wait_for_owners(List *ranges, int queue, int64 first, uint64 bits)
{
	ListCell *cell;

	foreach(cell, ranges)
	{
		const OwnedRange *range = lfirst(cell);

		if (range->queue != queue ||
			(bits & mq_bits_between(first, range->from, range->to)) == 0)
			continue;
		if (VirtualTransactionIdIsValid(range->transaction))
			mq_wait_for_transaction(range->transaction);
		ranges = foreach_delete_current(ranges, cell);
	}
	return ranges;
}
