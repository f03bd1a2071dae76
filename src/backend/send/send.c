/*
 * send.c
 *	  Sending one message: its id, its queue, and whether there is room.
 */
#include "postgres.h"

#include "access/xact.h"
#include "common/pg_prng.h"
#include "miscadmin.h"
#include "port/pg_bswap.h"
#include "utils/timestamp.h"

#include "backend/read/filter.h"
#include "backend/send/buffer.h"
#include "backend/send/key_queue.h"
#include "backend/send/quota.h"
#include "backend/send/send.h"
#include "backend/xact.h"
#include "log/request.h"
#include "settings.h"
#include "shared/disk_share.h"

#define UNIX_EPOCH_US \
	((int64) (POSTGRES_EPOCH_JDATE - UNIX_EPOCH_JDATE) * USECS_PER_DAY)

/* The fixed bits in the two halves of an id. */
#define UUID_VERSION 0x7000
#define UUID_VARIANT (UINT64CONST(1) << 63)

/* The limits are checked again after so many bytes of one transaction. */
#define CHECK_EVERY_BYTES 65536

/* A group is blamed for a full store if it keeps this part of it. */
#define BLAMED_FRACTION 10

/* For the round robin over queues.  Topics whose ids collide share a counter. */
#define QUEUE_COUNTERS 256

const MqSend mq_blank_send = {.queue = MQ_ANY_QUEUE};

/* Not pg_global_prng_state, which may have been seeded from the clock. */
static pg_prng_state *
random_state(void)
{
	static pg_prng_state state;
	static bool seeded;

	if (unlikely(!seeded) && !pg_prng_strong_seed(&state))
		ereport(ERROR, (errcode(ERRCODE_INTERNAL_ERROR),
						errmsg("could not generate random values")));
	seeded = true;
	return &state;
}

/* Version 7, with the part of a millisecond: a backend's ids ascend. */
static void
make_id(pg_uuid_t *id, TimestampTz now)
{
	static uint64 last_ticks;
	uint64 microseconds = now + UNIX_EPOCH_US;
	uint64 ticks = microseconds / 1000 << 12 |
				   microseconds % 1000 * 4096 / 1000;
	uint64 halves[2];

	last_ticks = ticks = Max(ticks, last_ticks + 1);
	halves[0] = pg_hton64(ticks >> 12 << 16 | UUID_VERSION | (ticks & 0xFFF));
	halves[1] = pg_hton64(UUID_VARIANT | pg_prng_uint64(random_state()) >> 2);
	memcpy(id->data, halves, UUID_LEN);
}

static int
choose_queue(const MqTopic *topic, const MqMessage *message)
{
	static uint32 counters[QUEUE_COUNTERS];
	uint32 *counter = &counters[topic->id % QUEUE_COUNTERS];

	if (message->key)
		return mq_queue_of_key(topic, message, mq_key_encoding(topic));
	if (*counter == 0)
		*counter = pg_prng_uint32(random_state());
	return (*counter)++ % topic->head.queues;
}

/* The setting that so many more bytes would break, or NULL. */
const char *
mq_full_reason(uint64 more_bytes)
{
	if (mq_max_size_mb >= 0 &&
		mq_disk_bytes() + more_bytes > mq_max_size_mb * MQ_MEGABYTE)
		return "mqstore.max_size";
	if (mq_get(&mq_shared->free_bytes) <
		mq_min_free_disk_mb * MQ_MEGABYTE + more_bytes)
		return "mqstore.min_free_disk";
	return NULL;
}

/* A backup would lack the message, and say nothing.  Looks once a second. */
static void
refuse_linked_store(void)
{
	static int64 checked_in_second = PG_INT64_MIN;
	int64 second = GetCurrentTransactionStartTimestamp() / USECS_PER_SEC;
	const char *path;

	if (likely(second == checked_in_second))
		return;
	path = mq_linked_path(".");
	if (path)
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("cannot send while \"%s\" is a symbolic link", path),
			 errdetail("Base backups leave out what is behind it."),
			 errhint(
				 "Stop the server, and move the directory there or mount it there.")));
	checked_in_second = second;
}

/*
 * The remedy for a group loses its messages, so it is given only where it would
 * help.  Another database's names are only for those who may see mq_status.
 */
static int
hint_at_full_store(void)
{
	MqStatus status = mq_status();

	if (status.held_bytes <= mq_disk_bytes() / BLAMED_FRACTION ||
		status.held_by_group[0] == '\0')
		return errhint(
			"See disk_bytes in each database's mq_topics for what takes the space, and mq_status for what keeps old messages. Free space, change the setting, or lower a retention and call mq_expire().");
	if (status.held_by_database != MyDatabaseId)
		return errhint(
			"A group in another database keeps %llu MB of unread messages past their retention. The view mq_status names it.",
			(unsigned long long) (status.held_bytes / MQ_MEGABYTE));
	return errhint(
		"Group \"%s\" of topic \"%s\" keeps %llu MB of unread messages past their retention. Consume them, or remove it with mq_unsubscribe().",
		status.held_by_group, status.held_by_topic,
		(unsigned long long) (status.held_bytes / MQ_MEGABYTE));
}

