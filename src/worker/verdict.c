/*
 * verdict.c
 *	  Writing down how transactions ended.
 *
 * A verdict covers the records up to the first of a running transaction.  It
 * repeats the operations that committed, and has a tombstone for each entry that
 * aborted or was removed.  After it, nobody needs pg_xact for those records.
 *
 * A transaction that is still running a while after it appended is left open,
 * and the verdicts go on without it: see shared/verdicts.c.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xlog.h"
#include "storage/procarray.h"

#include "clock.h"
#include "fault.h"
#include "group/offset_bits.h"
#include "group/open_seek.h"
#include "log/read/queue.h"
#include "log/ring.h"
#include "log/write/recent.h"
#include "shared/topic.h"
#include "shared/verdicts.h"
#include "store/commitlog.h"
#include "worker/append.h"
#include "worker/snapshot.h"
#include "worker/verdict.h"
#include "yield.h"

#define WORK_PER_SLICE 200000
#define WORK_PER_TOMBSTONE 4

/* A commit that takes longer than about this has stalled. */
#define PATIENCE_MS 200

typedef struct Verdict
{
	MqCoverage coverage; /* as it will be afterwards */
	MqVisibility visibility;
	uint64
		stalled_before; /* running transactions' records before it are old */
	uint64 stopped_by;	/* the xid of the one at which it stopped, or 0 */
	StringInfoData ops;
	int last_tombstone;
	int work; /* records and entries read */
} Verdict;

/*
 * Add a tombstone for each message of a committed removal.  Skip those that
 * compaction or expiry has taken, or they would be uncounted twice.
 */
static void
add_removal(Verdict *verdict, MqTopic *topic, const MqOp *op)
{
	for (int64 offset = op->offset; offset < op->offset + MQ_WORD_OFFSETS;
		 offset++)
	{
		MqEntry entry;
		MqDamage ignored;
		MqFound found;

		if (!(op->id & mq_offset_bit(offset)))
			continue;
		found = mq_queue_entry(topic, op->queue, offset, &entry, &ignored);
		if (found == MQ_FOUND || found == MQ_FOUND_DAMAGE)
			mq_op_add_tombstone(&verdict->ops, &verdict->last_tombstone,
								topic->id, op->queue, offset,
								found == MQ_FOUND ? entry.size : 0);
		verdict->work += WORK_PER_TOMBSTONE;
	}
}

/*
 * What goes is counted by what stays, which has come since the TRUNCATE.  The
 * verdict ends with this record, so that no later one counts the same again.
 */
static void
add_truncation(Verdict *verdict, MqTopic *topic, MqOp op)
{
	const MqQueue *queue = mq_queue(topic, op.queue);
	MqAmount stays = {0};

	for (int64 offset = op.offset; offset < mq_queue_next(topic, op.queue);)
	{
		offset = mq_queue_measure(topic, op.queue, offset,
								  mq_queue_next(topic, op.queue), &stays);

		/* A yield makes tombstones in the internal queues only. */
		if (op.queue >= 0 && offset < mq_queue_next(topic, op.queue))
			mq_yield();
	}
	op.value = Max(queue->messages - stays.messages, 0);
	op.id = Max(queue->bytes - stays.bytes, 0);
	mq_op_add(&verdict->ops, &op, "");
	verdict->work = WORK_PER_SLICE;
}

/* Reading entries may take the record's window away, so it is copied. */
static void
add_removals(Verdict *verdict, const MqRecord *stored)
{
	MqRecord *record = memcpy(palloc(stored->size), stored, stored->size);

	mq_foreach_op(op, record)
	{
		MqTopic *topic = mq_topic_by_id(op->topic);

		if (!topic || op->queue >= topic->head.queues)
			continue;
		if (op->kind == MQ_OP_REMOVE)
			add_removal(verdict, topic, op);
		else if (op->kind == MQ_OP_TRUNCATE)
			add_truncation(verdict, topic, *op);
	}
	pfree(record);
}

