/*
 * notify.c
 *	  Telling the launcher of handlers which topics have changed.
 *
 * Whatever wakes a topic's waiters also notifies the launcher, if one of its
 * groups has had a handler.  It is listed once, until the launcher looks at it.
 */
#include "postgres.h"

#include "shared/notify.h"

/*
 * List a topic for the launcher, or wake the worker to start one.  Cannot
 * fail.
 */
void
mq_notify_launcher(MqSubscribers *all)
{
	MqNotifications *notifications = &mq_shared->notifications;
	Latch *launcher;

	if (!all->has_handlers || pg_atomic_exchange_u32(&all->is_notified, 1))
		return;
	SpinLockAcquire(&notifications->mutex);
	if (notifications->count < MQ_MAX_NOTIFIED)
		notifications->topics[notifications->count] = all->topic;
	notifications->count = Min(notifications->count + 1, MQ_ALL_NOTIFIED);
	launcher = notifications->launcher;
	SpinLockRelease(&notifications->mutex);
	if (launcher)
		SetLatch(launcher);
	else
		mq_wake_worker();
}

/*
 * The launcher calls this before it looks at a topic, so that no later change
 * goes unnoticed.
 */
void
mq_rearm_notification(MqSubscribers *all)
{
	(void) pg_atomic_exchange_u32(&all->is_notified, 0);
}

/*
 * Empty the list into MQ_MAX_NOTIFIED ids.  Returns how many, or
 * MQ_ALL_NOTIFIED.
 */
uint32
mq_notifications_fetch(uint32 *topics)
{
	MqNotifications *notifications = &mq_shared->notifications;
	uint32 count;

	SpinLockAcquire(&notifications->mutex);
	count = notifications->count;
	memcpy(topics, notifications->topics,
		   Min(count, MQ_MAX_NOTIFIED) * sizeof(uint32));
	notifications->count = 0;
	SpinLockRelease(&notifications->mutex);
	return count;
}
