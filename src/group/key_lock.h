/*
 * key_lock.h
 *	  Which open pull has each key, in a group that shares its queues.
 *
 * Every function needs the group's lock, exclusive to change anything.
 */
#ifndef MQ_KEY_LOCK_H
#define MQ_KEY_LOCK_H

#include "shmem/area.h"

typedef struct MqKeyLock
{
	uint64 hash;		  /* 0 if the slot is free */
	uint32 count;		  /* of the owner's messages with the key */
	uint32 owner : 31;	  /* process number + 1 */
	uint32 is_wanted : 1; /* a message has been made to wait for it */
} MqKeyLock;

/* InvalidDsaPointer while no key is locked. */
typedef dsa_pointer MqKeyLocks;

extern MqKeyLock *mq_key_lock_find(MqKeyLocks locks, uint64 hash);
extern void mq_key_lock_prefetch(MqKeyLocks locks, uint64 hash);
extern MqKeyLock *mq_key_lock_after(MqKeyLocks locks, MqKeyLock *lock);
extern bool mq_key_locks_have_room(MqKeyLocks locks, const MqCharge *charge);
extern void mq_key_lock(MqKeyLocks *locks, MqCharge *charge, uint64 hash,
						int32 owner);
extern bool mq_key_unlock(MqKeyLocks *locks, MqCharge *charge, uint64 hash);

#endif
