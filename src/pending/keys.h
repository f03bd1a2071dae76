/*
 * keys.h
 *	  Whether a message's key may go now, and the messages that wait for theirs.
 */
#ifndef MQ_KEYS_H
#define MQ_KEYS_H

#include "pending/hold.h"

typedef enum MqKeyVerdict
{
	MQ_KEY_GOES,
	MQ_KEY_PARKED,
	MQ_KEY_STOPS_QUEUE /* it has to wait, and cannot be parked */
} MqKeyVerdict;

/* These need the lock of mq_group_lock_at(). */
extern MqKeyVerdict mq_admit_key(MqSubscriber *group, const MqHolder *holder,
								 const MqView *view,
								 const MqDelivery *delivery, TimestampTz now);
extern bool mq_unpark_before(MqSubscriber *group, const MqHolder *holder,
							 int queue, int64 end, TimestampTz now);

/* These take it. */
extern int64 mq_first_ready(MqSubscriber *group, const MqHolder *holder,
							int queue, TimestampTz now);
extern bool mq_stops_queue(MqSubscriber *group, const MqHolder *holder,
						   const MqView *view, const MqMessage *message,
						   TimestampTz now);
extern void mq_forget_keys(MqSubscriber *group);

/* Without the lock, so only a hint. */
static inline bool
mq_waits_for_keys(const MqSubscriber *group)
{
	return group->pending.behind > 0 ||
		   !mq_parked_is_empty(&group->pending.parked);
}

#endif
