/*
 * quota.c
 *	  Holding sends to a topic's max_bytes.
 *
 * A topic may pass its limit by as much as every keep_unread group has read,
 * since the worker takes that away within a second.  What a sender has found
 * to be so is kept in the topic for the others, until the worker has looked.
 *
 * Each send is checked against what has committed and what its own transaction
 * has done.  Transactions together, or senders who outrun the worker, could go
 * far beyond that.  So a commit is checked again, against twice the limit.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/proc.h"
#include "utils/builtins.h"

#include "backend/read/amount.h"
#include "backend/remove/removed.h"
#include "backend/send/quota.h"
#include "backend/xact.h"
#include "clock.h"
#include "log/read/queue.h"
#include "log/request.h"
#include "log/xact_status.h"
#include "shared/topic_set.h"
#include "shared/unread.h"

/* Looking further than is needed makes the next look unnecessary. */
#define LOOK_AHEAD_BYTES ((int64) 1024 * 1024)

/* How long a commit waits for room while nothing in the topic changes. */
#define PATIENCE_MS 10000
#define NAP_MS 5

/* What this transaction has done to a topic that has a limit. */
typedef struct Tally
{
	int64 sent; /* and not withdrawn */
	int64 removed;
	int64 appending; /* its share of the topic's appending_bytes */

	/* Other bytes that await a verdict; good until one, or a rollback. */
	int64 going;
	MqDecided going_at;
	uint64 going_epoch;
} Tally;

/* What a savepoint may have to undo. */
typedef struct Change
{
	int topic; /* its number in the set */
	int64 sent;
	int64 removed;
} Change;

static struct
{
	MqTopicSet topics;
	Tally *tallies;
	Change *changes;
	uint32 count;
	uint32 marked; /* so many of them are before the last savepoint */
} state;

static int
number_of(MqTopic *topic)
{
	int count = state.topics.count;

	mq_xact_join();
	state.tallies = mq_xact_grow(state.tallies, count, sizeof(Tally));
	state.tallies[count] = (Tally){0};
	return mq_topic_set_add(&state.topics, topic, mq_xact_context);
}

static void
add_change(int topic, int64 sent, int64 removed)
{
	if (state.count == state.marked ||
		state.changes[state.count - 1].topic != topic)
	{
		state.changes = mq_xact_grow(state.changes, state.count,
									 sizeof(Change));
		state.changes[state.count++] = (Change){.topic = topic};
	}
	state.changes[state.count - 1].sent += sent;
	state.changes[state.count - 1].removed += removed;
	state.tallies[topic].sent += sent;
	state.tallies[topic].removed += removed;
}

/* For a send to a numbered queue that is taken back. */
void
mq_quota_withdrawn(MqTopic *topic, uint64 size)
{
	if (mq_topic_max_bytes(topic) > 0)
		add_change(number_of(topic), -(int64) size, 0);
}

/* For a queued message that this transaction removes. */
void
mq_quota_removed(MqTopic *topic, uint64 size)
{
	if (mq_topic_max_bytes(topic) > 0)
		add_change(number_of(topic), 0, size);
}

uint32
mq_quota_mark(void)
{
	return state.marked = state.count;
}

/* Cannot fail. */
void
mq_quota_roll_back(uint32 mark)
{
	while (state.count > mark)
	{
		const Change *change = &state.changes[--state.count];

		state.tallies[change->topic].sent -= change->sent;
		state.tallies[change->topic].removed -= change->removed;
	}
	state.marked = mark;
}

