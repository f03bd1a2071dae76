/*
 * ring.h
 *	  Appending records: to the WAL, and to the ring that the worker drains.
 */
#ifndef MQ_RING_H
#define MQ_RING_H

#include "shared/shared.h"

/* How far into the allocated space an append may go. */
typedef enum MqPriority
{
	MQ_FOR_SENDING,
	MQ_FOR_CONSUMING,
	MQ_FOR_WORKER
} MqPriority;

typedef enum MqStall
{
	MQ_NOT_STALLED,
	MQ_STALL_CLOSED,
	MQ_STALL_PAUSED,
	MQ_STALL_RING,
	MQ_STALL_ROOM
} MqStall;

/* Allocated space that is kept back from sends. */
static inline uint64
mq_reserve_bytes(void)
{
	return Min(8 * 1024 * 1024, mq_geometry->log_file_size / 2);
}

/* Whether the worker has failed to allocate beyond the reserve. */
static inline bool
mq_is_out_of_room(void)
{
	return mq_get(&mq_shared->reserved) + mq_reserve_bytes() >=
			   mq_get(&mq_shared->allocated) &&
		   mq_get(&mq_shared->free_bytes) < mq_reserve_bytes();
}

static inline bool
mq_ring_is_paused(void)
{
	return pg_atomic_read_u32(&mq_shared->is_paused) != 0;
}

extern size_t mq_ring_append(char *data, size_t length, MqPriority priority,
							 MqStall *stall);
extern void mq_ring_drain(void);
extern void mq_ring_close_file(void);
extern void mq_ring_pause(void);
extern void mq_ring_resume(void);

#endif
