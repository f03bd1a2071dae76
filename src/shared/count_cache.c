/*
 * count_cache.c
 *	  How many messages some stretches of queues have, in shared memory.
 *
 * Where a queue has tombstones, counting its messages takes reading entries.
 * Whoever has done so leaves the result here.  The table has a fixed size, and
 * a stretch has one slot, which it takes from any other.
 *
 * A full stretch changes only by new tombstones.  The writer makes those first,
 * and then raises the slot's version.  A count is stored only if the version is
 * the one from before the counting began.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "storage/shmem.h"
#include "storage/spin.h"

#include "shared/count_cache.h"

#define SLOTS 32768
#define UNKNOWN (-1)

typedef struct Slot
{
	MqStretchKey key;
	int32 messages;
	uint32 version;
	slock_t mutex;
} Slot;

static Slot *slots;

Size
mq_count_cache_size(void)
{
	return CACHELINEALIGN(SLOTS * sizeof(Slot));
}

/* Needs AddinShmemInitLock. */
void
mq_count_cache_start(void)
{
	bool found;

	slots = ShmemInitStruct("mqstore counts", mq_count_cache_size(), &found);
	for (int i = 0; !found && i < SLOTS; i++)
	{
		slots[i] = (Slot){.messages = UNKNOWN};
		SpinLockInit(&slots[i].mutex);
	}
}

static Slot *
slot_of(const MqStretchKey *key)
{
	return &slots[hash_bytes((const unsigned char *) key, sizeof(*key)) %
				  SLOTS];
}

/* Negative if it is not known; *version is then for mq_count_cache_store(). */
int64
mq_count_cache_find(MqStretchKey key, uint32 *version)
{
	Slot *slot = slot_of(&key);
	Slot seen;

	SpinLockAcquire(&slot->mutex);
	seen = *slot;
	SpinLockRelease(&slot->mutex);
	*version = seen.version;
	return memcmp(&seen.key, &key, sizeof(key)) == 0 ? seen.messages : UNKNOWN;
}

void
mq_count_cache_store(MqStretchKey key, uint32 version, int64 messages)
{
	Slot *slot = slot_of(&key);

	SpinLockAcquire(&slot->mutex);
	if (slot->version == version)
	{
		slot->key = key;
		slot->messages = messages;
	}
	SpinLockRelease(&slot->mutex);
}

static void
forget(Slot *slot)
{
	SpinLockAcquire(&slot->mutex);
	slot->messages = UNKNOWN;
	slot->version++;
	SpinLockRelease(&slot->mutex);
}

/* From the lowest level up, since each is counted from the one below. */
void
mq_count_cache_forget(uint32 topic, int queue, int64 from, int64 to)
{
	for (int level = 0; level < MQ_STRETCH_LEVELS; level++)
	{
		int64 length = MQ_STRETCH_OFFSETS(level);

		for (int64 first = from - from % length; first < to; first += length)
			forget(slot_of(&(MqStretchKey){topic, queue, level, first}));
	}
}

/*
 * Forget all counts, after entries have been restored.  One pass for each
 * level is needed: a count that is stored meanwhile may rest on old ones of
 * the level below.
 */
void
mq_count_cache_clear(void)
{
	for (int i = 0; i < MQ_STRETCH_LEVELS * SLOTS; i++)
		forget(&slots[i % SLOTS]);
}
