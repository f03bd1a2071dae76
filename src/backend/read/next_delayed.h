/*
 * next_delayed.h
 *	  The delayed messages of a topic that are due first.
 */
#ifndef MQ_NEXT_DELAYED_H
#define MQ_NEXT_DELAYED_H

#include "shared/topic.h"

typedef struct MqDelayed
{
	TimestampTz due_at;
	int64 offset; /* in the delayed queue */
} MqDelayed;

extern const MqDelayed *mq_next_delayed(MqTopic *topic, size_t wanted,
										size_t *count, TimestampTz *horizon);

#endif
