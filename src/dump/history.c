/*
 * history.c
 *	  Reading in the commitlog what has happened to groups since a snapshot.
 *
 * 1. Find the first record that may be too new.  If no transaction since the
 *	  snapshot has touched any of the topics, that is the first undecided one.
 * 2. Replay the commitlog from there: redo what the snapshot sees, since the
 *	  present may lack it, and undo what has committed later.
 * 3. If undoing needs older records, look for them, the newest file first.
 *
 * keep.c keeps the files for this, but not on a standby or a full disk.  Where
 * those that it needs have gone, the dump fails.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/procarray.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "array.h"
#include "dump/history.h"
#include "fault.h"
#include "group/offset_bits.h"
#include "log/read/queue.h"
#include "log/request.h"
#include "log/xact_status.h"
#include "shared/log_extent.h"
#include "store/commitlog.h"
#include "store/files/readers.h"

typedef struct Known
{
	uint32 topic;
	MqPast *past;
} Known;

struct MqHistory
{
	List *pasts;
	HTAB *by_topic;
	MqVisibility visibility;
	uint64 xmin;
	uint64 start; /* of the replay */
	uint64 end;
	uint64
		whole_from; /* before it are only files kept for open transactions */
	uint64 gaps_version;  /* as of then */
	uint64 removals_from; /* all before it have been noted */
	MqOffsetSet undone;	  /* versions of operations before whole_from */
	bool has_gap;		  /* some of what was needed could not be read */
};

static MqPast *
past_of(const MqHistory *history, uint32 topic)
{
	const Known *known = hash_search(history->by_topic, &topic, HASH_FIND,
									 NULL);

	return known ? known->past : NULL;
}

/* Opens a bracket of reading, which the end of the scan closes. */
static MqLogScan
begin_scan(uint64 from, uint64 to)
{
	MqLogScan scan;

	mq_log_scan_begin(&scan, from, to);
	scan.trusted = mq_get(&mq_shared->trusted);
	mq_begin_reading();
	return scan;
}

/* For a position whose file has gone. */
static bool
is_in_old_gap(const MqHistory *history, uint64 position)
{
	return position >= mq_get(&mq_shared->log_start) &&
		   history->gaps_version == mq_gaps_version();
}

/* NULL at the end. */
static const MqRecord *
next_record(MqHistory *history, MqLogScan *scan)
{
	for (;;)
	{
		uint64 at = scan->position;
		bool is_found;

		mq_end_reading();
		CHECK_FOR_INTERRUPTS();
		if (at >= scan->end)
			return NULL;
		MQ_FAULT("history_record");
		mq_begin_reading();
		scan->position = mq_log_skip_gone(at);
		is_found = mq_log_scan_next(scan);
		if (is_found && scan->damaged)
		{
			history->has_gap = true;
			continue;
		}

		/* Ask afterwards what was skipped: a gap can open at any moment. */
		if (!is_found || scan->record->position != at)
			history->has_gap |= !is_in_old_gap(history, at);
		if (is_found)
			return scan->record;
	}
}

/* Of the file that ends at a position, or holds the byte before it. */
static uint64
file_start(uint64 end)
{
	return mq_commitlog_file_end(end - 1) - mq_geometry->log_file_size;
}

static bool
has_sender(const MqRecord *record)
{
	return !(record->flags & MQ_SETTLED) && record->xid != 0;
}

/* Whether its transaction had not ended when the snapshot was taken. */
static bool
is_too_new(const MqHistory *history, const MqRecord *record)
{
	return has_sender(record) && record->xid >= history->xmin &&
		   XidInMVCCSnapshot((TransactionId) record->xid,
							 history->visibility.snapshot);
}

/*
 * A position before which nothing is too new, or 0.  A verdict shows one if it
 * is older than the snapshot: that is, than a record which the snapshot sees.
 * Up to *covered, the same holds for all but the transactions that were open.
 */
