/*
 * timers.c
 *	  Putting delayed messages into their queues when they are due.
 *
 * The truth is each topic's delayed queue, which the worker follows to fill a
 * heap of its own.  A timer whose message has gone is stale: it is dropped when
 * its time comes, or by a purge once there are many.  The heap is a plain array
 * because binaryheap holds only Datums.
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "array.h"
#include "clock.h"
#include "fault.h"
#include "log/read/queue.h"
#include "log/write/apply.h"
#include "shared/removal_set.h"
#include "worker/append.h"
#include "worker/snapshot.h"
#include "worker/space.h"
#include "worker/timers.h"
#include "yield.h"

#define MANY_TIMERS 1024
#define COUNT_STALE_MS 250
#define BLOCKED_MS 10

typedef struct Timer
{
	TimestampTz due;
	uint64 origin; /* keeps equal times in the order of sending */
	int64 offset;
	uint32 topic;
} Timer;

typedef struct TimerList
{
	Timer *items;
	size_t count;
	size_t most; /* the highest count since the array was last cut down */
} TimerList;

typedef struct Timers
{
	TimerList heap;
	uint64 loaded_at; /* "applied" when entries were last loaded */

	MqInstant counted_at;
	int64 left_stale; /* by the last purge */
	size_t unpurged;  /* the heap before this index has yet to be searched */

	/* Taken from the heap, and put back if the append fails. */
	TimerList firing;

	/* Due, but their senders are still committing, or they are being removed. */
	TimerList blocked;
	uint64 blocked_xid; /* the first one's sender, if it waits for that */
	MqInstant blocked_at;
} Timers;

static Timers timers;

static void
add(TimerList *list, Timer timer)
{
	list->items = mq_grow_array(TopMemoryContext, list->items, list->count,
								sizeof(Timer));
	list->items[list->count++] = timer;
	list->most = Max(list->most, list->count);
}

/* Give back the memory of timers that have gone, if they are many. */
static void
shrink(TimerList *list)
{
	if (list->most <= list->count + list->count / 3 + MANY_TIMERS)
		return;
	list->items = mq_shrink_array(list->items, list->count, sizeof(Timer));
	list->most = list->count;
}

static inline bool
is_before(const Timer *a, const Timer *b)
{
	return a->due != b->due ? a->due < b->due : a->origin < b->origin;
}

/* Put a timer into the gap at an index, or wherever it sifts to from there. */
static void
settle(size_t at, Timer timer)
{
	Timer *items = timers.heap.items;
	size_t count = timers.heap.count;

	for (; at > 0 && is_before(&timer, &items[(at - 1) / 2]);
		 at = (at - 1) / 2)
		items[at] = items[(at - 1) / 2];
	for (size_t child = 2 * at + 1; child < count;
		 at = child, child = 2 * at + 1)
	{
		if (child + 1 < count && is_before(&items[child + 1], &items[child]))
			child++;
		if (!is_before(&items[child], &timer))
			break;
		items[at] = items[child];
	}
	items[at] = timer;
}

static void
push(Timer timer)
{
	add(&timers.heap, timer);
	settle(timers.heap.count - 1, timer);
}

static void
remove_at(size_t at)
{
	Timer last = timers.heap.items[--timers.heap.count];

	if (at < timers.heap.count)
		settle(at, last);
}

static void
put_back(TimerList *list)
{
	for (; list->count > 0; list->count--)
		push(list->items[list->count - 1]);
	shrink(list);
}

void
mq_timers_reset(void)
{
	timers.heap.count = timers.firing.count = timers.blocked.count = 0;
	timers.left_stale = timers.unpurged = 0;
	mq_foreach_topic(topic)
		mq_queue(topic, MQ_DELAYED_QUEUE)->timer_offset = 0;
	mq_timers_wanted = true;
}

/*
 * How many timers have lost their message.  A message can go in many ways, so
 * this compares totals instead of following each.
 */
static int64
count_stale(void)
{
	int64 stale = timers.heap.count + timers.blocked.count;

	mq_foreach_topic(topic)
		stale -= mq_queue(topic, MQ_DELAYED_QUEUE)->messages;
	return stale;
}

/*
 * Begin a purge if many timers have gone stale since the last.  Those that it
 * left, or a wrong count, must not start one after the other.
 */
static void
consider_purge(void)
{
	int64 stale;

	if (mq_ms_since(timers.counted_at) < COUNT_STALE_MS)
		return;
	timers.counted_at = mq_instant();
	stale = count_stale();
	timers.left_stale = Min(timers.left_stale, Max(stale, 0));
	if (stale - timers.left_stale <=
		(int64) timers.heap.count / 8 + MANY_TIMERS)
		return;
	timers.left_stale = stale;
	timers.unpurged = timers.heap.count;
}

static bool
is_stale(const Timer *timer)
{
	MqTopic *topic = mq_topic_by_id(timer->topic);

	return !topic || !mq_queue_has(topic, MQ_DELAYED_QUEUE, timer->offset);
}

/*
 * Drop some stale timers, from the end of the heap towards its root.  Those
 * that move past the search between two slices stay for the next purge.
 */
static void
purge(void)
{
	size_t unpurged;

	if (timers.heap.count <= MANY_TIMERS)
		timers.left_stale = 0;
	else if (timers.unpurged == 0)
		consider_purge();

	/* An ERROR ends the purge, or it would keep every timer from firing. */
	unpurged = Min(timers.unpurged, timers.heap.count);
	timers.unpurged = 0;
	mq_begin_slice();
	for (int i = 1; unpurged > 0 && (i % 16 != 0 || !mq_yield_is_due()); i++)
	{
		if (is_stale(&timers.heap.items[unpurged - 1]))
			remove_at(unpurged - 1);
		else
			unpurged--;
		unpurged = Min(unpurged, timers.heap.count);
	}
	timers.unpurged = unpurged;
}

