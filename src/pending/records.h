/*
 * records.h
 *	  Reading and writing a topic's pending queue, which is the truth about
 *	  pending messages.
 */
#ifndef MQ_RECORDS_H
#define MQ_RECORDS_H

#include "pending/list.h"
#include "shared/topic.h"

typedef struct MqStoredPending
{
	uint64 group;
	MqPendingInfo info;
} MqStoredPending;

typedef bool (*MqRemovalTest)(MqTopic *topic, const MqAddress *address);

extern size_t mq_pending_keep_newest(MqStoredPending *all, size_t count);
extern MqStoredPending *mq_pending_read_all(MqTopic *topic,
											MqRemovalTest is_removed,
											size_t *count);
extern const MqStoredPending *mq_pending_among(const MqStoredPending *all,
											   size_t count, uint64 group,
											   const MqAddress *address);
extern bool mq_pending_read_note(const MqPendingInfo *info,
								 MqDeliveryNote *note, MqDamage *damage);
extern void mq_pending_append(MqHolder *holder, uint64 xid);

#endif
