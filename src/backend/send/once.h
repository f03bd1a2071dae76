/*
 * once.h
 *	  Sending a message unless its topic has one with that id.
 */
#ifndef MQ_ONCE_H
#define MQ_ONCE_H

#include "backend/send/send.h"

extern bool mq_reserve_absent_id(MqTopic *topic, const pg_uuid_t *id);
extern bool mq_send_unless_present(MqTopic *topic, MqSend *send);

#endif
