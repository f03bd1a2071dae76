/*
 * relocate.c
 *	  Copying delayed and pending messages out of files that are about to go.
 *
 * A delayed message is appended again.  A pending one gets a new PENDING
 * record, and before that a COPY of the message if its queue no longer has it.
 * Groups that have the same message share one copy.
 *
 * Either new record retires the old entry, so a crash between any two steps
 * loses nothing.  What an open transaction refers to stays where it is: see
 * kept.c.
 */
#include "postgres.h"

#include "utils/hsearch.h"

#include "fault.h"
#include "log/read/queue.h"
#include "log/read/reader.h"
#include "log/ring.h"
#include "shared/log_extent.h"
#include "shared/removal_set.h"
#include "shared/verdicts.h"
#include "store/commitlog.h"
#include "worker/append.h"
#include "worker/pending_records.h"
#include "worker/retention/kept.h"
#include "worker/retention/relocate.h"
#include "worker/space.h"
#include "yield.h"

#define BATCH 256

typedef struct CopyKey
{
	uint32 topic;
	int32 queue;
	int64 offset;
} CopyKey;

typedef struct Copy
{
	CopyKey key;
	uint64 position;
} Copy;

/* Those made since a walk was last complete: one for each message at most. */
static HTAB *copies;

/* Its position is 0 if there is none yet. */
static Copy *
copy_of(const MqTopic *topic, const MqAddress *address)
{
	HASHCTL control = {.keysize = sizeof(CopyKey), .entrysize = sizeof(Copy)};
	CopyKey key = {topic->id, address->queue, address->offset};
	Copy *copy;
	bool found;

	if (!copies)
		copies = hash_create("mqstore copies", BATCH, &control,
							 HASH_ELEM | HASH_BLOBS);
	copy = hash_search(copies, &key, HASH_ENTER, &found);
	if (!found)
		copy->position = 0;
	return copy;
}

/* On a disk that stays full, removers must not go on waiting for us. */
static void
claim_room_or_give_up(uint64 bytes)
{
	PG_TRY();
	{
		mq_claim_room_to_move(bytes);
	}
	PG_CATCH();
	{
		mq_moving_is_over();
		PG_RE_THROW();
	}
	PG_END_TRY();
}

