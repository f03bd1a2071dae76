/*
 * keeper.h
 *	  Telling mq_status who keeps messages past their time.
 */
#ifndef MQ_KEEPER_H
#define MQ_KEEPER_H

#include "shared/topic.h"

typedef struct MqKeeper
{
	uint64 bytes; /* 0 for nobody */
	Oid database;
	NameData topic;
	NameData group; /* empty for a prepared transaction */
} MqKeeper;

extern MqKeeper mq_keeper_of(const MqTopic *topic, const char *group,
							 uint64 bytes);
extern void mq_report_group(const MqKeeper *keeper);
extern void mq_report_prepared(const MqKeeper *keeper);

#endif
