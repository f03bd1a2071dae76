/*
 * key_queue.h
 *	  The queue that a key picks.
 */
#ifndef MQ_KEY_QUEUE_H
#define MQ_KEY_QUEUE_H

#include "shared/topic.h"

extern int mq_key_encoding(const MqTopic *topic);
extern int mq_queue_of_key(const MqTopic *topic, const MqMessage *message,
						   int encoding);

#endif
