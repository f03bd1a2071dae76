/*
 * waiters.h
 *	  The sessions that wait for something to pull from one topic.
 */
#ifndef MQ_WAITERS_H
#define MQ_WAITERS_H

#include "storage/lwlock.h"

#include "shmem/tree.h"

typedef enum MqSignal
{
	MQ_NO_SIGNAL,
	MQ_LOOK_SOON, /* the one before has left to pull: see if it does */
	MQ_LOOK_NOW
} MqSignal;

typedef struct MqWaiters
{
	LWLock lock; /* covers the next two */
	MqTree tree;
	uint64 arrivals;
	pg_atomic_uint32 count;
} MqWaiters;

typedef struct MqWaiter MqWaiter;

extern void mq_waiters_init(MqWaiters *waiters, int tranche);
extern void mq_waiters_wake(MqWaiters *waiters);

extern MqWaiter *mq_waiter_add(MqWaiters *waiters, uint64 line);
extern void mq_waiter_remove(MqWaiters *waiters, MqWaiter *waiter,
							 MqSignal to_next);
extern bool mq_waiter_is_first(MqWaiters *waiters, const MqWaiter *waiter);
extern MqSignal mq_waiter_take_signal(MqWaiter *waiter);

static inline bool
mq_has_waiters(MqWaiters *waiters)
{
	return pg_atomic_read_u32(&waiters->count) > 0;
}

#endif
