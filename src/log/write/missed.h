/*
 * missed.h
 *	  Counting the messages that expire before a subscriber has read them.
 */
#ifndef MQ_MISSED_H
#define MQ_MISSED_H

#include "lib/stringinfo.h"

#include "shared/topic.h"

extern void mq_expire_for_subscribers(MqTopic *topic, int queue,
									  const MqAmount *amount, StringInfo ops);
extern void mq_add_new_totals(MqTopic *topic, StringInfo ops);
extern bool mq_redo_missed(MqTopic *topic, int queue, const MqAmount *amount,
						   const char *ops, size_t length);
extern void mq_count_old_misses(MqTopic *topic);
extern void mq_log_missed(MqTopic *topic);

#endif
