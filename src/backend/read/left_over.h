/*
 * left_over.h
 *	  Finding pending messages that have left their queues, by id or key.
 */
#ifndef MQ_LEFT_OVER_H
#define MQ_LEFT_OVER_H

#include "pending/list.h"
#include "log/read/sought.h"
#include "shared/topic.h"

typedef struct MqLeftOver MqLeftOver;

extern MqLeftOver *mq_left_over_begin(MqTopic *topic, const MqSought *sought);
extern bool mq_left_over_next(MqLeftOver *search, MqMessage *message,
							  MqPendingMatch *match);

#endif
