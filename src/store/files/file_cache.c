/*
 * file_cache.c
 *	  The files that this process has used lately.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "store/files/file_cache.h"
#include "store/files/window.h"
#include "yield.h"

#define MAX_READER_FILES 16384
#define MAX_WRITER_FILES 49152

#define RECENT_FILES 64

typedef struct CacheEntry
{
	MqFileKey key;
	MqFile *file;
	char status;
} CacheEntry;

static inline uint32
hash_key(MqFileKey key)
{
	uint64 mixed = key.name + ((uint64) key.topic << 44) +
				   ((uint64) (uint16) key.part << 32);

	mixed ^= mixed >> 29;
	return (mixed * UINT64CONST(0x9E3779B97F4A7C15)) >> 32;
}

#define SH_PREFIX filecache
#define SH_ELEMENT_TYPE CacheEntry
#define SH_KEY_TYPE MqFileKey
#define SH_KEY key
#define SH_HASH_KEY(table, key) hash_key(key)
#define SH_EQUAL(table, a, b) \
	((a).name == (b).name && (a).topic == (b).topic && (a).part == (b).part)
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

static filecache_hash *cache;
static dlist_head lru = DLIST_STATIC_INIT(lru);
static bool is_writer;

/* The last file used of each topic and part, unless two of them collide. */
static MqFile *recent[RECENT_FILES];

static void
close_handle(MqFile *file)
{
	File handle = file->handle;

	file->handle = -1;
	if (handle >= 0)
		FileClose(handle);
}

/* Close and unmap a file, since its path may come to name another. */
void
mq_file_release(MqFile *file)
{
	close_handle(file);
	mq_windows_unmap(file);
	file->size = 0;
}

static inline MqFile **
recent_slot(uint32 topic, int32 part)
{
	return &recent[(topic * 13 + part) % RECENT_FILES];
}

void
mq_file_forget(MqFile *file)
{
	*recent_slot(file->key.topic, file->key.part) = NULL;
	mq_file_release(file);
	dlist_delete(&file->lru);
	filecache_delete(cache, file->key);
	pfree(file);
}

void
mq_file_forget_all(void)
{
	while (!dlist_is_empty(&lru))
		mq_file_forget(dlist_head_element(MqFile, lru, &lru));
	mq_windows_reset_budget();
}

/* Forget the files that a test picks, or with NULL all.  Yields. */
void
mq_file_forget_each(bool (*picks)(MqFileKey key))
{
	MqFileKey *keys = palloc((cache ? cache->members : 0) * sizeof(MqFileKey));
	int count = 0;
	dlist_iter iter;

	dlist_foreach(iter, &lru)
	{
		MqFileKey key = dlist_container(MqFile, lru, iter.cur)->key;

		if (!picks || picks(key))
			keys[count++] = key;
	}
	for (int i = 0; i < count; i++)
	{
		MqFile *file = mq_file_cached(keys[i]);

		if (file)
			mq_file_forget(file);
		mq_yield();
	}
	pfree(keys);
}

/*
 * A sync of all files is beginning.  Most are not written again afterwards, so
 * close their descriptors too.
 */
void
mq_file_note_all_clean(void)
{
	dlist_iter iter;

	dlist_foreach(iter, &lru)
	{
		MqFile *file = dlist_container(MqFile, lru, iter.cur);

		file->dirty = false;
		close_handle(file);
	}
	mq_windows_reset_budget();
}

void
mq_file_become_writer(void)
{
	if (!is_writer)
		mq_file_forget_all();
	is_writer = true;
}

bool
mq_file_is_writer(void)
{
	return is_writer;
}

MqFile *
mq_file_cached(MqFileKey key)
{
	CacheEntry *entry = cache ? filecache_lookup(cache, key) : NULL;

	if (!entry)
		return NULL;
	dlist_move_head(&lru, &entry->file->lru);
	*recent_slot(key.topic, key.part) = entry->file;
	return entry->file;
}

/*
 * The last file used of a commitlog or consumequeue if it holds that byte, or
 * NULL.  This spares most reads the hash table.
 */
MqFile *
mq_file_recent(uint32 topic, int32 part, uint64 byte)
{
	MqFile *file = *recent_slot(topic, part);

	if (!file || file->key.topic != topic || file->key.part != part ||
		byte < file->key.name || byte - file->key.name >= file->capacity)
		return NULL;
	dlist_move_head(&lru, &file->lru);
	return file;
}

/* Add a file that is not in the cache.  It need not exist. */
MqFile *
mq_file_enter(MqFileKey key, const char *path, uint64 capacity,
			  const MqWindowing *windowing)
{
	int shift = mq_window_shift(capacity, windowing);
	uint32 max_files = is_writer ? MAX_WRITER_FILES : MAX_READER_FILES;
	MqFile *file;
	bool found;

	if (!cache)
		cache = filecache_create(TopMemoryContext, 64, NULL);
	while (cache->members >= max_files)
		mq_file_forget(dlist_tail_element(MqFile, lru, &lru));

	file = MemoryContextAllocZero(TopMemoryContext,
								  offsetof(MqFile, windows) +
									  ((capacity >> shift) + 1) *
										  sizeof(MqWindow *));
	file->key = key;
	file->capacity = capacity;
	file->overlap = windowing->overlap;
	file->shift = shift;
	file->lends = windowing->lends;
	file->handle = -1;
	strlcpy(file->path, path, sizeof(file->path));
	filecache_insert(cache, key, &found)->file = file;
	dlist_push_head(&lru, &file->lru);
	return file;
}
