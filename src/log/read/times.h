/*
 * times.h
 *	  When the messages at a few offsets of each queue were stored.
 */
#ifndef MQ_TIMES_H
#define MQ_TIMES_H

#include "shared/topic.h"

extern void mq_note_newest_time(MqQueue *queue, int64 offset,
								TimestampTz time);
extern TimestampTz mq_queue_time(MqTopic *topic, int queue, int64 offset);
extern TimestampTz mq_queue_oldest_time(MqTopic *topic, int queue,
										int64 offset);

#endif
