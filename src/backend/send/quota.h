/*
 * quota.h
 *	  Holding sends to a topic's max_bytes.
 */
#ifndef MQ_QUOTA_H
#define MQ_QUOTA_H

#include "shared/topic.h"

extern void mq_check_quota(MqTopic *topic, uint64 size);
extern void mq_quota_withdrawn(MqTopic *topic, uint64 size);
extern void mq_quota_removed(MqTopic *topic, uint64 size);

/* For buffer.c. */
extern uint32 mq_quota_mark(void);
extern void mq_quota_roll_back(uint32 mark);
extern void mq_quota_begin_append(void);
extern void mq_quota_end_append(void);
extern void mq_quota_end(void);

#endif
