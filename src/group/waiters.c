/*
 * waiters.c
 *	  The sessions that wait for something to pull from one topic.
 *
 * Those who would all see the same stand in one line.  The newest is the first
 * waiter: it alone is woken by changes and follows due times, so a message costs
 * the same with two waiters as with two hundred.  When it leaves, for whatever
 * reason, it signals the next.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/latch.h"

#include "group/waiters.h"

struct MqWaiter
{
	MqBlock block;
	MqTreeLinks links;
	uint64 line;
	uint64 arrival;
	Latch *latch;
	pg_atomic_uint32 signals; /* a bit for each */
};

static int
compare_waiters(const void *a, const void *b)
{
	const MqWaiter *left = a;
	const MqWaiter *right = b;

	if (left->line != right->line)
		return MQ_COMPARE(left->line, right->line);
	return MQ_COMPARE(right->arrival, left->arrival);
}

static const MqTreeOrder newest_first = {offsetof(MqWaiter, links),
										 compare_waiters};

void
mq_waiters_init(MqWaiters *waiters, int tranche)
{
	LWLockInitialize(&waiters->lock, tranche);
	pg_atomic_init_u32(&waiters->count, 0);
}

/* Of this line, or else of a later one; NULL if there is none. */
static MqWaiter *
first_from(MqWaiters *waiters, uint64 line)
{
	MqWaiter probe = {.line = line, .arrival = PG_UINT64_MAX};

	Assert(LWLockHeldByMe(&waiters->lock));
	return mq_tree_first_from(waiters->tree, &newest_first, &probe);
}

static void
send_signal(MqWaiter *waiter, MqSignal signal)
{
	pg_atomic_fetch_or_u32(&waiter->signals, signal);
	SetLatch(waiter->latch);
}

/* Something has changed.  Cannot fail. */
void
mq_waiters_wake(MqWaiters *waiters)
{
	pg_memory_barrier();
	if (!mq_has_waiters(waiters))
		return;
	LWLockAcquire(&waiters->lock, LW_SHARED);
	for (MqWaiter *first = first_from(waiters, 0); first;
		 first = first_from(waiters, first->line + 1))
		send_signal(first, MQ_LOOK_NOW);
	LWLockRelease(&waiters->lock);
}

/* The caller then looks.  Connections bound these, so none is refused. */
MqWaiter *
mq_waiter_add(MqWaiters *waiters, uint64 line)
{
	MqWaiter *waiter = mq_area_allocate(MQ_SHARE_PENDING, sizeof(MqWaiter),
										MQ_IS_LOGGED);

	waiter->line = line >> 1; /* so that every line has a next */
	waiter->latch = MyLatch;
	pg_atomic_init_u32(&waiter->signals, 0);
	LWLockAcquire(&waiters->lock, LW_EXCLUSIVE);
	waiter->arrival = ++waiters->arrivals;
	mq_tree_insert(&waiters->tree, &newest_first, waiter);
	pg_atomic_fetch_add_u32(&waiters->count, 1);
	LWLockRelease(&waiters->lock);
	return waiter;
}

/* Cannot fail. */
void
mq_waiter_remove(MqWaiters *waiters, MqWaiter *waiter, MqSignal to_next)
{
	bool was_first;
	MqWaiter *next;

	LWLockAcquire(&waiters->lock, LW_EXCLUSIVE);
	was_first = first_from(waiters, waiter->line) == waiter;
	mq_tree_remove(&waiters->tree, &newest_first, waiter);
	pg_atomic_fetch_sub_u32(&waiters->count, 1);
	next = first_from(waiters, waiter->line);
	if (was_first && next && next->line == waiter->line)
		send_signal(next, to_next);
	LWLockRelease(&waiters->lock);
	mq_area_free(MQ_SHARE_PENDING, waiter, sizeof(MqWaiter));
}

bool
mq_waiter_is_first(MqWaiters *waiters, const MqWaiter *waiter)
{
	bool is_first;

	LWLockAcquire(&waiters->lock, LW_SHARED);
	is_first = first_from(waiters, waiter->line) == waiter;
	LWLockRelease(&waiters->lock);
	return is_first;
}

/* The most urgent since the last call. */
MqSignal
mq_waiter_take_signal(MqWaiter *waiter)
{
	uint32 signals = pg_atomic_exchange_u32(&waiter->signals, 0);

	return signals & MQ_LOOK_NOW ? MQ_LOOK_NOW : signals;
}
