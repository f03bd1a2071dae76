/*
 * times.c
 *	  When the messages at a few offsets of each queue were stored.
 *
 * The views want the times at each queue's two ends, and where its groups
 * stand.  To open a file for each costs ten times as much as all the rest, so
 * the last answers are kept in shared memory.  An offset's time never changes.
 *
 * Anybody writes them, without a lock.  A note holds its offset mixed with its
 * time, so that one which is half written matches no offset.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "log/read/time_search.h"
#include "log/read/times.h"
#include "shared/time_runs.h"

/* The notes after these are for offsets in between. */
#define NEWEST 0
#define OLDEST 1
#define BETWEEN 2

static uint64
check_of(int64 offset, TimestampTz time)
{
	return (uint64) offset ^ (uint64) time * UINT64CONST(0x9E3779B97F4A7C15);
}

static void
write_note(volatile MqTimeNote *note, int64 offset, TimestampTz time)
{
	note->time = time;
	note->check = check_of(offset, time);
}

/* For the writer, as it adds an entry. */
void
mq_note_newest_time(MqQueue *queue, int64 offset, TimestampTz time)
{
	write_note(&queue->times[NEWEST], offset, time);
	if (offset == (int64) pg_atomic_read_u64(&queue->min_offset))
		write_note(&queue->times[OLDEST], offset, time);
}

/* DT_NOEND if the queue has nothing at that offset. */
TimestampTz
mq_queue_time(MqTopic *topic, int queue, int64 offset)
{
	volatile MqTimeNote *notes = mq_queue(topic, queue)->times;
	int64 min = mq_queue_min(topic, queue);
	int64 next = mq_queue_next(topic, queue);
	TimestampTz time;

	if (offset < min || offset >= next)
		return DT_NOEND;
	for (int i = 0; i < MQ_TIME_NOTES; i++)
	{
		time = notes[i].time;
		if (time != 0 && notes[i].check == check_of(offset, time))
			return time;
	}

	time = mq_time_at_offset(topic, queue, offset);
	if (time == DT_NOEND)
		return time;
	if (offset == min || offset == next - 1)
		write_note(&notes[offset == min ? OLDEST : NEWEST], offset, time);
	else
	{
		/* The last two asked for, so that two groups do not displace each other. */
		notes[BETWEEN + 1] = notes[BETWEEN];
		write_note(&notes[BETWEEN], offset, time);
	}
	return time;
}

/*
 * When the oldest message from an offset on was stored, for telling its age: so
 * never in the future.  DT_NOEND if the queue has nothing there.
 */
TimestampTz
mq_queue_oldest_time(MqTopic *topic, int queue, int64 offset)
{
	TimestampTz oldest = mq_queue_time(topic, queue, offset);
	TimestampTz now = GetCurrentTimestamp();
	MqTimeRuns runs = mq_time_runs_of(topic);

	if (oldest == DT_NOEND)
		return oldest;
	for (int i = 1; i < runs.count; i++)
	{
		int64 first = mq_offset_at_position(topic, queue, runs.items[i].from);
		TimestampTz time = first > offset ?
							   mq_queue_time(topic, queue, first) :
							   DT_NOEND;

		oldest = Min(oldest, time);
	}
	return Min(oldest, now);
}
