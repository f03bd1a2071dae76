/*
 * pending.h
 *	  A group's leased, retrying and dead messages, and the rules for them.
 */
#ifndef MQ_PENDING_H
#define MQ_PENDING_H

#include "nodes/pg_list.h"

#include "group/holder.h"

#define MQ_ANY_ATTEMPT 0

typedef enum MqWanted
{
	MQ_RUNNING_LEASE,
	MQ_ANY_LEASE, /* also one that has run out, and was not delivered again */
	MQ_DEAD_LETTER
} MqWanted;

/* Lets a transaction's later pulls skip what its earlier ones finished. */
typedef struct MqResume
{
	int64 offset;
	uint64 arrivals;
} MqResume;

/* A copy of an entry, with the change that the caller has made to it. */
typedef struct MqPendingInfo
{
	MqDelivery delivery;
	MqPendingPlace place;
	int32 holder;
	bool is_own;
	MqDeliveryNote note; /* if it is, in place of the record's */
} MqPendingInfo;

typedef struct MqPendingMatch
{
	uint64 group;
	MqPendingInfo info;
	TransactionId rival; /* another who is changing it, if worth waiting for */
} MqPendingMatch;

typedef struct MqPendingCounts
{
	int64 counts[MQ_PENDING_STATES];
	TimestampTz oldest_due_at; /* DT_NOEND if no pull would find one */
} MqPendingCounts;

/*
 * These take a hold, and return its change for the caller to fill in, or NULL.
 * It starts as the holder sees the message, and is good until the next hold.
 */
extern MqChange *mq_pending_hold_id(MqSubscriber *group, MqHolder *holder,
									const pg_uuid_t *id, MqWanted wanted,
									int64 attempt);
extern MqChange *mq_pending_hold_due(MqSubscriber *group, MqHolder *holder,
									 bool by_key, TimestampTz now);
extern MqChange *mq_pending_hold_in_order(MqSubscriber *group,
										  MqHolder *holder, MqAddress *after,
										  MqResume *resume, TimestampTz now,
										  bool *is_blocked);
extern MqChange *mq_pending_hold_follower(MqSubscriber *group,
										  MqHolder *holder, bool by_key);
extern MqChange *mq_pending_hold_message(MqSubscriber *group, MqHolder *holder,
										 const MqDelivery *delivery,
										 pg_atomic_uint64 *min_offset);
extern void mq_pending_forget(MqSubscriber *group, MqHolder *holder,
							  const int64 *from_offsets);
extern int mq_pending_remove(MqSubscriber *group, MqHolder *holder, int queue,
							 int64 first, uint64 bits);

/* These only look.  The holder may be NULL. */
extern void mq_pending_require(const MqSubscriber *group);
extern int64 mq_pending_total(const MqSubscriber *group);
extern bool mq_pending_has_room(void);
extern bool mq_pending_is_full(const MqSubscriber *group);
extern const MqChange *mq_pending_own_change(MqSubscriber *group,
											 const MqHolder *holder,
											 const MqDelivery *delivery);
extern TimestampTz mq_pending_next_due(MqSubscriber *group, TimestampTz now);
extern TimestampTz mq_pending_next_due_in(MqSubscriber *group,
										  const MqHolder *holder, int queue,
										  MqResume *resume, TimestampTz now);
extern MqPendingCounts mq_pending_count(MqSubscriber *group,
										const MqHolder *holder, bool ordered,
										TimestampTz now);
extern int mq_pending_list(MqSubscriber *group, const MqHolder *holder,
						   bool only_dead, MqAddress *after,
						   MqPendingInfo *infos, int max);
extern List *mq_pending_with_id(MqSubscribers *all, const MqHolder *holder,
								const pg_uuid_t *id);
extern bool mq_pending_refresh(MqSubscriber *group, MqPendingInfo *info);

/* For the worker.  Fills in where the message and its record now are. */
typedef bool (*MqPendingMover)(MqPendingInfo *info, void *argument);

extern bool mq_pending_move(MqSubscriber *group, const MqPendingInfo *seen,
							MqPendingMover mover, void *argument);
extern void mq_pending_abandon(MqSubscriber *group, const MqPendingInfo *seen);
extern void mq_pending_load(MqSubscriber *group, const MqPendingInfo *info);
extern void mq_pending_unload(MqSubscriber *group, bool for_good);

/* An address before every message. */
#define MQ_BEFORE_ALL ((MqAddress){.offset = -1})

#endif
