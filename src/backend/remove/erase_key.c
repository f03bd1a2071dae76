/*
 * erase_key.c
 *	  Removing whatever has a key, extra key or id, in any state.
 *
 * The places are searched in the order in which a message passes through them:
 * own sends, prepared and delayed ones, the queues, and last what only a group
 * still has.  So one that moves on meanwhile is found further along.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/snapmgr.h"

#include "backend/consume/move.h"
#include "backend/remove/erase_key.h"
#include "backend/remove/remove.h"
#include "backend/send/buffer.h"
#include "backend/send/once.h"
#include "backend/serializable.h"
#include "store/files/readers.h"
#include "store/hash.h"

#define BATCH 128

typedef struct Sought
{
	MqTopic *topic;
	const char *key;
	size_t length;
	bool is_id;
	pg_uuid_t id;
	MqVisibility visibility;
	CommandId command;

	int64 removed;
	uint64 last_lost; /* the highest position of one that had gone */
} Sought;

static bool
is_key(const Sought *sought, const char *key, size_t length)
{
	return key && length == sought->length &&
		   memcmp(key, sought->key, length) == 0;
}

static bool
matches(const Sought *sought, const MqMessage *message)
{
	mq_foreach_extra_key(key, message)
		if (is_key(sought, key, strlen(key)))
			return true;
	return is_key(sought, message->key, message->head.key_length) ||
		   (sought->is_id &&
			memcmp(&message->head.id, &sought->id, UUID_LEN) == 0);
}

static void
remove_own_sends(Sought *sought)
{
	MqBufferScan scan = {0};
	MqOwnSend send;

	while (mq_buffer_next(&scan, &send))
	{
		if (send.topic != sought->topic->id || !matches(sought, &send.message))
			continue;
		mq_buffer_withdraw(send.place);
		if (sought->removed++ == 0)
			mq_move_note_ddl(); /* no PREPARE, as after any removal */
	}
}

/*
 * Where each statement has its own snapshot, a later one will do.  Elsewhere a
 * message that has been rescheduled since is like a row that has been updated.
 */
static bool
is_committed(Sought *sought, const MqMessage *message, uint64 decided)
{
	MqXactStatus status = mq_sender_status(&sought->visibility, message,
										   decided);

	if (status == MQ_RUNNING && (!IsolationUsesXactSnapshot() ||
								 (message->head.flags & MQ_RESCHEDULED)))
	{
		status =
			mq_sender_status(&(MqVisibility){.snapshot = GetLatestSnapshot()},
							 message, decided);
		if (status == MQ_COMMITTED)
			mq_require_visible(sought->topic, message);
	}
	if (status == MQ_RUNNING && message->address.queue >= 0)
		mq_serializable_missed(sought->topic, sought->visibility.snapshot,
							   message);
	return status == MQ_COMMITTED;
}

static void
remove_found(Sought *sought, MqSearch *search)
{
	MqMessage message;

	for (uint64 decided = mq_get(&mq_shared->decided);
		 mq_search_next(search, &message);
		 decided = mq_get(&mq_shared->decided))
	{
		if (!is_committed(sought, &message, decided))
			continue;
		if (mq_remove_message(sought->topic, &message.address,
							  sought->command))
			sought->removed++;
		else
			sought->last_lost = Max(sought->last_lost,
									message.address.position);
	}
}

/* Whoever got to one first may have rescheduled it, which sends it again. */
static void
remove_waiting(Sought *sought)
{
	uint64 lost;

	do
	{
		lost = sought->last_lost;
		remove_found(sought, mq_search_waiting(sought->topic, MQ_BY_ANY_KEY,
											   sought->key, sought->length));
	} while (sought->last_lost > lost);
}

/* The worker may be carrying it forward. */
static bool
pending_matches(const Sought *sought, MqSubscriber *group, MqPendingInfo *info)
{
	for (;;)
	{
		uint64 tried = info->delivery.address.position;
		MqMessage message;
		MqDamage damage;
		bool found;
		bool is_match;

		mq_begin_reading();
		found = mq_read_pending(sought->topic, &info->delivery.address,
								&message, &damage) == MQ_FOUND;
		is_match = found && matches(sought, &message);
		mq_end_reading();
		if (found)
			return is_match;
		if (!mq_pending_refresh(group, info))
			return false;
		if (info->delivery.address.position == tried)
		{
			mq_meet_damage(&damage);
			return false;
		}
	}
}

/* No index has those that have left their queues, so each is read. */
static void
remove_left_over(Sought *sought, MqSubscriber *group)
{
	MqAddress after = MQ_BEFORE_ALL;
	MqPendingInfo batch[BATCH];
	int count;

	mq_pending_require(group);
	while ((count = mq_pending_list(group, NULL, false, &after, batch, BATCH)))
		for (MqPendingInfo *info = batch; info < batch + count; info++)
		{
			const MqAddress *address = &info->delivery.address;

			CHECK_FOR_INTERRUPTS();
			if (!mq_queue_has(sought->topic, address->queue,
							  address->offset) &&
				!mq_is_removed(sought->topic, address) &&
				pending_matches(sought, group, info))
				sought->removed += mq_remove_pending(sought->topic, address,
													 sought->command);
		}
}

/* Returns how many messages, however many groups had each. */
int64
mq_remove_key(MqTopic *topic, const char *key, size_t length,
			  Snapshot snapshot)
{
	Sought sought = {.topic = topic,
					 .key = key,
					 .length = length,
					 .visibility = {.snapshot = snapshot},
					 .command = GetCurrentCommandId(true)};
	ListCell *cell;

	sought.is_id = mq_key_is_uuid(key, length, &sought.id);
	mq_serializable_will_look_up(topic->head.relation, topic, snapshot,
								 MQ_BY_ANY_KEY, key, length);
	remove_own_sends(&sought);
	remove_waiting(&sought);
	remove_found(&sought, mq_search_begin(topic, MQ_BY_ANY_KEY, key, length,
										  DT_NOBEGIN, DT_NOEND));
	foreach(cell, mq_groups_with_pending(topic))
		remove_left_over(&sought, lfirst(cell));
	mq_removals_finish();
	return sought.removed;
}
