/*
 * wait.h
 *	  Waiting until a group has something to pull.
 */
#ifndef MQ_WAIT_H
#define MQ_WAIT_H

#include "backend/group.h"

/* In each queue, a stretch that is known to hold nothing for the group. */
typedef struct MqBarren
{
	int64 from;
	int64 to;
} MqBarren;

extern bool mq_wait_look(MqTopic *topic, const MqGroup *group,
						 const char *consumer, MqBarren *barren,
						 TimestampTz *wake_at);
extern void mq_wait_sleep(TimestampTz until);
extern void mq_wait_end(void);

#endif