/* A restore makes tombstones of some of its own messages before it commits. */
static void
add_abort(Verdict *verdict, MqRecord header)
{
	MqTopic *topic = mq_topic_by_id(header.topic);
	MqEntry entry;
	MqDamage ignored;

	if (topic && header.queue < topic->head.queues &&
		mq_queue_entry(topic, header.queue, header.offset, &entry, &ignored) ==
			MQ_FOUND_TOMBSTONE)
		return;
	mq_op_add_tombstone(&verdict->ops, &verdict->last_tombstone, header.topic,
						header.queue, header.offset, header.size);
}

static void
add_seek(Verdict *verdict, MqOp op, const char *name)
{
	MqTopic *topic = mq_topic_by_id(op.topic);

	if (topic && op.queue >= 0 && op.queue < topic->head.queues)
		mq_open_seek_amend(&topic->subscribers, &op, name,
						   mq_queue_min(topic, op.queue));
	mq_op_add(&verdict->ops, &op, name);
}

static void
add_effects(Verdict *verdict, const MqRecord *record, MqXactStatus status)
{
	bool removes = false;

	if (status == MQ_ABORTED && mq_record_is_queued(record))
		add_abort(verdict, *record);
	if (status != MQ_COMMITTED)
		return;
	mq_foreach_op(op, record)
	{
		MqOp copy = *op;

		copy.version = mq_op_version(record, op);
		if (op->kind == MQ_OP_REMOVE || op->kind == MQ_OP_TRUNCATE)
			removes = true;
		else if (op->kind == MQ_OP_BOOKMARK)
			add_seek(verdict, copy, mq_op_name(op));
		else
			mq_op_add(&verdict->ops, &copy, mq_op_name(op));
	}
	if (removes)
		add_removals(verdict, record);
}

/*
 * Tell mq_status which commit has stalled: the first open one, or else one at
 * which two verdicts in a row have stopped.
 */
static void
report_running(const Verdict *verdict)
{
	static uint64 previous;
	uint64 xid = verdict->stopped_by == previous ? previous : 0;

	previous = verdict->stopped_by;
	if (verdict->coverage.count > 0)
		xid = verdict->coverage.open[0].xid;
	SpinLockAcquire(&mq_shared->mutex);
	mq_shared->status.blocked_by_xid = xid;
	SpinLockRelease(&mq_shared->mutex);
}

/* The records before the result have waited for at least PATIENCE_MS. */
static uint64
position_of_patience(void)
{
	static MqInstant noted_at;
	static uint64 noted;
	static uint64 result;

	if (mq_ms_since(noted_at) >= PATIENCE_MS)
	{
		result = noted;
		noted = mq_get(&mq_shared->applied);
		noted_at = mq_instant();
	}
	return MQ_FAULT_SKIPS("patience") ? PG_UINT64_MAX : result;
}

static bool
is_full(Verdict *verdict)
{
	return ++verdict->work > WORK_PER_SLICE ||
		   verdict->ops.len >= MQ_BATCH_BYTES;
}

/* The next record if it needs a verdict, or else NULL. */
static const MqRecord *
next_unsettled(MqLogScan *scan)
{
	(void) mq_log_scan_next(scan);
	if (scan->damaged)
		mq_damage_report(WARNING, &scan->damage);
	return scan->damaged || (scan->record->flags & MQ_SETTLED) ? NULL :
																 scan->record;
}

/*
 * A snapshot whose list of subtransactions has overflowed shows one that was
 * rolled back as running until its parent ends.  A restore counts on such ids
 * being closed, since it then uses more: see dump/restore_xid.c.
 */
static MqXactStatus
xact_status(Verdict *verdict, uint64 xid)
{
	MqXactStatus status = mq_xact_status(&verdict->visibility, xid);
	bool committed;

	if (status == MQ_RUNNING && verdict->visibility.snapshot->suboverflowed &&
		!TransactionIdIsInProgress((TransactionId) xid) &&
		mq_find_outcome(xid, &committed) && !committed)
		return MQ_ABORTED;
	return status;
}

/*
 * Deal with the open transactions that have ended; false if some of their
 * records are left.  One may have waited for another, so all their records are
 * taken in the order of the log.
 */
