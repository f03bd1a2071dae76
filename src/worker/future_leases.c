/*
 * future_leases.c
 *	  Ending the leases and retries that a clock which was ahead has given out.
 *
 * After the clock is set back, they would last longer by the step, which may be
 * years.  But each began before the step.  So once the worker has run for as
 * long as one was meant to last, it makes it due.
 *
 * Only shared memory is changed.  After a restart, it all happens again.
 */
#include "postgres.h"

#include "pending/list.h"
#include "shared/store_clock.h"
#include "shared/topic.h"
#include "worker/future_leases.h"
#include "yield.h"

#define BATCH 256

/* The stamps stand still for small steps, and so may be this much off. */
#define MARGIN_US (5 * USECS_PER_SEC)

/* Looking takes at most one part in so many of the worker's time. */
#define PAUSE 100

/* The last step, as of the last look, and when the next is due. */
typedef struct Watch
{
	MqClockStep step;
	MqInstant next_look;
} Watch;

static Watch watch;

/* How much longer a lease or retry from the future has to run; else MQ_NEVER. */
static int64
time_left(const MqClock *clock, const MqDelivery *delivery)
{
	if (delivery->state == MQ_NOT_PENDING || delivery->state == MQ_DEAD ||
		delivery->changed_at == 0 ||
		delivery->changed_at <= clock->now + MARGIN_US ||
		delivery->due_at < delivery->changed_at)
		return MQ_NEVER;
	for (int i = clock->steps.count - 1; i >= 0; i--)
		if (clock->steps.items[i].high + MARGIN_US >= delivery->changed_at)
			return delivery->due_at - delivery->changed_at -
				   clock->steps.items[i].age;
	return MQ_NEVER;
}

/* False if it has changed since it was listed, or is held. */
static bool
make_due(MqSubscriber *group, const MqDelivery *seen, TimestampTz now)
{
	MqPending *entry;
	bool is_same;

	LWLockAcquire(&group->lock, LW_EXCLUSIVE);
	entry = mq_set_first_with_id(mq_set_of(group), &seen->id, &seen->address);
	is_same = entry && entry->holder == 0 &&
			  mq_address_compare(&entry->delivery.address, &seen->address) ==
				  0 &&
			  entry->delivery.due_at == seen->due_at;
	if (is_same)
	{
		MqDelivery due = entry->delivery;

		due.due_at = due.changed_at = now;
		mq_set_hold(mq_set_of(group), entry, -1);
		mq_set_release(mq_set_of(group), entry, &due);
	}
	LWLockRelease(&group->lock);
	return is_same;
}

/* Returns the least time that any of the group's has left.  Yields. */
static int64
look_at_group(MqTopic *topic, MqSubscriber *group)
{
	MqPendingInfo batch[BATCH];
	MqAddress after = MQ_BEFORE_ALL;
	int64 least = MQ_NEVER;
	int count;

	while ((count = mq_pending_list(group, NULL, false, &after, batch, BATCH)))
	{
		MqClock clock = mq_clock_read();

		for (int i = 0; i < count; i++)
		{
			int64 left = time_left(&clock, &batch[i].delivery);

			if (left <= 0 && make_due(group, &batch[i].delivery, clock.now))
				mq_topic_wake(topic);
			else
				least = Min(least, Max(left, 0));
		}
		mq_yield();
	}
	return least;
}

/* A job.  It looks after each step back, and again when the next one is over. */
bool
mq_end_future_leases(bool asked)
{
	MqClock clock = mq_clock_read();
	const MqClockStep *last =
		&clock.steps.items[Max(clock.steps.count, 1) - 1];
	MqInstant began = mq_instant();
	int64 least = MQ_NEVER;

	(void) asked;
	if (clock.steps.count == 0)
		return true;
	if (last->position != watch.step.position || last->high != watch.step.high)
		watch = (Watch){*last, 0};
	if (began < watch.next_look)
		return true;
	mq_foreach_topic(topic)
		for (MqSubscriber *group = mq_group_from(&topic->subscribers, 0);
			 group; group = mq_group_from(&topic->subscribers,
										  group->durable.group + 1))
		{
			int64 left = look_at_group(topic, group);

			least = Min(least, left);
		}

	/* A transaction from before the step may commit late: look ever less often. */
	if (last->passed_at == 0)
		least = Min(least, last->age);
	watch.next_look = least == MQ_NEVER ?
						  MQ_NEVER :
						  began + Max(least, PAUSE * (mq_instant() - began));
	return true;
}
