/*
 * topic_set.h
 *	  The topics that a transaction has met, numbered in that order.
 */
#ifndef MQ_TOPIC_SET_H
#define MQ_TOPIC_SET_H

#include "utils/hsearch.h"

/* Empty when zeroed.  It goes with the memory context that it was filled in. */
typedef struct MqTopicSet
{
	struct MqTopic **topics;
	int count;
	HTAB *numbers; /* once there are too many to search */
} MqTopicSet;

extern int mq_topic_set_add(MqTopicSet *set, struct MqTopic *topic,
							MemoryContext context);

#endif
