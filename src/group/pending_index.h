/*
 * pending_index.h
 *	  The indexes over a group's pending messages.
 *
 * For src/pending, which has the rules.  Every function needs the group's lock,
 * exclusive unless its MqPendingSet is const.
 */
#ifndef MQ_PENDING_INDEX_H
#define MQ_PENDING_INDEX_H

#include "group/id_index.h"

#define MQ_INDEXED_STATES 3

extern const MqPendingState mq_indexed_states[MQ_INDEXED_STATES];

typedef struct MqPendingWalk
{
	MqPending *next[MQ_INDEXED_STATES];
} MqPendingWalk;

extern MqPending *mq_set_add(MqPendingSet *set, const MqDelivery *delivery,
							 MqNeed need);
extern void mq_set_hold(MqPendingSet *set, MqPending *entry, int32 holder);
extern void mq_set_note_pull(MqPendingSet *set, MqPending *entry);
extern void mq_set_note_commit(MqPendingSet *set, MqPending *entry,
							   const MqDelivery *delivery);
extern void mq_set_release(MqPendingSet *set, MqPending *entry,
						   const MqDelivery *delivery);
extern bool mq_set_end_lease(MqPendingSet *set, TimestampTz now);
extern bool mq_set_end_timer(MqPendingSet *set);
extern void mq_set_put_behind(MqPendingSet *set, MqPending *entry,
							  bool is_behind);
extern void mq_set_wake_key(MqPendingSet *set, const MqPending *entry);
extern void mq_set_unlock_key(MqPendingSet *set, uint64 hash);
extern void mq_set_wake_keys_of(MqPendingSet *set, int32 owner);
extern bool mq_set_free(MqPendingSet *set, int *budget);

extern MqPending *mq_set_first_in_state(MqPendingSet *set,
										MqPendingState state, int queue,
										int64 offset);
extern MqPending *mq_set_next_in_state(MqPendingSet *set,
									   const MqPending *entry);
extern MqPending *mq_set_dead_before(const MqPendingSet *set, int queue,
									 int64 offset);
extern MqPending *mq_set_first_due(MqPendingSet *set, MqPendingState state);
extern MqPending *mq_set_first_behind(const MqPendingSet *set);
extern MqPending *mq_set_next_due(const MqPendingSet *set,
								  const MqPending *entry);
extern MqPending *mq_set_next_held(const MqPendingSet *set,
								   const MqPending *entry);
extern MqPending *mq_set_before_in_key(MqPendingSet *set, MqOrderKey key,
									   int64 offset);
extern MqPending *mq_set_next_in_key(MqPendingSet *set,
									 const MqPending *entry);
extern MqPendingWalk mq_set_walk(MqPendingSet *set, const MqAddress *after,
								 bool with_live, bool with_dead);
extern MqPending *mq_set_walk_next(MqPendingSet *set, MqPendingWalk *walk);

static inline MqOrderKey
mq_key_of(const MqDelivery *delivery)
{
	return (MqOrderKey){delivery->key_hash, delivery->address.queue};
}

#endif
