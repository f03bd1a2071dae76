/*
 * amount.c
 *	  Counting a queue's messages without reading them.
 *
 * These go by the latest state.  What is being committed counts already, and
 * what has been removed no longer does.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/snapmgr.h"

#include "backend/read/amount.h"
#include "backend/remove/removed.h"
#include "fault.h"
#include "log/read/queue.h"
#include "log/request.h"
#include "log/xact_status.h"
#include "shared/count_cache.h"

#define TALLY_TRIES 3

/* By reading the entries, from the first offset on. */
static MqAmount
measure(MqTopic *topic, int queue, int64 from, int64 to)
{
	MqAmount amount = {0};

	while (from < to)
	{
		CHECK_FOR_INTERRUPTS();
		from = mq_queue_measure(topic, queue, from, to, &amount);
	}
	return amount;
}

/*
 * The entries and the set of removals are read apart.  A verdict in between moves
 * messages from one to the other, and then the count is made again.
 */
typedef struct Tally
{
	MqDecided decided;
	int tries_left;
} Tally;

static Tally
begin_tally(const MqTopic *topic)
{
	MqDecided decided = mq_decided();

	return (Tally){decided, mq_may_have_removals(topic->id) ? TALLY_TRIES : 0};
}

static bool
is_spoilt(Tally *tally)
{
	if (tally->tries_left-- == 0)
		return false;
	mq_wait_for_ring();
	if (!mq_has_decided_since(tally->decided))
		return false;
	tally->decided = mq_decided();
	return true;
}

static MqAmount
counters_of(MqTopic *topic, int queue)
{
	int64 next = mq_queue_next(topic, queue);

	return (MqAmount){.end = next,
					  .messages = mq_queue(topic, queue)->messages,
					  .bytes = mq_queue(topic, queue)->bytes};
}

/* Take off the counters what has been removed, for a snapshot or else by now. */
static MqAmount
less_removed(MqTopic *topic, int queue, MqAmount amount, Snapshot snapshot)
{
	bool is_truncated = mq_truncated_to(topic, queue) > 0;
	int64 first = mq_first_offset(topic, queue);
	int64 next = amount.end;
	MqAmount removed = mq_removed_between(topic, queue, first, next, snapshot);

	/* The counters know nothing yet of a truncation that awaits its verdict. */
	if (is_truncated)
		amount = measure(topic, queue, first, next);
	return (MqAmount){.end = next,
					  .messages = Max(amount.messages - removed.messages, 0),
					  .bytes = Max(amount.bytes - removed.bytes, 0)};
}

static MqAmount
amount_of(MqTopic *topic, int queue)
{
	return less_removed(topic, queue, counters_of(topic, queue), NULL);
}

/* What a numbered queue holds. */
MqAmount
mq_queue_amount(MqTopic *topic, int queue)
{
	Tally tally = begin_tally(topic);
	MqAmount amount;

	do
		amount = amount_of(topic, queue);
	while (is_spoilt(&tally));
	return amount;
}

/*
 * A message that is being rescheduled has two entries, of which one counts.  One
 * snapshot says which, since the commit can end between our looks at the two.
 * Such a move can begin after we have, so any verdict spoils the tally.
 */
static int64
count_delayed(MqTopic *topic, Snapshot snapshot)
{
	Tally tally = {mq_decided(), TALLY_TRIES};
	int64 count;

	do
	{
		MqAmount amount;

		MQ_FAULT("count_delayed_before");
		LWLockAcquire(&topic->lock, LW_SHARED);
		amount = counters_of(topic, MQ_DELAYED_QUEUE);
		LWLockRelease(&topic->lock);
		count =
			less_removed(topic, MQ_DELAYED_QUEUE, amount, snapshot).messages;
		MQ_FAULT("count_delayed");
		count -= mq_count_unfinished_moves(topic, amount.end, snapshot);
	} while (is_spoilt(&tally));
	return Max(count, 0);
}

int64
mq_count_delayed(MqTopic *topic)
{
	Snapshot snapshot = RegisterSnapshot(
		IsInParallelMode() ? GetActiveSnapshot() : GetLatestSnapshot());
	int64 first = mq_queue_min(topic, MQ_DELAYED_QUEUE);
	int64 count = 0;

	/* After taking the snapshot, so that the queue has all that it sees. */
	mq_wait_for_topic(topic);
	if (first < mq_queue_next(topic, MQ_DELAYED_QUEUE))
		count = count_delayed(topic, snapshot);
	UnregisterSnapshot(snapshot);
	return count;
}

/* False if each offset from the given one to the next stands for a message. */
bool
mq_queue_is_sparse(MqTopic *topic, int queue, int64 from)
{
	int64 min;
	int64 messages;

	if (mq_may_have_removals(topic->id))
		return true;

	/* In this order, an expiry meanwhile hides no tombstone. */
	min = mq_queue_min(topic, queue);
	messages = mq_queue(topic, queue)->messages;
	pg_read_barrier();
	return from < min || messages < mq_queue_next(topic, queue) - min;
}

/* Of a range, from the cached counts of the stretches that lie within it. */
static int64
count_entries(MqTopic *topic, int queue, int64 from, int64 to, int level)
{
	int64 count = 0;
	int64 length;

	if (level < 0)
		return measure(topic, queue, from, to).messages;
	length = MQ_STRETCH_OFFSETS(level);
	for (int64 end; from < to; from = end)
	{
		MqStretchKey key = {topic->id, queue, level, from};
		uint32 version = 0;
		int64 part = -1;
		bool is_whole;

		end = Min(from - from % length + length, to);
		is_whole = end - from == length;
		if (is_whole)
			part = mq_count_cache_find(key, &version);
		if (part < 0)
		{
			/* If expiry cuts into it meanwhile, it is never asked for again. */
			part = count_entries(topic, queue, from, end, level - 1);
			if (is_whole)
				mq_count_cache_store(key, version, part);
		}
		count += part;
	}
	return count;
}

/* In a numbered queue.  With the cache, only the ends of the range are read. */
int64
mq_messages_between(MqTopic *topic, int queue, int64 from, int64 to)
{
	Tally tally = begin_tally(topic);
	int64 count;

	do
	{
		int64 first = mq_first_offset(topic, queue);
		int64 next = mq_queue_next(topic, queue);
		int64 low = Max(from, first);
		int64 high = Min(to, next);

		MQ_FAULT("count_between");
		if (low >= high)
			count = 0;
		else if (!mq_queue_is_sparse(topic, queue, low))
			count = high - low;
		else if (low == first && high == next)
			count = amount_of(topic, queue).messages;
		else
			count = count_entries(topic, queue, low, high,
								  MQ_STRETCH_LEVELS - 1) -
					mq_removed_between(topic, queue, low, high, NULL).messages;
	} while (is_spoilt(&tally));
	return Max(count, 0);
}
