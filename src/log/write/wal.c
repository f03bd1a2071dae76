/*
 * wal.c
 *	  The store's resource managers: replay of its WAL records.
 *
 * Replay begins at the first MARK, since the files are durable up to it, and
 * writes by position, since they may be newer.  The store has the format of
 * the last MARK replayed.
 *
 * Damage closes the store, not the server.  What a newer version wrote stops
 * recovery instead, before anything is changed, so that it can go on from
 * there after an upgrade.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xlogreader.h"
#include "access/xlogrecovery.h"
#include "catalog/pg_control.h"
#include "utils/memutils.h"

#include "fault.h"
#include "log/rmgr.h"
#include "log/undecided.h"
#include "log/write/apply.h"
#include "log/write/identity.h"
#include "log/write/indexer.h"
#include "log/write/mark.h"
#include "log/write/state.h"
#include "log/write/sweep.h"
#include "log/write/upkeep.h"
#include "log/write/wal.h"
#include "shared/removal_set.h"
#include "shared/shared.h"
#include "shared/store_clock.h"
#include "store/checkpoint.h"
#include "store/commitlog.h"
#include "store/deferred_wal.h"
#include "store/packed_append.h"

typedef struct Replay
{
	MemoryContext context; /* reset for each record */
	bool has_begun;
	bool defers;		 /* the store is refused, so records go to a file */
	bool has_state;		 /* from a MARK */
	bool index_stalled;	 /* until the next MARK */
	bool reindexed;		 /* this recovery has made the index afresh */
	XLogRecPtr unsynced; /* the last record not in the checkpoint file */
} Replay;

static Replay replay;
static void (*server_redo)(XLogReaderState *record);

/* Close the store as damaged, and let recovery go on without it. */
static void
give_up(const char *problem)
{
	mq_damage_set(&mq_shared->damage, MQ_COMMITLOG_DIR,
				  mq_get(&mq_shared->applied), problem);
	mq_damage_report(WARNING, &mq_shared->damage);
	mq_set_state(MQ_DAMAGED);
	mq_checkpoint_invalidate();
	replay.has_state = false;
	replay.unsynced = InvalidXLogRecPtr;
}

static void
stop_for_upgrade(const char *detail)
{
	ereport(
		FATAL,
		(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		 errmsg(
			 "cannot replay WAL that was written by a newer version of mqstore"),
		 errdetail("This is version %s, and %s.", MQ_VERSION, detail),
		 errhint("Upgrade mqstore on this server, and start it again.")));
}

static void
repair_index(void)
{
	mq_indexer_open(true);
	mq_shared->index_repaired = true;
}

static void
catch_up_index(void)
{
	(void) mq_indexer_catch_up(PG_UINT64_MAX);
}

/* The index may lag, so its troubles need not stop recovery. */
static void
update_index(bool repair)
{
	if (!replay.index_stalled)
		replay.index_stalled = (repair && !mq_try(repair_index)) ||
							   !mq_try(catch_up_index);
}

/* Replay a MARK: take its state, and make the files stand without the WAL. */
static void
redo_mark(const MqImage *stored, size_t size, XLogRecPtr lsn)
{
	const char *problem;
	const MqImage *image = mq_image_decode(stored, size, &problem);
	bool first = !replay.has_state;

	/* 1. Make sure that we can read it, and that it is of this store. */
	MQ_FAULT("redo_mark");
	if (problem == mq_newer_format)
		stop_for_upgrade(
			"a MARK has a format or a section that it does not know");
	if (!image)
	{
		give_up("a MARK record in the WAL cannot be used");
		return;
	}
	if (!mq_identity_admit_mark(image, first))
	{
		replay.has_state = false;
		replay.unsynced = InvalidXLogRecPtr;
		return;
	}

	/*
	 * 2. If replay begins here, the files will not agree with the checkpoint
	 * file from now on.  Say so before anything is written.
	 */
	mq_file_become_writer();
	replay.index_stalled = false;
	if (first || image->log_end != mq_get(&mq_shared->applied))
	{
		first = true;
		XLogFlush(lsn);
		mq_announce_file_changes();
		mq_notice_file_changes();
		mq_publish(&mq_shared->trusted, image->log_end);
		mq_shared->needs_repair = true;
		mq_shared->index_repaired = false;
		mq_abort_file_create();
	}

	/* 3. Take its state.  Removals are in no image, but in the commitlog. */
	mq_state_restore(image);
	if (first)
		mq_removals_load(image->decided, image->log_end);

	/*
	 * 4. Bring the index up to it.  The image may say that the index files
	 * cannot be used.  That only concerns files that were copied, so it is
	 * obeyed once, before recovery is consistent.
	 */
	if (!reachedConsistency && !replay.reindexed &&
		mq_section_find(mq_image_sections(image), MQ_SECTION_REINDEX))
		mq_indexer_invalidate();
	replay.reindexed |= mq_shared->index_is_invalid;
	update_index(first || mq_shared->index_is_invalid);
	mq_set_state(MQ_RECOVERING);
	replay.has_state = true;

	/*
	 * 5. Sync.  If the checkpoint file cannot be written, sync_replayed()
	 * tries again before the WAL can go.
	 */
	replay.unsynced = mq_mark_complete(image, lsn, WARNING) ?
						  InvalidXLogRecPtr :
						  lsn;
}