static uint64
find_bound(MqHistory *history, uint64 *covered)
{
	bool was_seen_later = false;

	for (uint64 to = history->end; to > mq_log_whole_from();
		 to = file_start(to))
	{
		MqLogScan scan = begin_scan(file_start(to), to);
		const MqRecord *record;
		bool was_seen = false;
		uint64 decided = 0;
		uint64 covers_to = 0;
		uint64 bound = 0;

		while ((record = next_record(history, &scan)))
		{
			if (record->type == MQ_RECORD_VERDICT)
			{
				decided =
					((const MqVerdictHead *) mq_record_payload(record))->to;
				covers_to = mq_verdict_covers_to(record);
			}
			if (was_seen_later ||
				(has_sender(record) && !is_too_new(history, record)))
			{
				was_seen = true;
				bound = decided;
				*covered = covers_to;
			}
		}
		if (*covered != 0)
			return bound;
		was_seen_later |= was_seen;
	}
	return 0;
}

/* The first record that is too new, or "decided" if that comes first. */
static uint64
find_start(MqHistory *history, uint64 decided)
{
	uint64 covered = 0;
	uint64 bound;
	uint64 log_start;
	MqLogScan scan;
	const MqRecord *record;

	if (mq_snapshot_is_current(history->visibility.snapshot))
		return decided;
	bound = find_bound(history, &covered);
	log_start = mq_get(&mq_shared->log_start);
	scan = begin_scan(Max(bound, log_start), decided);

	/* A quiet store has no verdict to show that what has gone is old enough. */
	history->has_gap = (bound < log_start || covered < history->whole_from) &&
					   history->xmin < mq_get(&mq_shared->gone_xid_bound);
	while ((record = next_record(history, &scan)))
		if (is_too_new(history, record))
			scan.end = decided = record->position;
	return decided;
}

/* Whether a transaction that the snapshot may not see has changed a topic. */
static bool
may_have_changed(const MqHistory *history, const MqPast *past)
{
	return mq_get(&past->topic->last_changer) >= history->xmin;
}

/* Whether compaction has taken the end of a key since the reading began. */
static bool
has_lost_ending(const MqPast *past)
{
	return mq_get(&past->topic->last_ending) >= past->read_from;
}

/*
 * For a transaction that the snapshot sees as running.  If it has not committed
 * by now, the copy of the present has nothing of it either.
 */
static bool
has_committed_since(const MqRecord *record)
{
	bool committed;

	return !mq_find_outcome(record->xid, &committed) || committed;
}

static void
replay_ops(MqHistory *history, const MqRecord *record)
{
	MqXactStatus status = mq_xact_status(&history->visibility, record->xid);

	if (status == MQ_ABORTED ||
		(status == MQ_RUNNING && !has_committed_since(record)))
		return;
	mq_foreach_op(op, record)
	{
		MqPast *past = past_of(history, op->topic);
		uint64 version = mq_op_version(record, op);

		if (!past)
			continue;
		if (status == MQ_COMMITTED)
		{
			mq_past_redo(past, op, version);
			continue;
		}
		mq_past_undo(past, op, version);
		if (version < history->whole_from)
			mq_offset_set_add(&history->undone, CurrentMemoryContext, version,
							  version + 1);
	}
}

/*
 * Before a gap, what has undone a record may have gone.  The present has all that
 * was decided, though.  A pending record counts if the pending queue has it, or the
 * copy of the present did: it can have been retired since the replay's end.
 */
static bool
is_outdated(const MqHistory *history, const MqCoverage *coverage,
			const MqRecord *record)
{
	MqPast *past = past_of(history, record->topic);

	if (record->position >= history->whole_from ||
		is_too_new(history, record) ||
		(has_sender(record) &&
		 !mq_coverage_has(coverage, record->position, record->xid)))
		return false;
	return record->type != MQ_RECORD_PENDING || !past ||
		   !(mq_offset_set_has(&past->forgotten, record->offset) ||
			 mq_queue_has(past->topic, MQ_PENDING_QUEUE, record->offset));
}

