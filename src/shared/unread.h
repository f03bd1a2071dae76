/*
 * unread.h
 *	  How far the groups that keep unread messages have got.
 */
#ifndef MQ_UNREAD_H
#define MQ_UNREAD_H

#include "shared/topic.h"

extern MqUnread *mq_topic_unread(MqTopic *topic);
extern int64 mq_queue_unread(MqTopic *topic, int queue);

#endif
