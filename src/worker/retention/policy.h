/*
 * policy.h
 *	  What a topic's settings, and the cluster's, mean at this moment.
 */
#ifndef MQ_POLICY_H
#define MQ_POLICY_H

#include "shared/store_clock.h"
#include "shared/topic.h"

/* A message stored before one of the times may go; DT_NOBEGIN is for none. */
typedef struct MqPolicy
{
	MqClock clock;
	TimestampTz read_before;
	TimestampTz unread_before;
	TimestampTz compact_before;
	bool is_suspended; /* nothing expires by age, for a restore or a dump */
} MqPolicy;

extern MqPolicy mq_policy_of(MqTopic *topic);
extern int64 mq_offset_at_cutoff(MqTopic *topic, int queue,
								 const MqPolicy *policy, TimestampTz cutoff);
extern bool mq_space_is_short(void);

#endif