static void
replay(MqHistory *history, const MqCoverage *coverage)
{
	MqLogScan scan = begin_scan(history->start, history->end);
	const MqRecord *record;
	MqPast *past;

	while ((record = next_record(history, &scan)))
	{
		if (is_outdated(history, coverage, record))
			continue;
		if (record->type == MQ_RECORD_CONTROL && has_sender(record))
			replay_ops(history, record);
		else if (record->type == MQ_RECORD_CONTROL)
		{
			mq_foreach_op(op, record)
				if ((past = past_of(history, op->topic)))
					mq_past_note_rejected(past, op);
		}
		else if (record->type == MQ_RECORD_PENDING &&
				 (past = past_of(history, record->topic)))
			mq_past_add_pending(past, record,
								!has_sender(record) ||
									mq_xact_status(&history->visibility,
												   record->xid) ==
										MQ_COMMITTED);
	}
}

/*
 * Operations are taken from the verdicts here, which have just those that
 * committed: pg_xact may have forgotten transactions as old as these.
 */
static void
offer_file(MqHistory *history, uint64 to)
{
	MqLogScan scan = begin_scan(file_start(to), to);
	const MqRecord *record;
	MqPast *past;

	while ((record = next_record(history, &scan)))
	{
		if (mq_record_is_queued(record) && record->queue < 0 &&
			(past = past_of(history, record->topic)))
			mq_past_offer_record(past, record);
		if (record->type != MQ_RECORD_VERDICT)
			continue;
		mq_foreach_op(op, record)
			if (op->version < Max(history->start, history->whole_from) &&
				!mq_offset_set_has(&history->undone, op->version) &&
				(past = past_of(history, op->topic)))
				mq_past_offer_op(past, op);
	}
}

static bool
wants_more(const MqHistory *history)
{
	ListCell *cell;

	foreach(cell, history->pasts)
		if (mq_past_wants_more(lfirst(cell)))
			return true;
	return false;
}

/* Returns where the last file that it has read begins. */
static uint64
offer_older(MqHistory *history)
{
	uint64 to = history->end;

	for (; to > mq_log_whole_from() && wants_more(history);
		 to = file_start(to))
		offer_file(history, to);
	return to;
}

