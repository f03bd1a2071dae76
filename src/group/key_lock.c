/*
 * key_lock.c
 *	  Which open pull has each key, in a group that shares its queues.
 *
 * Every keyed message locks and unlocks its key while the group's other members
 * wait, so this is a flat hash table with linear probing, and not a tree: it
 * allocates nothing for a key, and a search usually reads one cache line.  Its
 * size follows the keys that are in open pulls.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "group/key_lock.h"

#define MIN_TABLE_BYTES 4096

/* It is halved at this load, far enough from a half not to swing to and fro. */
#define SPARSE_PARTS 16

typedef struct Table
{
	MqBlock block;
	uint32 capacity;
	uint32 used; /* at most half of that */
	MqKeyLock slots[FLEXIBLE_ARRAY_MEMBER];
} Table;

static size_t
size_of(const Table *table)
{
	return offsetof(Table, slots) + table->capacity * sizeof(MqKeyLock);
}

static uint32
home_of(const Table *table, uint64 hash)
{
	return (hash >> 32) * table->capacity >> 32;
}

static uint32
next_of(const Table *table, uint32 index)
{
	return index + 1 == table->capacity ? 0 : index + 1;
}

/* The key's slot, or the free one where it belongs. */
static MqKeyLock *
slot_for(Table *table, uint64 hash)
{
	uint32 index = home_of(table, hash);

	while (table->slots[index].hash != 0 && table->slots[index].hash != hash)
		index = next_of(table, index);
	return &table->slots[index];
}

/* NULL if nobody has the key. */
MqKeyLock *
mq_key_lock_find(MqKeyLocks locks, uint64 hash)
{
	MqKeyLock *lock;

	if (!DsaPointerIsValid(locks))
		return NULL;
	lock = slot_for(mq_area_address(locks), hash);
	return lock->hash != 0 ? lock : NULL;
}

/* Its slot was most likely last written on another core. */
void
mq_key_lock_prefetch(MqKeyLocks locks, uint64 hash)
{
	if (DsaPointerIsValid(locks))
	{
		const Table *table = mq_area_address(locks);

		__builtin_prefetch(&table->slots[home_of(table, hash)], 1);
	}
}

/* All of them, in no order.  After NULL, the first. */
MqKeyLock *
mq_key_lock_after(MqKeyLocks locks, MqKeyLock *lock)
{
	Table *table;

	if (!DsaPointerIsValid(locks))
		return NULL;
	table = mq_area_address(locks);
	for (lock = lock ? lock + 1 : table->slots;
		 lock < table->slots + table->capacity; lock++)
		if (lock->hash != 0)
			return lock;
	return NULL;
}

/* Move the locks, if there are any, into a new block of so many bytes. */
static void
move_to(MqKeyLocks *locks, MqCharge *charge, Table *table, size_t size)
{
	table->capacity = (size - offsetof(Table, slots)) / sizeof(MqKeyLock);
	Assert(size_of(table) == size);
	if (DsaPointerIsValid(*locks))
	{
		Table *old = mq_area_address(*locks);

		for (uint32 i = 0; i < old->capacity; i++)
			if (old->slots[i].hash != 0)
				*slot_for(table, old->slots[i].hash) = old->slots[i];
		table->used = old->used;
		mq_area_free_for(charge, MQ_SHARE_PENDING, old, size_of(old));
	}
	*locks = table->block.self;
}

/* The size of the block that one more key needs, or 0 if it fits. */
static size_t
size_to_grow(MqKeyLocks locks)
{
	const Table *table;

	if (!DsaPointerIsValid(locks))
		return MIN_TABLE_BYTES;
	table = mq_area_address(locks);
	return table->used < table->capacity / 2 ? 0 : 2 * size_of(table);
}

/* In the budget, for one more key. */
bool
mq_key_locks_have_room(MqKeyLocks locks, const MqCharge *charge)
{
	size_t size = size_to_grow(locks);

	return size == 0 || (AllocSizeIsValid(size) &&
						 mq_area_has_room_for(charge, MQ_SHARE_PENDING,
											  mq_area_cost(size)));
}

/* For one more message of a key that is free, or the owner's.  May be refused. */
void
mq_key_lock(MqKeyLocks *locks, MqCharge *charge, uint64 hash, int32 owner)
{
	MqKeyLock *lock = mq_key_lock_find(*locks, hash);
	size_t size = size_to_grow(*locks);
	Table *table;

	Assert(hash != 0 && (!lock || lock->owner == owner));
	if (lock)
	{
		lock->count++;
		return;
	}
	if (size != 0)
		move_to(locks, charge,
				mq_area_allocate_for(charge, MQ_SHARE_PENDING, size,
									 MQ_MAY_REFUSE),
				size);
	table = mq_area_address(*locks);
	*slot_for(table, hash) = (MqKeyLock){hash, 1, owner, false};
	table->used++;
}

/* Free a slot, and move up those that a search would not find beyond the gap. */
static void
remove_slot(Table *table, uint32 gap)
{
	for (uint32 index = next_of(table, gap); table->slots[index].hash != 0;
		 index = next_of(table, index))
	{
		uint32 home = home_of(table, table->slots[index].hash);

		if (gap < index ? home > gap && home <= index :
						  home > gap || home <= index)
			continue;
		table->slots[gap] = table->slots[index];
		gap = index;
	}
	table->slots[gap].hash = 0;
	table->used--;
}

/* Undo one mq_key_lock().  True if that frees a key that is wanted.  Cannot fail. */
bool
mq_key_unlock(MqKeyLocks *locks, MqCharge *charge, uint64 hash)
{
	Table *table = mq_area_address(*locks);
	MqKeyLock *lock = slot_for(table, hash);
	bool is_wanted = lock->is_wanted;
	size_t size = size_of(table);
	Table *smaller;

	Assert(lock->hash == hash);
	if (--lock->count > 0)
		return false;
	remove_slot(table, lock - table->slots);
	if (table->used == 0)
	{
		mq_area_free_for(charge, MQ_SHARE_PENDING, table, size);
		*locks = InvalidDsaPointer;
	}
	else if (size > MIN_TABLE_BYTES &&
			 table->used == table->capacity / SPARSE_PARTS &&
			 (smaller = mq_area_try_allocate_for(charge, MQ_SHARE_PENDING,
												 size / 2)))
		move_to(locks, charge, smaller, size / 2);
	return is_wanted;
}
