/*
 * indexer.c
 *	  Keeping the index files up with the commitlog.
 *
 * The index follows the commitlog at its own pace, and readers search what it
 * has not reached.  So nothing about it is logged, a full disk only makes it
 * lag, and repairing it means cutting it back and letting it catch up.
 *
 * While it keeps up, its keys come from recent.c and it reads no record.
 */
#include "postgres.h"

#include "access/xlog.h"

#include "fault.h"
#include "log/write/indexer.h"
#include "log/write/recent.h"
#include "shared/shared.h"
#include "store/commitlog.h"
#include "store/files/directory.h"
#include "store/files/readers.h"
#include "store/index.h"

/* Slots are fetched this many keys ahead of their use. */
#define BATCH_KEYS 32

StaticAssertDecl(BATCH_KEYS + MQ_MAX_INDEX_KEYS <= MQ_MAX_INDEX_BATCH,
				 "a batch ends with all keys of its last record");

/* The writer's own view of the files. */
typedef struct Indexer
{
	bool is_open;
	bool is_busy;		  /* in a reset or a catch-up, which may yield */
	bool is_rolling;	  /* stays set if a roll fails */
	MqIndexFile current;  /* its name is 0 if there is no file */
	uint64 sealed_bytes;  /* of the files before it */
	uint64 mark_position; /* the end of the commitlog at the last mark */
	uint32 written_back;  /* entries that the kernel was told to write */
} Indexer;

static Indexer indexer;

/* Needs the index lock, exclusive, unless the store is being loaded. */
static void
publish_chain(uint64 last_name, uint64 indexed)
{
	pg_atomic_fetch_add_u64(&mq_shared->index_version, 1);
	mq_shared->last_index_name = last_name;
	mq_publish(&mq_shared->indexed, indexed);
}

/*
 * Have the next mq_indexer_open() or mq_indexer_reset() delete every file.
 * Images say so until then, for the sake of whoever starts from one: a backup
 * may have copied a file while it was being deleted.
 */
void
mq_indexer_invalidate(void)
{
	mq_shared->index_is_invalid = true;
}

/* The files that can be used, from a position on. */
static void
find_chain(uint64 position, MqIndexChain *chain)
{
	if (mq_shared->index_is_invalid)
		*chain = (MqIndexChain){0};
	else
		mq_index_chain(position, chain);
}

/* Tell readers how far the files go, without changing them. */
void
mq_indexer_load(void)
{
	uint64 log_start = mq_get(&mq_shared->log_start);
	uint64 applied = mq_get(&mq_shared->applied);
	MqIndexFile last = {0};
	MqIndexChain chain;

	find_chain(log_start, &chain);
	if (chain.count > 0)
		last = chain.files[chain.count - 1];
	publish_chain(last.name,
				  Min(Max(last.header.end_position, log_start), applied));
}

/* Delete the files with names in [first, last]. */
static bool
delete_named(uint64 first, uint64 last)
{
	int count;
	uint64 *names = mq_index_names(&count);
	bool any = false;

	Assert(mq_file_is_writer());
	for (int i = 0; i < count; i++)
	{
		if (names[i] < first || names[i] > last)
			continue;
		MQ_FAULT("delete_before");

		/*
		 * Announce it before deleting, for those who are reading a file, and
		 * again afterwards, for those who map one meanwhile.
		 */
		if (!any)
			mq_announce_file_changes();
		mq_file_delete(mq_index_mapping(names[i]));
		any = true;
	}
	if (any)
		mq_announce_file_changes();
	return any;
}

/*
 * The oldest position that can be indexed.  Redo may begin at a mark whose
 * first commitlog files have been deleted since.
 */
static uint64
oldest_position(void)
{
	int count;
	uint64 *starts = mq_list_numbered(MQ_COMMITLOG_DIR, MQ_FILE_NAME_DIGITS,
									  &count);
	uint64 log_start = mq_get(&mq_shared->log_start);

	return RecoveryInProgress() && count > 0 ? Max(log_start, starts[0]) :
											   log_start;
}

/* Go on with the last file of a chain.  Needs the index lock, exclusive. */
static void
adopt(const MqIndexChain *chain)
{
	Assert(LWLockHeldByMeInMode(&mq_shared->index_lock, LW_EXCLUSIVE));
	indexer.current = chain->count > 0 ? chain->files[chain->count - 1] :
										 (MqIndexFile){0};
	indexer.sealed_bytes = 0;
	for (int i = 0; i < chain->count - 1; i++)
		indexer.sealed_bytes += mq_index_size(chain->files[i].header.count);
	indexer.written_back = 0;
}

