/*
 * dump_groups.h
 *	  Dumping where a topic's groups stand, once its messages have their ranks.
 */
#ifndef MQ_DUMP_GROUPS_H
#define MQ_DUMP_GROUPS_H

#include "dump/item.h"
#include "dump/ranks.h"

extern void mq_dump_group(const MqPast *past, MqQueueRanks *ranks,
						  MqPastSubscriber *group, const MqItemSink *sink);
extern void mq_dump_pending(MqPast *past, const MqQueueRanks *ranks,
							const MqStoredPending *stored, TimestampTz now,
							const MqItemSink *sink);

#endif
