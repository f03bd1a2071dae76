/*
 * kept.c
 *	  The old commitlog files that have to stay while later ones go.
 *
 * Some records cannot be moved, because a transaction that has not ended refers
 * to them where they are: its own, which its verdict will read, the sends of a
 * prepared one, and the delayed and pending messages that it is changing.  Their
 * files stay, and cleaning goes on past them.  What those files have for the
 * numbered queues is archived like all else, with or without a verdict, and
 * erasure still visits them.  Each step of cleaning decides afresh which stay.
 *
 * An internal queue cannot be trimmed past an entry that stays.  The tombstones
 * behind it outlast the records that made them, so they are logged again, for a
 * rebuild and for mq_verify().
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "log/read/queue.h"
#include "log/ring.h"
#include "offset_set.h"
#include "pending/list.h"
#include "shared/log_extent.h"
#include "shared/usage.h"
#include "shared/verdicts.h"
#include "store/commitlog.h"
#include "worker/append.h"
#include "worker/retention/expiry.h"
#include "worker/retention/keeper.h"
#include "worker/retention/kept.h"
#include "yield.h"

/* What this step has found. */
static struct
{
	MqOffsetSet files; /* by their numbers */
	MqKeeper prepared; /* a topic with prepared sends in them */
} kept;

static uint64
file_of(uint64 position)
{
	return position / mq_geometry->log_file_size;
}

/* Whether a transaction that the verdicts have left open may have records there. */
bool
mq_is_kept_for_verdict(uint64 file_start)
{
	MqCoverage coverage;

	if (mq_commitlog_file_end(file_start) <= mq_get(&mq_shared->decided))
		return false;
	mq_coverage_read(&coverage);
	for (int i = 0; i < coverage.count; i++)
		if (coverage.open[i].from < mq_commitlog_file_end(file_start) &&
			coverage.open[i].to > file_start)
			return true;
	return false;
}

void
mq_kept_begin(void)
{
	if (kept.files.ranges)
		pfree(kept.files.ranges);
	memset(&kept, 0, sizeof(kept));
}

void
mq_keep_file_of(uint64 position)
{
	mq_offset_set_add(&kept.files, TopMemoryContext, file_of(position),
					  file_of(position) + 1);
}

/* Whether a transaction in a stretch of the log retires a pending record. */
static bool
is_retired_in(uint64 from, uint64 to, uint32 topic, int64 offset)
{
	MqLogScan scan;

	mq_log_scan_begin(&scan, from, to);
	scan.trusted = mq_get(&mq_shared->trusted);
	for (int step = 0; mq_log_scan_next(&scan); step++)
	{
		if (!scan.damaged && scan.record->type == MQ_RECORD_CONTROL)
			mq_foreach_op(op, scan.record)
				if (op->kind == MQ_OP_TOMBSTONE && op->topic == topic &&
					op->queue == MQ_PENDING_QUEUE && op->offset <= offset &&
					offset < op->offset + (int64) op->value)
					return true;
		mq_yield_at_step(step);
	}
	return false;
}

/* A standby goes by a pending record until the verdict that retires it. */
static bool
awaits_retirement(uint32 topic, int64 offset)
{
	MqCoverage coverage;

	mq_ring_drain();
	mq_coverage_read(&coverage);
	for (int i = 0; i < coverage.count; i++)
		if (coverage.open[i].has_ops &&
			is_retired_in(coverage.open[i].from, coverage.open[i].to, topic,
						  offset))
			return true;
	return is_retired_in(coverage.covered, mq_get(&mq_shared->applied), topic,
						 offset);
}

/* Whether a record is, or is about to be, what a pending message hangs on. */
static bool
is_in_force(MqTopic *topic, const MqRecord *record)
{
	MqPendingInfo info = {0};
	uint64 id = mq_record_delivery(record, &info.delivery);
	MqSubscriber *group = mq_group_from(&topic->subscribers, id);

	if (!group || group->durable.group != id)
		return false;
	if (mq_pending_refresh(group, &info) &&
		(info.place.size == 0 || info.place.offset <= record->offset))
		return true;
	return group->exists && awaits_retirement(topic->id, record->offset);
}

/*
 * Whether an internal queue's entry keeps its file.  A damaged record does not:
 * it is never retired, and would keep the file for ever.
 */
static bool
is_needed(MqTopic *topic, int queue, int64 offset, const MqEntry *entry)
{
	const MqRecord *record;
	MqDamage ignored;

	if (mq_queue_record(topic, queue, offset, entry, &record, &ignored) !=
		MQ_FOUND)
		return false;
	return queue != MQ_PENDING_QUEUE || mq_awaits_verdict(record) ||
		   is_in_force(topic, record);
}

