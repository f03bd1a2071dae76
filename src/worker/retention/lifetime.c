/*
 * lifetime.c
 *	  Applying each topic's retention, max_retention and max_bytes.
 *
 * All that it does is raise first offsets, which hides messages at once.  The
 * files follow: see clean.c and tidy.c.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "fault.h"
#include "log/read/reader.h"
#include "log/write/upkeep.h"
#include "settings.h"
#include "shared/removal_set.h"
#include "shared/time_runs.h"
#include "shared/unread.h"
#include "worker/append.h"
#include "worker/retention/expiry.h"
#include "worker/retention/grace.h"
#include "worker/retention/keeper.h"
#include "worker/retention/lifetime.h"
#include "worker/retention/policy.h"
#include "worker/retention/walk.h"
#include "yield.h"

#define STEPS_PER_LOOK 64

/*
 * A topic that needs more than these for one queue, or for its excess, goes on
 * after the other topics.  It then begins with its first queue again, so a
 * limit for all its queues together could keep it from ever reaching the last.
 */
#define MAX_SLICES_IN_A_ROW 4

/* A round can drain the ring several times. */
#define MAX_LEAST_BYTES ((uint64) 4 * MQ_RING_BYTES)

typedef struct Run
{
	bool is_running;
	bool is_in_topic; /* still so after an ERROR there */
	uint64 aged;	  /* the files before it are past mqstore.retention */
	bool trims;		  /* the internal queues too */
	uint32 topic;	  /* the one it is in, or else the least id that is left */
	int queue;
	int slices;			  /* that it has spent there */
	bool is_partial;	  /* it has left a topic unfinished */
	bool leaves_aged;	  /* one without settings */
	uint64 applied;		  /* when the last slice began */
	int64 least_bytes;	  /* of any excess, for this one to take */
	MqKeeper keeper_here; /* in that topic */
	uint64 most_kept_in_queue;
	MqKeeper largest_keeper;
} Run;

static Run run;

/* Of the last whole run. */
static uint64 aged;
static uint64 trimmed_at;

/* Of the last run that finished every topic without settings. */
static uint64 swept;

/* The files before it are past mqstore.retention, and expiry has been there. */
uint64
mq_aged_position(void)
{
	return aged;
}

/* Where the aged files begin that expiry is still at, or PG_UINT64_MAX. */
uint64
mq_expiring_position(void)
{
	uint64 position = Max(swept, mq_get(&mq_shared->cleaned));

	/* After an ERROR it rests, and nothing is about to expire. */
	if (run.is_in_topic)
		return PG_UINT64_MAX;
	return position < run.aged ? position : PG_UINT64_MAX;
}

void
mq_lifetimes_reset(void)
{
	run.is_running = false;
}

/* Whether the file that ends at a position was finished before a time. */
static bool
is_older(uint64 position, TimestampTz cutoff)
{
	return mq_log_time_at(position) <= cutoff;
}

/*
 * The end of the files that are older than mqstore.retention.  Where stamps
 * fall it is a guess, but it only decides when messages move to the archive.
 */
static uint64
end_of_aged_files(void)
{
	MqClock clock = mq_clock_read();
	TimestampTz cutoff = clock.now - mq_retention_s * USECS_PER_SEC;
	uint64 file_size = mq_geometry->log_file_size;
	uint64 high = mq_get(&mq_shared->covered) / file_size;
	uint64 low = Max(mq_get(&mq_shared->cleaned),
					 mq_clock_old_position(&clock, cutoff)) /
				 file_size;

	/* Nearly always, not even the first is. */
	if (low >= high || !is_older((low + 1) * file_size, cutoff))
		return Min(low, high) * file_size;
	while (low < high)
	{
		uint64 middle = (low + high + 1) / 2;

		if (is_older(middle * file_size, cutoff))
			low = middle;
		else
			high = middle - 1;
	}
	return low * file_size;
}

/* Estimate, for mq_status, what a group's unread messages keep in a queue. */
static void
note_keeper(MqTopic *topic, int queue, int64 end, const MqUnread *unread)
{
	int64 min = mq_queue_min(topic, queue);
	int64 next = mq_queue_next(topic, queue);
	uint64 bytes;

	if (unread->offset > min || min == next)
		return;
	bytes = (double) mq_queue(topic, queue)->bytes * Max(end - min, 0) /
			(next - min);
	run.keeper_here.bytes += bytes;
	if (bytes <= run.most_kept_in_queue)
		return;
	run.most_kept_in_queue = bytes;
	run.keeper_here = mq_keeper_of(topic, NameStr(unread->group),
								   run.keeper_here.bytes);
}

