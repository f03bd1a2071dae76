/*
 * pending_records.h
 *	  The worker's care of the records of pending messages.
 */
#ifndef MQ_PENDING_RECORDS_H
#define MQ_PENDING_RECORDS_H

#include "pending/list.h"
#include "shared/topic.h"

extern void mq_load_pending(MqTopic *topic);
extern bool mq_rewrite_pending(MqSubscriber *group, const MqPendingInfo *seen,
							   uint64 message_position);
extern bool mq_log_totals(bool asked);
extern bool mq_tidy_groups(bool asked);

#endif
