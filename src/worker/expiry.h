/*
 * expiry.h
 *	  Raising a queue's first offset.
 */
#ifndef MQ_EXPIRY_H
#define MQ_EXPIRY_H

#include "log/topic.h"

extern void mq_expire_entries(MqTopic *topic, int queue, uint64 position);
extern void mq_trim_internal_queues(MqTopic *topic);

#endif
