/*
 * pending_records.c
 *	  The worker's care of the records of pending messages.
 *
 * Each ack leaves a tombstone in the pending queue, and one old dead letter would
 * keep them all.  Opening the store and a standby's views read that queue from
 * end to end, so the oldest records are written again once the tombstones far
 * outnumber them.  The new record retires the old: a crash leaves exactly one.
 */
#include "postgres.h"

#include "log/read/queue.h"
#include "log/read/reader.h"
#include "log/ring.h"
#include "log/write/missed.h"
#include "log/write/sweep.h"
#include "log/write/upkeep.h"
#include "pending/copy.h"
#include "pending/records.h"
#include "worker/pending_records.h"
#include "worker/space.h"
#include "yield.h"

/* The queue may be so many times as long as its records need, and then some. */
#define MAX_SPREAD 16
#define SPARE_ENTRIES 4096

#define REWRITES_PER_RUN 10000

static MqSubscriber *
group_with_id(MqTopic *topic, uint64 id)
{
	MqSubscriber *group = mq_group_from(&topic->subscribers, id);

	return group && group->durable.group == id ? group : NULL;
}

/* A group that does not fit stays in the files, and the store opens. */
static void
load_group(MqSubscriber *group, const MqStoredPending *stored, size_t count)
{
	MemoryContext caller = CurrentMemoryContext;

	mq_pending_unload(group, false);
	PG_TRY();
	{
		for (size_t i = 0; i < count; i++)
			mq_pending_load(group, &stored[i].info);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(caller);
		EmitErrorReport();
		FlushErrorState();
		LWLockReleaseAll();
		mq_pending_unload(group, true);
	}
	PG_END_TRY();
}

/* A pending record of format 1 lacks the key's hash, so read the message. */
static void
learn_key(MqTopic *topic, MqDelivery *delivery)
{
	MqMessage message;
	MqDamage ignored;

	delivery->key_hash = mq_read_pending(topic, &delivery->address, &message,
										 &ignored) == MQ_FOUND ?
							 mq_order_hash(&message) :
							 0;
}

/* Before the store opens for the first time. */
void
mq_load_pending(MqTopic *topic)
{
	MqPendingCopy *copy = mq_pending_copy(topic, NULL, NULL);
	MqStoredPending *all = copy->all;
	size_t count = copy->count;

	mq_count_old_misses(topic);
	for (size_t i = 0; i < count; i++)
		if (all[i].info.delivery.key_hash == MQ_KEY_UNKNOWN)
			learn_key(topic, &all[i].info.delivery);
	for (size_t first = 0, end = 0; first < count; first = end)
	{
		MqSubscriber *group = group_with_id(topic, all[first].group);

		while (end < count && all[end].group == all[first].group)
			end++;
		if (!group)
			continue;
		load_group(group, &all[first], end - first);
		mq_subscriber_activate(&topic->subscribers, group);
	}
	mq_pending_copy_free(copy);
}

typedef struct Rewrite
{
	StringInfoData records;
	uint64 message_position;
	MqStall stall;
	bool is_appended;
} Rewrite;

static bool
append_record(MqPendingInfo *info, void *argument)
{
	Rewrite *rewrite = argument;
	const MqRecord *record = (const MqRecord *) rewrite->records.data;

	rewrite->is_appended = mq_ring_append(rewrite->records.data,
										  rewrite->records.len, MQ_FOR_WORKER,
										  &rewrite->stall) > 0;
	info->delivery.address.position = rewrite->message_position;
	info->place = (MqPendingPlace){record->position, record->offset,
								   record->size};
	return rewrite->is_appended;
}

static bool
set_position(MqPendingInfo *info, void *position)
{
	info->delivery.address.position = *(const uint64 *) position;
	return true;
}

/*
 * Append a listed message's record again, if it has one yet, naming a place for
 * the message.  False if a commit has got to it first.  The old record has been
 * applied, and the caller drains the ring.
 */
bool
mq_rewrite_pending(MqSubscriber *group, const MqPendingInfo *seen,
				   uint64 message_position)
{
	MqRecord header = {.type = MQ_RECORD_PENDING,
					   .flags = MQ_SETTLED,
					   .queue = MQ_PENDING_QUEUE,
					   .topic = group->topic};
	MqRoute route = {.source_queue = MQ_PENDING_QUEUE,
					 .source_offset = seen->place.offset,
					 .source_size = seen->place.size};
	Rewrite rewrite = {.message_position = message_position};
	MqDelivery delivery = seen->delivery;
	MqDeliveryNote note;
	MqDamage ignored;

	if (seen->place.size == 0)
		return mq_pending_move(group, seen, set_position, &message_position);
	delivery.address.position = message_position;
	(void) mq_pending_read_note(seen, &note, &ignored);
	initStringInfo(&rewrite.records);
	mq_record_add_delivery(&rewrite.records, &header, &route,
						   group->durable.group, &delivery, note);
	while (mq_pending_move(group, seen, append_record, &rewrite) &&
		   !rewrite.is_appended)
	{
		if (rewrite.stall == MQ_STALL_RING)
			mq_ring_drain();
		if (rewrite.stall == MQ_STALL_ROOM)
			mq_make_own_room();
	}
	pfree(rewrite.records.data);
	return rewrite.is_appended;
}

/* False at a record that has to stay: moving later ones would gain nothing. */
static bool
move_to_end(MqTopic *topic, int64 offset, int *budget)
{
	const MqRecord *record;
	MqPendingInfo seen = {0};
	MqSubscriber *group;
	MqDamage ignored;
	MqFound found = mq_queue_read(topic, MQ_PENDING_QUEUE, offset, &record,
								  &ignored);

	if (found != MQ_FOUND)
		return found == MQ_FOUND_TOMBSTONE;
	group = group_with_id(topic, mq_record_delivery(record, &seen.delivery));
	seen.place = (MqPendingPlace){record->position, offset, record->size};
	(*budget)--;
	return group &&
		   mq_rewrite_pending(group, &seen, seen.delivery.address.position);
}

/* Retention then trims the tombstones that this leaves at the start. */
static void
shorten_queue(MqTopic *topic, int *budget)
{
	int64 min = mq_queue_min(topic, MQ_PENDING_QUEUE);
	int64 next = mq_queue_next(topic, MQ_PENDING_QUEUE);
	int64 records = mq_queue(topic, MQ_PENDING_QUEUE)->messages;
	int64 allowed = MAX_SPREAD * records + SPARE_ENTRIES;

	if (records == 0 || next - min <= allowed)
		return;
	for (int64 offset = min; offset < next - allowed / 2 && *budget > 0 &&
							 move_to_end(topic, offset, budget);
		 offset++)
		mq_yield_at_step(offset);
	mq_ring_drain();
}

/* A job: tell redo what pulls have missed by rolling back. */
bool
mq_log_totals(bool asked)
{
	(void) asked;
	mq_foreach_topic(topic)
		mq_upkeep_log_totals(topic);
	return true;
}

/* A job.  It also gives the memory of what was dropped back to the budget. */
bool
mq_tidy_groups(bool asked)
{
	int budget = REWRITES_PER_RUN;

	mq_sweep_memory();
	(void) mq_log_totals(asked);
	mq_foreach_topic(topic)
		mq_log_missed(topic);
	if (mq_may_release_messages())
		mq_foreach_topic(topic)
			shorten_queue(topic, &budget);
	return true;
}
