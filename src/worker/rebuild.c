/*
 * rebuild.c
 *	  Restoring consumequeue and index files from the commitlog.
 *
 * One scan learns which entries are tombstones; a second writes each entry that
 * differs from what it should be.  No wrong value is ever written, so readers,
 * crashes and backups may all happen in the middle.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/pg_list.h"
#include "utils/memutils.h"

#include "fault.h"
#include "log/read/queue.h"
#include "log/read/tombstones.h"
#include "log/ring.h"
#include "log/write/indexer.h"
#include "shared/count_cache.h"
#include "shared/key_floors.h"
#include "shared/verdicts.h"
#include "store/commitlog.h"
#include "worker/gate.h"
#include "worker/prepared.h"
#include "worker/rebuild.h"
#include "worker/relist.h"
#include "worker/retention/tidy.h"
#include "worker/retention/write_segment.h"
#include "worker/timers.h"
#include "worker/write_back.h"
#include "yield.h"

/* A slice does at least so much, and looks at the clock no sooner. */
#define STEP_BYTES ((uint64) 64 * 1024)

typedef struct Rebuild
{
	MqLogScan learning;
	MqLogScan writing;
	MqTombstones *tombstones;

	/* Stretches whose verdict was in a damaged record. */
	List *undecided;
	MqVerdictHead *open_stretch;
	uint64 decided;
} Rebuild;

static MemoryContext context;
static Rebuild *rebuild;
static bool indexing;
static uint64 successes;

bool
mq_rebuild_is_running(void)
{
	return rebuild != NULL || indexing;
}

/* How often this worker has gone through the queues without an ERROR. */
uint64
mq_rebuild_successes(void)
{
	return successes;
}

static void
begin(void)
{
	uint64 log_start = mq_get(&mq_shared->log_start);
	uint64 applied = mq_get(&mq_shared->applied);

	if (!context)
		context = AllocSetContextCreate(TopMemoryContext, "mqstore rebuild",
										ALLOCSET_DEFAULT_SIZES);
	rebuild = MemoryContextAllocZero(context, sizeof(Rebuild));
	rebuild->tombstones = mq_tombstones_create(context);
	rebuild->decided = log_start;
	mq_log_scan_begin(&rebuild->learning, log_start, applied);
	mq_log_scan_begin(&rebuild->writing, log_start, applied);

	mq_publish(&mq_shared->rebuild.total, 2 * (applied - log_start));
	pg_atomic_write_u32(&mq_shared->rebuild.pid, MyProcPid);
}

static void
end(void)
{
	if (context)
		MemoryContextReset(context);
	rebuild = NULL;
	pg_atomic_write_u32(&mq_shared->rebuild.pid, 0);
	mq_announce_file_changes();
	mq_count_cache_clear();
	mq_key_floors_clear();
}

static void
learn_damage(void)
{
	MemoryContext caller;

	mq_damage_report(WARNING, &rebuild->learning.damage);
	if (rebuild->open_stretch)
		return;
	caller = MemoryContextSwitchTo(context);
	rebuild->open_stretch = palloc(sizeof(MqVerdictHead));
	*rebuild->open_stretch = (MqVerdictHead){rebuild->decided, PG_UINT64_MAX};
	rebuild->undecided = lappend(rebuild->undecided, rebuild->open_stretch);
	MemoryContextSwitchTo(caller);
}

static void
learn(const MqRecord *record)
{
	mq_tombstones_learn(rebuild->tombstones, record);
	if (record->type == MQ_RECORD_VERDICT)
	{
		const MqVerdictHead *verdict = mq_record_payload(record);

		if (rebuild->open_stretch)
			rebuild->open_stretch->to = mq_verdict_covers_from(record);
		rebuild->open_stretch = NULL;
		rebuild->decided = verdict->to;
	}
}

static bool
has_lost_verdict(const MqRecord *record)
{
	ListCell *cell;

	if ((record->flags & MQ_SETTLED) ||
		record->position >= mq_get(&mq_shared->covered))
		return false;
	foreach(cell, rebuild->undecided)
	{
		const MqVerdictHead *stretch = lfirst(cell);

		if (record->position >= stretch->from &&
			record->position < stretch->to)
			return true;
	}
	return false;
}

static void
write_entry(const MqFileQueue *files, int64 offset, const MqEntry *entry)
{
	LWLockAcquire(&mq_shared->tombstone_lock, LW_EXCLUSIVE);
	mq_entry_write(files, offset, entry);
	LWLockRelease(&mq_shared->tombstone_lock);
}

/* A damaged record only fills a gap, so that readers name the right file. */
static void
restore_entry(const MqRecord *record, bool damaged)
{
	MqTopic *topic = mq_topic_by_id(record->topic);
	MqEntry right = mq_entry_of(record);
	MqEntry present;
	MqFileQueue files;
	MqDamage ignored;
	bool sound;

	if (!topic || record->queue >= topic->head.queues ||
		record->offset < mq_queue_logged(topic, record->queue) ||
		record->offset >= mq_queue_next(topic, record->queue) ||
		(!damaged && has_lost_verdict(record)))
		return;
	files = mq_queue_files(topic, record->queue);
	sound = mq_entry_read(&files, record->offset, &present, &ignored);
	if (mq_tombstones_contain(rebuild->tombstones, record->topic,
							  record->queue, record->offset))
		right = (MqEntry){.position = record->position};
	if (sound && (damaged || memcmp(&present, &right, sizeof(MqEntry)) == 0 ||
				  (present.size == 0 && present.position == right.position)))
		return;
	write_entry(&files, record->offset, &right);
}

/*
 * Write the tombstones whose entries' own records have gone into a gap, where
 * restore_entry() never meets them.  Only internal queues have any.  Yields.
 */
