/*
 * amount.h
 *	  Counting a queue's messages without reading them.
 */
#ifndef MQ_AMOUNT_H
#define MQ_AMOUNT_H

#include "shared/topic.h"

extern MqAmount mq_queue_amount(MqTopic *topic, int queue);
extern int64 mq_count_delayed(MqTopic *topic);
extern bool mq_queue_is_sparse(MqTopic *topic, int queue, int64 from);
extern int64 mq_messages_between(MqTopic *topic, int queue, int64 from,
								 int64 to);

#endif
