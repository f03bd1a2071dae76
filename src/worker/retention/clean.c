/*
 * clean.c
 *	  Letting the oldest commitlog files go.
 *
 * 1. Choose a new start: past the files that are older than mqstore.retention,
 *	  and past those in which most of the messages have gone.  If the newest is
 *	  such a file and cannot wait to be filled, close it early.
 * 2. Move each topic's remaining messages there to its archive (write_segment.c).
 * 3. Copy forward the delayed and pending messages there (relocate.c).
 * 4. Let the files go, but for those that open transactions still need
 *	  (kept.c), and make a mark, which deletes them.
 *
 * While any are kept, steps 3 and 4 are repeated for them now and then.
 *
 * A crash before the mark leaves the old start, with segments that have taken
 * over their offsets, and copies that have retired their originals.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "clock.h"
#include "fault.h"
#include "log/read/queue.h"
#include "log/write/apply.h"
#include "log/write/sweep.h"
#include "settings.h"
#include "shared/usage.h"
#include "worker/gate.h"
#include "worker/rebuild.h"
#include "worker/relist.h"
#include "worker/retention/clean.h"
#include "worker/retention/holders.h"
#include "worker/retention/kept.h"
#include "worker/retention/lifetime.h"
#include "worker/retention/policy.h"
#include "worker/retention/relocate.h"
#include "worker/retention/write_segment.h"
#include "worker/space.h"
#include "worker/verdict.h"
#include "worker/write_back.h"
#include "yield.h"

/* One mark is made for about so much of the commitlog. */
#define STEP_BYTES ((uint64) 1024 * 1024 * 1024)

/* With more steps than these to go, senders are not spared. */
#define BACKLOG_STEPS 4

/* For mq_verify(), which no sweep waits for, to finish with an entry. */
#define GRACE_MS 100

/* Looking at the files that were kept gets one part in so many of the time. */
#define KEPT_SHARE 20

typedef enum Phase
{
	CHOOSE,
	ARCHIVE,
	RELOCATE,
	MARK
} Phase;

typedef struct Cleaning
{
	bool is_running;
	uint64 limit; /* "covered" when the run began, before its copies */
	uint64 goal;
	bool has_closed; /* the newest file */
	bool has_seen_kept;
	Phase phase;
	uint64 new_start;
	uint32 topic; /* those up to it have been archived */
	MqInstant relocating_since;
	MqRelocation relocation;
} Cleaning;

static Cleaning cleaning;

/* When to see again whether the files that were kept can go. */
static MqInstant next_look_at_kept;

/* What relocating has written, less what others had written by a position. */
static struct
{
	uint64 bytes;
	uint64 as_of;
} debt;

/* As of when a damaged entry last called for a rebuild. */
static struct
{
	uint64 cleaned;
	uint64 successes;
} rebuild = {.cleaned = PG_UINT64_MAX};

void
mq_clean_reset(void)
{
	if (mq_segment_job_is_for(&cleaning))
		mq_segment_job_cancel();
	cleaning = (Cleaning){0};
}

bool
mq_clean_is_behind(void)
{
	return cleaning.goal >
		   mq_get(&mq_shared->cleaned) + BACKLOG_STEPS * STEP_BYTES;
}

/*
 * Whether it is forcing the commitlog out for its mark.  It must not rest then:
 * senders would only add to what it has to write.
 */
bool
mq_clean_is_writing_back(void)
{
	return cleaning.is_running && cleaning.phase == MARK;
}

static bool
has_begun_to_age(uint64 file_start)
{
	return mq_log_time_at(file_start) <
		   GetCurrentTimestamp() - mq_retention_s * USECS_PER_SEC;
}

/*
 * Whether the newest file should go before it is full, if it has enough to gain.
 * Both conditions keep that from happening over and over.
 */
static bool
newest_cannot_wait(void)
{
	uint64 applied = mq_get(&mq_shared->applied);
	uint64 start = applied - applied % mq_geometry->log_file_size;

	if (mq_space_is_short() && mq_usage_at(start)->dead >= MQ_MEGABYTE)
		return true;
	return mq_usage_at(start)->dead > 0 && has_begun_to_age(start);
}

/*
 * The end of the files that have the most to gain from going early.  Unless in
 * a hurry, the one that mqstore.retention is working through has nothing: what
 * is left of it will soon need no moving.
 */
static uint64
end_of_dead_files(uint64 from, uint64 limit, bool hurries)
{
	uint64 file_size = mq_geometry->log_file_size;
	int weight = mq_space_is_short() ? 7 : 1;
	uint64 best = from;
	int64 best_gain = 0;
	int64 gain = 0;

	for (uint64 at = from; at + file_size <= limit; at += file_size)
	{
		if ((hurries || at != from ||
			 at + file_size >= mq_get(&mq_shared->applied) ||
			 !has_begun_to_age(at)) &&
			!mq_is_kept_for_verdict(at))
			gain += (int64) mq_usage_at(at)->dead * weight;
		gain -= mq_usage_at(at)->live;
		if (gain <= best_gain)
			continue;
		best = at + file_size;
		best_gain = gain;
	}
	return best;
}

