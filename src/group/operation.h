/*
 * operation.h
 *	  What a committed operation does to a topic's subscribers.
 */
#ifndef MQ_OPERATION_H
#define MQ_OPERATION_H

#include "group/subscriber.h"

extern void mq_subscribers_apply(MqSubscribers *all, const MqOp *op,
								 const char *name, uint64 version);
extern void mq_subscribers_publish(MqSubscribers *all, const MqOp *op,
								   const char *name);

#endif