/* This and the next two return false if the slice is over before they are. */
static bool
expire_queues(MqTopic *topic, const MqPolicy *policy)
{
	MqUnread *unread = NULL;

	for (; run.queue < topic->head.queues; run.queue++, run.slices = 0)
	{
		int q = run.queue;
		int64 min = mq_queue_min(topic, q);
		int64 aged_end;

		if (min == mq_queue_next(topic, q))
			continue;
		aged_end = mq_offset_at_cutoff(topic, q, policy, policy->read_before);
		if (aged_end <= min)
			continue;
		if (unread && (mq_yield_is_due() || MQ_FAULT_SKIPS("no_time")))
			return false;
		if (!unread)
			unread = mq_topic_unread(topic);
		if (!mq_expire_to_offset(topic, q, Min(aged_end, unread[q].offset),
								 MQ_ONLY_READ) ||
			!mq_expire_to_offset(topic, q,
								 mq_offset_at_cutoff(topic, q, policy,
													 policy->unread_before),
								 MQ_UNREAD_TOO))
			return false;
		note_keeper(topic, q, aged_end, &unread[q]);
	}
	return true;
}

static MqWalk *
walk_what_was_read(MqTopic *topic)
{
	MqUnread *unread = mq_topic_unread(topic);
	int64 *from = palloc(topic->head.queues * sizeof(int64));
	int64 *to = palloc(topic->head.queues * sizeof(int64));

	for (int q = 0; q < topic->head.queues; q++)
	{
		from[q] = mq_queue_min(topic, q);
		to[q] = Min(unread[q].offset, mq_queue_next(topic, q));
	}
	return mq_walk_begin(topic, from, to, mq_get(&mq_shared->covered), true);
}

static bool
expire_excess(MqTopic *topic, int64 excess)
{
	MqAmount *amounts = palloc0(topic->head.queues * sizeof(MqAmount));
	MqWalk *walk = walk_what_was_read(topic);
	bool is_done = true;
	int64 found = 0;
	MqStep step;

	while (is_done && excess > 0 && mq_walk_step(walk, topic, &step))
	{
		if (step.found != MQ_FOUND)
			continue;
		amounts[step.queue].end = step.offset + 1;
		amounts[step.queue].messages++;
		amounts[step.queue].bytes += step.entry.size;
		excess -= step.entry.size;
		run.least_bytes -= step.entry.size;
		is_done = ++found % STEPS_PER_LOOK != 0 || run.least_bytes > 0 ||
				  !mq_yield_is_due();
	}
	for (int q = 0; q < topic->head.queues; q++)
	{
		mq_expire_amount(topic, q, &amounts[q], MQ_ONLY_READ);
		mq_yield();
	}
	return is_done;
}

static void
add_bytes(const MqRemoval *removal, void *sum)
{
	if (!removal->is_decided)
		*(int64 *) sum += removal->bytes;
}

/* What a transaction sends in place of these is counted before they go. */
static int64
bytes_being_deleted(MqTopic *topic)
{
	int64 bytes = 0;

	for (int q = 0; q < topic->head.queues; q++)
		mq_removals_visit(topic->id, q, mq_queue_min(topic, q),
						  mq_queue_next(topic, q), add_bytes, &bytes);
	return bytes;
}

static bool
restore_has_stalled(const MqTopic *topic)
{
	return mq_topic_is_restoring(topic) &&
		   GetCurrentTimestamp() - mq_topic_loaded_at(topic) >
			   mq_restore_timeout_s * USECS_PER_SEC;
}

static void
stop_waiting_for_restore(const MqTopic *topic)
{
	StringInfoData ops;

	ereport(
		WARNING,
		(errmsg("the restore of topic \"%s\" in database %u has not finished",
				topic->head.name, topic->head.database),
		 errdetail(
			 "Nothing has been loaded for mqstore.restore_timeout, so its settings apply from now on.")));
	initStringInfo(&ops);
	mq_op_add(&ops,
			  &(MqOp){.kind = MQ_OP_SETTING,
					  .topic = topic->id,
					  .id = MQ_SET_RESTORING,
					  .value = MQ_UNSET},
			  "");
	mq_worker_append_ops(&ops);
}

