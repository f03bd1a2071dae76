/*
 * retention.c
 *	  Everything that lets messages and files go, in turn.
 *
 * Messages go first, from sight only: by their topic's lifetime, and by
 * compaction.  Space follows, as commitlog files are cleaned and segments are
 * tidied.  Erasure takes whatever bytes are left.
 *
 * By itself the worker runs these tasks side by side, each once a second, so
 * that a long one holds up no other.  For mq_expire() it begins each afresh,
 * and runs them one after the other; only lifetimes, which have a deadline,
 * then go on beside the later ones.
 */
#include "postgres.h"

#include "clock.h"
#include "fault.h"
#include "log/write/apply.h"
#include "worker/gate.h"
#include "worker/relist.h"
#include "worker/retention/clean.h"
#include "worker/retention/compact.h"
#include "worker/retention/erase.h"
#include "worker/retention/lifetime.h"
#include "worker/retention/policy.h"
#include "worker/retention/retention.h"
#include "worker/retention/tidy.h"
#include "worker/retention/write_segment.h"
#include "worker/space.h"
#include "worker/verdict.h"
#include "worker/write_back.h"
#include "yield.h"

#define INTERVAL_MS 1000

/* A task that has failed may have filled the disk, and the WAL, in vain. */
#define MAX_RETRY_MS 30000

/* The topics after one that keeps failing must still expire within 10 s. */
#define MAX_LIFETIMES_RETRY_MS 2000

/* For mq_verify(), which no sweep waits for, to leave a replaced segment. */
#define GRACE_MS 100

/* How long mq_expire() waits for commits that hold up the verdicts. */
#define VERDICT_WAIT_MS 2000

/* With more bytes than these appended in a millisecond, senders come first. */
#define BUSY_BYTES 4096
#define BUSY_SAMPLE_MS 100

/* The tasks then get one part in so many of the time, but for a long mark. */
#define BUSY_SHARE 10
#define MAX_REST_MS 300

typedef struct Task
{
	MqTaskResult (*run)(bool asked);
	void (*reset)(void); /* or NULL */
	int max_retry_ms;
} Task;

static const Task tasks[] = {
	{mq_apply_lifetimes, mq_lifetimes_reset, MAX_LIFETIMES_RETRY_MS},
	{mq_restore_lost_lists, NULL, MAX_RETRY_MS},
	{mq_compact, mq_compact_reset, MAX_RETRY_MS},
	{mq_clean, mq_clean_reset, MAX_RETRY_MS},
	{mq_erase_garbage, mq_erase_reset, MAX_RETRY_MS},
	{mq_tidy, mq_tidy_reset, MAX_RETRY_MS},
};

typedef struct TaskState
{
	MqInstant ran_at;
	int wait_ms;
	bool has_failed;   /* since it was last done */
	int retry_ms;	   /* 0 once a whole run has passed without an ERROR */
	uint64 free_bytes; /* when it was last called */
} TaskState;

typedef struct Retention
{
	bool has_begun;
	TaskState states[lengthof(tasks)];

	/* For mq_expire(). */
	bool is_asked;
	MqInstant asked_at;
	uint64 awaited; /* the tasks begin once verdicts cover this; then 0 */
	size_t next_task;

	MqInstant sampled_at;
	uint64 sampled_position;
	bool is_busy;
	MqInstant worked_until;
	int64 rest_us; /* earned by that work, should senders be busy */
} Retention;

static Retention retention;

/* What an earlier worker was writing will never be finished. */
static void
begin_once(void)
{
	if (!retention.has_begun)
		mq_segment_job_cancel();
	retention.has_begun = true;
}

static bool
senders_are_busy(MqInstant now)
{
	uint64 applied = mq_get(&mq_shared->applied);
	int64 elapsed_ms = (now - retention.sampled_at) / 1000;

	if (elapsed_ms >= BUSY_SAMPLE_MS)
	{
		retention.is_busy = applied - retention.sampled_position >
							(uint64) elapsed_ms * BUSY_BYTES;
		retention.sampled_at = now;
		retention.sampled_position = applied;
	}
	return retention.is_busy || MQ_FAULT_SKIPS("no_time");
}

static bool
is_due(const TaskState *state, MqInstant now)
{
	return now >= state->ran_at + MQ_MS(state->wait_ms) ||
		   (state->retry_ms > 0 &&
			mq_get(&mq_shared->free_bytes) / 2 > state->free_bytes);
}