/*
 * How many delayed messages can have come since the last call.  No timer fires
 * until all are loaded, so loading must not fall behind the senders.
 */
static uint64
arrivals(void)
{
	uint64 applied = mq_get(&mq_shared->applied);
	uint64 bytes = timers.loaded_at != 0 ? applied - timers.loaded_at : 0;

	timers.loaded_at = applied;
	return Min(bytes, MQ_RING_BYTES) /
		   (sizeof(MqRecord) + sizeof(MqRoute) + sizeof(MqMessageHead));
}

/* Load at least a quota of entries; false if there are more. */
static bool
load(uint64 quota)
{
	uint64 loaded = 0;

	mq_foreach_topic(topic)
	{
		MqQueue *queue = mq_queue(topic, MQ_DELAYED_QUEUE);
		int64 end = mq_queue_next(topic, MQ_DELAYED_QUEUE);

		queue->timer_offset = Max(queue->timer_offset,
								  mq_queue_min(topic, MQ_DELAYED_QUEUE));
		for (; queue->timer_offset < end; queue->timer_offset++)
		{
			const MqRecord *record;
			const MqRoute *route;

			if (++loaded % 16 == 0 && loaded > quota && mq_yield_is_due())
				return false;
			record = mq_queue_waiting_record(topic, MQ_DELAYED_QUEUE,
											 queue->timer_offset);
			route = record ? mq_record_route(record) : NULL;
			if (route)
				push((Timer){route->time, mq_record_origin(record),
							 record->offset, topic->id});
		}
	}
	return true;
}

/*
 * Fire, drop or set aside the first timer.  Returns what that counts against
 * the slice's budget.
 */
static int
take_first(StringInfo records, MqVisibility *visibility)
{
	Timer timer = timers.heap.items[0];
	MqTopic *topic = mq_topic_by_id(timer.topic);
	const MqRecord *record = topic ? mq_queue_waiting_record(topic,
															 MQ_DELAYED_QUEUE,
															 timer.offset) :
									 NULL;
	MqXactStatus status = MQ_ABORTED;
	MqMessage message;
	int cost = record ? mq_release_cost(topic, record) : 1;

	if (record)
	{
		mq_record_message(record, &message);
		message.decided = mq_decided(); /* only we make verdicts */
		status = mq_sender_status(visibility, &message);
	}
	if (status == MQ_RUNNING ||
		(status == MQ_COMMITTED &&
		 !mq_may_move(timer.topic, MQ_DELAYED_QUEUE, timer.offset)))
	{
		if (timers.blocked.count == 0)
		{
			timers.blocked_xid = status == MQ_RUNNING ? record->xid : 0;
			timers.blocked_at = mq_instant();
		}
		add(&timers.blocked, timer);
	}
	else if (status == MQ_COMMITTED)
	{
		mq_add_successor(records, record, false);
		add(&timers.firing, timer);
	}
	remove_at(0);
	return cost;
}

/* One commit may be stalled for good, so the others are retried by time. */
static bool
blocked_may_go(MqVisibility *visibility)
{
	return (timers.blocked_xid != 0 &&
			mq_xact_status(visibility, timers.blocked_xid) != MQ_RUNNING) ||
		   mq_ms_since(timers.blocked_at) >=
			   BLOCKED_MS + (int64) timers.blocked.count / 100;
}

/*
 * A job.  Each new record retires its delayed entry, so a crash leaves a message
 * in exactly one of the two queues.  Does not yield.
 */
bool
mq_fire_timers(bool asked)
{
	StringInfoData records;
	MqVisibility visibility;
	TimestampTz now;
	int budget = MQ_BATCH_RECORDS;

	(void) asked;
	if (mq_timers_wanted && !load(arrivals()))
		return false;
	mq_timers_wanted = false;
	put_back(&timers.firing);
	purge();
	shrink(&timers.heap);
	if ((timers.heap.count == 0 && timers.blocked.count == 0) ||
		!mq_may_release_messages())
		return true;
	now = GetCurrentTimestamp();
	if (timers.blocked.count == 0 && timers.heap.items[0].due > now)
		return true;

	visibility = mq_worker_visibility();
	if (timers.blocked.count > 0 && blocked_may_go(&visibility))
		put_back(&timers.blocked);
	initStringInfo(&records);
	while (timers.heap.count > 0 && timers.heap.items[0].due <= now &&
		   budget > 0 && records.len < MQ_BATCH_BYTES)
		budget -= take_first(&records, &visibility);
	if (records.len > 0)
	{
		MQ_FAULT("fire_before");
		mq_worker_append(&records);
		MQ_FAULT("fire_after");
	}
	mq_moving_is_over();
	timers.firing.count = 0;
	return timers.heap.count == 0 || timers.heap.items[0].due > now;
}

TimestampTz
mq_next_timer(void)
{
	TimestampTz next = timers.heap.count > 0 ? timers.heap.items[0].due :
											   DT_NOEND;

	/* After a failure, the job is retried in its own time. */
	if (timers.firing.count > 0 || !mq_may_release_messages())
		return DT_NOEND;
	if (timers.blocked.count > 0)
		next = Min(next, TimestampTzPlusMilliseconds(GetCurrentTimestamp(),
													 BLOCKED_MS));
	return next;
}