/* There is nothing to gain from files that stay, unless later ones go. */
static uint64
short_of_kept_files(uint64 goal)
{
	uint64 file_size = mq_geometry->log_file_size;

	while (goal > mq_get(&mq_shared->cleaned) &&
		   mq_is_kept_for_verdict(goal - file_size))
		goal -= file_size;
	return goal;
}

/* Take files while there is surely room for what is wanted of them. */
static uint64
end_of_step(uint64 goal)
{
	uint64 file_size = mq_geometry->log_file_size;
	uint64 cleaned = mq_get(&mq_shared->cleaned);
	uint64 end = cleaned + file_size;
	uint64 wanted = mq_usage_at(cleaned)->live;

	for (; end < Min(goal, cleaned + STEP_BYTES); end += file_size)
	{
		wanted += mq_usage_at(end)->live;
		if (wanted > mq_get(&mq_shared->free_bytes) / 2)
			break;
	}
	return end;
}

/* Whether relocating has written more than everything else has since. */
static bool
is_ahead_of_callers(void)
{
	uint64 applied = mq_get(&mq_shared->applied);

	debt.bytes -= Min(debt.bytes, applied - Min(debt.as_of, applied));
	debt.as_of = Max(debt.as_of, applied);
	return debt.bytes > mq_geometry->log_file_size;
}

static MqTaskResult
begin_relocating(void)
{
	cleaning.phase = RELOCATE;
	cleaning.relocation = mq_relocation_of_logged(cleaning.new_start);
	cleaning.relocating_since = mq_instant();
	return MQ_TASK_MORE;
}

static MqTaskResult
look_at_kept_files(bool asked)
{
	cleaning.new_start = mq_get(&mq_shared->cleaned);
	if (cleaning.new_start == mq_get(&mq_shared->log_start) ||
		cleaning.has_seen_kept || (!asked && mq_instant() < next_look_at_kept))
		return MQ_TASK_DONE;
	return begin_relocating();
}

static MqTaskResult
choose(bool asked)
{
	uint64 limit = cleaning.limit;
	uint64 cleaned = mq_get(&mq_shared->cleaned);
	uint64 applied = mq_get(&mq_shared->applied);
	uint64 newest = applied - applied % mq_geometry->log_file_size;
	uint64 goal = Min(Max(mq_aged_position(), cleaned),
					  limit - limit % mq_geometry->log_file_size);

	mq_keep_spare_file(0);
	if (mq_dump_needs_log())
		return MQ_TASK_DONE;

	/*
	 * Age alone is no reason while relocating has written more than callers
	 * have, or a quiet store would relocate the same messages again and again.
	 */
	if (!asked && is_ahead_of_callers())
		goal = cleaned;
	if (limit >= newest && !cleaning.has_closed && newest_cannot_wait())
		limit = newest + mq_geometry->log_file_size;
	goal = end_of_dead_files(goal, limit,
							 asked || cleaning.has_closed ||
								 mq_space_is_short());
	cleaning.goal = short_of_kept_files(cleaned < newest ? Min(goal, newest) :
														   goal);
	if (cleaning.goal <= cleaned)
		return look_at_kept_files(asked);

	/* It comes last, so that a short file never has to wait for older ones. */
	if (cleaned == newest)
	{
		mq_close_newest_file();
		cleaning.has_closed = true;
		(void) mq_decide(true);
		cleaning.limit = mq_get(&mq_shared->covered);
		return MQ_TASK_MORE;
	}

	/*
	 * A file that expiry is halfway through will soon need nothing moved.  It
	 * still counts as backlog, so that senders cannot keep expiry from it.
	 */
	goal = mq_space_is_short() ? cleaning.goal :
								 Min(cleaning.goal, mq_expiring_position());
	if (goal <= cleaned)
		return MQ_TASK_WAITING;
	cleaning.new_start = end_of_step(goal);
	cleaning.topic = 0;
	cleaning.phase = ARCHIVE;
	return MQ_TASK_MORE;
}

/* For a damaged entry, which only the files that are about to go can mend. */
static MqTaskResult
ask_for_rebuild(void)
{
	rebuild.cleaned = mq_get(&mq_shared->cleaned);
	rebuild.successes = mq_rebuild_successes();
	pg_atomic_fetch_add_u64(&mq_shared->requests[MQ_REQUEST_REBUILD].asked, 1);
	return MQ_TASK_WAITING;
}

