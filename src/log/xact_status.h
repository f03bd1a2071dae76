/*
 * xact_status.h
 *	  What has become of the transaction that wrote a record.
 */
#ifndef MQ_XACT_STATUS_H
#define MQ_XACT_STATUS_H

#include "utils/snapshot.h"

#include "store/message.h"

typedef enum MqXactStatus
{
	MQ_RUNNING,
	MQ_COMMITTED,
	MQ_ABORTED
} MqXactStatus;

/* A snapshot, and its last answer: records come in runs of one transaction. */
typedef struct MqVisibility
{
	Snapshot snapshot;
	uint64 xid;
	MqXactStatus status;
} MqVisibility;

extern MqXactStatus mq_xact_status(MqVisibility *visibility, uint64 xid);
extern MqXactStatus mq_sender_status(MqVisibility *visibility,
									 const MqMessage *message, uint64 decided);
extern MqXactStatus mq_message_status(MqVisibility *visibility,
									  const MqMessage *message,
									  uint64 decided);
extern uint64 mq_widen_xid(TransactionId xid);

extern void mq_find_oldest_outcome(void);
extern bool mq_find_outcome(uint64 xid, bool *committed);
extern bool mq_status_is_unknown(uint64 xid);
extern void mq_report_unknown_status(int elevel, uint64 xid);

#endif
