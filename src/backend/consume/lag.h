/*
 * lag.h
 *	  Looking at what a subscriber has yet to read, own changes included.
 */
#ifndef MQ_LAG_H
#define MQ_LAG_H

#include "offset_set.h"
#include "shared/topic.h"

typedef struct MqOffsetInfo
{
	int64 next_offset;
	int64 missed;
	int64 lag;
	TimestampTz last_pull_at; /* 0 for never */
	int claimant_pid;		  /* 0 if it is not claimed */
	NameData claimant;
	TimestampTz claimed_at;
} MqOffsetInfo;

extern MqOffsetInfo *mq_inspect_offsets(MqTopic *topic, uint64 group,
										const char *consumer);
extern bool mq_is_unread(MqTopic *topic, uint64 group, const char *consumer,
						 const MqAddress *address);
extern MqOffsetSet *mq_copy_unread(MqTopic *topic, uint64 group,
								   const char *consumer, bool starts_at_end);
extern uint32 mq_count_seeks(MqTopic *topic, uint64 group);

#endif