static void
restore_old_tombstones(MqTopic *topic, int queue)
{
	MqFileQueue files = mq_queue_files(topic, queue);
	MqEntry tombstone = {0};

	/* One whose position is lost gets that of the entry before it. */
	for (int64 offset = mq_queue_min(topic, queue);
		 offset < mq_queue_next(topic, queue) &&
		 tombstone.position < mq_get(&mq_shared->cleaned);
		 offset++)
	{
		MqEntry present;
		MqDamage ignored;
		bool sound = mq_entry_read(&files, offset, &present, &ignored);

		if (sound)
			tombstone.position = present.position;
		if ((!sound || present.size > 0) &&
			mq_tombstones_contain(rebuild->tombstones, topic->id, queue,
								  offset))
			write_entry(&files, offset, &tombstone);
		mq_yield_at_step(offset);
	}
}

/* Tombstones are still being made, so this scan keeps up with the log. */
static void
learn_some(void)
{
	MqLogScan *scan = &rebuild->learning;
	uint64 applied = mq_get(&mq_shared->applied);
	uint64 stop = scan->position + Min(applied - scan->end, MQ_RING_BYTES) +
				  STEP_BYTES;

	scan->end = scan->trusted = applied;
	while ((scan->position < stop || !mq_yield_is_due()) &&
		   mq_log_scan_next(scan))
	{
		if (scan->damaged)
			learn_damage();
		else
			learn(scan->record);
	}
}

/* Does not yield: it must know every tombstone that has been made. */
static void
write_some(void)
{
	MqLogScan *scan = &rebuild->writing;

	Assert(rebuild->learning.position >= mq_get(&mq_shared->applied));
	mq_begin_slice();
	while (!mq_yield_is_due() && mq_log_scan_next(scan))
		if (scan->record && mq_record_is_queued(scan->record))
			restore_entry(scan->record, scan->damaged);
}

static bool
run_slice(void)
{
	MqLogScan *learning = &rebuild->learning;
	MqLogScan *writing = &rebuild->writing;
	uint64 log_start = mq_get(&mq_shared->log_start);

	learn_some();
	if (learning->position >= learning->end)
		write_some();
	mq_publish(&mq_shared->rebuild.done,
			   Min(learning->position, writing->end) + writing->position -
				   2 * log_start);
	MQ_FAULT("rebuild_slice");
	if (writing->position < writing->end)
		return false;
	if (log_start < mq_get(&mq_shared->cleaned))
		mq_foreach_topic(topic)
			for (int q = MQ_FIRST_QUEUE; q < 0; q++)
				restore_old_tombstones(topic, q);
	return true;
}

/* One slice; true if that was all.  After an ERROR it begins again. */
bool
mq_rebuild_queues(void)
{
	volatile bool finished = false;

	PG_TRY();
	{
		if (!rebuild)
		{
			MQ_FAULT("rebuild_begin");

			/* What we have mapped may have been deleted or replaced. */
			mq_file_forget_each(NULL);
			begin();
		}
		finished = run_slice();
	}
	PG_CATCH();
	{
		end();
		PG_RE_THROW();
	}
	PG_END_TRY();
	if (finished)
	{
		successes++;
		end();
	}
	return finished;
}

/* Entries that the worker could not read before may be sound now. */
static void
look_at_waiting_messages_again(void)
{
	bool any_lost = false;

	mq_foreach_topic(topic)
	{
		LWLockAcquire(&topic->lock, LW_EXCLUSIVE);
		any_lost |= topic->loss.damage.problem != NULL;
		if (strstr(topic->loss.damage.path, "/pend/"))
			topic->loss.damage.problem =
				"the entry was rebuilt, but is loaded only when the server starts";
		else if (strstr(topic->loss.damage.path, MQ_QUEUE_DIR))
			topic->loss = (MqLoss){0};
		LWLockRelease(&topic->lock);
	}

	/* No timer fires until all have been loaded again. */
	if (!any_lost)
		return;
	mq_timers_reset();
	mq_prepared_reset();
}

/* One slice; true if that was all. */
static bool
repair_segments(void)
{
	if (mq_tidy_is_repairing())
		(void) mq_tidy(true);
	return !mq_tidy_is_repairing();
}

/* A job: the queues, the lists, the index, the segments' keys, and a mark. */
bool
mq_rebuild_store(bool asked)
{
	uint64 log_start = mq_get(&mq_shared->log_start);

	(void) asked;
	if (!indexing)
	{
		if (!mq_write_back_for_mark() || !mq_rebuild_queues())
			return false;
		look_at_waiting_messages_again();
		mq_restore_lists();

		/* Tell the backups that are under way, before any file goes. */
		mq_indexer_invalidate();
		mq_gate_mark();
		mq_indexer_reset();

		/* Cleaning waits for us, and would never finish its own. */
		mq_segment_job_cancel();
		mq_tidy_begin_repair();
	}

	indexing = false;
	pg_atomic_write_u32(&mq_shared->rebuild.pid, 0);
	if (mq_indexer_catch_up(STEP_BYTES) && repair_segments() &&
		mq_write_back_for_mark())
	{
		mq_gate_mark();
		return true;
	}
	indexing = true;
	mq_publish(&mq_shared->rebuild.total,
			   3 * (mq_get(&mq_shared->applied) - log_start));
	mq_publish(&mq_shared->rebuild.done, mq_get(&mq_shared->rebuild.total) -
											 (mq_get(&mq_shared->applied) -
											  mq_get(&mq_shared->indexed)));
	pg_atomic_write_u32(&mq_shared->rebuild.pid, MyProcPid);
	return false;
}
