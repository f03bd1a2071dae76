/*
 * quota.c
 *	  Holding sends to a topic's max_bytes.
 *
 * A topic may pass its limit by as much as every keep_unread group has read,
 * since the worker takes that away within a second.  What a sender has found
 * to be so is kept in the topic for the others, until the worker has looked.
 *
 * Transactions do not see each other's sends before they commit, so together
 * they can pass the limit.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/proc.h"
#include "utils/builtins.h"

#include "backend/read/amount.h"
#include "backend/remove/removed.h"
#include "backend/send/quota.h"
#include "backend/xact.h"
#include "compat.h"
#include "log/read/queue.h"
#include "log/request.h"
#include "shared/unread.h"

/* Looking further than is needed makes the next look unnecessary. */
#define LOOK_AHEAD_BYTES ((int64) 1024 * 1024)

/* What this transaction has sent to a topic that has a limit. */
typedef struct Tally
{
	uint32 topic;
	uint64 bytes;
	uint64 buffered; /* the buffer's length after the last of it */
} Tally;

typedef struct Tallies
{
	LocalTransactionId transaction;
	Tally *items;
	int count;
} Tallies;

static Tallies tallies;

/* What a savepoint has taken from the buffer is all counted as this topic's. */
static Tally *
tally_of(const MqTopic *topic, uint64 buffered)
{
	Tally *tally;
	int i = 0;

	if (tallies.transaction != MQ_MY_LXID)
		tallies = (Tallies){.transaction = MQ_MY_LXID};
	while (i < tallies.count && tallies.items[i].topic != topic->id)
		i++;
	if (i == tallies.count)
	{
		mq_xact_join();
		tallies.items = mq_xact_grow(tallies.items, i, sizeof(Tally));
		tallies.items[tallies.count++] = (Tally){.topic = topic->id};
	}
	tally = &tallies.items[i];
	if (buffered < tally->buffered)
		tally->bytes -= Min(tally->bytes, tally->buffered - buffered);
	tally->buffered = buffered;
	return tally;
}

/* The bytes that every keep_unread group has read, counted up to about a goal. */
static int64
measure_read(MqTopic *topic, const MqUnread *unread, int64 goal)
{
	MqAmount amount = {0};

	for (int q = 0; q < topic->head.queues; q++)
	{
		int64 end = Min(unread[q].offset, mq_queue_next(topic, q));
		int64 offset = mq_first_offset(topic, q);

		while (offset < end && amount.bytes < goal)
		{
			CHECK_FOR_INTERRUPTS();
			offset = mq_queue_measure(topic, q, offset, end, &amount);
		}
	}
	return amount.bytes;
}

/* The bytes of removals that await their verdicts, and of our own. */
static int64
measure_removed(MqTopic *topic)
{
	int64 bytes = mq_topic_bytes(topic);

	for (int q = 0; q < topic->head.queues; q++)
		bytes -= mq_queue_amount(topic, q).bytes;
	return Max(bytes, 0);
}

/* The group that has the most left to read. */
static const char *
slowest_group(MqTopic *topic, const MqUnread *unread)
{
	int slowest = 0;

	for (int q = 1; q < topic->head.queues; q++)
		if (mq_queue_next(topic, q) - unread[q].offset >
			mq_queue_next(topic, slowest) - unread[slowest].offset)
			slowest = q;
	return NameStr(unread[slowest].group);
}

static char *
pretty_size(int64 bytes)
{
	return TextDatumGetCString(
		DirectFunctionCall1(pg_size_pretty, Int64GetDatum(bytes)));
}

static void
refuse(MqTopic *topic, const MqUnread *unread, int64 sent)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_DISK_FULL),
		 errmsg("topic \"%s\" is full: its max_bytes of %s is reached",
				topic->head.name, pretty_size(mq_topic_max_bytes(topic))),
		 errdetail(
			 "It holds %s, this transaction sends %s, and group \"%s\" has yet to read its oldest messages.",
			 pretty_size(mq_topic_bytes(topic)), pretty_size(sent),
			 slowest_group(topic, unread)),
		 errhint(
			 "Consume the messages, turn off keep_unread for the group, or raise max_bytes with mq_alter_topic().")));
}

static int64
excess_of(MqTopic *topic, int64 sent)
{
	return mq_topic_bytes(topic) + sent - mq_topic_max_bytes(topic);
}

/* The worker may take messages away meanwhile, and then it is tried again. */
static void
find_room(MqTopic *topic, int64 sent)
{
	MqUnread *unread = mq_topic_unread(topic);
	int64 spare = PG_INT64_MAX;
	int64 excess = excess_of(topic, sent);

	while (unread[0].offset != PG_INT64_MAX)
	{
		int64 before = excess;
		int64 removed = measure_removed(topic);

		spare = measure_read(topic, unread, 2 * excess + LOOK_AHEAD_BYTES);
		excess = excess_of(topic, sent);
		if (spare + removed >= excess)
			break;
		if (excess >= before)
			refuse(topic, unread, sent);
	}
	pg_atomic_write_u64(&topic->spare_bytes, spare);
	pfree(unread);
}

/*
 * For a topic with max_bytes, before a record of some size is added to a buffer
 * of some length.
 */
void
mq_check_quota(MqTopic *topic, uint64 size, uint64 buffered)
{
	Tally *tally = tally_of(topic, buffered);
	int64 sent = tally->bytes + size;
	int64 spare = pg_atomic_read_u64(&topic->spare_bytes);
	uint64 applied = mq_get(&mq_shared->applied);
	int64 in_ring = mq_get(&mq_shared->reserved) - applied;

	if (excess_of(topic, sent) + in_ring > spare)
	{
		mq_wait_for_topic(topic);
		if (excess_of(topic, sent) > spare)
			find_room(topic, sent);
	}
	tally->bytes = sent;
	tally->buffered = buffered + MQ_ALIGN(size);
}
