/*
 * flow.h
 *	  Whether a group, and a key, may have another message now.
 */
#ifndef MQ_FLOW_H
#define MQ_FLOW_H

#include "pending/hold.h"

/* So many messages in so many seconds; 0 for no limit. */
typedef struct MqRate
{
	int32 count;
	int32 seconds;
} MqRate;

/* A group's settings.  0 is no limit. */
typedef struct MqLimits
{
	int32 max_leased;
	int32 max_per_key;
	MqRate rate;
	MqRate rate_per_key;
	bool share_queues;
} MqLimits;

/* One who pulls, or looks whether a pull would get anything. */
typedef struct MqFlow
{
	MqSubscriber *group;
	MqHolder *holder;
	MqLimits limits;
	bool ordered;
	bool by_key;
	TimestampTz now;
} MqFlow;

typedef enum MqObstacle
{
	MQ_NO_OBSTACLE,
	MQ_AT_MAX_LEASED,
	MQ_AT_RATE,
	MQ_BEHIND_IN_KEY, /* an earlier message of its key is out */
	MQ_KEY_IN_PULL,	  /* another transaction has pulled its key */
	MQ_AT_MAX_PER_KEY,
	MQ_AT_RATE_PER_KEY
} MqObstacle;

static inline bool
mq_limits_keys(const MqLimits *limits)
{
	return limits->max_per_key != 0 || limits->rate_per_key.count != 0 ||
		   limits->share_queues;
}

static inline bool
mq_has_limits(const MqLimits *limits)
{
	return limits->max_leased != 0 || limits->rate.count != 0 ||
		   mq_limits_keys(limits);
}

/* Whether a message may have to wait for its key. */
static inline bool
mq_minds_keys(const MqFlow *flow)
{
	return flow->by_key || mq_limits_keys(&flow->limits);
}

extern int32 mq_rate_burst(MqRate rate);

/* These take the group's lock. */
extern void mq_flow_count_keys(const MqFlow *flow);
extern MqObstacle mq_flow_look(const MqFlow *flow, TimestampTz *due_at);
extern bool mq_flow_is_gathering(const MqFlow *flow, TimestampTz *due_at);

/* Whether delivering a message locks its key until the pull ends. */
static inline bool
mq_flow_locks_key(const MqFlow *flow, uint64 key_hash)
{
	return key_hash != 0 && flow->limits.share_queues;
}

/* These need it, from mq_group_lock_at(). */
extern MqObstacle mq_group_obstacle(const MqFlow *flow);
extern MqObstacle mq_key_obstacle(const MqFlow *flow, MqOrderKey key,
								  int64 offset);
extern bool mq_flow_needs_entry(const MqFlow *flow, bool has_key);
extern bool mq_flow_has_room(const MqFlow *flow, uint64 key_hash);
extern void mq_lock_key_for_pull(MqHolder *holder, MqPendingSet *set,
								 uint64 key_hash);
extern void mq_flow_charge(const MqFlow *flow, uint64 key_hash,
						   MqPending *entry);

#endif