/* Take over the files as far as they are sound.  Comes right after a mark. */
void
mq_indexer_open(bool repair)
{
	uint64 applied = mq_get(&mq_shared->applied);
	uint64 oldest = oldest_position();
	MqIndexChain chain;

	Assert(mq_file_is_writer());
	indexer.is_open = false;
	LWLockAcquire(&mq_shared->index_lock, LW_EXCLUSIVE);
	find_chain(oldest, &chain);
	while (chain.count > 0 &&
		   chain.files[chain.count - 1].header.begin_position >= applied)
		chain.count--;
	adopt(&chain);

	publish_chain(0, mq_get(&mq_shared->log_start));
	if (delete_named(indexer.current.name + 1, PG_UINT64_MAX))
		repair = true;
	mq_shared->index_is_invalid = false;
	if (indexer.current.name &&
		(repair || indexer.current.header.end_position > applied))
		mq_index_recover(&indexer.current, applied);
	publish_chain(indexer.current.name,
				  Min(Max(indexer.current.header.end_position, oldest),
					  applied));
	LWLockRelease(&mq_shared->index_lock);
	indexer.mark_position = applied;
	indexer.is_open = true;
}

/* Throw the index away; it then catches up from the oldest record.  Yields. */
void
mq_indexer_reset(void)
{
	Assert(mq_file_is_writer());
	LWLockAcquire(&mq_shared->index_lock, LW_EXCLUSIVE);
	adopt(&(MqIndexChain){0});
	publish_chain(0, mq_get(&mq_shared->log_start));
	LWLockRelease(&mq_shared->index_lock);

	/* Searches start again, without the files.  None may be made meanwhile. */
	mq_announce_file_changes();
	indexer.is_busy = true;
	mq_await_readers();
	indexer.is_busy = false;

	LWLockAcquire(&mq_shared->index_lock, LW_EXCLUSIVE);
	(void) delete_named(0, PG_UINT64_MAX);
	mq_shared->index_is_invalid = false;
	LWLockRelease(&mq_shared->index_lock);
	indexer.is_open = true;
}

/*
 * Begin a new file with a record.  A crash leaves a file without a header,
 * which the next mq_indexer_open() deletes.
 */
static void
roll(uint64 position, TimestampTz time)
{
	MqIndexFile next;

	/* A roll that failed may have left a file, under another name. */
	if (indexer.is_rolling)
		(void) delete_named(indexer.current.name + 1, PG_UINT64_MAX);
	indexer.is_rolling = true;
	mq_index_create(&next, indexer.current.name,
					indexer.current.name ? position :
										   mq_get(&mq_shared->log_start),
					time);
	next.header.end_position = position;
	MQ_FAULT("index_roll");

	/*
	 * Recovery does not check a full file that ends before its mark, so such a
	 * file must be on disk before the next is begun.
	 */
	if (indexer.current.name && position <= indexer.mark_position)
		mq_sync_now(mq_index_mapping(indexer.current.name)->path);

	LWLockAcquire(&mq_shared->index_lock, LW_EXCLUSIVE);
	if (indexer.current.name)
	{
		indexer.current.header.end_position = position;
		mq_index_write_header(&indexer.current);
		indexer.sealed_bytes += mq_index_size(indexer.current.header.count);
	}
	mq_index_write_header(&next);
	indexer.current = next;
	indexer.written_back = 0;
	indexer.is_rolling = false;
	publish_chain(indexer.current.name, position);
	LWLockRelease(&mq_shared->index_lock);
}

/* Add the keys of the records before a position. */
static void
add_keys(const MqIndexKey *keys, int count, uint64 position)
{
	Assert(count == 0 || indexer.current.name != 0);
	if (count > 0)
		mq_index_add(&indexer.current, keys, count);
	indexer.current.header.end_position = position;
	mq_publish(&mq_shared->indexed, position);
}

/*
 * An estimate of the current file's bytes that are for deleted commitlog
 * files.
 */
static uint64
expired_bytes(void)
{
	const MqIndexHeader *header = &indexer.current.header;
	uint64 start = Min(mq_get(&mq_shared->log_start), header->end_position);
	uint64 gone = start - Min(start, header->begin_position) +
				  mq_gap_bytes_between(header->begin_position,
									   header->end_position);

	if (gone == 0)
		return 0;
	return (double) header->count * MQ_INDEX_ENTRY_BYTES * gone /
		   (header->end_position - header->begin_position);
}

/*
 * A file only goes whole.  So it also ends once its expired entries take more
 * than a new file's slots, and matter beside a commitlog file.
 */
static bool
needs_new_file(uint32 more_keys)
{
	return !indexer.current.name ||
		   indexer.current.header.count + more_keys >
			   mq_geometry->index_entries ||
		   expired_bytes() >
			   Max(mq_index_size(0), mq_geometry->log_file_size / 4);
}

static uint64
first_unindexed(void)
{
	return Max(mq_get(&mq_shared->indexed), mq_get(&mq_shared->log_start));
}

/*
 * Add the keys that recent.c has noted if they come next, and need no new
 * file.
 */
static void
add_recent_keys(void)
{
	MqRecentKeys recent = mq_recent_take_keys();
	const MqIndexKey *keys = recent.keys;
	uint32 at = 0;

	if (!indexer.is_open || recent.from == recent.to ||
		recent.from != first_unindexed() || needs_new_file(recent.count))
		return;
	Assert(recent.to <= mq_get(&mq_shared->applied));
	do
	{
		uint32 end = Min(at + BATCH_KEYS, recent.count);

		while (end < recent.count &&
			   keys[end].position == keys[end - 1].position)
			end++;
		add_keys(keys + at, end - at,
				 end < recent.count ? keys[end].position : recent.to);
		at = end;
	} while (at < recent.count);
}

