/*
 * list.h
 *	  Counting and listing a group's pending messages, and what the worker does
 *	  with those that it has listed.
 */
#ifndef MQ_LIST_H
#define MQ_LIST_H

#include "nodes/pg_list.h"

#include "pending/hold.h"

/* A copy of an entry, with the change that the caller has made to it. */
typedef struct MqPendingInfo
{
	MqDelivery delivery;
	MqPendingPlace place;
	int32 holder;
	bool is_own;
	MqDeliveryNote note; /* if it is, in place of the record's */
	bool is_logging;	 /* its holder is committing */
	bool is_expected;	 /* and it is new */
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

/* The holder may be NULL. */
extern MqPendingCounts mq_pending_count(MqSubscriber *group,
										const MqHolder *holder, bool ordered,
										TimestampTz now);
extern int mq_pending_list(MqSubscriber *group, const MqHolder *holder,
						   bool only_dead, MqAddress *after,
						   MqPendingInfo *infos, int max);
extern int mq_pending_list_live(MqSubscriber *group, const MqHolder *holder,
								MqAddress *after, MqPendingInfo *infos,
								int max);
extern bool mq_pending_at(MqSubscriber *group, const MqHolder *holder,
						  const MqAddress *address, MqPendingInfo *info);
extern MqDelivery *mq_pending_earliest(MqSubscriber *group,
									   const MqHolder *holder, TimestampTz now,
									   size_t wanted, size_t *count,
									   TimestampTz *horizon);
extern List *mq_pending_with_id(MqSubscribers *all, const MqHolder *holder,
								const pg_uuid_t *id);
extern bool mq_pending_refresh(MqSubscriber *group, MqPendingInfo *info);

typedef struct MqGroupIds
{
	uint64 *ids;
	int count;
} MqGroupIds;

extern MqGroupIds mq_pending_groups(MqSubscribers *all);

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