/* The state is first set for an ERROR, which would not come back here. */
static MqTaskResult
run_task(const Task *task, TaskState *state, MqInstant now)
{
	int retry_ms = state->retry_ms;
	bool had_failed = state->has_failed;
	MqTaskResult result;

	state->ran_at = now;
	state->free_bytes = mq_get(&mq_shared->free_bytes);
	state->wait_ms = state->retry_ms = Min(Max(2 * retry_ms, INTERVAL_MS),
										   task->max_retry_ms);
	state->has_failed = true;
	result = task->run(false);
	state->wait_ms = result == MQ_TASK_DONE ? INTERVAL_MS : 0;
	state->retry_ms = result == MQ_TASK_DONE && !had_failed ? 0 : retry_ms;
	state->has_failed = had_failed && result != MQ_TASK_DONE;
	return result;
}

static bool
senders_come_first(MqInstant now)
{
	return senders_are_busy(now) && !mq_space_is_short() &&
		   !mq_clean_is_behind() && !mq_erase_is_behind();
}

/* A slice of each of some tasks that is due; true if any has more to do. */
static bool
run_tasks(size_t first, size_t end, MqInstant now)
{
	bool has_more = false;

	for (size_t i = first; i < end; i++)
	{
		if (!is_due(&retention.states[i], now))
			continue;
		has_more |= run_task(&tasks[i], &retention.states[i], now) ==
					MQ_TASK_MORE;
		mq_yield();
	}
	return has_more;
}

static bool
is_resting(MqInstant now)
{
	return now < retention.worked_until + retention.rest_us ||
		   MQ_FAULT_SKIPS("no_time");
}

/*
 * While senders come first it says that it has finished, and so is called once
 * in each of its intervals.  Only the first task, which has a deadline, runs
 * every time: the others rest in proportion to their last slice.
 */
bool
mq_retain(bool asked)
{
	MqInstant now = mq_instant();
	size_t count = !retention.is_asked ? lengthof(tasks) :
										 Min(retention.next_task, 1);
	bool gives_way = senders_come_first(now);
	bool has_more;

	(void) asked;
	begin_once();

	/* Under mq_expire() too, or a purge would need room for a second archive. */
	if (mq_segment_job_has_left_files(now - MQ_MS(GRACE_MS)))
		mq_mark_wanted = true;
	if (mq_shared->wants_expiry && !retention.states[0].has_failed)
		retention.states[0].wait_ms = 0;
	mq_shared->wants_expiry = false;
	has_more = run_tasks(0, Min(count, 1), now);
	if (gives_way && is_resting(now) && !mq_clean_is_writing_back())
		return true;

	now = mq_instant();
	has_more |= run_tasks(1, count, now);
	retention.worked_until = mq_instant();
	retention.rest_us = Min((retention.worked_until - now) * (BUSY_SHARE - 1),
							MQ_MS(MAX_REST_MS));
	return !has_more || gives_way;
}

/*
 * So that mq_expire() covers all that had ended when it was called.  False
 * while a commit that began earlier keeps that from its verdict.
 */
static bool
catch_up_on_outcomes(void)
{
	while (mq_get(&mq_shared->covered) < retention.awaited && !mq_decide(true))
		mq_yield();
	if (mq_get(&mq_shared->covered) < retention.awaited &&
		mq_ms_since(retention.asked_at) < VERDICT_WAIT_MS)
		return false;
	(void) mq_settle_new_topics(true);
	pg_atomic_write_u64(&mq_shared->expire_covered,
						mq_get(&mq_shared->covered));
	retention.awaited = 0;
	return true;
}

static void
begin_asked_run(void)
{
	begin_once();
	retention.asked_at = mq_instant();
	retention.awaited = mq_get(&mq_shared->applied);
	for (size_t i = 0; i < lengthof(tasks); i++)
		if (tasks[i].reset)
			tasks[i].reset();
	retention.next_task = 0;
}

/* For mq_expire(). */
bool
mq_expire_now(bool asked)
{
	bool resumed = retention.is_asked;

	(void) asked;
	retention.is_asked = false;
	if (!resumed)
		begin_asked_run();
	if (retention.awaited != 0 && !catch_up_on_outcomes())
	{
		retention.is_asked = true;
		return false;
	}
	while (retention.next_task < lengthof(tasks) &&
		   tasks[retention.next_task].run(true) == MQ_TASK_DONE)
	{
		retention.next_task++;
		mq_yield();
	}
	retention.is_asked = retention.next_task < lengthof(tasks) ||
						 MQ_FAULT_SKIPS("expire_end") ||
						 !mq_write_back_for_mark();
	if (retention.is_asked)
		return false;
	(void) mq_delete_dropped(true);
	mq_gate_mark();
	(void) mq_segment_job_has_left_files(MQ_NEVER);
	return true;
}
