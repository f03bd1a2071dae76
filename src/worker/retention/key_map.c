/*
 * key_map.c
 *	  The latest offset of each key, in bounded memory.
 *
 * It has the keys themselves: with only hashes, a collision would lose a
 * message.  Everything is in one memory context, and goes with it.
 */
#include "postgres.h"

#include "common/hashfn.h"

#include "fault.h"
#include "worker/retention/key_map.h"

/* With these, the table takes 16 MB, and 24 MB while it doubles. */
#define MAX_KEYS 900000
#define MAX_KEY_BYTES ((size_t) 48 * 1024 * 1024)
#define CHUNK_BYTES ((size_t) 64 * 1024)

/* For tests, which make several passes of a few messages. */
#define FEW_KEYS 3

typedef struct Entry
{
	MqLatest *latest;
	uint32 hash;
	char status;
} Entry;

#define SH_PREFIX latest
#define SH_ELEMENT_TYPE Entry
#define SH_KEY_TYPE MqLatest *
#define SH_KEY latest
#define SH_HASH_KEY(table, k) \
	hash_bytes((const unsigned char *) (k)->key, (k)->length)
#define SH_EQUAL(table, a, b) \
	((a)->length == (b)->length && \
	 memcmp((a)->key, (b)->key, (a)->length) == 0)
#define SH_STORE_HASH
#define SH_GET_HASH(table, entry) ((entry)->hash)
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

struct MqKeyMap
{
	MemoryContext context;
	latest_hash *table;
	uint32 max_keys;
	size_t key_bytes;
	char *free; /* in the newest chunk */
	size_t free_bytes;
};

MqKeyMap *
mq_key_map_create(MemoryContext context)
{
	MqKeyMap *map = MemoryContextAllocZero(context, sizeof(MqKeyMap));

	map->context = context;
	map->table = latest_create(context, 256, NULL);
	map->max_keys = MQ_FAULT_SKIPS("compact_memory") ? FEW_KEYS : MAX_KEYS;
	return map;
}

static size_t
size_for(uint16 length)
{
	return MAXALIGN(offsetof(MqLatest, key) + length);
}

/* Put a key where the next entry goes, without taking that room yet. */
static MqLatest *
stage(MqKeyMap *map, const char *key, uint16 length)
{
	MqLatest *staged;

	if (map->free_bytes < size_for(length))
	{
		map->free_bytes = Max(CHUNK_BYTES, size_for(length));
		map->free = MemoryContextAlloc(map->context, map->free_bytes);
		map->key_bytes += map->free_bytes;
	}
	staged = (MqLatest *) map->free;
	staged->length = length;
	memcpy(staged->key, key, length);
	return staged;
}

MqLatest *
mq_key_map_find(MqKeyMap *map, const char *key, uint16 length)
{
	Entry *entry = latest_lookup(map->table, stage(map, key, length));

	return entry ? entry->latest : NULL;
}

/* The caller fills it in.  NULL if the key is new and the map is full. */
MqLatest *
mq_key_map_enter(MqKeyMap *map, const char *key, uint16 length)
{
	Entry *entry;
	bool found;

	if (map->table->members >= map->max_keys ||
		map->key_bytes >= MAX_KEY_BYTES)
		return mq_key_map_find(map, key, length);
	entry = latest_insert(map->table, stage(map, key, length), &found);
	if (!found)
	{
		map->free += size_for(length);
		map->free_bytes -= size_for(length);
	}
	return entry->latest;
}