/* It reads each queue's first entry, so only when one of those has changed. */
static void
forget_empty_runs(MqTopic *topic)
{
	uint64 first = PG_UINT64_MAX;
	int64 sum = 0;

	for (int q = 0; q < topic->head.queues; q++)
		sum += mq_queue_min(topic, q);
	if (sum == topic->runs_checked_at)
		return;
	topic->runs_checked_at = sum;
	for (int q = 0;
		 q < topic->head.queues && first >= topic->runs.items[1].from; q++)
	{
		uint64 position = mq_first_position(topic, q);

		first = Min(first, position);
	}
	mq_time_runs_forget(topic, first);
}

static bool
expire_topic(MqTopic *topic)
{
	MqPolicy policy = mq_policy_of(topic);
	int64 max_bytes = mq_topic_max_bytes(topic);
	int64 excess;

	/* Appending may drop the topic, so it is looked up again. */
	if (restore_has_stalled(topic))
	{
		stop_waiting_for_restore(topic);
		return false;
	}
	if (!mq_grace_is_in_force(topic, &policy) &&
		!expire_queues(topic, &policy))
		return false;
	if (topic->runs.count > 1)
		forget_empty_runs(topic);
	excess = max_bytes > 0 ? mq_topic_bytes(topic) - max_bytes : 0;
	if (excess > 0)
		excess -= bytes_being_deleted(topic);
	if (excess > 0 &&
		(MQ_FAULT_SKIPS("expire_excess") || !expire_excess(topic, excess)))
		return false;

	/* A group may have gone back since a sender looked. */
	if (max_bytes > 0)
		pg_atomic_write_u64(&topic->spare_bytes, 0);
	if (run.trims)
		mq_trim_internal_queues(topic);
	if (run.keeper_here.bytes > run.largest_keeper.bytes)
		run.largest_keeper = run.keeper_here;
	return true;
}

static void
begin_run(void)
{
	uint64 applied = mq_get(&mq_shared->applied);

	/* Only applying a record makes a tombstone, so an idle store has none to trim. */
	run = (Run){.is_running = true,
				.topic = 1,
				.applied = applied,
				.trims = applied != trimmed_at || run.is_partial};
	trimmed_at = applied;
	run.aged = end_of_aged_files();
}

static void
go_to_topic(uint32 id)
{
	run.topic = id;
	run.queue = run.slices = 0;
	run.keeper_here = (MqKeeper){0};
	run.most_kept_in_queue = 0;
}

/* More than has arrived since the last slice, so that senders cannot outrun it. */
static void
set_least_bytes(void)
{
	uint64 applied = mq_get(&mq_shared->applied);

	run.least_bytes = Min(2 * (applied - run.applied), MAX_LEAST_BYTES);
	run.applied = applied;
}

static MqTaskResult
end_run(void)
{
	run.is_running = false;
	if (!run.leaves_aged)
		swept = run.aged;
	if (run.is_partial)
		return MQ_TASK_MORE;
	aged = run.aged;
	mq_report_group(&run.largest_keeper);
	return MQ_TASK_DONE;
}

/* After an ERROR it goes on with the next topic. */
MqTaskResult
mq_apply_lifetimes(bool asked)
{
	MqTopic *topic;

	(void) asked;
	if (!run.is_running)
		begin_run();
	else if (run.is_in_topic)
		go_to_topic(run.topic + 1);
	set_least_bytes();
	while ((topic = mq_topic_after(run.topic - 1)) != NULL)
	{
		bool is_done;

		if (topic->id != run.topic)
			go_to_topic(topic->id);
		run.is_in_topic = true;
		is_done = expire_topic(topic);
		run.is_in_topic = false;
		if (is_done || ++run.slices == MAX_SLICES_IN_A_ROW)
		{
			run.is_partial |= !is_done;
			run.leaves_aged |= !is_done && !mq_topic_has_settings(topic);
			go_to_topic(run.topic + 1);
		}
		if (!is_done || mq_yield_is_due())
			return MQ_TASK_MORE;
	}
	return end_run();
}
