/*
 * verdicts.c
 *	  How far the verdicts have got, and which transactions they have left open.
 *
 * Before "decided" every record has its verdict.  A commit can stall, though,
 * for a lock or a standby, and must not hold up the others.  So a verdict may
 * name it as open and go on, up to "covered", and a later one closes it.  With
 * none open, the two positions are the same.
 *
 * Every transaction whose records count as decided has an id below "xid_bound",
 * which is raised before they do.
 */
#include "postgres.h"

#include "access/transam.h"
#include "storage/shmem.h"

#include "shared/log_extent.h"
#include "shared/verdicts.h"
#include "store/commitlog.h"

/* Changed by the writer, under the mutex.  Its "covered" is in MqShared. */
static MqCoverage *current;

Size
mq_verdicts_size(void)
{
	return CACHELINEALIGN(sizeof(MqCoverage));
}

/* Needs AddinShmemInitLock. */
void
mq_verdicts_start(void)
{
	bool found;

	current = ShmemInitStruct("mqstore verdicts", mq_verdicts_size(), &found);
	if (!found)
		current->count = 0;
}

void
mq_coverage_read(MqCoverage *copy)
{
	SpinLockAcquire(&mq_shared->mutex);
	copy->covered = mq_get(&mq_shared->covered);
	copy->count = current->count;
	memcpy(copy->open, current->open, copy->count * sizeof(MqOpenXact));
	SpinLockRelease(&mq_shared->mutex);
}

/* An xid of 0 stands for any. */
static bool
is_open(const MqCoverage *coverage, uint64 position, uint64 xid)
{
	for (int i = 0; i < coverage->count; i++)
	{
		const MqOpenXact *open = &coverage->open[i];

		if ((xid == 0 || open->xid == xid) && position >= open->from &&
			position < open->to)
			return true;
	}
	return false;
}

/* Whether a transaction's record had its verdict when the copy was made. */
bool
mq_coverage_has(const MqCoverage *coverage, uint64 position, uint64 xid)
{
	return position < coverage->covered && !is_open(coverage, position, xid);
}

/* The position that was "decided" when the copy was made. */
uint64
mq_coverage_decided(const MqCoverage *coverage)
{
	uint64 decided = coverage->covered;

	for (int i = 0; i < coverage->count; i++)
		decided = Min(decided, coverage->open[i].from);
	return decided;
}

/* Where the last undecided records before a decided one end, or 0. */
uint64
mq_open_end_before(const MqCoverage *coverage, uint64 position)
{
	uint64 end = 0;

	for (int i = 0; i < coverage->count; i++)
		if (coverage->open[i].to <= position)
			end = Max(end, coverage->open[i].to);
	return end;
}

/* Whether a record has its verdict now.  An xid of 0 stands for any. */
bool
mq_is_decided(uint64 position, uint64 xid)
{
	bool result;

	if (likely(position < mq_get(&mq_shared->decided)))
		return true;
	SpinLockAcquire(&mq_shared->mutex);
	result = position < mq_get(&mq_shared->covered) &&
			 !is_open(current, position, xid);
	SpinLockRelease(&mq_shared->mutex);
	return result;
}

bool
mq_awaits_verdict(const MqRecord *record)
{
	return !(record->flags & MQ_SETTLED) &&
		   !mq_is_decided(record->position, record->xid);
}

/*
 * mq_is_decided() for a caller that has only a queue entry, and so no xid.
 * The record is read only if it lies among those of an open transaction.
 */
bool
mq_record_is_decided(uint64 position)
{
	const MqRecord *record;
	MqDamage ignored;

	if (mq_is_decided(position, 0))
		return true;
	if (position >= mq_get(&mq_shared->covered))
		return false;
	if (!mq_log_has(position))
		return true;
	record = mq_commitlog_header(position, &ignored);
	return record && !mq_awaits_verdict(record);
}

static void
add_open_op(StringInfo ops, const MqOpenXact *open)
{
	mq_op_add(ops,
			  &(MqOp){.kind = MQ_OP_OPEN,
					  .queue = open->has_ops != 0,
					  .id = open->xid,
					  .offset = open->from,
					  .value = open->to},
			  "");
}

/*
 * What a verdict has to say if any transaction was open before it, or is after.
 * It names only those that have changed, so that many which stay open do not
 * swell every verdict.  They keep their order, and the newly open come last.
 */
void
mq_coverage_add_ops(StringInfo ops, uint64 from, const MqCoverage *coverage)
{
	const MqOpenXact *open = coverage->open;
	const MqOpenXact *end = open + coverage->count;

	mq_op_add(ops,
			  &(MqOp){.kind = MQ_OP_COVER,
					  .offset = from,
					  .value = coverage->covered},
			  "");
	for (int i = 0; i < current->count; i++)
	{
		const MqOpenXact *before = &current->open[i];

		if (open == end || open->xid != before->xid)
			add_open_op(ops, &(MqOpenXact){.xid = before->xid});
		else if (memcmp(open++, before, sizeof(MqOpenXact)) != 0)
			add_open_op(ops, open - 1);
	}
	for (; open < end; open++)
		add_open_op(ops, open);
}

