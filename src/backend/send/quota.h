/*
 * quota.h
 *	  Holding sends to a topic's max_bytes.
 */
#ifndef MQ_QUOTA_H
#define MQ_QUOTA_H

#include "shared/topic.h"

extern void mq_check_quota(MqTopic *topic, uint64 size, uint64 buffered);

#endif