/*
 * Whether a rebuild has succeeded since this step asked for one.  If so, an
 * entry that is still damaged is past mending.
 */
static bool
has_been_rebuilt(void)
{
	if (rebuild.cleaned != mq_get(&mq_shared->cleaned))
		return false;
	if (rebuild.successes != mq_rebuild_successes())
		return true;

	/* The next run, after the pause that follows an ERROR, asks again. */
	rebuild.cleaned = PG_UINT64_MAX;
	ereport(
		ERROR,
		(errcode(ERRCODE_DATA_CORRUPTED),
		 errmsg("could not mend a damaged consumequeue entry"),
		 errdetail(
			 "The rebuild failed, and commitlog files are kept until one succeeds."),
		 errhint("The server log has the rebuild's error.")));
}

/*
 * An ERROR in one topic ends the run for all, and has to: the files that would
 * go have the only copy of its messages.
 */
static MqTaskResult
archive_some(bool asked)
{
	MqTopic *topic = mq_topic_after(cleaning.topic);
	MqSegmentResult result;

	if (!topic && !mq_segment_job_is_for(&cleaning))
		return begin_relocating();

	/* Under mq_expire(), nobody would finish one that a failed rebuild left. */
	if (asked && !mq_segment_job_is_free() &&
		!mq_segment_job_is_for(&cleaning))
		mq_segment_job_cancel();
	if (mq_segment_job_is_free())
	{
		cleaning.topic = topic->id - 1;
		mq_restore_lost_list(topic);
		mq_write_segment_from_log(&cleaning, topic, cleaning.new_start,
								  has_been_rebuilt());
	}
	if (!mq_segment_job_is_for(&cleaning))
		return MQ_TASK_WAITING;
	result = mq_segment_job_step();
	if (result == MQ_SEGMENT_JOB_DONE)
		cleaning.topic++;
	else if (result == MQ_SEGMENT_JOB_GIVEN_UP &&
			 mq_topic_by_id(cleaning.topic + 1))
		return ask_for_rebuild();
	return MQ_TASK_MORE;
}

static MqTaskResult
relocate_some(void)
{
	MqRelocated relocated = mq_relocate_some(&cleaning.relocation);

	debt.bytes += cleaning.relocation.bytes;
	debt.as_of += cleaning.relocation.bytes;
	cleaning.relocation.bytes = 0;
	next_look_at_kept = mq_instant() +
						KEPT_SHARE *
							MQ_MS(mq_ms_since(cleaning.relocating_since));
	if (relocated == MQ_RELOCATED_ALL)
		cleaning.phase = MARK;
	return relocated == MQ_RELOCATION_BLOCKED ? MQ_TASK_DONE : MQ_TASK_MORE;
}

static MqTaskResult
move_start(bool asked)
{
	uint64 bytes;

	if (!asked && (mq_ms_since(cleaning.relocating_since) < GRACE_MS ||
				   !(mq_gate_has_rested() || mq_space_is_short() ||
					 mq_clean_is_behind())))
		return MQ_TASK_WAITING;
	if (!mq_write_back_for_mark())
		return MQ_TASK_MORE;

	bytes = mq_disk_bytes();
	cleaning.phase = CHOOSE;
	cleaning.has_seen_kept = true;
	if (!mq_let_others_go(cleaning.new_start))
		return MQ_TASK_DONE;
	mq_measure_old_files();
	bytes -= Min(bytes, mq_disk_bytes());
	mq_mark_wanted = true;
	MQ_FAULT("expire_before_mark");
	mq_gate_mark();
	mq_keep_spare_file(bytes);
	return MQ_TASK_MORE;
}

static bool
rebuild_is_pending(void)
{
	MqRequestQueue *queue = &mq_shared->requests[MQ_REQUEST_REBUILD];

	return mq_rebuild_is_running() ||
		   mq_get(&queue->asked) > mq_get(&queue->served);
}

static MqTaskResult
run_phase(bool asked)
{
	switch (cleaning.phase)
	{
		case CHOOSE:
			return choose(asked);
		case ARCHIVE:
			return archive_some(asked);
		case RELOCATE:
			return relocate_some();
		default:
			return move_start(asked);
	}
}

MqTaskResult
mq_clean(bool asked)
{
	MqTaskResult result;

	/* A rebuild is reading the files. */
	if (rebuild_is_pending())
		return MQ_TASK_WAITING;
	if (!cleaning.is_running)
	{
		mq_clean_reset();
		cleaning.limit = mq_get(&mq_shared->covered);
	}
	cleaning.is_running = false;
	do
		result = run_phase(asked);
	while (result == MQ_TASK_MORE && cleaning.phase == ARCHIVE &&
		   !mq_yield_is_due());
	cleaning.is_running = result != MQ_TASK_DONE;
	return result;
}