static bool
close_ended(Verdict *verdict)
{
	MqCoverage *coverage = &verdict->coverage;
	MqXactStatus statuses[MQ_MAX_OPEN_XACTS];
	MqOpenXact *first;
	int kept = 0;

	for (int i = 0; i < coverage->count; i++)
	{
		MqOpenXact *open = &coverage->open[i];

		statuses[i] = xact_status(verdict, open->xid);
		if (statuses[i] == MQ_COMMITTED && !open->has_ops)
			open->from = open->to;
	}
	for (int step = 0;; step++)
	{
		const MqRecord *record;
		MqLogScan scan;

		first = NULL;
		for (int i = 0; i < coverage->count; i++)
		{
			MqOpenXact *open = &coverage->open[i];

			if (statuses[i] != MQ_RUNNING && open->from < open->to &&
				(!first || open->from < first->from))
				first = open;
		}
		if (!first || is_full(verdict))
			break;
		mq_log_scan_begin(&scan, first->from, first->to);
		scan.trusted = mq_get(&mq_shared->trusted);
		record = next_unsettled(&scan);
		if (record && record->xid == first->xid)
			add_effects(verdict, record, statuses[first - coverage->open]);
		first->from = mq_skip_gap(scan.position);
		mq_yield_at_step(step);
	}
	for (int i = 0; i < coverage->count; i++)
		if (coverage->open[i].from < coverage->open[i].to)
			coverage->open[kept++] = coverage->open[i];
	coverage->count = kept;
	return first == NULL;
}

static MqOpenXact *
find_open(MqCoverage *coverage, uint64 xid)
{
	for (int i = 0; i < coverage->count; i++)
		if (coverage->open[i].xid == xid)
			return &coverage->open[i];
	return NULL;
}

/*
 * Only close_ended() may close an open transaction, so that its records are
 * taken in order.  A yield may have renewed the snapshot since then.
 */
static MqXactStatus
status_of(Verdict *verdict, uint64 xid)
{
	return find_open(&verdict->coverage, xid) ? MQ_RUNNING :
												xact_status(verdict, xid);
}

/* Go past some records of a running transaction; false if it is too soon. */
static bool
leave_open(Verdict *verdict, MqOpenXact records)
{
	MqCoverage *coverage = &verdict->coverage;
	MqOpenXact *open = find_open(coverage, records.xid);

	if (open)
	{
		open->to = records.to;
		open->has_ops |= records.has_ops;
	}
	else if (records.from < verdict->stalled_before &&
			 coverage->count < MQ_MAX_OPEN_XACTS)
		coverage->open[coverage->count++] = records;
	else
		verdict->stopped_by = records.xid;
	return verdict->stopped_by == 0;
}

/* Step over a stretch of sends, one record, or damage.  False to stop before it. */
static bool
cover_next(Verdict *verdict, MqLogScan *scan)
{
	uint64 from = scan->position;
	MqXactStatus status = MQ_ABORTED;
	MqRecentStretch stretch;
	const MqRecord *record;

	/* Unless they aborted, nothing is said of sends, so they need no reading. */
	if (mq_recent_stretch_at(from, &stretch))
		status = stretch.xid == 0 ? MQ_COMMITTED :
									status_of(verdict, stretch.xid);
	if (status != MQ_ABORTED)
	{
		scan->position = Min(stretch.to, scan->end);
		return status == MQ_COMMITTED ||
			   leave_open(verdict, (MqOpenXact){stretch.xid, from,
												scan->position, false});
	}
	record = next_unsettled(scan);
	if (!record)
		return true;
	status = status_of(verdict, record->xid);
	if (status == MQ_RUNNING)
		return leave_open(verdict,
						  (MqOpenXact){record->xid, from, scan->position,
									   !mq_record_is_queued(record)});
	add_effects(verdict, record, status);
	return true;
}

/*
 * A job: append one verdict.  Yields.  It is one record, so after a crash its
 * stretch is either decided or gone through again.
 */
