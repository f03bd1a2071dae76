/*
 * once.h
 *	  Sending a message unless its topic has one with that id.
 */
#ifndef MQ_ONCE_H
#define MQ_ONCE_H

#include "backend/send/send.h"
#include "log/fate.h"

extern bool mq_send_unless_present(MqTopic *topic, MqSend *send);

extern MqFate mq_fate_in(Snapshot snapshot, const MqMessage *message,
						 uint64 decided);
extern void mq_require_visible(const MqTopic *topic, const MqMessage *message);

#endif