/* One batch; false if it has more to do. */
static bool
relocate_delayed(MqRelocation *relocation, MqTopic *topic)
{
	int64 end = mq_queue_next(topic, MQ_DELAYED_QUEUE);
	int64 first = Max(relocation->delayed,
					  mq_queue_min(topic, MQ_DELAYED_QUEUE));
	int64 offset = first;
	StringInfoData records;

	/* No yield from here to the append, or a message could come twice. */
	initStringInfo(&records);
	for (; offset < end && records.len < 4 * MQ_BATCH_BYTES; offset++)
	{
		const MqRecord *record;

		if ((offset - first + 1) % BATCH == 0 && mq_yield_is_due())
			break;
		record = mq_queue_waiting_record(topic, MQ_DELAYED_QUEUE, offset);
		if (record && record->position >= relocation->to)
			end = offset;
		else if (record && !mq_awaits_verdict(record) &&
				 mq_may_move(topic->id, MQ_DELAYED_QUEUE, offset))
			mq_add_successor(&records, record, true);
	}
	if (records.len > 0)
	{
		MQ_FAULT("relocate_before");
		claim_room_or_give_up(records.len);
		mq_worker_append(&records);
		relocation->bytes += records.len;
		MQ_FAULT("relocate_after");
	}
	mq_moving_is_over();
	relocation->delayed = offset < end ? offset : PG_INT64_MAX;
	pfree(records.data);
	return offset >= end;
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
	MqRoute route = {.time = message->stored_at,
					 .origin = mq_record_origin(message)};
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

/* Erasure takes a copy once the groups that were given it are done with it. */
static bool
is_usable(const MqRelocation *relocation, const Copy *copy)
{
	const MqRecord *record;
	MqDamage ignored;

	if (copy->position < Max(relocation->to, mq_get(&mq_shared->cleaned)))
		return false;
	record = mq_commitlog_header(copy->position, &ignored);
	return record && !(record->flags & MQ_ERASED);
}

/* Returns where the message is to be found from now on, or 0 if it is lost. */
static uint64
keep_message(MqRelocation *relocation, MqTopic *topic,
			 const MqAddress *address)
{
	Copy *copy = copy_of(topic, address);
	const MqRecord *record;
	MqDamage damage;

	if (is_usable(relocation, copy))
		return copy->position;
	if (mq_read_pending_record(topic, address, &record, &damage) != MQ_FOUND)
	{
		mq_note_loss(topic, &damage);
		return 0;
	}
	mq_claim_room_to_move(record->size);
	relocation->bytes += record->size;
	copy->position = copy_message(record);
	return copy->position;
}

/* A message that cannot be read cannot be kept; its consumers are told. */
static void
relocate_one(MqRelocation *relocation, MqTopic *topic, MqSubscriber *group,
			 const MqPendingInfo *seen, bool needs_copy)
{
	const MqAddress *address = &seen->delivery.address;
	uint64 position = needs_copy ? keep_message(relocation, topic, address) :
								   address->position;

	if (needs_copy && position == 0)
	{
		mq_pending_abandon(group, seen);
		relocation->is_incomplete = true;
		relocation->is_blocked |= seen->holder != 0;
		return;
	}
	MQ_FAULT("relocate_before");
	mq_claim_room_to_move(seen->place.size);
	relocation->bytes += seen->place.size;
	if (!mq_rewrite_pending(group, seen, position))
		relocation->is_incomplete = true;
	MQ_FAULT("relocate_after");
}

/* What its queue still has is in the archive, or in the segment to come. */
static bool
is_about_to_go(const MqRelocation *relocation, MqTopic *topic,
			   const MqAddress *address)
{
	return address->position >= relocation->from &&
		   address->position < relocation->to &&
		   (relocation->only_topic != 0 || mq_log_has(address->position)) &&
		   !mq_queue_has(topic, address->queue, address->offset);
}

/* False if there was nothing to do. */
static bool
relocate_entry(MqRelocation *relocation, MqTopic *topic, MqSubscriber *group,
			   const MqPendingInfo *info)
{
	bool needs_copy = is_about_to_go(relocation, topic,
									 &info->delivery.address);

	if (!needs_copy && (relocation->only_topic != 0 || info->place.size == 0 ||
						info->place.position >= relocation->to))
		return false;
	if (!info->is_logging)
		relocate_one(relocation, topic, group, info, needs_copy);
	else if (relocation->only_topic != 0)
		relocation->is_blocked = true;
	else if (needs_copy)
		mq_keep_file_of(info->delivery.address.position);
	return true;
}

/* False if the slice is over before the group's end. */
static bool
relocate_group(MqRelocation *relocation, MqTopic *topic, MqSubscriber *group)
{
	MqPendingInfo batch[BATCH];
	MqAddress listed = relocation->after;
	int count;

	relocation->is_blocked |= mq_set_of(group)->is_unloaded;
	while (
		(count = mq_pending_list(group, NULL, false, &listed, batch, BATCH)))
	{
		mq_ring_drain();
		for (int i = 0; i < count; i++)
		{
			bool was_work = relocate_entry(relocation, topic, group,
										   &batch[i]);

			relocation->after = batch[i].delivery.address;
			if ((was_work || i == count - 1) && mq_yield_is_due())
				return false;
		}
	}
	return true;
}

/* The same by id.  The pin keeps a group whose creator rolls back meanwhile. */
static bool
relocate_group_by_id(MqRelocation *relocation, MqTopic *topic, uint64 id)
{
	MqSubscriber *group = mq_subscriber_pin(&topic->subscribers, id, "",
											false);
	volatile bool is_done = true;

	if (!group)
		return true;
	PG_TRY();
	{
		is_done = relocate_group(relocation, topic, group);
	}
	PG_FINALLY();
	{
		mq_subscriber_unpin(&topic->subscribers, group);
	}
	PG_END_TRY();
	return is_done;
}

/* False if the slice is over before the topic's end. */
static bool
relocate_topic(MqRelocation *relocation, MqTopic *topic)
{
	MqGroupIds groups;

	if (relocation->only_topic == 0 && !relocate_delayed(relocation, topic))
		return false;
	groups = mq_pending_groups(&topic->subscribers);
	for (int i = 0; i < groups.count; i++)
	{
		if (groups.ids[i] < relocation->group)
			continue;
		if (groups.ids[i] != relocation->group)
			relocation->after = MQ_BEFORE_ALL;
		relocation->group = groups.ids[i];
		if (!relocate_group_by_id(relocation, topic, relocation->group))
			return false;
	}
	relocation->after = MQ_BEFORE_ALL;
	mq_ring_drain();
	if (relocation->only_topic == 0 && !relocation->is_blocked &&
		!relocation->is_incomplete)
		relocation->is_blocked = !mq_keep_unmoved(topic, relocation->to);
	return true;
}

static MqRelocation
begin_walk(uint64 from, uint64 to, uint32 only_topic)
{
	return (MqRelocation){.from = from,
						  .to = to,
						  .only_topic = only_topic,
						  .topic = Max(only_topic, 1),
						  .after = MQ_BEFORE_ALL};
}

/*
 * For the commitlog before a position, whose messages have all been archived or
 * have gone.  One that has gone can no longer become pending.
 */
MqRelocation
mq_relocation_of_logged(uint64 position)
{
	mq_kept_begin();
	return begin_walk(mq_get(&mq_shared->log_start), position, 0);
}

/* For the segments with some positions, which are to lose what has gone. */
MqRelocation
mq_relocation_of_archived(const MqTopic *topic, uint64 from, uint64 to)
{
	return begin_walk(from, to, topic->id);
}

static MqRelocated
end_walk(MqRelocation *relocation)
{
	MqRelocation ended = *relocation;

	*relocation = begin_walk(ended.from, ended.to, ended.only_topic);
	relocation->bytes = ended.bytes;
	if (!ended.is_blocked && !ended.is_incomplete && copies)
	{
		hash_destroy(copies);
		copies = NULL;
	}
	if (ended.is_blocked)
		return MQ_RELOCATION_BLOCKED;
	return ended.is_incomplete ? MQ_RELOCATED_SOME : MQ_RELOCATED_ALL;
}

/* One slice.  After MQ_RELOCATED_ALL, another call walks again. */
MqRelocated
mq_relocate_some(MqRelocation *relocation)
{
	MqTopic *topic;

	/* If applying failed, a message may have fired and not be a tombstone yet. */
	mq_ring_drain();
	while (
		(topic = mq_topic_after(relocation->topic - 1)) &&
		(relocation->only_topic == 0 || topic->id == relocation->only_topic))
	{
		bool is_done;

		if (topic->id != relocation->topic)
		{
			relocation->topic = topic->id;
			relocation->delayed = 0;
			relocation->group = 0;
			relocation->after = MQ_BEFORE_ALL;
		}
		is_done = relocate_topic(relocation, topic);
		mq_ring_drain();
		if (!is_done)
			return MQ_RELOCATED_SOME;
		relocation->topic++;
		relocation->delayed = 0;
		relocation->group = 0;
		if (mq_yield_is_due())
			return MQ_RELOCATED_SOME;
	}
	return end_walk(relocation);
}