/*
 * Whether these are whole records that go at the end of the commitlog.  Does
 * not return if one of them is of a later version.
 */
static bool
continues_log(const char *data, size_t length)
{
	uint64 position = mq_get(&mq_shared->applied);

	if (length == 0 || position + length > mq_commitlog_file_end(position))
		return false;
	for (size_t at = 0; at != length;)
	{
		const MqRecord *record = (const MqRecord *) (data + at);

		if (length - at < sizeof(MqRecord) ||
			length - at < MQ_ALIGN(record->size) ||
			record->position != position + at)
			return false;
		if (mq_record_is_unknown(record))
			stop_for_upgrade(
				"an APPEND has a record type or an operation that it does not know");
		if (mq_record_shape_problem(record))
			return false;
		at += MQ_ALIGN(record->size);
	}
	return true;
}

static void
redo_append(char *data, size_t length, XLogRecPtr lsn)
{
	if (!replay.has_state)
		return;
	MQ_FAULT("redo_append");
	if (!continues_log(data, length))
	{
		give_up("an APPEND record in the WAL does not continue it");
		return;
	}
	mq_foreach_record(record, data, length)
		mq_record_seal(record);
	mq_apply(data, length, lsn);
	ConditionVariableBroadcast(&mq_shared->progress);
	mq_clock_redo((const MqRecord *) data);
	update_index(false);
	mq_sweep_memory_if_grown();

	/*
	 * Until recovery is consistent, the files of topics that it has yet to
	 * create would pass for those of dropped ones.
	 */
	if (mq_drops_wanted && reachedConsistency)
		mq_sweep_drops(lsn);
	replay.unsynced = lsn;
}

/*
 * Replay a compressed APPEND.  If this server lacks the compression library,
 * recovery stops before anything is changed.
 */
static void
redo_packed(const MqPackedAppend *append, size_t size, XLogRecPtr lsn)
{
	char *data = NULL;

	if (!replay.has_state)
		return;
	if (mq_packed_append_is_sound(append, size))
		data = palloc(append->raw_size);
	if (data && append->packing >= MQ_PACKINGS)
		stop_for_upgrade(
			"an APPEND is compressed in a way that it does not know");
	if (data && mq_packed_append_unpack(append, data))
		redo_append(data, append->raw_size, lsn);
	else
		give_up("an APPEND record in the WAL cannot be unpacked");
}

static void
redo_upkeep(uint8 info, const char *data, size_t length, XLogRecPtr lsn)
{
	if (!replay.has_state)
		return;
	if (mq_upkeep_redo(info, data, length, lsn))
		replay.unsynced = lsn;
	else
		give_up("a record in the WAL does not fit the store");
}

static MemoryContext
enter_redo(void)
{
	if (!replay.context)
		replay.context = AllocSetContextCreate(TopMemoryContext,
											   "mqstore redo",
											   ALLOCSET_DEFAULT_SIZES);
	MemoryContextReset(replay.context);
	return MemoryContextSwitchTo(replay.context);
}

static void
redo_record(uint8 info, char *data, size_t length, XLogRecPtr lsn)
{
	MemoryContext caller = enter_redo();

	switch (info)
	{
		case MQ_WAL_APPEND:
			redo_append(data, length, lsn);
			break;
		case MQ_WAL_PACKED:
			redo_packed((const MqPackedAppend *) data, length, lsn);
			break;
		case MQ_WAL_MARK:
			redo_mark((const MqImage *) data, length, lsn);
			break;
		case MQ_WAL_FILE:
		case MQ_WAL_PUBLISH:
		case MQ_WAL_EXPIRE:
		case MQ_WAL_ERASE:
			redo_upkeep(info, data, length, lsn);
			break;
		default:
			stop_for_upgrade(
				"the WAL record is of a kind that it does not know");
	}
	MemoryContextSwitchTo(caller);
}

static void
redo(XLogReaderState *record)
{
	uint8 info = XLogRecGetInfo(record) & ~XLR_INFO_MASK;
	char *data = XLogRecGetData(record);
	size_t length = XLogRecGetDataLen(record);

	if (!replay.has_begun)
	{
		MemoryContext caller = enter_redo();
		bool is_after_crash;

		mq_state_load();
		MemoryContextSwitchTo(caller);

		/* Recovery cannot end before the MARK from which that file was made. */
		if (mq_store_is_newer())
			mq_report_newer_store(FATAL);

		/*
		 * Keep the records for a refused store only in crash recovery.  There
		 * the WAL is bounded, and the right store may just not be mounted.
		 */
		is_after_crash = !ArchiveRecoveryRequested &&
						 !mq_shared->lineage.is_backup;
		if (is_after_crash && mq_state() == MQ_ABSENT)
			mq_identity_miss_store();
		replay.defers = is_after_crash && mq_state() == MQ_REFUSED;

		/* An interrupted recovery may have deferred these very records. */
		if (!replay.defers)
			mq_deferred_wal_remove();
		replay.has_begun = true;
	}
	if (replay.defers)
		mq_deferred_wal_add(info, data, length, record->EndRecPtr);
	else
		redo_record(info, data, length, record->EndRecPtr);
}

