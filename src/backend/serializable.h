/*
 * serializable.h
 *	  Telling the server what SERIALIZABLE transactions read and write.
 *
 * At any other isolation level, these do nothing.
 */
#ifndef MQ_SERIALIZABLE_H
#define MQ_SERIALIZABLE_H

#include "log/read/reader.h"
#include "log/read/sought.h"
#include "log/xact_status.h"

extern void mq_serializable_will_scan(Oid relation, MqTopic *topic,
									  Snapshot snapshot);
extern void mq_serializable_will_look_up(Oid relation, MqTopic *topic,
										 Snapshot snapshot,
										 const MqSought *sought);
extern void mq_serializable_missed(MqTopic *topic, Snapshot snapshot,
								   uint64 xid);
extern void mq_serializable_withheld(MqTopic *topic, Snapshot snapshot,
									 const MqMessage *message);
extern bool mq_serializable_watches(const MqTopic *topic, Snapshot snapshot);
extern void mq_serializable_wrote(MqTopic *topic, const MqMessage *message);

#endif
