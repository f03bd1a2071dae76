/*
 * carry.c
 *	  Copying waiting messages forward, out of files that are about to go.
 *
 * A delayed message is appended again.  A pending one gets a COPY of the
 * message, if that is old, and then a new PENDING record.  Either new record
 * retires the old entry, so a crash between any two steps loses nothing.
 */
#include "postgres.h"

#include "storage/proc.h"

#include "fault.h"
#include "log/queue.h"
#include "log/ring.h"
#include "store/commitlog.h"
#include "worker/append.h"
#include "worker/carry.h"
#include "worker/expiry.h"
#include "worker/pending_records.h"
#include "worker/timers.h"
#include "yield.h"

#define BATCH 256

/* One walk over all pending messages, which goes on from call to call. */
typedef struct Pass
{
	uint64 position; /* what is before it must move */
	uint32 topic;	 /* where the walk stands */
	uint64 group;
	MqAddress after;

	bool is_incomplete; /* an entry changed while it was being moved */
	bool is_blocked;
	int32 holder; /* of one that has to move */
} Pass;

static Pass pass;

/* No message before it is waiting, and none can come to be. */
static uint64 carried_to;

/* False if there was nothing to move. */
static bool
carry_delayed(MqTopic *topic, uint64 position)
{
	int64 end = mq_queue_next(topic, MQ_DELAYED_QUEUE);
	uint64 last = 0;
	int64 count = 0;
	StringInfoData records;

	initStringInfo(&records);
	for (int64 offset = mq_queue_min(topic, MQ_DELAYED_QUEUE);
		 offset < end && records.len < 4 * MQ_BATCH_BYTES; offset++)
	{
		const MqRecord *record =
			mq_queue_waiting_record(topic, MQ_DELAYED_QUEUE, offset);

		if (!record)
			continue;
		if (record->position >= position)
			break;
		mq_add_successor(&records, record, true);
		last = record->position;
		count++;
	}
	if (count == 0)
		return false;
	MQ_FAULT("carry_before");
	mq_worker_append(&records);
	MQ_FAULT("carry_after");
	mq_expire_entries(topic, MQ_DELAYED_QUEUE, last + 1);
	mq_timers_note_stale(count);
	return true;
}

/* Returns where the copy is. */
static uint64
copy_message(StringInfo records, const MqRecord *message)
{
	MqRecord header = {.type = MQ_RECORD_COPY,
					   .flags = MQ_SETTLED,
					   .queue = message->queue,
					   .topic = message->topic,
					   .xid = message->xid,
					   .offset = message->offset};
	MqRoute route = {.time = message->stored_at, .origin = message->position};
	const MqRecord *copy;

	if (message->type == MQ_RECORD_COPY)
		route = *mq_record_route(message);
	resetStringInfo(records);
	copy = mq_record_add_again(records, &header, &route, message);
	mq_worker_append(records);
	return copy->position;
}

/* A message that cannot be read cannot be kept; its consumers are told. */
static void
carry_one(MqTopic *topic, MqSubscriber *group, const MqPendingInfo *seen,
		  StringInfo records)
{
	MqDamage damage;
	const MqRecord *record = mq_commitlog_read(seen->delivery.address.position,
											   &damage);
	uint64 copy;

	if (!record)
	{
		mq_note_loss(topic, &damage);
		mq_pending_abandon(group, seen);
		pass.is_incomplete = true;
		return;
	}
	copy = copy_message(records, record);
	MQ_FAULT("carry_before");
	if (!mq_rewrite_pending(group, seen, copy))
		pass.is_incomplete = true;
	MQ_FAULT("carry_after");
}

/* False if the slice is over before the group's end. */
static bool
carry_group(MqTopic *topic, MqSubscriber *group, StringInfo records)
{
	MqPendingInfo batch[BATCH];
	MqAddress listed = pass.after;
	int count;

	pass.is_blocked |= group->pending.is_unloaded;
	while (
		(count = mq_pending_list(group, NULL, false, &listed, batch, BATCH)))
	{
		mq_ring_drain();
		for (int i = 0; i < count; i++)
		{
			/* A PENDING record always stands after its message. */
			bool is_old = batch[i].delivery.address.position < pass.position;

			if (is_old && batch[i].holder != 0)
			{
				pass.is_blocked = true;
				pass.holder = batch[i].holder;
			}
			else if (is_old)
				carry_one(topic, group, &batch[i], records);
			pass.after = batch[i].delivery.address;
			if ((is_old || i == count - 1) && mq_yield_is_due())
				return false;
		}
	}
	return true;
}

/* False if the slice is over before the topic's end. */
static bool
carry_topic(MqTopic *topic, StringInfo records)
{
	MqSubscriber *group;

	if (carry_delayed(topic, pass.position))
		return false;
	while ((group = mq_group_from(&topic->subscribers, pass.group)))
	{
		if (group->durable.group != pass.group)
			pass.after = MQ_BEFORE_ALL;
		pass.group = group->durable.group;
		if (!carry_group(topic, group, records))
			return false;
		pass.after = MQ_BEFORE_ALL;
		if (++pass.group == 0)
			break;
	}
	return true;
}

static MqCarried
end_pass(void)
{
	Pass ended = pass;
	int pid = ended.holder > 0 ? GetPGProcByNumber(ended.holder - 1)->pid : 0;

	pass = (Pass){0};
	SpinLockAcquire(&mq_shared->mutex);
	mq_shared->status.carry_blocked_by = pid;
	SpinLockRelease(&mq_shared->mutex);
	if (ended.is_blocked)
		return MQ_CARRY_BLOCKED;
	if (ended.is_incomplete)
		return MQ_CARRIED_SOME;
	carried_to = ended.position;
	return MQ_CARRIED_ALL;
}

/*
 * Move a slice of what is waiting before a position.  Every queue's first
 * offset has been raised to it.
 */
MqCarried
mq_carry_forward(uint64 position)
{
	StringInfoData records;
	MqTopic *topic;

	if (position <= carried_to)
		return MQ_CARRIED_ALL;
	if (pass.position != position)
		pass =
			(Pass){.position = position, .topic = 1, .after = MQ_BEFORE_ALL};

	/* If applying failed, a message may have fired and not be a hole yet. */
	mq_ring_drain();
	initStringInfo(&records);
	while ((topic = mq_topic_after(pass.topic - 1)))
	{
		bool is_done;

		if (topic->id != pass.topic)
		{
			pass.topic = topic->id;
			pass.group = 0;
			pass.after = MQ_BEFORE_ALL;
		}
		is_done = carry_topic(topic, &records);
		mq_ring_drain();
		if (!is_done)
			return MQ_CARRIED_SOME;
		pass.topic++;
		pass.group = 0;
	}
	return end_pass();
}