/*
 * Index about so many bytes of the commitlog; true if that was all.  What can
 * be made out of a damaged record is indexed, so that a lookup reports it.
 */
static bool
catch_up(uint64 max_bytes)
{
	uint64 from = first_unindexed();
	MqIndexKey keys[BATCH_KEYS + MQ_MAX_INDEX_KEYS];
	int count = 0;
	MqLogScan scan;

	mq_log_scan_begin(&scan, from, mq_get(&mq_shared->applied));
	scan.trusted = mq_get(&mq_shared->trusted);
	if (!indexer.is_open || from >= scan.end)
		return true;

	while (scan.position - from < max_bytes && mq_log_scan_next(&scan))
	{
		uint32 hashes[MQ_MAX_INDEX_KEYS];
		int more = scan.record ? mq_index_hashes(scan.record, hashes) : 0;
		MqIndexKey key = {0};

		if (scan.damaged && !RecoveryInProgress())
			mq_damage_report(WARNING, &scan.damage);
		if (more == 0)
			continue;
		key.position = scan.record->position;
		key.time = scan.damaged ? indexer.current.header.end_time :
								  scan.record->stored_at;
		if (needs_new_file(count + more))
		{
			add_keys(keys, count, key.position);
			count = 0;
			roll(key.position, key.time);
		}
		for (int i = 0; i < more; i++)
		{
			key.hash = hashes[i];
			keys[count++] = key;
		}
		if (count >= BATCH_KEYS)
		{
			add_keys(keys, count, scan.position);
			count = 0;
		}
	}
	add_keys(keys, count, scan.position);
	return scan.position >= scan.end;
}

/*
 * Index the noted keys, and about so many bytes more; true if that was all.
 * For the writer, which holds no LWLock.  It yields when it begins a file, and
 * a call from there leaves the work to this one.
 */
bool
mq_indexer_catch_up(uint64 max_bytes)
{
	volatile bool caught_up = true;

	if (indexer.is_busy)
		return true;
	indexer.is_busy = true;
	PG_TRY();
	{
		add_recent_keys();
		caught_up = catch_up(max_bytes);
	}
	PG_CATCH();
	{
		indexer.is_busy = false;
		PG_RE_THROW();
	}
	PG_END_TRY();
	indexer.is_busy = false;
	return caught_up;
}

void
mq_indexer_note_mark(uint64 position)
{
	indexer.mark_position = position;
}

/*
 * Comes after a sync, which leaves every page mapped read-only.  Linux lifts
 * that page by page, and works through the whole folio for each.  If instead a
 * write finds nothing mapped, one fault serves the folio.
 */
void
mq_indexer_unmap(void)
{
	MqFile *file = mq_file_cached(
		(MqFileKey){0, MQ_PART_INDEX, indexer.current.name});

	if (file)
		mq_windows_unmap(file);
}

/*
 * Save how far the last file goes.  An old header only means more catching up.
 */
void
mq_indexer_write_header(void)
{
	if (!indexer.is_open || !indexer.current.name)
		return;
	LWLockAcquire(&mq_shared->index_lock, LW_EXCLUSIVE);
	mq_index_write_header(&indexer.current);
	LWLockRelease(&mq_shared->index_lock);
}

/*
 * Start writing new entries to disk; not the slots, which would just be
 * dirtied again.
 */
void
mq_indexer_write_back(void)
{
	uint64 from = mq_index_size(indexer.written_back);
	uint64 to = mq_index_size(indexer.current.header.count);

	if (!indexer.current.name || to - from < (uint64) 4 * 1024 * 1024)
		return;
	mq_file_write_back(mq_index_mapping(indexer.current.name), from,
					   to - from);
	indexer.written_back = indexer.current.header.count;
}

/* Delete the files that cover only what has expired. */
bool
mq_indexer_delete_expired(void)
{
	MqIndexChain chain;
	bool any = false;

	if (!indexer.is_open || !indexer.current.name)
		return false;
	LWLockAcquire(&mq_shared->index_lock, LW_EXCLUSIVE);
	mq_index_chain(mq_get(&mq_shared->log_start), &chain);
	if (chain.count > 0 &&
		chain.files[chain.count - 1].name == indexer.current.name)
	{
		chain.files[chain.count - 1] = indexer.current;
		adopt(&chain);
		pg_atomic_fetch_add_u64(&mq_shared->index_version, 1);
		for (int i = 0; i < chain.count; i++)
			any |= delete_named(i > 0 ? chain.files[i - 1].name + 1 : 0,
								chain.files[i].name - 1);
	}
	LWLockRelease(&mq_shared->index_lock);
	return any;
}

TimestampTz
mq_indexer_time(void)
{
	return indexer.current.header.end_time;
}

uint64
mq_indexer_bytes(void)
{
	return indexer.sealed_bytes +
		   (indexer.current.name ?
				mq_index_size(indexer.current.header.count) :
				0);
}
