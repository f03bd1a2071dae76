/*
 * time_runs.c
 *	  The stretches of the commitlog in which a topic's stamps rise.
 *
 * A stamp is below the one before it where the clock was set back, or where a
 * restore has brought older messages.  A new run begins there, and a search by
 * time visits each.  Nearly every topic has one.
 *
 * Their number is bounded by joining two neighbours.  The stamps in the result
 * rise only roughly, and its slack says how far a search has to look around.
 * The last run never has any.
 *
 * Only the writer changes them.  It raises the last run's "high" without the
 * topic's lock, so nobody else goes by that.
 */
#include "postgres.h"

#include "shared/time_runs.h"

static MqTimeRun
joined(const MqTimeRun *first)
{
	const MqTimeRun *second = first + 1;

	return (MqTimeRun){first->from, Min(first->low, second->low),
					   Max(first->high, second->high),
					   Max(Max(first->slack, second->slack),
						   first->high - second->low)};
}

static void
remove_runs(MqTimeRuns *runs, int first, int count)
{
	runs->count -= count;
	memmove(&runs->items[first], &runs->items[first + count],
			(runs->count - first) * sizeof(MqTimeRun));
}

/* Begin a run with a record.  Cannot fail. */
void
mq_time_runs_begin(MqTopic *topic, const MqRecord *record)
{
	MqTimeRuns *runs = &topic->runs;

	LWLockAcquire(&topic->lock, LW_EXCLUSIVE);
	if (runs->count == MQ_MAX_TIME_RUNS)
	{
		int best = 0;

		for (int i = 1; i < runs->count - 1; i++)
			if (joined(&runs->items[i]).slack <
				joined(&runs->items[best]).slack)
				best = i;
		runs->items[best] = joined(&runs->items[best]);
		remove_runs(runs, best + 1, 1);
	}
	runs->items[runs->count++] =
		(MqTimeRun){record->position, record->stored_at, record->stored_at, 0};
	LWLockRelease(&topic->lock);
}

/* The topic has nothing left before a position.  The last run always stays. */
void
mq_time_runs_forget(MqTopic *topic, uint64 position)
{
	MqTimeRuns *runs = &topic->runs;
	int count = 0;

	while (count + 1 < runs->count && runs->items[count + 1].from <= position)
		count++;
	LWLockAcquire(&topic->lock, LW_EXCLUSIVE);
	remove_runs(runs, 0, count);
	LWLockRelease(&topic->lock);
}

/*
 * At least one, and together they cover every position.  They hold for the
 * offsets that were in the queues before the call.
 */
MqTimeRuns
mq_time_runs_of(MqTopic *topic)
{
	MqTimeRuns runs = {.count = 1, .items[0].low = DT_NOBEGIN};

	if (unlikely(topic->runs.count > 1))
	{
		LWLockAcquire(&topic->lock, LW_SHARED);
		runs = topic->runs;
		LWLockRelease(&topic->lock);
	}
	runs.items[0].from = 0;
	runs.items[runs.count - 1].high = DT_NOEND;
	return runs;
}

void
mq_time_runs_capture(StringInfo buffer, MqTopic *topic)
{
	int start = mq_section_begin(buffer, MQ_SECTION_TIMES);

	if (topic->runs.count > 0)
	{
		appendBinaryStringInfo(buffer, (const char *) &topic->grace,
							   sizeof(MqGrace));
		appendBinaryStringInfo(buffer, (const char *) topic->runs.items,
							   topic->runs.count * sizeof(MqTimeRun));
	}
	mq_section_end(buffer, start);
}

/* After the topic's queues.  The caller holds its lock exclusively. */
void
mq_time_runs_restore(MqTopic *topic, const MqTopicImage *image,
					 TimestampTz last_stored_at)
{
	const MqGrace *stored = mq_section_find(mq_topic_sections(image),
											MQ_SECTION_TIMES);
	MqTimeRuns runs = {0};

	if (stored)
	{
		runs.count = (mq_section_size(stored) - sizeof(MqGrace)) /
					 sizeof(MqTimeRun);
		memcpy(runs.items, stored + 1, runs.count * sizeof(MqTimeRun));
	}

	/* In the formats that had no runs, stamps never fell. */
	for (int q = 0; runs.count == 0 && q < topic->head.queues; q++)
		if (mq_queue_next(topic, q) > 0)
			runs.items[runs.count++] = (MqTimeRun){0, -MQ_MAX_TIME,
												   last_stored_at, 0};
	topic->runs = runs;
	topic->grace = stored ? *stored : (MqGrace){0};
}
