/*
 * lease.c
 *	  Ending, extending and failing leases, and dealing with dead letters.
 *
 * "attempt" counts deliveries, and so rises however a message comes back: that
 * is what fences off a stale worker.  "failures" counts nacks and expired
 * leases, and alone decides the delay and when a message is dead.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "backend/consume/lease.h"
#include "backend/consume/member.h"
#include "backend/consume/pulled.h"
#include "backend/remove/removed.h"
#include "backend/xact.h"
#include "log/read/queue.h"
#include "log/request.h"
#include "pending/records.h"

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

static MqChange *
hold(MqMember *member, const pg_uuid_t *id, MqWanted wanted, int64 attempt)
{
	MqChange *change = mq_pending_hold_id(member->subscriber, mq_holder(), id,
										  wanted, attempt);

	if (change)
		mq_xact_will_change(member->topic);
	return change;
}

/* For the last hold: a new record says who has the message, like the old. */
static void
keep_consumer(MqChange *change)
{
	const MqHolder *holder = mq_holder_so_far();
	MqPendingInfo old = {.delivery = change->delivery,
						 .place = holder->holds[holder->count - 1].old_place};
	MqDeliveryNote note;
	MqDamage ignored;

	if (change->note.consumer || !old.delivery.has_consumer)
		return;
	mq_wait_for_position(old.place.position + 1);
	if (mq_pending_read_note(&old, &note, &ignored) && note.consumer)
		change->note.consumer = MemoryContextStrdup(mq_xact_context,
													note.consumer);
}

/* Work that was done late is done all the same, and must not be repeated. */
bool
mq_lease_end(MqMember *member, const pg_uuid_t *id, int64 attempt)
{
	MqChange *change = hold(member, id, MQ_ANY_LEASE, attempt);

	if (!change)
		return false;
	change->delivery.state = MQ_NOT_PENDING;
	change->was_pulled = false;
	return true;
}

bool
mq_lease_extend(MqMember *member, const pg_uuid_t *id, int64 attempt,
				int64 lease_us)
{
	MqChange *change = hold(member, id, MQ_RUNNING_LEASE, attempt);

	if (!change)
		return false;
	change->delivery.due_at = GetCurrentTimestamp() + lease_us;
	change->from_commit_us = 0;
	keep_consumer(change);
	return true;
}

bool
mq_dead_letter_end(MqMember *member, const pg_uuid_t *id, bool redrive)
{
	MqChange *change = hold(member, id, MQ_DEAD_LETTER, MQ_ANY_ATTEMPT);

	if (!change)
		return false;
	*change = (MqChange){
		.delivery = {.id = *id,
					 .address = change->delivery.address,
					 .key_hash = change->delivery.key_hash,
					 .due_at = GetCurrentTimestamp(),
					 .attempt = 1,
					 .state = redrive ? MQ_RETRYING : MQ_NOT_PENDING}};
	return true;
}

/*
 * Whether the last hold is the first on a message that compaction has taken.
 * The worker looks for holds after it has made a tombstone, so one sees the other.
 */
static bool
came_too_late(MqMember *member, const MqAddress *address)
{
	const MqHolder *holder = mq_holder_so_far();
	const MqHold *last = &holder->holds[holder->count - 1];

	return last->replaces == 0 && last->old_place.size == 0 &&
		   !mq_queue_has(member->topic, address->queue, address->offset);
}

/* For a message that was pulled without a lease. */
static MqChange *
hold_pulled(MqMember *member, const MqDelivery *delivery)
{
	const MqAddress *address = &delivery->address;
	MqChange *change = mq_pending_hold_message(
		member->subscriber, mq_holder(), delivery,
		&mq_queue(member->topic, address->queue)->min_offset);

	if (!change || came_too_late(member, address))
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg(
				 "the message at offset %lld of queue %d has expired since it was pulled",
				 (long long) address->offset, address->queue),
			 errhint(
				 "Retention waits for a group with keep_unread, up to mqstore.max_retention.")));
	mq_xact_will_change(member->topic);
	change->note.consumer = member->label;
	return change;
}

/* Due again at once, with no failure counted. */
static void
put_back(MqChange *change)
{
	keep_consumer(change);
	*change = (MqChange){.delivery = change->delivery,
						 .note.consumer = change->note.consumer};
	change->delivery.state = MQ_RETRYING;
	change->delivery.attempt = mq_one_more(change->delivery.attempt);
	change->delivery.due_at = change->delivery.changed_at =
		GetCurrentTimestamp();
}

/* Whatever is out behind the message that was just handed back. */
static void
put_back_later(MqMember *member, MqDelivery failed, bool by_key)
{
	int cursor = 0;
	MqDelivery pulled;
	MqChange *change;

	while ((change = mq_pending_hold_follower(member->subscriber, mq_holder(),
											  by_key)))
		if (!mq_is_removed(member->topic, &change->delivery.address))
			put_back(change);

	while (mq_pulled_next_behind(member, &failed, by_key, &cursor, &pulled))
		if (!mq_is_removed(member->topic, &pulled.address))
			put_back(hold_pulled(member, &pulled));
}

/* A copy that lasts the transaction. */
static const char *
keep_reason(const char *reason)
{
	int length = pg_mbcliplen(reason, strlen(reason), MQ_MAX_REASON_BYTES);

	return memcpy(MemoryContextAllocZero(mq_xact_context, length + 1), reason,
				  length);
}

static void
hand_back(MqChange *change, const MqGroup *group, const MqNack *nack)
{
	MqDelivery *delivery = &change->delivery;

	put_back(change);
	change->was_nacked = true;
	change->from_commit_us = nack->delay_us;
	if (nack->is_release)
		return;
	change->note.reason = nack->reason ? keep_reason(nack->reason) : NULL;
	delivery->failures = mq_one_more(delivery->failures);
	if (nack->dead || delivery->failures >= group->max_attempts)
	{
		delivery->state = MQ_DEAD;
		delivery->attempt--;
		change->from_commit_us = 0;
	}
	else if (!nack->has_delay)
		change->from_commit_us = mq_interval_us(
			&group->retry_delays[Min(Max(delivery->failures, 1),
									 group->retry_delay_count) -
								 1]);
}

/* For a message that is leased, or was pulled by this transaction. */
bool
mq_lease_nack(MqMember *member, const MqGroup *group, const pg_uuid_t *id,
			  const MqNack *nack)
{
	bool by_key = group->ordered_by_key ||
				  (group->by_key_is_unset && member->has_pulled_by_key);
	MqDelivery pulled;
	MqChange *change;

	mq_member_keep_order(member, group->ordered, by_key);
	change = hold(member, id, MQ_RUNNING_LEASE, nack->attempt);
	if (!change && mq_pulled_find(member, id, nack->attempt, &pulled) &&
		!mq_is_removed(member->topic, &pulled.address))
		change = hold_pulled(member, &pulled);
	if (!change)
		return false;
	hand_back(change, group, nack);
	if (group->ordered)
		mq_stop_open_pulls(member, change->delivery.address.queue);
	if (group->ordered || (by_key && change->delivery.key_hash != 0))
		put_back_later(member, change->delivery, by_key);
	return true;
}