static void
refuse_owner(const MqTopic *topic, uint64 more_bytes)
{
	const char *setting;
	uint64 room = mq_disk_room(&setting);

	ereport(
		ERROR,
		(errcode(ERRCODE_DISK_FULL),
		 errmsg(
			 "the message store is full for the owner of topic \"%s\": %s is nearly reached",
			 topic->head.name, setting),
		 errdetail(
			 "That owner's topics hold %llu MB, and this transaction sends %llu kB. The last %llu MB are kept for owners who hold little.",
			 (unsigned long long) (mq_owner_disk_bytes(topic) / MQ_MEGABYTE),
			 (unsigned long long) (more_bytes / 1024),
			 (unsigned long long) (room / MQ_MEGABYTE)),
		 hint_at_full_store()));
}

static void
check_limits(const MqTopic *topic, uint64 more_bytes)
{
	const char *reason;

	refuse_linked_store();
	if (!mq_full_reason(more_bytes) &&
		mq_owner_has_disk_for(topic, more_bytes))
		return;

	/* Space may have been freed since the worker last looked. */
	(void) mq_request(MQ_REQUEST_ROOM, DEBUG1);
	reason = mq_full_reason(more_bytes);
	if (reason)
		ereport(
			ERROR,
			(errcode(ERRCODE_DISK_FULL),
			 errmsg("the message store is full: %s is reached", reason),
			 errdetail(
				 "It holds %llu MB, the disk has %llu MB free, and this transaction sends %llu kB.",
				 (unsigned long long) (mq_disk_bytes() / MQ_MEGABYTE),
				 (unsigned long long) (mq_get(&mq_shared->free_bytes) /
									   MQ_MEGABYTE),
				 (unsigned long long) (more_bytes / 1024)),
			 hint_at_full_store()));
	if (!mq_owner_has_disk_for(topic, more_bytes))
		refuse_owner(topic, more_bytes);
}

void
mq_refuse_large_body(size_t bytes, bool is_all_of_it)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
		 errmsg(
			 is_all_of_it ?
				 "message body of %zu bytes is larger than the limit of %d bytes" :
				 "message body of at least %zu bytes is larger than the limit of %d bytes",
			 bytes, mq_max_message_bytes),
		 errhint(
			 "Raise mqstore.max_message_size, or send a reference to the data.")));
}

/* It must still fit into a file when it is appended again, with a route. */
static void
check_size(uint64 record_bytes)
{
	if (record_bytes > mq_geometry->log_file_size)
		ereport(
			ERROR,
			(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
			 errmsg(
				 "message of %llu bytes does not fit into a commitlog file of %u bytes",
				 (unsigned long long) record_bytes,
				 mq_geometry->log_file_size),
			 errhint("Send a reference to the data instead.")));
}

/* Refuse a message unless it fits, behind so many bytes not yet appended. */
void
mq_check_room(const MqTopic *topic, const MqMessageHead *head, uint64 buffered)
{
	uint64 size = sizeof(MqRecord) + sizeof(MqRoute) + mq_message_bytes(head);

	check_size(size);
	if (buffered == 0 ||
		buffered / CHECK_EVERY_BYTES != (buffered + size) / CHECK_EVERY_BYTES)
		check_limits(topic, buffered + size);
}

/* Completes the message's head, where the caller finds the id. */
void
mq_send_message(MqTopic *topic, MqSend *send)
{
	MqMessage *message = &send->message;
	MqMessageHead *head = &message->head;
	uint64 buffered = mq_buffer_length();
	TimestampTz now = GetCurrentTimestamp();
	bool delayed = send->due_at != 0 && send->due_at > now;
	MqRecord header = {.type = MQ_RECORD_MESSAGE, .topic = topic->id};
	MqRoute route = {.time = send->due_at};

	mq_xact_will_change(topic);
	if (head->body_length > (uint32) mq_max_message_bytes)
		mq_refuse_large_body(head->body_length, true);
	mq_check_room(topic, head, buffered);
	if (unlikely(mq_topic_max_bytes(topic) > 0) && !delayed)
		mq_check_quota(topic, sizeof(MqRecord) + mq_message_bytes(head));

	if (!send->has_id)
		make_id(&head->id, now);
	if (!send->has_sent_at)
		head->sent_at = mq_buffer_next_time(now);
	head->queue = send->queue == MQ_ANY_QUEUE ? choose_queue(topic, message) :
												send->queue;
	head->tag_hash = message->tag ?
						 mq_hash_of_tag(message->tag, head->tag_length) :
						 0;
	header.queue = delayed ? MQ_DELAYED_QUEUE : head->queue;

	mq_buffer_add(&header, delayed ? &route : NULL, message);
}