/* Where the verdict before this one had stopped. */
uint64
mq_verdict_covers_from(const MqRecord *verdict)
{
	mq_foreach_op(op, verdict)
		if (op->kind == MQ_OP_COVER)
			return op->offset;
	return ((const MqVerdictHead *) mq_record_payload(verdict))->from;
}

/* And where this one has. */
uint64
mq_verdict_covers_to(const MqRecord *verdict)
{
	mq_foreach_op(op, verdict)
		if (op->kind == MQ_OP_COVER)
			return op->value;
	return ((const MqVerdictHead *) mq_record_payload(verdict))->to;
}

/*
 * A reader takes "covered" and then the lowest open xid, without the mutex.  So
 * they are set in the other order, lest a newly open one pass for decided.
 */
static void
publish(uint64 decided, const MqCoverage *coverage)
{
	uint64 lowest = PG_UINT64_MAX;

	for (int i = 0; i < coverage->count; i++)
		lowest = Min(lowest, coverage->open[i].xid);
	SpinLockAcquire(&mq_shared->mutex);
	current->count = coverage->count;
	memcpy(current->open, coverage->open,
		   coverage->count * sizeof(MqOpenXact));
	mq_publish(&mq_shared->lowest_open_xid, lowest);
	mq_publish(&mq_shared->covered, coverage->covered);
	mq_publish(&mq_shared->decided, decided);
	SpinLockRelease(&mq_shared->mutex);
	pg_atomic_fetch_add_u64(&mq_shared->verdict_count, 1);
}

/* One that has no records left is closed. */
static void
apply_open(MqCoverage *coverage, MqOpenXact open)
{
	int at = 0;

	while (at < coverage->count && coverage->open[at].xid != open.xid)
		at++;
	if (open.from < open.to && at < MQ_MAX_OPEN_XACTS)
	{
		coverage->open[at] = open;
		coverage->count = Max(coverage->count, at + 1);
	}
	else if (at < coverage->count)
		memmove(&coverage->open[at], &coverage->open[at + 1],
				(--coverage->count - at) * sizeof(MqOpenXact));
}

static void
apply_verdict(const MqRecord *record)
{
	const MqVerdictHead *head = mq_record_payload(record);
	uint64 decided = Max(head->to, mq_get(&mq_shared->decided));
	MqCoverage coverage;

	mq_coverage_read(&coverage);
	coverage.covered = Max(decided, coverage.covered);
	mq_foreach_op(op, record)
	{
		if (op->kind == MQ_OP_COVER)
			coverage.covered = Max(coverage.covered, (uint64) op->value);
		else if (op->kind == MQ_OP_OPEN)
			apply_open(&coverage,
					   (MqOpenXact){op->id, op->offset, op->value, op->queue});
	}

	/* "covered" may have passed settled records while the verdict was made. */
	publish(Max(decided, mq_coverage_decided(&coverage)), &coverage);
}

/* For a settled record, once it has had its effect.  Cannot fail. */
void
mq_verdicts_apply(const MqRecord *record)
{
	if (record->type == MQ_RECORD_VERDICT)
	{
		mq_publish(&mq_shared->xid_bound,
				   U64FromFullTransactionId(ReadNextFullTransactionId()));
		apply_verdict(record);
	}
	else if (record->xid >= mq_get(&mq_shared->xid_bound))
		mq_publish(&mq_shared->xid_bound, record->xid + 1);

	/* It needs no verdict of its own. */
	if (mq_get(&mq_shared->covered) != record->position)
		return;
	mq_publish(&mq_shared->covered, mq_commitlog_after(record));
	if (current->count == 0)
		mq_publish(&mq_shared->decided, mq_commitlog_after(record));
	pg_atomic_fetch_add_u64(&mq_shared->verdict_count, 1);
}

void
mq_verdicts_capture(StringInfo buffer)
{
	uint64 covered = mq_get(&mq_shared->covered);
	int start;

	if (current->count == 0)
		return;
	start = mq_section_begin(buffer, MQ_SECTION_OPEN);
	appendBinaryStringInfo(buffer, (const char *) &covered, sizeof(covered));
	appendBinaryStringInfo(buffer, (const char *) current->open,
						   current->count * sizeof(MqOpenXact));
	mq_section_end(buffer, start);
}

void
mq_verdicts_restore(const MqImage *image)
{
	const uint64 *stored = mq_section_find(mq_image_sections(image),
										   MQ_SECTION_OPEN);
	MqCoverage coverage = {.covered = stored ? *stored : image->decided};

	mq_publish(&mq_shared->xid_bound, PG_UINT64_MAX);
	coverage.covered = Min(Max(coverage.covered, image->decided),
						   image->log_end);
	coverage.count = Min(mq_section_size(stored) / sizeof(MqOpenXact),
						 MQ_MAX_OPEN_XACTS);
	if (stored)
		memcpy(coverage.open, stored + 1, coverage.count * sizeof(MqOpenXact));
	publish(image->decided, &coverage);
}
