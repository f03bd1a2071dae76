/*
 * time_runs.h
 *	  The stretches of the commitlog in which a topic's stamps rise.
 */
#ifndef MQ_TIME_RUNS_H
#define MQ_TIME_RUNS_H

#include "shared/topic.h"

extern void mq_time_runs_begin(MqTopic *topic, const MqRecord *record);
extern void mq_time_runs_forget(MqTopic *topic, uint64 position);
extern MqTimeRuns mq_time_runs_of(MqTopic *topic);

extern void mq_time_runs_capture(StringInfo buffer, MqTopic *topic);
extern void mq_time_runs_restore(MqTopic *topic, const MqTopicImage *image,
								 TimestampTz last_stored_at);

/* For the writer, before it publishes an entry of a numbered queue. */
static inline void
mq_time_runs_add(MqTopic *topic, const MqRecord *record)
{
	MqTimeRuns *runs = &topic->runs;

	if (unlikely(runs->count == 0 ||
				 record->stored_at < runs->items[runs->count - 1].high))
		mq_time_runs_begin(topic, record);
	else
		runs->items[runs->count - 1].high = record->stored_at;
}

#endif
