/*
 * cancel.h
 *	  Cancelling and moving a message that is still delayed.
 */
#ifndef MQ_CANCEL_H
#define MQ_CANCEL_H

#include "shared/topic.h"
#include "store/message.h"

/* False if no message with the id is delayed.  May wait, like a DELETE. */
extern bool mq_delay_cancel(MqTopic *topic, const pg_uuid_t *id);
extern bool mq_delay_move(MqTopic *topic, const pg_uuid_t *id,
						  TimestampTz due_at, MqMessage *moved);
extern int64 mq_count_own_moves(const MqTopic *topic);

#endif
