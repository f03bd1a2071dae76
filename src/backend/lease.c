/*
 * lease.c
 *	  Ending, extending and failing leases, and dealing with dead letters.
 *
 * Like an UPDATE, each waits for a transaction that is changing the same
 * message, and then looks again.  It does not wait for one that has merely
 * pulled it and is not committing yet: that lease is nobody else's so far.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "backend/consume.h"
#include "backend/pulled.h"
#include "backend/xact.h"

/* Months and days as they fall from now on. */
int64
mq_interval_us(const Interval *interval)
{
	TimestampTz now;
	TimestampTz then;

	if (interval->month == 0 && interval->day == 0)
		return interval->time;
	now = GetCurrentTimestamp();
	then = DatumGetTimestampTz(DirectFunctionCall2(timestamptz_pl_interval,
												   TimestampTzGetDatum(now),
												   PointerGetDatum(interval)));
	return then - now;
}

/* Called, and returns, with the topic's lock. */
static void
wait_for_holder(MqMember *member, int32 holder)
{
	LWLockRelease(&member->topic->lock);
	mq_lock_holder(holder, true);
	LWLockAcquire(&member->topic->lock, LW_EXCLUSIVE);
}

static bool
is_held_by_other(const MqPending *entry)
{
	return entry->holder != 0 && entry->holder != mq_me();
}

/*
 * Take the topic's lock and find a message that is in some state, for us to
 * change.  Returns its entry and our view of it, or 0.
 */
static int32
lock_and_find(MqMember *member, const pg_uuid_t *id, MqPendingState state,
			  int64 attempt, MqChange *view)
{
	int32 number = 0;

	mq_hold_prepare();
	LWLockAcquire(&member->topic->lock, LW_EXCLUSIVE);
	while ((number = mq_pending_find(member->subscriber, id, number)) != 0)
	{
		MqPending *entry = mq_pending_at(member->subscriber, number);
		TimestampTz now = GetCurrentTimestamp();

		*view = mq_hold_view(entry);
		if (is_held_by_other(entry) && entry->is_worth_waiting_for)
		{
			wait_for_holder(member, entry->holder);
			number = 0;
		}
		else if (!is_held_by_other(entry) &&
				 mq_pending_state(&view->head, now) == state &&
				 (attempt == MQ_ANY_ATTEMPT || attempt == view->head.attempt))
		{
			entry->is_worth_waiting_for = true;
			break;
		}
	}
	return number;
}

static bool
change_and_unlock(MqMember *member, int32 number, const MqChange *change)
{
	if (number != 0)
		mq_hold_change(member, number, change);
	LWLockRelease(&member->topic->lock);
	return number != 0;
}

bool
mq_lease_end(MqMember *member, const pg_uuid_t *id, int64 attempt)
{
	MqChange change;
	int32 number = lock_and_find(member, id, MQ_LEASED, attempt, &change);

	change.head.state = MQ_NOT_PENDING;
	return change_and_unlock(member, number, &change);
}

bool
mq_lease_extend(MqMember *member, const pg_uuid_t *id, int64 attempt,
				int64 lease_us)
{
	MqChange change;
	int32 number = lock_and_find(member, id, MQ_LEASED, attempt, &change);

	change.head.due_at = GetCurrentTimestamp() + lease_us;
	change.from_commit_us = 0;
	return change_and_unlock(member, number, &change);
}

bool
mq_dead_letter_end(MqMember *member, const pg_uuid_t *id, bool redrive)
{
	MqChange change = {0};
	int32 number = lock_and_find(member, id, MQ_DEAD, MQ_ANY_ATTEMPT, &change);

	change = (MqChange){.head = change.head};
	change.head.state = redrive ? MQ_RETRYING : MQ_NOT_PENDING;
	change.head.attempt = 1;
	change.head.due_at = GetCurrentTimestamp();
	return change_and_unlock(member, number, &change);
}

/* The entry that we hold for a message we pulled, or 0. */
static int32
entry_of(const MqPulled *pulled)
{
	MqSubscriber *group = pulled->member->subscriber;
	int32 number = 0;

	while ((number = mq_pending_find(group, &pulled->id, number)) != 0)
	{
		const MqPending *entry = mq_pending_at(group, number);

		if (entry->holder == mq_me() && entry->head.queue == pulled->queue &&
			entry->head.queue_offset == pulled->queue_offset)
			break;
	}
	return number;
}

static MqChange
view_of(const MqPulled *pulled, int32 number)
{
	if (number != 0)
		return mq_hold_view(mq_pending_at(pulled->member->subscriber, number));
	return (MqChange){
		.head = {.id = pulled->id,
				 .group = pulled->member->subscriber->durable.group,
				 .message_position = pulled->position,
				 .queue_offset = pulled->queue_offset,
				 .attempt = pulled->attempt,
				 .queue = pulled->queue}};
}

/* Unless a seek has since moved the group back to it. */
static bool
is_still_pulled(const MqPulled *pulled, const MqMember *member)
{
	return pulled->member == member &&
		   !mq_member_went_back(member, pulled->queue, pulled->queue_offset,
								pulled->moves_before);
}

