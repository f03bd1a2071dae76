/*
 * parked.h
 *	  The unread messages of a group that wait behind their keys.
 *
 * Every function needs the group's lock, exclusive to change anything.
 */
#ifndef MQ_PARKED_H
#define MQ_PARKED_H

#include "shmem/tree.h"

/* A key within one queue.  Messages without one have the hash 0. */
typedef struct MqOrderKey
{
	uint64 hash;
	int32 queue;
} MqOrderKey;

typedef struct MqParked
{
	MqTree by_key;
	MqTree ready; /* the keys that may be free again, by their first offset */
} MqParked;

static inline bool
mq_parked_is_empty(const MqParked *parked)
{
	return !DsaPointerIsValid(parked->by_key);
}

extern bool mq_parked_has_room(void);
extern void mq_parked_add(MqParked *parked, MqOrderKey key, int64 offset);
extern int64 mq_parked_first(const MqParked *parked, MqOrderKey key);
extern void mq_parked_remove_first(MqParked *parked, MqOrderKey key);
extern void mq_parked_set_ready(MqParked *parked, MqOrderKey key,
								bool is_ready);
extern void mq_parked_wake(MqParked *parked, uint64 hash);
extern int64 mq_parked_any(const MqParked *parked, MqOrderKey *key);
extern int64 mq_parked_first_ready(const MqParked *parked, MqOrderKey *key);
extern uint64 mq_parked_remove_any(MqParked *parked, int *queue, int64 *base);
extern bool mq_parked_free(MqParked *parked, int *budget);

#endif