bool
mq_decide(bool asked)
{
	MqRecord header = {.type = MQ_RECORD_VERDICT, .flags = MQ_SETTLED};
	Verdict verdict = {.last_tombstone = -1};
	MqCoverage *coverage = &verdict.coverage;
	MqVerdictHead head = {0};
	StringInfoData records;
	MqLogScan scan;
	uint64 from;
	int was_open;
	bool has_room;

	/*
	 * 1. Fix the end, and then take the snapshot.  So if a transaction has waited
	 * for another before it appended, the snapshot sees the other as ended.
	 */
	if (!asked && MQ_FAULT_SKIPS("decide"))
		return true;
	mq_ring_drain();
	mq_coverage_read(coverage);
	from = coverage->covered;
	was_open = coverage->count;
	mq_log_scan_begin(&scan, from, mq_get(&mq_shared->applied));
	scan.trusted = mq_get(&mq_shared->trusted);
	verdict.stalled_before = position_of_patience();
	if (from == scan.end && was_open == 0)
	{
		report_running(&verdict);
		return true;
	}
	verdict.visibility = mq_worker_visibility();
	initStringInfo(&verdict.ops);

	/* 2. Close what has ended, before anything that may build on it. */
	has_room = close_ended(&verdict) && !is_full(&verdict);

	/* 3. Go on through the log. */
	for (int step = 0;
		 has_room && scan.position < scan.end && cover_next(&verdict, &scan);
		 step++)
	{
		coverage->covered = scan.position;
		has_room = !is_full(&verdict);
		mq_yield_at_step(step);
	}
	report_running(&verdict);
	if (has_room && coverage->covered == from && coverage->count == was_open)
		return true;

	/* 4. Append it.  Applying it is what moves the positions. */
	head = (MqVerdictHead){mq_get(&mq_shared->decided),
						   mq_coverage_decided(coverage)};
	if (was_open > 0 || coverage->count > 0)
		mq_coverage_add_ops(&verdict.ops, from, coverage);
	initStringInfo(&records);
	mq_record_add(&records, &header, NULL, &head, sizeof(head),
				  verdict.ops.data, verdict.ops.len);
	MQ_FAULT("verdict_before");
	mq_worker_append(&records);
	MQ_FAULT("verdict_after");

	/* A standby learns positions from it, so have the WAL writer flush it. */
	if (verdict.ops.len > 0)
		XLogSetAsyncXactLSN(XactLastRecEnd);
	return has_room;
}

static void
settle_topic(MqTopic *topic, MqVisibility *visibility, StringInfo ops)
{
	uint64 creator;
	bool committed;
	MqXactStatus status;

	if (topic->head.creator == InvalidTransactionId)
		return;
	creator = mq_widen_xid(topic->head.creator);
	if (!visibility->snapshot)
		*visibility = mq_worker_visibility();

	/* In doubt it stays: mq_expire() can ask the catalog. */
	status = mq_find_outcome(creator, &committed) ?
				 mq_xact_status(visibility, creator) :
				 MQ_COMMITTED;
	if (status == MQ_COMMITTED)
		topic->head.creator = InvalidTransactionId;
	else if (status == MQ_ABORTED && ops->len < MQ_BATCH_BYTES)
		mq_op_add(ops, &(MqOp){.kind = MQ_OP_DROP_TOPIC, .topic = topic->id},
				  "");
}

/* A topic enters the store before its CREATE commits: drop it if that fails. */
bool
mq_settle_new_topics(bool asked)
{
	static uint32 settled_id; /* no topic up to it has a creator */
	bool all_settled = true;
	MqVisibility visibility = {0};
	StringInfoData ops;

	(void) asked;
	initStringInfo(&ops);
	for (MqTopic *topic = mq_topic_after(settled_id); topic;
		 topic = mq_topic_after(topic->id))
	{
		settle_topic(topic, &visibility, &ops);
		all_settled &= topic->head.creator == InvalidTransactionId;
		if (all_settled)
			settled_id = topic->id;
	}
	mq_worker_append_ops(&ops);
	return true;
}