/* Messages are mostly nacked in order, so go on from the last one found. */
static const MqPulled *
find_pulled(MqMember *member, const pg_uuid_t *id, int64 attempt)
{
	static size_t last_found;
	size_t count = mq_pulled_count();

	for (size_t i = 0; i < count; i++)
	{
		const MqPulled *pulled = mq_pulled_at((last_found + i) % count);

		if (memcmp(&pulled->id, id, UUID_LEN) != 0 ||
			!is_still_pulled(pulled, member) ||
			(attempt != MQ_ANY_ATTEMPT && attempt != pulled->attempt) ||
			view_of(pulled, entry_of(pulled)).was_nacked)
			continue;
		last_found = (last_found + i) % count;
		return pulled;
	}
	return NULL;
}

/* Returns its entry, which it may not have had. */
static int32
make_pending(MqMember *member, int32 number, const MqChange *change)
{
	if (number != 0)
		mq_hold_change(member, number, change);
	else
		number = mq_hold_new(member, change);
	if (number == 0)
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg(
				 "the message at offset %lld of queue %d has expired since it was pulled",
				 (long long) change->head.queue_offset, change->head.queue),
			 errhint(
				 "Retention waits for a group with keep_unread, up to mqstore.max_retention.")));
	return number;
}

/* Due at once, and with no attempt counted: the failed one blocks it. */
static void
put_back(MqMember *member, int32 number, MqPendingHead head, TimestampTz now)
{
	head.state = MQ_RETRYING;
	head.due_at = now;
	(void) make_pending(member, number, &(MqChange){.head = head});
}

static void
put_back_leased(MqMember *member, int32 failed, TimestampTz now)
{
	MqSubscriber *group = member->subscriber;
	int32 number = mq_pending_at(group, failed)->later;

	while (number != 0)
	{
		const MqPending *entry = mq_pending_at(group, number);
		MqChange view = mq_hold_view(entry);

		if (is_held_by_other(entry))
		{
			wait_for_holder(member, entry->holder);
			number = failed;
		}
		else if (mq_pending_state(&view.head, now) == MQ_LEASED)
			put_back(member, number, view.head, now);
		number = mq_pending_at(group, number)->later;
	}
}

static void
put_back_pulled(MqMember *member, const MqPendingHead *failed, TimestampTz now)
{
	for (size_t i = 0; i < mq_pulled_count(); i++)
	{
		const MqPulled *pulled = mq_pulled_at(i);
		MqChange view;
		int32 number;

		if (pulled->queue != failed->queue ||
			pulled->queue_offset <= failed->queue_offset ||
			!is_still_pulled(pulled, member))
			continue;
		number = entry_of(pulled);
		view = view_of(pulled, number);
		if (view.head.state == MQ_NOT_PENDING)
			put_back(member, number, view.head, now);
	}
}

static MqChange
after_failure(MqPendingHead head, const MqGroup *group, const MqNack *nack,
			  TimestampTz now)
{
	MqChange change = {.head = head, .was_nacked = true};

	if (nack->reason)
	{
		int length = pg_mbcliplen(nack->reason, strlen(nack->reason),
								  MQ_MAX_REASON_BYTES);
		char *copy = MemoryContextAllocZero(mq_xact_context, length + 1);

		change.reason = memcpy(copy, nack->reason, length);
	}
	change.head.due_at = now;
	if (nack->dead || head.attempt >= group->max_attempts)
	{
		change.head.state = MQ_DEAD;
		return change;
	}
	change.head.state = MQ_RETRYING;
	change.head.attempt++;
	change.from_commit_us =
		nack->has_delay ?
			nack->delay_us :
			mq_interval_us(&group->retry_delays[Min(head.attempt,
													group->retry_delay_count) -
												1]);
	return change;
}

/* False if the message is neither leased nor pulled by this transaction. */
bool
mq_lease_nack(MqMember *member, const MqGroup *group, const pg_uuid_t *id,
			  const MqNack *nack)
{
	MqChange change;
	int32 number = lock_and_find(member, id, MQ_LEASED, nack->attempt,
								 &change);
	TimestampTz now = GetCurrentTimestamp();

	if (number == 0)
	{
		const MqPulled *pulled = find_pulled(member, id, nack->attempt);

		if (!pulled)
			return change_and_unlock(member, 0, NULL);
		number = entry_of(pulled);
		change = view_of(pulled, number);
	}
	change = after_failure(change.head, group, nack, now);
	number = make_pending(member, number, &change);
	if (group->ordered)
	{
		put_back_leased(member, number, now);
		put_back_pulled(member, &change.head, now);
	}
	LWLockRelease(&member->topic->lock);
	return true;
}

/* Forget each queue's pending messages from an offset on, or else all. */
void
mq_forget_pending(MqMember *member, const int64 *from_offsets)
{
	mq_hold_prepare();
	LWLockAcquire(&member->topic->lock, LW_EXCLUSIVE);
	mq_foreach_pending(number, member->subscriber)
	{
		const MqPending *entry = mq_pending_at(member->subscriber, number);
		MqChange change = {.head = entry->head};

		change.head.state = MQ_NOT_PENDING;
		if (!is_held_by_other(entry) &&
			(!from_offsets ||
			 entry->head.queue_offset >= from_offsets[entry->head.queue]))
			mq_hold_change(member, number, &change);
	}
	LWLockRelease(&member->topic->lock);
}
