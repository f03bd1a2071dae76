/*
 * keys.h
 *	  The messages that wait for their keys.
 */
#ifndef MQ_KEYS_H
#define MQ_KEYS_H

#include "pending/flow.h"

typedef enum MqKeyAdmission
{
	MQ_KEY_GOES,
	MQ_KEY_PARKED,
	MQ_KEY_STOPS_QUEUE /* it has to wait, and cannot be parked */
} MqKeyAdmission;

/* These need the lock of mq_group_lock_at(). */
extern MqKeyAdmission mq_admit_key(const MqFlow *flow, const MqView *view,
								   const MqDelivery *delivery);
extern bool mq_admit_retry(const MqFlow *flow, MqPending *entry);
extern bool mq_unpark_before(const MqFlow *flow, int queue, int64 end);

/* These take it. */
extern void mq_prepare_keys(const MqFlow *flow);
extern int64 mq_first_ready(const MqFlow *flow, int queue);
extern bool mq_stops_queue(const MqFlow *flow, const MqView *view,
						   const MqMessage *message);
extern MqObstacle mq_waiting_keys_obstacle(const MqFlow *flow);
extern void mq_forget_keys(MqSubscriber *group);

/* Without the lock, so only hints. */
extern bool mq_keys_wait_by_other_rules(const MqFlow *flow);

static inline bool
mq_waits_for_keys(const MqSubscriber *group)
{
	return mq_set_of(group)->behind > 0 ||
		   !mq_parked_is_empty(&mq_set_of(group)->parked);
}

#endif
