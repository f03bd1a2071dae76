/*
 * rules.h
 *	  A group's leased, retrying and dead messages, and the rules for them.
 */
#ifndef MQ_RULES_H
#define MQ_RULES_H

#include "nodes/pg_list.h"

#include "pending/flow.h"

#define MQ_ANY_ATTEMPT 0

typedef enum MqWanted
{
	MQ_RUNNING_LEASE,
	MQ_ANY_LEASE, /* also one that has run out, and was not delivered again */
	MQ_RETRY,
	MQ_DEAD_LETTER
} MqWanted;

/* Lets a transaction's later pulls skip what its earlier ones finished. */
typedef struct MqResume
{
	int64 offset;
	uint64 arrivals;
} MqResume;

/*
 * These take a hold, and return its change for the caller to fill in, or NULL.
 * It starts as the holder sees the message, and is good until the next hold.
 */
extern MqChange *mq_pending_hold_id(MqSubscriber *group, MqHolder *holder,
									const pg_uuid_t *id, MqWanted wanted,
									int64 attempt);
extern MqChange *mq_pending_hold_due(const MqFlow *flow, bool *is_at_limit);
extern MqChange *mq_pending_hold_in_order(const MqFlow *flow, MqAddress *after,
										  MqResume *resume, bool *is_blocked);
extern MqChange *mq_pending_hold_follower(MqSubscriber *group,
										  MqHolder *holder, bool by_key);
extern MqChange *mq_pending_hold_message(MqSubscriber *group, MqHolder *holder,
										 const MqDelivery *delivery,
										 pg_atomic_uint64 *min_offset);
extern void mq_pending_forget(MqSubscriber *group, MqHolder *holder,
							  const int64 *from_offsets);
extern void mq_pending_forget_all(List *groups, MqHolder *holder);
extern int mq_pending_remove(MqSubscriber *group, MqHolder *holder, int queue,
							 int64 first, uint64 bits);

/* These only look.  The holder may be NULL. */
extern void mq_pending_require(const MqSubscriber *group);
extern int64 mq_pending_total(const MqSubscriber *group);
extern bool mq_pending_has_room(const MqSubscriber *group);
extern bool mq_pending_is_full(const MqSubscriber *group);
extern const MqChange *mq_pending_own_change(MqSubscriber *group,
											 const MqHolder *holder,
											 const MqDelivery *delivery);
extern TimestampTz mq_pending_next_due(MqSubscriber *group, TimestampTz now);
extern TimestampTz mq_pending_next_due_in(const MqFlow *flow, int queue,
										  MqResume *resume);
extern bool mq_pending_holds_back(const MqFlow *flow, const MqView *view,
								  int queue, int64 queue_end);

#endif
