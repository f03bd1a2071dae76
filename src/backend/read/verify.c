/*
 * verify.c
 *	  Checking the store's files, while it runs.
 *
 * Checked are every record, every queue entry against its record, every tombstone
 * against the record that makes it, that undecided records can be judged,
 * every index entry and slot, the archive (verify_archive.c), and the
 * checkpoint files; not what is written or expires meanwhile.
 *
 * The worker does not wait for us before it removes a file, and touching that is
 * an ERROR.  So the check keeps its place, and goes on from there after one.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "utils/resowner.h"

#include "backend/read/verify.h"
#include "backend/read/verify_archive.h"
#include "backend/registry.h"
#include "fault.h"
#include "log/read/queue.h"
#include "log/read/search.h"
#include "log/read/tombstones.h"
#include "log/request.h"
#include "log/undecided.h"
#include "log/xact_status.h"
#include "shared/log_extent.h"
#include "store/checkpoint.h"
#include "store/commitlog.h"
#include "store/files/window.h"
#include "store/index.h"

#define HEADERS_IN_FLIGHT 8

typedef struct Verify
{
	MqFaultCallback report;
	void *argument;
	MqDamage last;
	uint64 done;

	/* What the commitlog says, up to a position. */
	MqTombstones *tombstones;
	uint64 learned;
	uint64 damaged_to; /* a tombstone before it may have lost its reason */

	/* How far it has got among the topics. */
	List *topics;
	int topics_done;
	MqTopic *topic; /* that is being checked, or NULL */
	int queue;
	int64 offset;
} Verify;

/* A stretch of entries with one problem is one fault. */
static void
report(Verify *verify, const MqDamage *damage)
{
	bool continues = damage->problem == verify->last.problem &&
					 damage->offset == verify->last.offset + MQ_ENTRY_BYTES &&
					 strcmp(damage->path, verify->last.path) == 0;

	/* The files of a topic go when it is dropped. */
	if (verify->topic &&
		mq_topic_pin(verify->topic->head.database,
					 verify->topic->head.relation) != verify->topic)
		return;
	verify->last = *damage;
	if (!continues)
		verify->report(damage, verify->argument);
}

static void
advance(Verify *verify, uint64 bytes)
{
	CHECK_FOR_INTERRUPTS();
	if ((verify->done + bytes) >> 20 != verify->done >> 20)
		pg_atomic_write_u64(&mq_shared->verify.done, verify->done + bytes);
	verify->done += bytes;
}

static void
verify_checkpoints(Verify *verify)
{
	for (int copy = 0; copy < MQ_CHECKPOINT_COPIES; copy++)
	{
		MqDamage damage;

		if (!mq_checkpoint_read(copy, &damage))
			report(verify, &damage);
	}
}

/* Goes on from where it last ended. */
static void
verify_commitlog(Verify *verify)
{
	MqLogScan scan;

	mq_log_scan_begin(&scan, mq_log_skip_gone(verify->learned),
					  mq_get(&mq_shared->applied));
	for (uint64 at = scan.position; mq_log_scan_next(&scan);
		 at = scan.position)
	{
		MQ_FAULT("verify_record");
		if (!scan.damaged)
			mq_tombstones_learn(verify->tombstones, scan.record);
		else if (mq_log_has(scan.position - 1))
		{
			report(verify, &scan.damage);
			verify->damaged_to = scan.position;
		}
		scan.position = Max(scan.position, mq_get(&mq_shared->log_start));
		verify->learned = scan.position;
		mq_commitlog_read_ahead(scan.position, scan.end);
		advance(verify, scan.position - Min(mq_skip_gap(at), scan.position));
	}
	verify->learned = scan.position;
}

/*
 * An entry that is sound in itself can still be out of date, as in a restored
 * file that is older than the rest.  It was read after the scan so far.
 */
static const char *
disagreement(Verify *verify, MqTopic *topic, int queue, int64 offset,
			 const MqEntry *entry)
{
	if (mq_tombstones_contain(verify->tombstones, topic->id, queue, offset))
		return entry->size == 0 ?
				   NULL :
				   "the entry is in use, but the commitlog has made a tombstone of it";
	if (entry->size > 0)
		return NULL;

	mq_wait_while_half_applied();
	verify_commitlog(verify);
	if (mq_tombstones_contain(verify->tombstones, topic->id, queue, offset) ||
		entry->position < verify->damaged_to || !mq_log_has(entry->position))
		return NULL;
	return "the entry is a tombstone, but nothing in the commitlog has made it one";
}

static void
verify_agreement(Verify *verify, MqTopic *topic, int queue, int64 offset,
				 const MqEntry *entry)
{
	const char *problem = disagreement(verify, topic, queue, offset, entry);
	MqFileQueue files = mq_queue_files(topic, queue);
	MqDamage damage;

	/* An entry that has expired or been archived gets no more tombstones. */
	if (!problem || offset < mq_queue_logged(topic, queue))
		return;
	mq_file_queue_damage(&files, offset * MQ_ENTRY_BYTES, problem, &damage);
	report(verify, &damage);
}