/* Make the files and the checkpoint file stand without the WAL so far. */
static void
sync_replayed(void)
{
	MemoryContext caller;

	if (XLogRecPtrIsInvalid(replay.unsynced))
		return;
	caller = enter_redo();
	(void) mq_mark_complete(mq_state_capture(), replay.unsynced, ERROR);
	replay.unsynced = InvalidXLogRecPtr;
	MemoryContextSwitchTo(caller);
}

/* No transaction is running here.  Recovery can do without the result. */
static void
save_outcomes(void)
{
	MemoryContext caller;

	if (!replay.has_state)
		return;
	caller = enter_redo();
	(void) mq_try(mq_save_outcomes);
	MemoryContextSwitchTo(caller);
}

static void
end_redo(void)
{
	sync_replayed();

	/* Short of consistency, the server is about to refuse to start. */
	if (reachedConsistency || !ArchiveRecoveryRequested)
		save_outcomes();
	mq_deferred_wal_finish();
	mq_identity_end_recovery();
}

/*
 * For the worker, before it touches a store that has come back.  After true it
 * must exit, and leave the rest to a new process as recovery does.
 */
bool
mq_wal_replay_deferred(void)
{
	bool any = !mq_shared->lineage.is_broken &&
			   mq_deferred_wal_replay(redo_record);

	sync_replayed();
	mq_deferred_wal_remove();
	return any;
}

/*
 * Sync the store before a checkpoint record is replayed, since a restartpoint
 * at that record lets earlier WAL go.  A MARK does not always see to that: an
 * end-of-recovery checkpoint has none, nor has an online one while the worker
 * is away.
 */
static void
redo_with_checkpoints(XLogReaderState *record)
{
	uint8 info = XLogRecGetInfo(record) & ~XLR_INFO_MASK;

	if (info == XLOG_CHECKPOINT_SHUTDOWN || info == XLOG_CHECKPOINT_ONLINE)
		sync_replayed();
	server_redo(record);
	if (info == XLOG_CHECKPOINT_SHUTDOWN && reachedConsistency)
		save_outcomes();
}

static void
describe_packed(StringInfo out, const MqPackedAppend *append)
{
	appendStringInfo(out, "position %llu, %u bytes, packing %u",
					 (unsigned long long) append->position, append->raw_size,
					 append->packing);
}

static void
describe(StringInfo out, XLogReaderState *record)
{
	uint8 info = XLogRecGetInfo(record) & ~XLR_INFO_MASK;
	const char *data = XLogRecGetData(record);
	uint32 length = XLogRecGetDataLen(record);

	if (info == MQ_WAL_APPEND && length >= sizeof(MqRecord))
		appendStringInfo(out, "position %llu, %u bytes",
						 (unsigned long long) ((const MqRecord *) data)
							 ->position,
						 length);
	else if (info == MQ_WAL_PACKED && length >= sizeof(MqPackedAppend))
		describe_packed(out, (const MqPackedAppend *) data);
	else if (info == MQ_WAL_MARK && length >= sizeof(MqImage))
		appendStringInfo(out, "position %llu, %u topics",
						 (unsigned long long) ((const MqImage *) data)
							 ->log_end,
						 ((const MqImage *) data)->topics);
}

static const char *
identify(uint8 info)
{
	switch (info & ~XLR_INFO_MASK)
	{
		case MQ_WAL_APPEND:
			return "APPEND";
		case MQ_WAL_PACKED:
			return "PACKED";
		case MQ_WAL_MARK:
			return "MARK";
		case MQ_WAL_FILE:
			return "FILE";
		case MQ_WAL_PUBLISH:
			return "PUBLISH";
		case MQ_WAL_EXPIRE:
			return "EXPIRE";
		case MQ_WAL_ERASE:
			return "ERASE";
		default:
			return NULL;
	}
}

/* The names show in pg_walinspect, and follow the server's Heap and Heap2. */
void
mq_wal_register(void)
{
	static RmgrData manager = {.rm_name = "mqstore",
							   .rm_redo = redo,
							   .rm_desc = describe,
							   .rm_identify = identify,
							   .rm_cleanup = end_redo};
	static RmgrData manager2 = {.rm_name = "mqstore2",
								.rm_redo = redo,
								.rm_desc = describe,
								.rm_identify = identify};

	RegisterCustomRmgr(MQ_RMGR_ID, &manager);
	RegisterCustomRmgr(MQ_RMGR2_ID, &manager2);
}

/* The server has no hook for checkpoints. */
void
mq_wal_watch_checkpoints(void)
{
	server_redo = RmgrTable[RM_XLOG_ID].rm_redo;
	RmgrTable[RM_XLOG_ID].rm_redo = redo_with_checkpoints;
}
