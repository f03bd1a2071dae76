/*
 * fate.h
 *	  What has become of the transaction that wrote a record.
 */
#ifndef MQ_FATE_H
#define MQ_FATE_H

#include "utils/snapshot.h"

#include "store/message.h"

typedef enum MqFate
{
	MQ_RUNNING,
	MQ_COMMITTED,
	MQ_ABORTED
} MqFate;

/* A snapshot, and its last answer: records come in runs of one transaction. */
typedef struct MqJudge
{
	Snapshot snapshot;
	uint64 xid;
	MqFate fate;
} MqJudge;

extern MqFate mq_fate_of_xid(MqJudge *judge, uint64 xid);
extern MqFate mq_fate_of_send(MqJudge *judge, const MqMessage *message,
							  uint64 decided);
extern MqFate mq_fate(MqJudge *judge, const MqMessage *message,
					  uint64 decided);
extern uint64 mq_widen_xid(TransactionId xid);

extern void mq_find_oldest_outcome(void);
extern bool mq_find_outcome(uint64 xid, bool *committed);
extern bool mq_fate_is_unknown(uint64 xid);
extern void mq_report_unknown_fate(int elevel, uint64 xid);

#endif
