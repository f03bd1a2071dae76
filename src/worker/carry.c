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
#include "log/pending.h"
#include "log/queue.h"
#include "log/ring.h"
#include "store/commitlog.h"
#include "worker/append.h"
#include "worker/carry.h"
#include "worker/expiry.h"
#include "worker/space.h"
#include "worker/timers.h"

#define PENDING_PER_SLICE 4096

typedef struct Candidate
{
	MqSubscriber *group; /* only the worker frees these */
	int32 number;
	MqPending seen;
} Candidate;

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

/* Sets *holder if a transaction is changing an entry that has to move. */
static int
find_candidates(MqTopic *topic, uint64 position, Candidate *candidates,
				int32 *holder)
{
	int count = 0;

	LWLockAcquire(&topic->lock, LW_SHARED);
	mq_foreach_subscriber(group, topic)
		mq_foreach_pending(number, group)
		{
			MqPending *entry = mq_pending_at(group, number);

			/* A PENDING record always stands after its message. */
			if (entry->head.message_position >= position)
				continue;
			if (entry->holder != 0)
				*holder = entry->holder;
			else if (count < PENDING_PER_SLICE)
				candidates[count++] = (Candidate){group, number, *entry};
			else
				break;
		}
	LWLockRelease(&topic->lock);
	return count;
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

static MqPending *
find_unchanged(const Candidate *candidate)
{
	MqPending *entry;

	if (mq_pending_next(candidate->group, candidate->number - 1) !=
		candidate->number)
		return NULL;
	entry = mq_pending_at(candidate->group, candidate->number);
	return entry->holder == 0 && entry->place.size != 0 &&
				   entry->place.offset == candidate->seen.place.offset ?
			   entry :
			   NULL;
}

/* Append under the topic's lock, so that no transaction comes in between. */
static void
replace_record(MqTopic *topic, const Candidate *candidate, StringInfo records)
{
	const MqRecord *record = (const MqRecord *) records->data;
	const MqPendingHead *head = mq_record_payload(record);
	MqPending *entry;
	size_t taken = 0;

	do
	{
		MqStall stall = MQ_NOT_STALLED;

		LWLockAcquire(&topic->lock, LW_EXCLUSIVE);
		entry = find_unchanged(candidate);
		if (entry)
			taken = mq_ring_append(records->data, records->len, MQ_FOR_WORKER,
								   &stall);
		if (taken > 0)
		{
			entry->head.message_position = head->message_position;
			entry->place = (MqPendingPlace){record->position, record->offset,
											record->size};
		}
		LWLockRelease(&topic->lock);

		if (stall == MQ_STALL_RING)
			mq_ring_drain();
		if (stall == MQ_STALL_ROOM)
			mq_make_own_room();
	} while (entry && taken == 0);
}

/* A message that cannot be read cannot be kept; its consumers are told. */
static void
give_up(MqTopic *topic, const Candidate *candidate, const MqDamage *damage)
{
	MqPendingHead head = candidate->seen.head;

	mq_note_loss(topic, damage);
	head.state = MQ_NOT_PENDING;
	LWLockAcquire(&topic->lock, LW_EXCLUSIVE);
	if (find_unchanged(candidate))
	{
		mq_pending_hold(candidate->group, candidate->number, 0);
		mq_pending_release(candidate->group, candidate->number, &head);
	}
	LWLockRelease(&topic->lock);
}

/* Returns the bytes copied. */
static uint64
carry_one(MqTopic *topic, const Candidate *candidate, StringInfo records)
{
	const MqPendingPlace *place = &candidate->seen.place;
	MqRecord header = {.type = MQ_RECORD_PENDING,
					   .flags = MQ_SETTLED,
					   .queue = MQ_PENDING_QUEUE,
					   .topic = topic->id};
	MqRoute route = {.source_queue = MQ_PENDING_QUEUE,
					 .source_offset = place->offset,
					 .source_size = place->size};
	MqPendingHead head = candidate->seen.head;
	MqDamage damage;
	const MqRecord *record = mq_commitlog_read(head.message_position, &damage);
	const char *reason = NULL;
	size_t reason_length = 0;
	uint64 bytes;

	if (!record)
	{
		give_up(topic, candidate, &damage);
		return 0;
	}
	bytes = record->size;
	head.message_position = copy_message(records, record);

	record = mq_commitlog_read(place->position, &damage);
	if (record)
		reason = mq_record_reason(record, &reason_length);
	resetStringInfo(records);
	mq_record_add(records, &header, &route, &head, sizeof(head), reason,
				  reason_length);
	MQ_FAULT("carry_before");
	replace_record(topic, candidate, records);
	MQ_FAULT("carry_after");
	return bytes;
}

static bool
carry_pending(MqTopic *topic, uint64 position, Candidate *candidates,
			  int32 *holder)
{
	int count = find_candidates(topic, position, candidates, holder);
	uint64 bytes = 0;
	StringInfoData records;

	if (count == 0)
		return false;
	initStringInfo(&records);
	mq_ring_drain();
	for (int i = 0; i < count && bytes < MQ_RING_BYTES / 2; i++)
		bytes += carry_one(topic, &candidates[i], &records);
	mq_ring_drain();
	return true;
}

/* Move a slice of what is waiting before a position. */
MqCarried
mq_carry_forward(uint64 position)
{
	Candidate *candidates = palloc(PENDING_PER_SLICE * sizeof(Candidate));
	int32 holder = 0;
	int pid;

	/* If applying failed, a message may have fired and not be a hole yet. */
	mq_ring_drain();
	mq_foreach_topic(topic)
		if (carry_delayed(topic, position) ||
			carry_pending(topic, position, candidates, &holder))
			return MQ_CARRIED_SOME;

	pid = holder != 0 ? GetPGProcByNumber(holder - 1)->pid : 0;
	SpinLockAcquire(&mq_shared->mutex);
	mq_shared->status.carry_blocked_by = pid;
	SpinLockRelease(&mq_shared->mutex);
	return holder != 0 ? MQ_CARRY_BLOCKED : MQ_CARRIED_ALL;
}
