/*
 * inspect.h
 *	  Looking at pending messages, own changes included.
 */
#ifndef MQ_INSPECT_H
#define MQ_INSPECT_H

#include "pending/list.h"
#include "shared/topic.h"

typedef struct MqPendingScan MqPendingScan;

extern MqPendingCounts mq_inspect_counts(MqTopic *topic, uint64 group,
										 bool ordered, bool by_key,
										 TimestampTz now);

extern MqPendingScan *mq_pending_scan_begin(MqTopic *topic, uint64 group,
											bool only_dead);
extern bool mq_pending_scan_next(MqPendingScan *scan, MqPendingInfo *info);
extern bool mq_pending_scan_find(const MqPendingScan *scan,
								 const MqAddress *address,
								 MqPendingInfo *info);
extern MqDelivery *mq_pending_scan_earliest(const MqPendingScan *scan,
											TimestampTz now, size_t wanted,
											size_t *count,
											TimestampTz *horizon);
extern bool mq_pending_scan_read(MqPendingScan *scan, MqPendingInfo *info,
								 MqMessage *message);
extern void mq_pending_scan_end(MqPendingScan *scan);

extern bool mq_due_time_is_shown(const MqDelivery *delivery, TimestampTz now);
extern const char *mq_pending_state_name(MqPendingState state);
extern const char *mq_pending_reason(const MqPendingInfo *info,
									 TimestampTz now);

#endif