/* The bytes that every keep_unread group has read, counted up to about a goal. */
static int64
measure_read(MqTopic *topic, const MqUnread *unread, int64 goal)
{
	MqAmount amount = {0};

	for (int q = 0; q < topic->head.queues; q++)
	{
		int64 end = Min(unread[q].offset, mq_queue_next(topic, q));
		int64 first = mq_first_offset(topic, q);
		int64 offset = first;

		while (offset < end && amount.bytes < goal)
		{
			CHECK_FOR_INTERRUPTS();
			offset = mq_queue_measure(topic, q, offset, end, &amount);
		}
		amount.bytes -=
			mq_removed_between(topic, q, first, offset, NULL).bytes;
	}
	return Max(amount.bytes, 0);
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

/* By how much the topic would be over its limit, with one more send. */
static int64
excess_of(MqTopic *topic, const Tally *tally, int64 size)
{
	int64 excess = mq_topic_bytes(topic) + tally->sent + size -
				   tally->removed - mq_topic_max_bytes(topic);

	/* After the topic's bytes, which a verdict lowers by just those. */
	if (tally->going > 0 && tally->going_epoch == mq_xact_epoch &&
		!mq_has_decided_since(tally->going_at))
		excess -= tally->going;
	return excess;
}

static void
measure_going(MqTopic *topic, Tally *tally)
{
	tally->going_at = mq_decided();
	tally->going_epoch = mq_xact_epoch;
	tally->going = measure_removed(topic) - tally->removed;
}

/* The worker may take messages away meanwhile, and then it is tried again. */
static void
find_room(MqTopic *topic, Tally *tally, int64 size)
{
	MqUnread *unread = mq_topic_unread(topic);
	int64 spare = PG_INT64_MAX;

	while (unread[0].offset != PG_INT64_MAX)
	{
		int64 bytes = mq_topic_bytes(topic);
		int64 excess;

		measure_going(topic, tally);
		excess = bytes + tally->sent + size - tally->removed -
				 Max(tally->going, 0) - mq_topic_max_bytes(topic);
		spare = measure_read(topic, unread,
							 2 * Max(excess, 0) + LOOK_AHEAD_BYTES);
		if (spare >= excess)
			break;
		if (mq_topic_bytes(topic) >= bytes)
			refuse(topic, unread, tally->sent + size);
	}
	pg_atomic_write_u64(&topic->spare_bytes, spare);
	pfree(unread);
}

/* Counting all that is in the ring, whichever topic's it is. */
static int64
bytes_in_ring(void)
{
	uint64 applied = mq_get(&mq_shared->applied);

	return mq_get(&mq_shared->reserved) - applied;
}

/* For a topic with max_bytes, before a record of some size is buffered. */
void
mq_check_quota(MqTopic *topic, uint64 size)
{
	int number = number_of(topic);
	Tally *tally = &state.tallies[number];
	int64 spare = pg_atomic_read_u64(&topic->spare_bytes);
	int64 in_ring = bytes_in_ring();

	if (excess_of(topic, tally, size) + in_ring > spare)
	{
		mq_wait_for_topic(topic);
		if (excess_of(topic, tally, size) > spare)
			find_room(topic, tally, size);
	}
	add_change(number, size, 0);
}

/*
 * Announce our bytes first, and then look at the others': of two commits, at
 * least one sees the other.  One that is alone with a topic within its limit may
 * go ahead whatever its size, since its sends have been checked.
 */
static bool
may_append(MqTopic *topic, Tally *tally)
{
	int64 limit = mq_topic_max_bytes(topic);
	int64 others;
	int64 bytes;

	if (limit == 0 || tally->sent <= 0)
		return true;
	tally->appending = tally->sent;
	others = pg_atomic_fetch_add_u64(&topic->appending_bytes,
									 tally->appending);
	bytes = bytes_in_ring();
	if ((bytes + mq_topic_bytes(topic) + others + tally->sent) / 2 <= limit)
		return true;
	mq_wait_for_topic(topic);
	bytes = mq_topic_bytes(topic);
	bytes -= measure_removed(topic);
	return (bytes + others + tally->sent) / 2 <= limit ||
		   (others == 0 && bytes <= limit);
}

/* Waits until no topic would be over twice its limit, or fails. */
void
mq_quota_begin_append(void)
{
	MqInstant start = 0;
	int64 seen = -1; /* the topic's bytes then */

	for (int i = 0; i < state.topics.count; i++)
	{
		MqTopic *topic = state.topics.topics[i];

		if (may_append(topic, &state.tallies[i]))
			continue;

		/* Keep nobody waiting meanwhile, and then begin again. */
		mq_quota_end_append();
		find_room(topic, &state.tallies[i], 0);
		if (mq_topic_bytes(topic) != seen)
			start = mq_instant();
		seen = mq_topic_bytes(topic);
		if (mq_ms_since(start) > PATIENCE_MS)
			ereport(
				ERROR,
				(errcode(ERRCODE_DISK_FULL),
				 errmsg("topic \"%s\" is full: its max_bytes of %s is reached",
						topic->head.name,
						pretty_size(mq_topic_max_bytes(topic))),
				 errdetail(
					 "It holds %s, and its oldest messages have not gone in time.",
					 pretty_size(mq_topic_bytes(topic))),
				 errhint(
					 "See mq_status for an error, or a commit that holds the worker up.")));
		mq_shared->wants_expiry = true;
		mq_wake_worker();
		(void) WaitLatch(MyLatch,
						 WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
						 NAP_MS, mq_wait_event(MQ_WAIT_WORKER));
		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
		i = -1;
	}
}

/* What was appended is in the ring, or in the topic's own count.  Cannot fail. */
void
mq_quota_end_append(void)
{
	for (int i = 0; i < state.topics.count; i++)
	{
		pg_atomic_fetch_sub_u64(&state.topics.topics[i]->appending_bytes,
								state.tallies[i].appending);
		state.tallies[i].appending = 0;
	}
}

void
mq_quota_end(void)
{
	mq_quota_end_append();
	memset(&state, 0, sizeof(state));
}
