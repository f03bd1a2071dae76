/*
 * notify.c
 *	  Telling the launcher of handlers which topics have changed.
 *
 * Whatever would wake a topic's waiters stirs it, if one of its groups has had
 * a handler.  It is listed once, until the launcher comes to look at it.
 */
#include "postgres.h"

#include "shared/notify.h"

/* Cannot fail. */
void
mq_stir(MqSubscribers *all)
{
	MqStirs *stirs = &mq_shared->stirs;
	Latch *launcher;

	if (!all->has_handlers || pg_atomic_exchange_u32(&all->is_stirred, 1))
		return;
	SpinLockAcquire(&stirs->mutex);
	if (stirs->count < MQ_MAX_STIRS)
		stirs->topics[stirs->count] = all->topic;
	stirs->count = Min(stirs->count + 1, MQ_ALL_STIRRED);
	launcher = stirs->launcher;
	SpinLockRelease(&stirs->mutex);
	if (launcher)
		SetLatch(launcher);
	else
		mq_wake_worker();
}

/* Before the look, so that no later change goes unnoticed. */
void
mq_unstir(MqSubscribers *all)
{
	(void) pg_atomic_exchange_u32(&all->is_stirred, 0);
}

/* Empty the list into MQ_MAX_STIRS ids.  Returns how many, or MQ_ALL_STIRRED. */
uint32
mq_stirs_take(uint32 *topics)
{
	MqStirs *stirs = &mq_shared->stirs;
	uint32 count;

	SpinLockAcquire(&stirs->mutex);
	count = stirs->count;
	memcpy(topics, stirs->topics, Min(count, MQ_MAX_STIRS) * sizeof(uint32));
	stirs->count = 0;
	SpinLockRelease(&stirs->mutex);
	return count;
}
