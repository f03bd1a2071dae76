/*
 * expiry.h
 *	  Raising a queue's first offset.
 */
#ifndef MQ_EXPIRY_H
#define MQ_EXPIRY_H

#include "shared/topic.h"

extern void mq_expire_amount(MqTopic *topic, int queue,
							 const MqAmount *amount);
extern bool mq_expire_to_offset(MqTopic *topic, int queue, int64 end);
extern void mq_expire_entries(MqTopic *topic, int queue, uint64 position);
extern void mq_trim_internal_queues(MqTopic *topic);

#endif
