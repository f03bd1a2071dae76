/*
 * id_set.c
 *	  The ids of one topic that open transactions have reserved.
 *
 * They are in a table with linear probing, which is at most half full and is
 * freed with its last entry.  dshash would allocate each entry, and raise an
 * error where the budget has no room; here the caller then gets all ids, which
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
	MqIdOwner owner;
} Entry;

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

static inline uint32
home_of(const Table *table, const pg_uuid_t *id)
{
	return mq_id_hash(id) & (table->capacity - 1);
}

/* The id's entry, or the free one where it would go. */
static Entry *
probe(Table *table, const pg_uuid_t *id)
{
	uint32 at = home_of(table, id);

	while (table->entries[at].owner.process != 0 &&
		   memcmp(&table->entries[at].id, id, UUID_LEN) != 0)
		at = (at + 1) & (table->capacity - 1);
	return &table->entries[at];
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
		if (old->entries[i].owner.process != 0)
			*probe(table, &old->entries[i].id) = old->entries[i];
	replace_table(set, table);
	return true;
}

/* The id has no entry, and would go into the given one.  False without room. */
static bool
add(MqIdSet *set, Table *table, Entry *entry, Entry wanted)
{
	uint32 capacity = table ? table->capacity : 0;
	bool is_full = !entry || 2 * set->count >= capacity;
	bool is_sparse = capacity > MIN_CAPACITY &&
					 2 * FACTOR * FACTOR * set->count < capacity;

	if ((is_full || is_sparse) &&
		resize(set, table,
			   Max(is_full ? capacity * FACTOR : capacity / FACTOR,
				   MIN_CAPACITY)))
		entry = probe(mq_area_address(set->table), &wanted.id);
	else if (is_full)
		return false;
	*entry = wanted;
	set->count++;
	return true;
}

/*
 * Reserve an id, or all of them if that is wanted or there is no room.  If it
 * is taken, *rival is the xid to wait for, or invalid if there is none yet.
 */
MqIdGrant
mq_id_set_take(MqIdSet *set, const pg_uuid_t *id, int32 process,
			   bool wants_all, TransactionId *rival)
{
	MqIdOwner me = {process, InvalidTransactionId};
	MqIdGrant grant = MQ_GOT_ID;
	MqIdOwner owner;
	Table *table;
	Entry *entry;

	LWLockAcquire(&set->lock, LW_EXCLUSIVE);
	table = mq_area_address(set->table);
	entry = table ? probe(table, id) : NULL;
	owner = entry && entry->owner.process != 0 ? entry->owner : set->whole;
	if (owner.process != 0)
		grant = owner.process == process ? MQ_HAD_ID : MQ_ID_IS_TAKEN;
	else if (wants_all || !add(set, table, entry, (Entry){*id, me}))
	{
		set->whole = me;
		grant = MQ_GOT_ALL_IDS;
	}
	LWLockRelease(&set->lock);
	*rival = owner.xid;
	return grant;
}

void
mq_id_set_confirm(MqIdSet *set, const pg_uuid_t *id, TransactionId xid)
{
	MqIdOwner *owner;

	LWLockAcquire(&set->lock, LW_EXCLUSIVE);
	owner = id ? &probe(mq_area_address(set->table), id)->owner : &set->whole;
	Assert(owner->process != 0 && !TransactionIdIsValid(owner->xid));
	owner->xid = xid;
	LWLockRelease(&set->lock);
}

/* Later entries of its run move up, so that no probe stops short of them. */
static void
remove_entry(Table *table, const Entry *entry)
{
	uint32 mask = table->capacity - 1;
	uint32 gap = entry - table->entries;

	Assert(entry->owner.process != 0);
	for (uint32 at = (gap + 1) & mask; table->entries[at].owner.process != 0;
		 at = (at + 1) & mask)
	{
		uint32 home = home_of(table, &table->entries[at].id);

		if (((at - home) & mask) < ((at - gap) & mask))
			continue;
		table->entries[gap] = table->entries[at];
		gap = at;
	}
	table->entries[gap].owner = (MqIdOwner){0};
}

/* For the owner of so many single ids: all at once, if they are all there are. */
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
		Table *table = mq_area_address(set->table);

		remove_entry(table, probe(table, id));
	}
	LWLockRelease(&set->lock);
}
