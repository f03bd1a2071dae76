/*
 * time_search.h
 *	  Finding a queue's offsets by when their messages were stored.
 */
#ifndef MQ_TIME_SEARCH_H
#define MQ_TIME_SEARCH_H

#include "offset_set.h"
#include "shared/topic.h"

/* Offsets of one queue and one run. */
typedef struct MqTimeRange
{
	MqOffsetRange offsets;
	bool is_rough; /* its stamps do not always rise */
} MqTimeRange;

extern TimestampTz mq_time_at_offset(MqTopic *topic, int queue, int64 offset);
extern uint64 mq_first_position(MqTopic *topic, int queue);
extern int64 mq_offset_at_position(MqTopic *topic, int queue, uint64 position);

extern int mq_offsets_in_time(MqTopic *topic, int queue, MqOffsetRange within,
							  TimestampTz since, TimestampTz until,
							  MqTimeRange found[MQ_MAX_TIME_RUNS]);
extern int64 mq_end_of_rise(MqTopic *topic, int queue, MqOffsetRange within);
extern int64 mq_end_of_older(MqTopic *topic, int queue, int64 from,
							 TimestampTz time);
extern int64 mq_offset_at_time(MqTopic *topic, int queue, TimestampTz time);

#endif
