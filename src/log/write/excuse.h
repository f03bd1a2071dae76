/*
 * excuse.h
 *	  Keeping what was removed from counting as expired unread.
 */
#ifndef MQ_EXCUSE_H
#define MQ_EXCUSE_H

#include "shared/topic.h"

/* For the writer, just before it raises the queue's first offset to the end. */
extern void mq_excuse_tombstones(MqTopic *topic, int queue,
								 const MqAmount *amount);
extern void mq_excuse_all(MqTopic *topic, int queue, int64 end);

#endif
