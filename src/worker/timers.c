/*
 * timers.c
 *	  Putting delayed messages into their queues when they are due.
 *
 * The truth is each topic's delayed queue, which the worker follows to fill a
 * heap of its own.  A timer whose entry has become a hole is dropped when its
 * time comes.  The heap is a plain array because binaryheap holds only Datums.
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "fault.h"
#include "log/apply.h"
#include "log/queue.h"
#include "worker/append.h"
#include "worker/judge.h"
#include "worker/space.h"
#include "worker/timers.h"

#define MIN_CAPACITY 1024
#define LOADS_PER_SLICE 100000
#define FIRES_PER_SLICE 2000
#define PARKED_MS 10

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
	size_t capacity;
} TimerList;

typedef struct Timers
{
	TimerList heap;
	int64 stale; /* about so many in the heap name no entry */

	/* Taken from the heap, and put back if the append fails. */
	TimerList firing;

	/* Due, but their senders are still committing. */
	TimerList parked;
	uint64 parked_xid;
	TimestampTz parked_at;
} Timers;

static Timers timers;

static void
resize(TimerList *list, size_t capacity)
{
	size_t bytes = capacity * sizeof(Timer);

	list->items = list->items ?
					  repalloc_huge(list->items, bytes) :
					  MemoryContextAllocHuge(TopMemoryContext, bytes);
	list->capacity = capacity;
}

static void
add(TimerList *list, Timer timer)
{
	if (list->count == list->capacity)
		resize(list, Max(list->capacity + list->capacity / 8, MIN_CAPACITY));
	list->items[list->count++] = timer;
}

static inline bool
is_before(const Timer *a, const Timer *b)
{
	return a->due != b->due ? a->due < b->due : a->origin < b->origin;
}

static void
push(Timer timer)
{
	size_t at = timers.heap.count;

	add(&timers.heap, timer);
	for (; at > 0 && is_before(&timer, &timers.heap.items[(at - 1) / 2]);
		 at = (at - 1) / 2)
		timers.heap.items[at] = timers.heap.items[(at - 1) / 2];
	timers.heap.items[at] = timer;
}

static void
pop(void)
{
	Timer last = timers.heap.items[--timers.heap.count];
	size_t at = 0;

	for (size_t child = 1; child < timers.heap.count;
		 at = child, child = 2 * at + 1)
	{
		if (child + 1 < timers.heap.count &&
			is_before(&timers.heap.items[child + 1],
					  &timers.heap.items[child]))
			child++;
		if (!is_before(&timers.heap.items[child], &last))
			break;
		timers.heap.items[at] = timers.heap.items[child];
	}
	timers.heap.items[at] = last;
}

static void
put_back(TimerList *list)
{
	for (; list->count > 0; list->count--)
		push(list->items[list->count - 1]);
	if (list->capacity > (size_t) 8 * MIN_CAPACITY)
		resize(list, MIN_CAPACITY);
}

void
mq_timers_reset(void)
{
	timers.heap.count = timers.firing.count = timers.parked.count = 0;
	timers.stale = 0;
	mq_foreach_topic(topic)
		mq_queue(topic, MQ_DELAYED_QUEUE)->timer_offset = 0;
	mq_timers_wanted = true;
}

/* So many timers now name entries that were moved, or a dropped topic. */
void
mq_timers_note_stale(int64 count)
{
	timers.stale += count;
}

static void
shrink(void)
{
	if (timers.stale > (int64) timers.heap.count / 8 + MIN_CAPACITY)
	{
		size_t count = timers.heap.count;

		timers.heap.count = 0;
		for (size_t i = 0; i < count; i++)
		{
			Timer timer = timers.heap.items[i];
			MqTopic *topic = mq_topic_by_id(timer.topic);

			if (topic && timer.offset >= mq_queue_min(topic, MQ_DELAYED_QUEUE))
				push(timer);
		}
		timers.stale = 0;
	}
	if (timers.heap.capacity >
		timers.heap.count + timers.heap.count / 3 + MIN_CAPACITY)
		resize(&timers.heap,
			   timers.heap.count + timers.heap.count / 8 + MIN_CAPACITY);
}

/* False if there are more entries to load. */
static bool
load(void)
{
	int budget = LOADS_PER_SLICE;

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

			if (budget-- == 0)
				return false;
			record = mq_queue_waiting_record(topic, MQ_DELAYED_QUEUE,
											 queue->timer_offset);
			route = record ? mq_record_route(record) : NULL;
			if (route)
				push((Timer){route->time,
							 route->origin ? route->origin : record->position,
							 record->offset, topic->id});
		}
	}
	return true;
}

static void
take_first(StringInfo records, MqJudge *judge, TimestampTz now)
{
	Timer timer = timers.heap.items[0];
	MqTopic *topic = mq_topic_by_id(timer.topic);
	const MqRecord *record = topic ? mq_queue_waiting_record(topic,
															 MQ_DELAYED_QUEUE,
															 timer.offset) :
									 NULL;
	MqFate fate = MQ_ABORTED;
	MqMessage message;

	if (record)
	{
		mq_record_message(record, &message);
		fate = mq_fate(judge, &message, mq_get(&mq_shared->decided));
	}
	if (fate == MQ_RUNNING)
	{
		if (timers.parked.count == 0)
		{
			timers.parked_xid = record->xid;
			timers.parked_at = now;
		}
		add(&timers.parked, timer);
	}
	else if (fate == MQ_COMMITTED)
	{
		mq_add_successor(records, record, false);
		add(&timers.firing, timer);
	}
	pop();
}

/* One commit may be stalled for good, so the others are retried by time. */
static bool
parked_may_go(MqJudge *judge, TimestampTz now)
{
	return mq_fate_of_xid(judge, timers.parked_xid) != MQ_RUNNING ||
		   TimestampDifferenceExceeds(timers.parked_at, now,
									  PARKED_MS + timers.parked.count / 100);
}

bool
mq_fire_timers(bool asked)
{
	StringInfoData records;
	MqJudge judge;
	TimestampTz now;
	int budget = FIRES_PER_SLICE;

	(void) asked;
	if (mq_timers_wanted && !load())
		return false;
	mq_timers_wanted = false;
	put_back(&timers.firing);
	shrink();
	if ((timers.heap.count == 0 && timers.parked.count == 0) ||
		!mq_may_release_messages())
		return true;
	now = GetCurrentTimestamp();
	if (timers.parked.count == 0 && timers.heap.items[0].due > now)
		return true;

	judge = mq_worker_judge();
	if (timers.parked.count > 0 && parked_may_go(&judge, now))
		put_back(&timers.parked);
	initStringInfo(&records);
	while (timers.heap.count > 0 && timers.heap.items[0].due <= now &&
		   budget-- > 0 && records.len < MQ_BATCH_BYTES)
		take_first(&records, &judge, now);
	if (records.len > 0)
	{
		MQ_FAULT("fire_before");
		mq_worker_append(&records);
		MQ_FAULT("fire_after");
	}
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
	if (timers.parked.count > 0)
		next = Min(next, TimestampTzPlusMilliseconds(GetCurrentTimestamp(),
													 PARKED_MS));
	return next;
}