/* Whether verify_commitlog() has a fault for the record at a position. */
static bool
log_is_damaged_at(uint64 position, uint64 known_start)
{
	MqLogScan scan = {0};

	if (position >= mq_get(&mq_shared->applied))
		return false;
	mq_log_scan_begin(&scan,
					  Max(known_start,
						  position - position % mq_geometry->log_file_size),
					  position + 1);
	while (mq_log_scan_next(&scan))
		CHECK_FOR_INTERRUPTS();
	return known_start <= position && scan.damaged;
}

/* A queue's records lie apart, so each header would be a cache miss. */
static void
prefetch_header(MqTopic *topic, int queue, int64 offset)
{
	MqEntry entry;
	MqDamage ignored;

	if (mq_queue_entry(topic, queue, offset, &entry, &ignored) == MQ_FOUND)
		mq_commitlog_prefetch(entry.position,
							  sizeof(MqRecord) + sizeof(MqMessageHead));
}

static void
verify_queue(Verify *verify, MqTopic *topic, int queue)
{
	MqFileQueue files = mq_queue_files(topic, queue);
	int64 end = mq_queue_next(topic, queue);
	uint64 known_start = mq_get(&mq_shared->log_start);

	for (int64 offset = Max(verify->offset, mq_queue_logged(topic, queue));
		 offset < end; offset = Max(offset + 1, mq_queue_logged(topic, queue)))
	{
		const MqRecord *record;
		MqEntry entry;
		MqDamage damage;
		MqFound found = mq_queue_entry(topic, queue, offset, &entry, &damage);

		MQ_FAULT("verify_entry");
		verify->offset = offset;
		advance(verify, MQ_ENTRY_BYTES);
		if (offset + HEADERS_IN_FLIGHT < end)
			prefetch_header(topic, queue, offset + HEADERS_IN_FLIGHT);
		if (found == MQ_FOUND && mq_entry_is_confirmed(&files, offset, &entry))
			known_start = entry.position;
		else if (found == MQ_FOUND &&
				 mq_queue_record(topic, queue, offset, &entry, &record,
								 &damage) == MQ_FOUND_DAMAGE &&
				 !log_is_damaged_at(entry.position, known_start))
		{
			mq_file_queue_damage(&files, offset * MQ_ENTRY_BYTES,
								 "the entry does not match its record",
								 &damage);
			report(verify, &damage);
		}
		else if (found == MQ_FOUND_DAMAGE)
			report(verify, &damage);
		if (found == MQ_FOUND || found == MQ_FOUND_TOMBSTONE)
			verify_agreement(verify, topic, queue, offset, &entry);
	}
}

/* Each slot must lead, past any newer entries, to the one computed for it. */
static bool
slots_are_sound(const MqIndexFile *file, const uint32 *slots, uint32 count,
				MqDamage *damage)
{
	for (uint32 slot = 0; slot < mq_geometry->index_slots; slot++)
	{
		MqIndexEntry entry;
		uint32 number;

		CHECK_FOR_INTERRUPTS();
		if (!mq_index_first(file, slot, &number, damage))
			return false;
		for (; number > count; number = entry.previous)
			if (!mq_index_entry(file, number, &entry, damage))
				return false;
		if (number != slots[slot])
		{
			mq_damage_set(damage, mq_index_mapping(file->name)->path,
						  mq_index_slot_offset(slot), "the slot is invalid");
			return false;
		}
	}
	return true;
}

/* The index's files at one moment. */
typedef struct IndexFiles
{
	MqIndexChain chain;
	uint64 generation;
	uint64 last_name; /* that there should be */
} IndexFiles;

static IndexFiles
list_index_files(void)
{
	IndexFiles files;

	LWLockAcquire(&mq_shared->index_lock, LW_SHARED);
	files.generation = mq_get(&mq_shared->file_generation);
	files.last_name = mq_shared->last_index_name;
	mq_present_index_chain(&files.chain);
	LWLockRelease(&mq_shared->index_lock);
	mq_notice_file_changes();
	return files;
}

/* Read the header again.  False if the index has no file of that name now. */
static bool
refresh_index_file(MqIndexFile *file, uint64 *generation)
{
	IndexFiles files = list_index_files();
	int i = 0;

	while (i < files.chain.count && files.chain.files[i].name != file->name)
		i++;
	if (i < files.chain.count)
		*file = files.chain.files[i];
	*generation = files.generation;
	pfree(files.chain.files);
	return i < files.chain.count;
}

