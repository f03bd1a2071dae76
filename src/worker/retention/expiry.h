/*
 * expiry.h
 *	  Raising a queue's first offset.
 */
#ifndef MQ_EXPIRY_H
#define MQ_EXPIRY_H

#include "shared/topic.h"

/* Whether what a keep_unread group has yet to read may go. */
typedef enum MqReach
{
	MQ_ONLY_READ,
	MQ_UNREAD_TOO
} MqReach;

extern void mq_expire_amount(MqTopic *topic, int queue, const MqAmount *amount,
							 MqReach reach);
extern bool mq_expire_to_offset(MqTopic *topic, int queue, int64 end,
								MqReach reach);
extern void mq_expire_entries(MqTopic *topic, int queue, uint64 position);
extern void mq_trim_internal_queues(MqTopic *topic);

#endif
