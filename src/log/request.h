/*
 * request.h
 *	  Waiting for the worker, and asking things of it.
 */
#ifndef MQ_REQUEST_H
#define MQ_REQUEST_H

#include "log/ring.h"
#include "shared/topic.h"

typedef enum MqWaitEvent
{
	MQ_WAIT_WORKER_MAIN,
	MQ_WAIT_WORKER,
	MQ_WAIT_APPLY,
	MQ_WAIT_MESSAGE,
	MQ_WAIT_LAUNCHER_MAIN,
	MQ_WAIT_HANDLER_MAIN,
	MQ_WAIT_EVENTS
} MqWaitEvent;

extern uint32 mq_wait_event(MqWaitEvent event);

extern void mq_require_library(void);
extern bool mq_store_is_open(void);
extern void mq_require_readable(void);
extern void mq_require_open(void);

extern void mq_wait_for_position(uint64 position);
extern void mq_wait_for_ring(void);
extern void mq_wait_for_topic(MqTopic *topic);
extern void mq_wait_while_half_applied(void);
extern bool mq_request(MqRequest request, int elevel);
extern void mq_request_briefly(MqRequest request);
extern void mq_request_answer(MqRequest request, uint64 ticket,
							  const ErrorData *error);
extern void mq_append(char *data, size_t length, MqPriority priority);
extern bool mq_try_append(char *data, size_t length);

#endif