/* One that expired or was rebuilt under us is no fault, so look again then. */
static void
verify_index_file(Verify *verify, MqIndexFile file, uint64 generation,
				  uint32 *slots)
{
	uint32 count;

	do
	{
		MqDamage damage;

		count = mq_index_replay(&file, PG_UINT64_MAX, slots, &damage);
		if (count >= file.header.count &&
			slots_are_sound(&file, slots, count, &damage))
			break;
		if (generation == mq_get(&mq_shared->file_generation))
		{
			report(verify, &damage);
			break;
		}
	} while (refresh_index_file(&file, &generation));
	advance(verify, mq_index_size(count));
}

static void
verify_index(Verify *verify)
{
	uint32 *slots = palloc(mq_geometry->index_slots * sizeof(uint32));
	IndexFiles files = list_index_files();
	const MqIndexChain *chain = &files.chain;

	if ((chain->count > 0 ? chain->files[chain->count - 1].name : 0) <
		files.last_name)
		report(verify, &chain->end);
	for (int i = 0; i < chain->count; i++)
	{
		MQ_FAULT("verify_index_file");
		verify_index_file(verify, chain->files[i], files.generation, slots);
	}
	pfree(slots);
}

static void
verify_outcome(const MqRecord *record, void *verify)
{
	MqDamage damage;
	bool committed;

	if (mq_find_outcome(record->xid, &committed))
		return;
	mq_commitlog_damage(
		record->position,
		"the outcome of the record's transaction is no longer known", &damage);
	report(verify, &damage);
}

static void
archive_checked(const MqDamage *damage, uint64 bytes, void *verify)
{
	if (damage)
		report(verify, damage);
	advance(verify, bytes);
}

/* From wherever the last call has stopped. */
static void
verify_rest(Verify *verify)
{
	/* Look at the files that are there now, not at old mappings. */
	mq_file_forget_all();
	verify->topic = NULL;
	verify_commitlog(verify);
	for (; verify->topics_done < list_length(verify->topics);
		 verify->topics_done++)
	{
		verify->topic = list_nth(verify->topics, verify->topics_done);
		for (; verify->queue < verify->topic->head.queues; verify->queue++)
		{
			verify_queue(verify, verify->topic, verify->queue);
			verify->offset = 0;
		}
		mq_verify_archive(verify->topic, archive_checked, verify);
		mq_each_prepared(verify->topic, verify_outcome, verify);
		verify->queue = MQ_FIRST_QUEUE;
	}
	verify->topic = NULL;
	mq_each_undecided(verify_outcome, verify);
	verify_index(verify);
}

/* False if a file went under it.  The subtransaction frees what it had then. */
static bool
try_rest(Verify *verify)
{
	MemoryContext context = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	uint64 met = mq_removed_files_met;

	BeginInternalSubTransaction(NULL);
	MemoryContextSwitchTo(context);
	PG_TRY();
	{
		verify_rest(verify);
		ReleaseCurrentSubTransaction();
	}
	PG_CATCH();
	{
		ErrorData *error;

		MemoryContextSwitchTo(context);
		error = CopyErrorData();
		FlushErrorState();
		RollbackAndReleaseCurrentSubTransaction();
		if (met == mq_removed_files_met)
		{
			CurrentResourceOwner = owner;
			ReThrowError(error);
		}
	}
	PG_END_TRY();
	MemoryContextSwitchTo(context);
	CurrentResourceOwner = owner;
	return met == mq_removed_files_met;
}

static void
verify_files(Verify *verify)
{
	verify->tombstones = mq_tombstones_create(CurrentMemoryContext);
	verify->topics = mq_store_topics(InvalidOid);
	verify->queue = MQ_FIRST_QUEUE;
	while (!try_rest(verify))
		CHECK_FOR_INTERRUPTS();
	mq_tombstones_free(verify->tombstones);
}

static void
end_progress(int code, Datum argument)
{
	uint32 mine = MyProcPid;

	(void) code;
	(void) argument;
	(void) pg_atomic_compare_exchange_u32(&mq_shared->verify.pid, &mine, 0);
}

void
mq_verify_store(MqFaultCallback callback, void *argument)
{
	Verify verify = {.report = callback, .argument = argument};

	if (mq_state() == MQ_ABSENT)
		return;
	if (mq_state() == MQ_DAMAGED)
	{
		verify_checkpoints(&verify);
		return;
	}
	mq_require_readable();
	mq_wait_for_ring();
	verify_checkpoints(&verify);

	pg_atomic_write_u64(&mq_shared->verify.done, 0);
	pg_atomic_write_u64(&mq_shared->verify.total, mq_disk_bytes());
	pg_atomic_write_u32(&mq_shared->verify.pid, MyProcPid);
	PG_ENSURE_ERROR_CLEANUP(end_progress, 0);
	{
		verify_files(&verify);
	}
	PG_END_ENSURE_ERROR_CLEANUP(end_progress, 0);
	end_progress(0, 0);
}
