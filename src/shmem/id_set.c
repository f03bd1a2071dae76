/*
 * id_set.c
 *	  The ids of one topic that open transactions have reserved.
 *
 * They are in a simplehash table, which is at most half full and is freed with
 * its last entry.  It is resized here and never by itself, since without room
 * in the budget there must be no error: the caller then gets all ids, which
 * takes no memory.
 */
#include "postgres.h"

#include "access/transam.h"

#include "shmem/id_hash.h"
#include "shmem/id_set.h"

#define MIN_CAPACITY 16
#define MAX_CAPACITY ((uint32) 1 << 24)

/* A table is replaced by one so many times as large, or as small. */
#define FACTOR 4

typedef struct Entry
{
	pg_uuid_t id;
	TransactionId xid;
	uint32 process : 24; /* as in MqIdOwner */
	uint32 status : 8;
} Entry;

#define SH_PREFIX ids
#define SH_ELEMENT_TYPE Entry
#define SH_KEY_TYPE pg_uuid_t
#define SH_KEY id
#define SH_HASH_KEY(table, key) mq_id_hash(&(key))
#define SH_EQUAL(table, a, b) (memcmp(&(a), &(b), UUID_LEN) == 0)
#define SH_GROW_MIN_FILLFACTOR 2 /* never reached */
#define SH_SCOPE static pg_attribute_unused()
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

typedef struct Table
{
	MqBlock block;
	uint32 capacity; /* a power of 2 */
	Entry entries[FLEXIBLE_ARRAY_MEMBER];
} Table;

static size_t
table_size(uint32 capacity)
{
	return offsetof(Table, entries) + capacity * sizeof(Entry);
}

/*
 * A simplehash header for a shared table.  It is made for each use, since the
 * entries' address can differ between processes.
 */
static ids_hash
hash_over(Table *table)
{
	return (ids_hash){.size = table->capacity,
					  .sizemask = table->capacity - 1,
					  .grow_threshold = PG_UINT32_MAX,
					  .data = table->entries};
}

static Entry *
find(const MqIdSet *set, const pg_uuid_t *id)
{
	ids_hash hash;

	if (set->count == 0)
		return NULL;
	hash = hash_over(mq_area_address(set->table));
	return ids_lookup(&hash, *id);
}

static void
insert(Table *table, Entry entry)
{
	ids_hash hash = hash_over(table);
	bool found;

	entry.status = ids_SH_IN_USE;
	*ids_insert(&hash, entry.id, &found) = entry;
}

static void
replace_table(MqIdSet *set, Table *table)
{
	Table *old = mq_area_address(set->table);

	set->table = table ? table->block.self : InvalidDsaPointer;
	if (old)
		mq_area_free(MQ_SHARE_IDS, old, table_size(old->capacity));
}

/* False if there is no room for the new table. */
static bool
resize(MqIdSet *set, const Table *old, uint32 capacity)
{
	Table *table = capacity > MAX_CAPACITY ?
					   NULL :
					   mq_area_try_allocate(MQ_SHARE_IDS,
											table_size(capacity));

	if (!table)
		return false;
	table->capacity = capacity;
	for (uint32 i = 0; old && i < old->capacity; i++)
		if (old->entries[i].status == ids_SH_IN_USE)
			insert(table, old->entries[i]);
	replace_table(set, table);
	return true;
}

/* For an id that has no entry.  False if there is no room. */
static bool
add(MqIdSet *set, const pg_uuid_t *id, int32 process)
{
	Table *table = mq_area_address(set->table);
	uint32 capacity = table ? table->capacity : 0;

	if (2 * set->count >= capacity &&
		!resize(set, table, Max(capacity * FACTOR, MIN_CAPACITY)))
		return false;
	if (capacity > MIN_CAPACITY && 2 * FACTOR * FACTOR * set->count < capacity)
		(void) resize(set, table, capacity / FACTOR);
	insert(mq_area_address(set->table),
		   (Entry){.id = *id, .process = process});
	set->count++;
	return true;
}

/*
 * Reserve an id, or all of them if that is wanted or there is no room.  If it
 * is taken, *rival is the xid to wait for, or invalid if there is none yet.
 */
MqIdGrant
mq_id_set_reserve(MqIdSet *set, const pg_uuid_t *id, int32 process,
				  bool wants_all, TransactionId *rival)
{
	MqIdOwner me = {process, InvalidTransactionId};
	MqIdGrant grant = MQ_GOT_ID;
	MqIdOwner owner;
	const Entry *entry;

	LWLockAcquire(&set->lock, LW_EXCLUSIVE);
	entry = find(set, id);
	owner = entry ? (MqIdOwner){entry->process, entry->xid} : set->whole;
	if (owner.process != 0)
		grant = owner.process == process ? MQ_HAD_ID : MQ_ID_IS_TAKEN;
	else if (wants_all || !add(set, id, process))
	{
		set->whole = me;
		grant = MQ_GOT_ALL_IDS;
	}
	LWLockRelease(&set->lock);
	*rival = owner.xid;
	return grant;
}

/* Give a reservation the transaction id that rivals are to wait for. */
void
mq_id_set_confirm(MqIdSet *set, const pg_uuid_t *id, TransactionId xid)
{
	LWLockAcquire(&set->lock, LW_EXCLUSIVE);
	if (id)
		find(set, id)->xid = xid;
	else
		set->whole.xid = xid;
	LWLockRelease(&set->lock);
}

/*
 * Release the caller's "count" single ids in one step, which is possible if
 * nobody else has any.  After false it must release them one by one.
 */
bool
mq_id_set_release_all(MqIdSet *set, uint32 count)
{
	bool are_all;

	LWLockAcquire(&set->lock, LW_EXCLUSIVE);
	Assert(set->count >= count);
	are_all = set->count == count;
	if (are_all)
	{
		replace_table(set, NULL);
		set->count = 0;
	}
	LWLockRelease(&set->lock);
	return are_all;
}

void
mq_id_set_release(MqIdSet *set, const pg_uuid_t *id)
{
	LWLockAcquire(&set->lock, LW_EXCLUSIVE);
	if (!id)
		set->whole = (MqIdOwner){0};
	else if (--set->count == 0)
		replace_table(set, NULL);
	else
	{
		ids_hash hash = hash_over(mq_area_address(set->table));

		(void) ids_delete(&hash, *id);
	}
	LWLockRelease(&set->lock);
}