static void
log_ops(StringInfo ops)
{
	mq_worker_append_ops(ops);
	resetStringInfo(ops);
}

/* Add a run of tombstones, if it has any, and begin the next.  May append. */
static void
end_run(StringInfo ops, MqOp *run)
{
	if (run->value > 0)
		mq_op_add(ops, run, "");
	run->value = 0;
	if (ops->len >= MQ_BATCH_BYTES)
		log_ops(ops);
}

/* False at a damaged entry that may be a prepared send. */
static bool
keep_in_queue(MqTopic *topic, int queue, uint64 position)
{
	bool logs = position > mq_get(&mq_shared->cleaned);
	MqOp run = {.kind = MQ_OP_OLD_TOMBSTONE,
				.topic = topic->id,
				.queue = queue};
	uint64 first = position; /* of the records that stay */
	StringInfoData ops = {0};

	for (int64 offset = mq_queue_min(topic, queue);
		 offset < mq_queue_next(topic, queue); offset++)
	{
		MqEntry entry;
		MqDamage ignored;
		MqFound found;

		mq_yield_at_step(offset);
		found = mq_queue_entry(topic, queue, offset, &entry, &ignored);
		if (found == MQ_FOUND_DAMAGE && queue == MQ_PREPARED_QUEUE)
			return false;
		if (found != MQ_FOUND_DAMAGE && entry.position >= position)
			break;
		if (first == position && found == MQ_FOUND &&
			is_needed(topic, queue, offset, &entry))
		{
			first = entry.position;
			initStringInfo(&ops);
		}
		if (first == position)
			continue;

		/* Behind the first, none is trimmed, so each needs its record. */
		if (found == MQ_FOUND)
			mq_keep_file_of(entry.position);
		if (found != MQ_FOUND_TOMBSTONE)
			end_run(&ops, &run);
		else if (logs && run.value++ == 0)
			run.offset = offset;
	}
	if (first < position)
	{
		end_run(&ops, &run);
		log_ops(&ops);
		if (queue == MQ_PREPARED_QUEUE)
			kept.prepared = mq_keeper_of(topic, "", 1);
	}
	mq_expire_entries(topic, queue, first);
	return true;
}

/*
 * For a topic whose records before a position have been relocated as far as they
 * can be: keep the files of the rest, and trim its internal queues.  False if
 * every file has to stay, until a damaged entry is rebuilt.  Yields.
 */
bool
mq_keep_unmoved(MqTopic *topic, uint64 position)
{
	for (int q = MQ_FIRST_QUEUE; q < 0; q++)
	{
		MqKeeper keeper;

		if (keep_in_queue(topic, q, position))
			continue;
		keeper = mq_keeper_of(topic, "",
							  position - mq_get(&mq_shared->log_start));
		mq_report_prepared(&keeper);
		return false;
	}
	return true;
}

static bool
has_to_stay(uint64 file_start)
{
	return mq_log_has(file_start) &&
		   (mq_offset_set_has(&kept.files, file_of(file_start)) ||
			mq_is_kept_for_verdict(file_start));
}

/*
 * End the step: let the files before a position go that nothing keeps, for the
 * next mark to delete.  False if that changes nothing, as when there would be
 * too many gaps.
 */
bool
mq_let_others_go(uint64 position)
{
	uint64 file_size = mq_geometry->log_file_size;
	uint64 version = mq_log_extent_version();
	uint64 start = mq_get(&mq_shared->log_start);
	bool advances = position > mq_get(&mq_shared->cleaned);
	uint64 bytes = 0;
	MqGaps gaps = {0};

	while (start < position && !has_to_stay(start))
		start = mq_skip_gap(start + file_size);
	for (uint64 at = start; at < position;)
	{
		MqGap gap = {at, at};

		while (gap.to < position && !has_to_stay(gap.to))
			gap.to = mq_skip_gap(gap.to + file_size);
		if (gap.to == at)
		{
			bytes += file_size;
			at += file_size;
			continue;
		}
		if (gaps.count == MQ_MAX_GAPS)
			return false;
		gaps.items[gaps.count++] = gap;
		at = gap.to;
	}
	kept.prepared.bytes = kept.prepared.bytes > 0 ? bytes : 0;
	mq_report_prepared(&kept.prepared);
	mq_usage_forget(position);

	/* The records that would have led erasure back to these may be gone. */
	if (advances && start < position)
		mq_note_garbage(start, position);
	mq_log_extent_set(start, position, &gaps);
	return advances || version != mq_log_extent_version();
}
