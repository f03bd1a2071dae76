/*
 * repeats.h
 *	  Noting that a dump has a message that its topic has already.
 */
#ifndef MQ_REPEATS_H
#define MQ_REPEATS_H

#include "shared/topic.h"
#include "store/message.h"

/* In place of a position: there is nothing to compare with. */
#define MQ_NO_EARLIER_MESSAGES 0

extern bool mq_topic_has_messages(MqTopic *topic);
extern uint64 mq_end_of_earlier_messages(MqTopic *topic);
extern void mq_note_repeat(MqTopic *topic, uint64 *end,
						   const MqMessage *message);

#endif
