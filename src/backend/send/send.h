/*
 * send.h
 *	  Sending one message.
 */
#ifndef MQ_SEND_H
#define MQ_SEND_H

#include "shared/topic.h"

#define MQ_ANY_QUEUE (-1)

/* The message's lengths and flags are set; the rest of its head is not. */
typedef struct MqSend
{
	MqMessage message;
	bool has_id;
	bool has_sent_at;
	int queue;
	TimestampTz due_at; /* 0 for at once */
} MqSend;

/* Copying this takes a few moves, where zeroing gets a slow string instruction. */
extern const MqSend mq_blank_send;

extern void mq_send_message(MqTopic *topic, MqSend *send);
extern void mq_check_room(const MqTopic *topic, const MqMessageHead *head,
						  uint64 buffered);
extern const char *mq_full_reason(uint64 more_bytes);
extern void mq_refuse_large_body(size_t bytes, bool is_all_of_it);

#endif
