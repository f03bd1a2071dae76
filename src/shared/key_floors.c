/*
 * key_floors.c
 *	  For some keys, a position below which all of their messages have gone.
 *
 * The index never forgets a record, so a key that is removed and sent again and
 * again has an ever longer chain of dead ones.  A search that has walked to the
 * end of such a chain says here where the next may stop, as a B-tree scan marks
 * dead entries.  What has gone never comes back, so a note stays true.  The
 * table has a fixed size, and a key takes its slot from any other.
 */
#include "postgres.h"

#include "storage/shmem.h"
#include "storage/spin.h"

#include "shared/key_floors.h"

#define SLOTS 16384

typedef struct Slot
{
	MqFloorKey key;
	uint64 position;
	slock_t mutex;
} Slot;

static Slot *slots;

Size
mq_key_floors_size(void)
{
	return CACHELINEALIGN(SLOTS * sizeof(Slot));
}

/* Needs AddinShmemInitLock. */
void
mq_key_floors_start(void)
{
	bool found;

	slots = ShmemInitStruct("mqstore key floors", mq_key_floors_size(),
							&found);
	for (int i = 0; !found && i < SLOTS; i++)
	{
		slots[i] = (Slot){0};
		SpinLockInit(&slots[i].mutex);
	}
}

/* For the writer, when files have been restored or the state replaced. */
void
mq_key_floors_clear(void)
{
	for (int i = 0; i < SLOTS; i++)
	{
		SpinLockAcquire(&slots[i].mutex);
		slots[i].position = 0;
		SpinLockRelease(&slots[i].mutex);
	}
}

static Slot *
slot_of(const MqFloorKey *key)
{
	return &slots[(key->hashes[0] + key->topic +
				   (uint64) key->kind * (SLOTS / 8)) %
				  SLOTS];
}

/* 0 if none is known. */
uint64
mq_key_floor(const MqFloorKey *key)
{
	Slot *slot = slot_of(key);
	Slot seen;

	SpinLockAcquire(&slot->mutex);
	seen = *slot;
	SpinLockRelease(&slot->mutex);
	return memcmp(&seen.key, key, sizeof(*key)) == 0 ? seen.position : 0;
}

void
mq_key_floor_set(const MqFloorKey *key, uint64 position)
{
	Slot *slot = slot_of(key);

	SpinLockAcquire(&slot->mutex);
	slot->key = *key;
	slot->position = position;
	SpinLockRelease(&slot->mutex);
}
