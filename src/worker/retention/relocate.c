/*
 * relocate.c
 *	  Copying waiting messages forward, out of files that are about to go.
 *
 * A delayed message is appended again.  A pending one gets a new PENDING
 * record, and before that a COPY of the message if its queue no longer has it.
 * Either new record retires the old entry, so a crash between any two steps
 * loses nothing.
 */
#include "postgres.h"

#include "storage/proc.h"

#include "fault.h"
#include "log/read/reader.h"
#include "log/ring.h"
#include "shared/removal_set.h"
#include "store/commitlog.h"
#include "worker/append.h"
#include "worker/pending_records.h"
#include "worker/retention/expiry.h"
#include "worker/retention/relocate.h"
#include "worker/retention/walk.h"
#include "worker/space.h"
#include "yield.h"

#define BATCH 256

/* False if there was nothing to move. */
static bool
carry_delayed(MqCarry *carry, MqTopic *topic)
{
	int64 end;
	uint64 last = 0;
	int64 count = 0;
	StringInfoData records;

	/* Trimming yields, so a timer may fire: have its tombstone applied. */
	mq_trim_internal_queues(topic);
	mq_ring_drain();

	/* No yield from here to the append, or a message could come twice. */
	end = mq_queue_next(topic, MQ_DELAYED_QUEUE);
	initStringInfo(&records);
	for (int64 offset = mq_queue_min(topic, MQ_DELAYED_QUEUE);
		 offset < end && records.len < 4 * MQ_BATCH_BYTES; offset++)
	{
		const MqRecord *record =
			mq_queue_waiting_record(topic, MQ_DELAYED_QUEUE, offset);

		if (!record && count > 0 && mq_yield_is_due())
			break;
		if (!record)
			continue;
		if (record->position >= carry->to)
			break;
		if (!mq_may_move(topic->id, MQ_DELAYED_QUEUE, offset))
		{
			carry->is_blocked = true;
			break;
		}
		mq_add_successor(&records, record, true);
		last = record->position;
		count++;
	}
	if (count == 0)
		return false;
	MQ_FAULT("carry_before");
	mq_worker_append(&records);
	MQ_FAULT("carry_after");
	mq_moving_is_over();
	mq_expire_entries(topic, MQ_DELAYED_QUEUE, last + 1);
	return true;
}

/*
 * A job.  The delayed messages of format 1 have no index entries, and get them
 * by being appended again, once a search has had to do without.
 */
bool
mq_index_old_delays(bool asked)
{
	MqCarry carry = {.to = mq_shared->converted_at};

	(void) asked;
	if (!mq_shared->wants_delays_indexed || !mq_may_release_messages())
		return true;
	mq_foreach_topic(topic)
		if (carry_delayed(&carry, topic))
			return false;
	mq_shared->wants_delays_indexed = carry.is_blocked;
	return true;
}

/* Returns where the copy is. */
static uint64
copy_message(const MqRecord *message)
{
	MqRecord header = {.type = MQ_RECORD_COPY,
					   .flags = MQ_SETTLED,
					   .queue = message->queue,
					   .topic = message->topic,
					   .xid = message->xid,
					   .offset = message->offset};
	MqRoute route = {.time = message->stored_at, .origin = message->position};
	StringInfoData records;
	uint64 position;

	if (message->type == MQ_RECORD_COPY)
		route = *mq_record_route(message);
	initStringInfo(&records);
	mq_record_add_again(&records, &header, &route, message);
	mq_worker_append(&records);
	position = ((const MqRecord *) records.data)->position;
	pfree(records.data);
	return position;
}

/* A message that cannot be read cannot be kept; its consumers are told. */
static void
carry_one(MqCarry *carry, MqTopic *topic, MqSubscriber *group,
		  const MqPendingInfo *seen, bool needs_copy)
{
	uint64 position = seen->delivery.address.position;
	const MqRecord *record;
	MqDamage damage;

	if (needs_copy && mq_read_pending_record(topic, &seen->delivery.address,
											 &record, &damage) != MQ_FOUND)
	{
		mq_note_loss(topic, &damage);
		mq_pending_abandon(group, seen);
		carry->is_incomplete = true;
		return;
	}
	if (needs_copy)
		position = copy_message(record);
	MQ_FAULT("carry_before");
	if (!mq_rewrite_pending(group, seen, position))
		carry->is_incomplete = true;
	MQ_FAULT("carry_after");
}

/* What its queue still has is in the archive, or in the segment to come. */
static bool
is_about_to_go(const MqCarry *carry, MqTopic *topic, const MqAddress *address)
{
	return address->position >= carry->from && address->position < carry->to &&
		   !mq_queue_has(topic, address->queue, address->offset);
}

/* False if there was nothing to do. */
static bool
carry_entry(MqCarry *carry, MqTopic *topic, MqSubscriber *group,
			const MqPendingInfo *info)
{
	bool needs_copy = is_about_to_go(carry, topic, &info->delivery.address);

	if (!needs_copy && (carry->only_topic != 0 || info->place.size == 0 ||
						info->place.position >= carry->to))
		return false;
	if (info->holder == 0)
		carry_one(carry, topic, group, info, needs_copy);
	else
	{
		carry->is_blocked = true;
		carry->holder = info->holder;
	}
	return true;
}