static MqHistory *
begin_history(Snapshot snapshot, List *pasts)
{
	HASHCTL control = {.keysize = sizeof(uint32),
					   .entrysize = sizeof(Known),
					   .hcxt = CurrentMemoryContext};
	MqHistory *history = palloc(sizeof(MqHistory));
	ListCell *cell;

	*history = (MqHistory){.pasts = pasts,
						   .visibility.snapshot = snapshot,
						   .xmin = mq_widen_xid(snapshot->xmin)};
	history->by_topic = hash_create("mqstore history", 16, &control,
									HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	foreach(cell, pasts)
	{
		MqPast *past = lfirst(cell);

		((Known *) hash_search(history->by_topic, &past->topic->id, HASH_ENTER,
							   NULL))
			->past = past;
	}
	history->gaps_version = mq_gaps_version();
	history->whole_from = mq_log_whole_from();
	mq_wait_for_ring();
	history->end = mq_get(&mq_shared->applied);
	return history;
}

/* Each MqPast was begun after the verdicts had that coverage. */
MqHistory *
mq_go_back_to(Snapshot snapshot, List *pasts, const MqCoverage *coverage)
{
	uint64 decided = mq_coverage_decided(coverage);
	MqHistory *history = begin_history(snapshot, pasts);
	bool has_changed = false;
	bool lacks_redo;
	uint64 reached;
	ListCell *cell;

	foreach(cell, pasts)
		has_changed |= may_have_changed(history, lfirst(cell));
	history->start = has_changed ? find_start(history, decided) : decided;
	history->removals_from = history->start;
	foreach(cell, pasts)
	{
		MqPast *past = lfirst(cell);

		mq_past_replay_from(past, history->start);
		if (has_lost_ending(past))
			history->removals_from = Min(history->removals_from,
										 past->read_from);
	}
	replay(history, coverage);

	/* The replay takes a gap that has opened since the copy for an old one. */
	history->has_gap |= coverage->covered < history->whole_from;

	/*
	 * Even a topic that has not changed may have had something to redo.  If
	 * another has changed, the dump fails anyway, and should name that one.
	 */
	lacks_redo = history->has_gap && !has_changed;
	foreach(cell, pasts)
		mq_past_end_replay(lfirst(cell));
	reached = offer_older(history);
	foreach(cell, pasts)
	{
		MqPast *past = lfirst(cell);

		/* A lost pending record may be that of any group which has changed. */
		past->is_unknown = lacks_redo || past->missing > 0 ||
						   (history->has_gap &&
							may_have_changed(history, past));
		mq_past_end(past, reached == 0);
	}
	return history;
}

Snapshot
mq_history_snapshot(const MqHistory *history)
{
	return history->visibility.snapshot;
}

/* Call once a topic's messages are out, to learn who cannot have read any. */
void
mq_find_still(const MqHistory *history, MqPast *past)
{
	ListCell *cell;

	if (!history->visibility.snapshot->takenDuringRecovery)
		mq_past_find_still(past, history->xmin);
	else
		foreach(cell, past->all)
			((MqPastSubscriber *) lfirst(cell))->has_stood_still =
				!may_have_changed(history, past);
}

static bool
has_removal(const MqHistory *history, const MqRecord *record)
{
	mq_foreach_op(op, record)
		if ((op->kind == MQ_OP_REMOVE || op->kind == MQ_OP_TRUNCATE) &&
			past_of(history, op->topic))
			return true;
	return false;
}

/* What a truncation takes cannot be found again. */
static void
note_removal(MqPast *past, const MqOp *op)
{
	MqOffsetSet *set;

	past->lacks_records |= op->kind == MQ_OP_TRUNCATE;
	if (op->kind != MQ_OP_REMOVE || op->queue >= past->topic->head.queues ||
		(op->queue < 0 && op->queue != MQ_DELAYED_QUEUE))
		return;
	set = op->queue < 0 ? &past->cancelled : &past->deleted[op->queue];
	for (int64 at = op->offset; at < op->offset + MQ_WORD_OFFSETS; at++)
		if (op->id & mq_offset_bit(at))
			mq_offset_set_add(set, GetMemoryChunkContext(past), at, at + 1);
}

/* What a record of compaction's takes that the dump still needs. */
static void
note_compacted(MqPast *past, const MqOp *op, uint64 position)
{
	bool is_late_ending = op->kind == MQ_OP_ENDING &&
						  position >= past->read_from;

	if ((op->kind != MQ_OP_TOMBSTONE && !is_late_ending) || op->queue < 0 ||
		op->queue >= past->topic->head.queues)
		return;
	for (int64 at = op->offset; at < op->offset + op->value; at++)
		if (is_late_ending || mq_past_is_unread(past, op->queue, at, position))
			mq_offset_set_add(&past->deleted[op->queue],
							  GetMemoryChunkContext(past), at, at + 1);
}

/*
 * Note, for all topics, the removals that the snapshot does not see, and that
 * have committed since the last call.  One that has yet to end is looked at
 * again next time.
 */
static void
catch_up_on_removals(MqHistory *history)
{
	uint64 resume_at = mq_get(&mq_shared->applied);
	MqLogScan scan = begin_scan(history->removals_from, resume_at);
	const MqRecord *record;
	MqPast *past;

	while ((record = next_record(history, &scan)))
	{
		if (record->type == MQ_RECORD_CONTROL && !has_sender(record))
			mq_foreach_op(op, record)
				if ((past = past_of(history, op->topic)))
					note_compacted(past, op, record->position);
		if (record->type != MQ_RECORD_CONTROL ||
			!is_too_new(history, record) || !has_removal(history, record))
			continue;
		if (TransactionIdIsInProgress((TransactionId) record->xid))
			resume_at = Min(resume_at, record->position);
		else if (has_committed_since(record))
		{
			mq_foreach_op(op, record)
				if ((past = past_of(history, op->topic)))
					note_removal(past, op);
		}
	}
	history->removals_from = resume_at;
}

/*
 * Call after meeting a tombstone, to have it in past->deleted if it is too new.
 * False if the commitlog no longer tells.
 */
bool
mq_find_deleted(MqHistory *history, MqPast *past)
{
	mq_wait_while_half_applied();
	if (!may_have_changed(history, past) && !has_lost_ending(past))
		return true;
	catch_up_on_removals(history);
	return !history->has_gap;
}

/* Whether a message that the dump needs may have gone since the snapshot. */
bool
mq_may_have_deleted(const MqHistory *history, const MqPast *past)
{
	return mq_get(&past->topic->last_remover) >= history->xmin ||
		   has_lost_ending(past);
}

static int
compare_positions(const void *a, const void *b)
{
	return MQ_COMPARE(*(const uint64 *) a, *(const uint64 *) b);
}

static void
add_position(uint64 **positions, size_t *count, uint64 position)
{
	*positions = mq_grow_array(CurrentMemoryContext, *positions, *count,
							   sizeof(uint64));
	(*positions)[(*count)++] = position;
}

/*
 * Where the records are of the delayed messages that were taken back after the
 * snapshot.  Call this after reading the delayed queue, which lacked them.
 */
size_t
mq_find_cancelled(MqHistory *history, MqPast *past, uint64 **positions)
{
	MqOffsetSet sought = {0};
	int64 missing = 0;
	size_t count = 0;

	*positions = NULL;
	if (mq_queue_next(past->topic, MQ_DELAYED_QUEUE) == 0)
		return 0;
	mq_wait_for_ring();
	if (!may_have_changed(history, past))
		return 0;
	catch_up_on_removals(history);

	/* A tombstone keeps its record's position, until it is trimmed. */
	mq_offset_set_sort(&past->cancelled);
	for (size_t i = 0; i < past->cancelled.count; i++)
		for (int64 at = past->cancelled.ranges[i].from;
			 at < past->cancelled.ranges[i].to; at++)
		{
			MqDamage ignored;
			MqEntry entry;
			MqFound found = mq_queue_entry(past->topic, MQ_DELAYED_QUEUE, at,
										   &entry, &ignored);

			if (found == MQ_FOUND || found == MQ_FOUND_TOMBSTONE)
				add_position(positions, &count, entry.position);
			else
			{
				mq_offset_set_add(&sought, CurrentMemoryContext, at, at + 1);
				missing++;
			}
		}

	/* Look for the others in the commitlog, the newest file first. */
	for (uint64 to = mq_get(&mq_shared->applied);
		 missing > 0 && to > mq_get(&mq_shared->log_start);
		 to = file_start(to))
	{
		MqLogScan scan = begin_scan(file_start(to), to);
		const MqRecord *record;

		while ((record = next_record(history, &scan)))
			if (record->type == MQ_RECORD_MESSAGE &&
				record->topic == past->topic->id &&
				record->queue == MQ_DELAYED_QUEUE &&
				mq_offset_set_has(&sought, record->offset))
			{
				add_position(positions, &count, record->position);
				missing--;
			}
	}
	past->lacks_records |= missing > 0 || history->has_gap;
	if (count > 0)
		qsort(*positions, count, sizeof(uint64), compare_positions);
	return count;
}

/* From one of those positions; false if it has been erased, or its file has gone. */
bool
mq_read_cancelled(uint64 position, MqMessage *message)
{
	MqDamage ignored;
	const MqRecord *record = mq_commitlog_read(position, &ignored);

	if (!record || (record->flags & MQ_ERASED))
		return false;
	mq_record_message(record, message);
	message->decided = MQ_ALL_DECIDED; /* or nobody could have taken it back */
	return true;
}
