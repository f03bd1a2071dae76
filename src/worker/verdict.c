/*
 * verdict.c
 *	  Writing down how transactions ended.
 *
 * A verdict covers the records up to the first of a running transaction.  It
 * repeats the operations that committed, and has a tombstone for each entry that
 * aborted or was removed.  After it, nobody needs pg_xact for those records.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xlog.h"

#include "fault.h"
#include "group/offset_bits.h"
#include "log/read/queue.h"
#include "log/ring.h"
#include "log/write/recent.h"
#include "shared/topic.h"
#include "store/commitlog.h"
#include "worker/append.h"
#include "worker/snapshot.h"
#include "worker/verdict.h"
#include "yield.h"

#define WORK_PER_SLICE 200000
#define WORK_PER_TOMBSTONE 4

typedef struct Verdict
{
	MqVerdictHead head;
	StringInfoData ops;
	int last_tombstone;
	int work; /* records and entries read */
} Verdict;

/* Compaction or expiry may have taken some, which must not count twice. */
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
		else
			mq_op_add(&verdict->ops, &copy, mq_op_name(op));
	}
	if (removes)
		add_removals(verdict, record);
}

/* A commit counts as blocking once it has stopped two verdicts in a row. */
static void
report_running(uint64 xid)
{
	static uint64 previous;

	SpinLockAcquire(&mq_shared->mutex);
	mq_shared->status.blocked_by_xid = xid == previous ? xid : 0;
	SpinLockRelease(&mq_shared->mutex);
	previous = xid;
}

/* Step over a stretch that needs nothing said of it, without reading it. */
static bool
skip_stretch(MqLogScan *scan, MqVisibility *visibility)
{
	MqRecentStretch stretch;

	if (!mq_recent_stretch_at(scan->position, &stretch) ||
		(stretch.xid != 0 &&
		 mq_xact_status(visibility, stretch.xid) != MQ_COMMITTED))
		return false;
	scan->position = Min(stretch.to, scan->end);
	return true;
}

/* Step over one record, or over damage.  False if its transaction is running. */
static bool
decide_record(Verdict *verdict, MqLogScan *scan, MqVisibility *visibility)
{
	(void) mq_log_scan_next(scan);
	if (scan->damaged)
		mq_damage_report(WARNING, &scan->damage);
	else if (!(scan->record->flags & MQ_SETTLED))
	{
		MqXactStatus status = mq_xact_status(visibility, scan->record->xid);

		if (status == MQ_RUNNING)
			return false;
		add_effects(verdict, scan->record, status);
	}
	return true;
}

/*
 * True if it stopped at the end or at a running transaction.  A yield may
 * renew the snapshot, which only lets more transactions end.
 */
static bool
collect(Verdict *verdict)
{
	MqVisibility visibility = mq_worker_visibility();
	MqLogScan scan;

	mq_log_scan_begin(&scan, verdict->head.from, mq_get(&mq_shared->applied));
	scan.trusted = mq_get(&mq_shared->trusted);
	for (int count = 0; scan.position < scan.end; count++)
	{
		if (!skip_stretch(&scan, &visibility) &&
			!decide_record(verdict, &scan, &visibility))
		{
			report_running(scan.record->xid);
			return true;
		}
		verdict->head.to = scan.position;
		if (++verdict->work > WORK_PER_SLICE ||
			verdict->ops.len >= MQ_BATCH_BYTES)
			return false;
		mq_yield_at_step(count);
	}
	report_running(0);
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
	StringInfoData records;
	bool finished;

	(void) asked;
	mq_ring_drain();
	verdict.head.from = verdict.head.to = mq_get(&mq_shared->decided);
	if (verdict.head.from == mq_get(&mq_shared->applied))
	{
		report_running(0);
		return true;
	}
	initStringInfo(&verdict.ops);
	finished = collect(&verdict);
	if (verdict.head.to == verdict.head.from)
		return true;
	Assert(verdict.head.from < verdict.head.to &&
		   verdict.head.to <= mq_get(&mq_shared->applied));

	initStringInfo(&records);
	mq_record_add(&records, &header, NULL, &verdict.head, sizeof(verdict.head),
				  verdict.ops.data, verdict.ops.len);
	MQ_FAULT("verdict_before");
	mq_worker_append(&records);
	MQ_FAULT("verdict_after");

	/* A standby learns positions from it, so have the WAL writer flush it. */
	if (verdict.ops.len > 0)
		XLogSetAsyncXactLSN(XactLastRecEnd);
	return finished;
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
