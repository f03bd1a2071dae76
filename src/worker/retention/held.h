/*
 * held.h
 *	  Telling mq_status who keeps messages past their time.
 */
#ifndef MQ_HELD_H
#define MQ_HELD_H

#include "shared/topic.h"

typedef struct MqHeld
{
	uint64 bytes; /* 0 for nobody */
	Oid database;
	NameData topic;
	NameData group; /* empty for a prepared transaction */
} MqHeld;

extern MqHeld mq_held_by(const MqTopic *topic, const char *group,
						 uint64 bytes);
extern void mq_report_group(const MqHeld *held);
extern void mq_report_prepared(const MqHeld *held);

#endif
