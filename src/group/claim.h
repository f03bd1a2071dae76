/*
 * claim.h
 *	  The sole right to take from one of a subscriber's queues, until a
 *	  transaction ends.
 */
#ifndef MQ_CLAIM_H
#define MQ_CLAIM_H

#include "group/subscriber.h"

/* In place of a queue: the right to create a broadcast consumer. */
#define MQ_NEW_CONSUMER (-1)

extern bool mq_claim_take(MqSubscriber *subscriber, int queue, int32 process);
extern void mq_claim_keep(MqSubscriber *subscriber, int queue,
						  TimestampTz now);
extern void mq_claim_release(MqSubscriber *subscriber, int queue);
extern int32 mq_claimant(const MqSubscriber *subscriber, int queue);
extern bool mq_subscriber_exists(const MqSubscriber *subscriber,
								 int32 process);

#endif
