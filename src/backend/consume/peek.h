/*
 * peek.h
 *	  Listing what a group has yet to get, without taking it.
 */
#ifndef MQ_PEEK_H
#define MQ_PEEK_H

#include "utils/snapshot.h"

#include "backend/consume/group.h"

typedef struct MqPeek MqPeek;

/* The consumer counts in a broadcast group only. */
extern MqPeek *mq_peek_begin(MqTopic *topic, const MqGroup *group,
							 const char *consumer);

/* Between mq_begin_reading() and mq_end_reading(), as the message is. */
extern bool mq_peek_next(MqPeek *peek, Snapshot snapshot, MqMessage *message,
						 int32 *attempt);

#endif
