/*
 * due_order.h
 *	  A topic's delayed, leased and retrying messages, by when they are due.
 */
#ifndef MQ_DUE_ORDER_H
#define MQ_DUE_ORDER_H

#include "backend/consume/inspect.h"

/* In place of a group's number. */
#define MQ_NO_GROUP (-1)

typedef struct MqDue
{
	int group;			 /* its place among the scans */
	MqDelivery delivery; /* of a delayed message, only the time and address */
} MqDue;

typedef struct MqDueOrder MqDueOrder;

extern MqDueOrder *mq_due_order_begin(MqTopic *topic, bool with_delayed,
									  List *scans, TimestampTz now,
									  size_t expected);
extern bool mq_due_order_next(MqDueOrder *order, MqDue *due);
extern bool mq_due_order_has_given(MqDueOrder *order, int group,
								   const MqAddress *address);

#endif
