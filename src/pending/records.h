/*
 * records.h
 *	  The records of a topic's pending queue, which is the truth about pending
 *	  messages.
 */
#ifndef MQ_RECORDS_H
#define MQ_RECORDS_H

#include "pending/list.h"
#include "shared/topic.h"

extern bool mq_pending_read_note(const MqPendingInfo *info,
								 MqDeliveryNote *note, MqDamage *damage);
extern void mq_pending_append(MqHolder *holder, uint64 xid);
extern void mq_pending_retire(const MqHolder *holder, uint64 xid);

#endif