/* False if the slice is over before the group's end. */
static bool
carry_group(MqCarry *carry, MqTopic *topic, MqSubscriber *group)
{
	MqPendingInfo batch[BATCH];
	MqAddress listed = carry->after;
	int count;

	carry->is_blocked |= group->pending.is_unloaded;
	while (
		(count = mq_pending_list(group, NULL, false, &listed, batch, BATCH)))
	{
		mq_ring_drain();
		for (int i = 0; i < count; i++)
		{
			bool was_work = carry_entry(carry, topic, group, &batch[i]);

			carry->after = batch[i].delivery.address;
			if ((was_work || i == count - 1) && mq_yield_is_due())
				return false;
		}
	}
	return true;
}

/* Whether a record is, or is about to be, what a pending message hangs on. */
static bool
is_in_force(MqTopic *topic, const MqRecord *record)
{
	MqPendingInfo info = {0};
	uint64 id = mq_record_delivery(record, &info.delivery);
	MqSubscriber *group = mq_group_from(&topic->subscribers, id);

	return group && group->durable.group == id &&
		   mq_pending_refresh(group, &info) &&
		   (info.place.size == 0 || info.place.offset <= record->offset);
}

/*
 * Whether a pending message still hangs on a record before a position, as when
 * its transaction has committed and not published its records yet.  Yields.
 */
static bool
needs_old_records(MqTopic *topic, uint64 position)
{
	int64 offset = mq_queue_min(topic, MQ_PENDING_QUEUE);
	const MqRecord *record;
	MqFound found;

	while ((found = mq_walk_internal(topic, MQ_PENDING_QUEUE, &offset,
									 position, &record)) != MQ_FOUND_EXPIRED)
		if (found == MQ_FOUND && is_in_force(topic, record))
			return true;
	return false;
}

/* False if the slice is over before the topic's end. */
static bool
carry_topic(MqCarry *carry, MqTopic *topic)
{
	MqSubscriber *group;

	if (carry->only_topic == 0 && carry_delayed(carry, topic))
		return false;
	carry->is_blocked |= mq_new_group_has_pending(&topic->subscribers);
	while ((group = mq_group_from(&topic->subscribers, carry->group)))
	{
		if (group->durable.group != carry->group)
			carry->after = MQ_BEFORE_ALL;
		carry->group = group->durable.group;
		if (!carry_group(carry, topic, group))
			return false;
		carry->after = MQ_BEFORE_ALL;
		if (++carry->group == 0)
			break;
	}
	mq_ring_drain();
	if (carry->only_topic == 0 && !carry->is_blocked && !carry->is_incomplete)
		carry->is_blocked = needs_old_records(topic, carry->to);
	return true;
}

static MqCarry
begin_walk(uint64 from, uint64 to, uint32 only_topic)
{
	return (MqCarry){.from = from,
					 .to = to,
					 .only_topic = only_topic,
					 .topic = Max(only_topic, 1),
					 .after = MQ_BEFORE_ALL};
}

/*
 * For the commitlog before a position, whose messages have all been archived or
 * have gone.  One that has gone can no longer become pending.
 */
MqCarry
mq_carry_logged(uint64 position)
{
	return begin_walk(mq_get(&mq_shared->log_start), position, 0);
}

/* For the segments with some positions, which are to lose what has gone. */
MqCarry
mq_carry_archived(const MqTopic *topic, uint64 from, uint64 to)
{
	return begin_walk(from, to, topic->id);
}

static MqCarried
end_walk(MqCarry *carry)
{
	MqCarry ended = *carry;
	int pid = ended.holder > 0 ? GetPGProcByNumber(ended.holder - 1)->pid : 0;

	*carry = begin_walk(ended.from, ended.to, ended.only_topic);
	SpinLockAcquire(&mq_shared->mutex);
	mq_shared->status.carry_blocked_by = pid;
	SpinLockRelease(&mq_shared->mutex);
	if (ended.is_blocked)
		return MQ_CARRY_BLOCKED;
	return ended.is_incomplete ? MQ_CARRIED_SOME : MQ_CARRIED_ALL;
}

/* One slice.  After MQ_CARRIED_ALL, another call walks again. */
MqCarried
mq_carry_some(MqCarry *carry)
{
	MqTopic *topic;

	/* If applying failed, a message may have fired and not be a tombstone yet. */
	mq_ring_drain();
	while ((topic = mq_topic_after(carry->topic - 1)) &&
		   (carry->only_topic == 0 || topic->id == carry->only_topic))
	{
		bool is_done;

		if (topic->id != carry->topic)
		{
			carry->topic = topic->id;
			carry->group = 0;
			carry->after = MQ_BEFORE_ALL;
		}
		is_done = carry_topic(carry, topic);
		mq_ring_drain();
		if (!is_done)
			return MQ_CARRIED_SOME;
		carry->topic++;
		carry->group = 0;
		if (mq_yield_is_due())
			return MQ_CARRIED_SOME;
	}
	return end_walk(carry);
}
