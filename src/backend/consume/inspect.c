/*
 * inspect.c
 *	  Looking at pending messages, own changes included.
 *
 * Until the store has opened, as on a standby, pending messages are in the
 * files alone.  The primary keeps their queue short: see worker/retention/relocate.c.
 */
#include "postgres.h"

#include "utils/hsearch.h"

#include "array.h"
#include "backend/consume/inspect.h"
#include "backend/consume/member.h"
#include "backend/remove/removed.h"
#include "log/read/reader.h"
#include "log/request.h"
#include "pending/copy.h"
#include "pending/records.h"
#include "shared/log_extent.h"

#define BATCH 128

struct MqPendingScan
{
	MqTopic *topic;
	uint64 group;
	bool only_dead;
	size_t next;
	size_t count;

	MqPendingCopy *stored; /* from the files, or else: */
	MqSubscriber *subscriber;
	MqAddress after;
	MqPendingInfo batch[BATCH];
};

/* NULL if the files have to be read.  Sets *is_empty if they need not. */
static MqSubscriber *
loaded_group(MqTopic *topic, uint64 group, bool *is_empty)
{
	MqMember *member = mq_shared->was_opened ?
						   mq_member_if_known(topic, group) :
						   NULL;

	*is_empty = mq_shared->was_opened && !member;
	return member && !mq_set_of(member->subscriber)->is_unloaded ?
			   member->subscriber :
			   NULL;
}

/* In the order of their addresses.  With only_dead, others may be left out. */
MqPendingScan *
mq_pending_scan_begin(MqTopic *topic, uint64 group, bool only_dead)
{
	MqPendingScan *scan = palloc0(sizeof(MqPendingScan));
	bool is_empty;

	scan->topic = topic;
	scan->group = group;
	scan->only_dead = only_dead;
	scan->after = MQ_BEFORE_ALL;
	scan->subscriber = loaded_group(topic, group, &is_empty);
	if (!scan->subscriber && !is_empty)
	{
		scan->stored = mq_pending_copy(topic, &scan->group, mq_is_removed);
		scan->count = scan->stored->count;
	}
	return scan;
}

bool
mq_pending_scan_next(MqPendingScan *scan, MqPendingInfo *info)
{
	for (;;)
	{
		if (scan->next == scan->count && scan->subscriber)
		{
			scan->count = mq_pending_list(scan->subscriber, mq_holder_so_far(),
										  scan->only_dead, &scan->after,
										  scan->batch, BATCH);
			scan->next = 0;
		}
		if (scan->next == scan->count)
			return false;
		*info = scan->stored ? scan->stored->all[scan->next].info :
							   scan->batch[scan->next];
		scan->next++;
		if (info->delivery.state != MQ_NOT_PENDING &&
			!mq_is_removed(scan->topic, &info->delivery.address))
			return true;
	}
}

/*
 * The entry at an address, or false with only info->is_expected filled in.  The
 * scan stays where it is.
 */
bool
mq_pending_scan_find(const MqPendingScan *scan, const MqAddress *address,
					 MqPendingInfo *info)
{
	const MqStoredPending *stored = NULL;

	if (scan->subscriber &&
		mq_pending_at(scan->subscriber, mq_holder_so_far(), address, info))
		return info->delivery.state != MQ_NOT_PENDING;
	if (scan->stored)
		stored = mq_pending_copy_find(scan->stored, scan->group, address);
	*info = stored ? stored->info : (MqPendingInfo){0};
	return stored != NULL;
}

/* As mq_pending_earliest().  From the files, it gives them all. */
MqDelivery *
mq_pending_scan_earliest(const MqPendingScan *scan, TimestampTz now,
						 size_t wanted, size_t *count, TimestampTz *horizon)
{
	MqDelivery *all = NULL;

	if (scan->subscriber)
		return mq_pending_earliest(scan->subscriber, mq_holder_so_far(), now,
								   wanted, count, horizon);
	*count = 0;
	for (size_t i = 0; i < scan->count; i++)
	{
		all = mq_grow_array(CurrentMemoryContext, all, *count,
							sizeof(MqDelivery));
		all[(*count)++] = scan->stored->all[i].info.delivery;
	}
	return all;
}

static MqFound
read_with_note(MqTopic *topic, MqPendingInfo *info, MqMessage *message,
			   MqDamage *damage)
{
	if (!info->is_own &&
		(info->delivery.has_reason || info->delivery.has_consumer))
	{
		mq_wait_for_position(info->place.position + 1);
		if (!mq_pending_read_note(info, &info->note, damage))
			return !mq_log_has(info->place.position) ? MQ_FOUND_EXPIRED :
													   MQ_FOUND_DAMAGE;
	}
	return mq_read_pending(topic, &info->delivery.address, message, damage);
}

/* Read a listed message, which may be on the move, and fill in its note. */
bool
mq_pending_scan_read(MqPendingScan *scan, MqPendingInfo *info,
					 MqMessage *message)
{
	for (;;)
	{
		MqPendingInfo tried = *info;
		MqDamage damage;
		MqFound found = read_with_note(scan->topic, info, message, &damage);

		if (found == MQ_FOUND_DAMAGE)
			mq_meet_damage(&damage);
		if (found != MQ_FOUND_EXPIRED)
			return found == MQ_FOUND;
		if (!(scan->stored ?
				  mq_pending_copy_refresh(scan->stored, scan->group, info) :
				  mq_pending_refresh(scan->subscriber, info)) ||
			info->place.offset == tried.place.offset)
			return false;
	}
}

void
mq_pending_scan_end(MqPendingScan *scan)
{
	if (scan->stored)
		mq_pending_copy_free(scan->stored);
	pfree(scan);
}

/* Otherwise its due_at is NULL. */
bool
mq_due_time_is_shown(const MqDelivery *delivery, TimestampTz now)
{
	MqPendingState state = mq_delivery_state(delivery, now);

	return (state == MQ_LEASED || state == MQ_RETRYING) &&
		   delivery->due_at != 0 && !TIMESTAMP_NOT_FINITE(delivery->due_at);
}

/* Of a state that mq_delivery_state() gives. */
const char *
mq_pending_state_name(MqPendingState state)
{
	Assert(state == MQ_LEASED || state == MQ_RETRYING || state == MQ_DEAD);
	return state == MQ_LEASED ? "leased" :
		   state == MQ_DEAD	  ? "dead" :
								"retrying";
}

/* Of a message that has been read. */
const char *
mq_pending_reason(const MqPendingInfo *info, TimestampTz now)
{
	return mq_lease_has_expired(&info->delivery, now) ? MQ_LEASE_EXPIRED :
														info->note.reason;
}

/* Whether an earlier delivery of its queue has had its key.  Notes this one. */
static bool
is_behind_key(HTAB *keys, const MqDelivery *delivery)
{
	uint64 key[] = {delivery->key_hash, delivery->address.queue};
	bool found = false;

	if (delivery->key_hash != 0 && delivery->key_hash != MQ_KEY_UNKNOWN)
		(void) hash_search(keys, key, HASH_ENTER, &found);
	return found;
}

static MqPendingCounts
count_in_files(MqTopic *topic, uint64 group, bool ordered, bool by_key,
			   TimestampTz now)
{
	HASHCTL control = {.keysize = 2 * sizeof(uint64),
					   .entrysize = 2 * sizeof(uint64),
					   .hcxt = CurrentMemoryContext};
	HTAB *keys = hash_create("mqstore keys", 64, &control,
							 HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	MqPendingScan *scan = mq_pending_scan_begin(topic, group, false);
	MqPendingCounts result = {.oldest_due_at = DT_NOEND};
	MqPendingInfo info;
	int last_queue = -1;

	while (mq_pending_scan_next(scan, &info))
	{
		MqPendingState state = mq_delivery_state(&info.delivery, now);

		result.counts[state]++;
		if (state == MQ_DEAD ||
			(ordered && info.delivery.address.queue == last_queue) ||
			(by_key && is_behind_key(keys, &info.delivery)))
			continue;
		last_queue = info.delivery.address.queue;
		if (info.delivery.due_at <= now)
			result.oldest_due_at = Min(result.oldest_due_at,
									   info.delivery.due_at);
	}
	mq_pending_scan_end(scan);
	hash_destroy(keys);
	return result;
}

MqPendingCounts
mq_inspect_counts(MqTopic *topic, uint64 group, bool ordered, bool by_key,
				  TimestampTz now)
{
	MqSubscriber *subscriber = NULL;
	bool is_empty = true;

	if (topic)
		subscriber = loaded_group(topic, group, &is_empty);
	if (subscriber)
		return mq_pending_count(subscriber, mq_holder_so_far(), ordered, now);
	if (is_empty || mq_queue(topic, MQ_PENDING_QUEUE)->messages == 0)
		return (MqPendingCounts){.oldest_due_at = DT_NOEND};
	return count_in_files(topic, group, ordered, by_key, now);
}
