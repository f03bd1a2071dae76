/*
 * retention.c
 *	  Letting old commitlog files go.
 *
 * 1. Choose a new start for the commitlog, and raise each queue's first
 *	  offset to it.  From then on no message before it can become pending.
 * 2. Copy forward what is still waiting there (carry.c).
 * 3. Move log_start, and make a mark, which deletes the files.
 *
 * Every loop yields.  A crash before the mark leaves the old start, and copies
 * that have retired their originals.
 */
#include "postgres.h"

#include <sys/stat.h>

#include "utils/timestamp.h"

#include "fault.h"
#include "log/apply.h"
#include "log/queue.h"
#include "settings.h"
#include "store/commitlog.h"
#include "worker/carry.h"
#include "worker/expiry.h"
#include "worker/gate.h"
#include "worker/rebuild.h"
#include "worker/retention.h"
#include "worker/verdict.h"
#include "worker/write_back.h"
#include "yield.h"

/* Each step reads the entries of about so much of the commitlog. */
#define STEP_BYTES ((uint64) 1024 * 1024 * 1024)

/* A group, or with no group a prepared send, that still needs a position. */
typedef struct Keeper
{
	uint64 position;
	MqTopic *topic;
	char group[NAMEDATALEN];
} Keeper;

typedef struct Retention
{
	bool is_running;  /* the last slice left work, and did not fail */
	uint64 limit;	  /* the log's end when the run began, before its copies */
	uint64 new_start; /* the queues have been raised to it */
	uint64
		trimmed_at; /* "applied" when the internal queues were last trimmed */
} Retention;

static Retention retention;

/*
 * When the file before a position was finished.  Store times never go back, so
 * after the clock was once far ahead only the file itself knows.
 */
static TimestampTz
finished_at(uint64 position)
{
	MqFileQueue files = mq_commitlog_files();
	TimestampTz time = mq_log_time_at(position);
	uint64 offset;
	struct stat st;

	if (time != DT_NOEND && time > GetCurrentTimestamp() + USECS_PER_HOUR &&
		stat(mq_file_queue_at(&files, position - 1, &offset)->path, &st) == 0)
		return time_t_to_timestamptz(st.st_mtime + 1);
	return time;
}

/* The end of the files, up to a limit, that are older than so many seconds. */
static uint64
end_of_older_files(int seconds, uint64 limit)
{
	TimestampTz cutoff = GetCurrentTimestamp() - seconds * USECS_PER_SEC;
	uint64 file_size = mq_geometry->log_file_size;
	uint64 low = mq_get(&mq_shared->log_start) / file_size;
	uint64 high = seconds < 0 ? low : limit / file_size;

	/* Nearly always, not even the first is. */
	if (low < high && finished_at((low + 1) * file_size) > cutoff)
		high = low;
	while (low < high)
	{
		uint64 middle = (low + high + 1) / 2;

		if (finished_at(middle * file_size) <= cutoff)
			low = middle;
		else
			high = middle - 1;
	}
	return low * file_size;
}

/* Where the first message from an offset on is. */
static uint64
position_of(MqTopic *topic, int queue, int64 offset)
{
	for (offset = Max(offset, mq_queue_min(topic, queue));
		 offset < mq_queue_next(topic, queue); offset++)
	{
		MqEntry entry;
		MqDamage ignored;
		const MqRecord *record;
		MqFound found;

		mq_yield_at_step(offset);
		found = mq_queue_entry(topic, queue, offset, &entry, &ignored);

		/* A damaged prepared message is never retired, and would stay for ever. */
		if (found == MQ_FOUND && queue < 0 &&
			mq_queue_record(topic, queue, offset, &entry, &record, &ignored) !=
				MQ_FOUND)
			continue;
		if (found != MQ_FOUND_HOLE)
			return found == MQ_FOUND ? entry.position : 0;
	}
	return PG_UINT64_MAX;
}

static void
find_keeper(Keeper *keeper)
{
	mq_foreach_topic(topic)
	{
		MqUnread *unread = mq_subscribers_unread(&topic->subscribers);

		for (int q = 0; q < topic->head.queues; q++)
		{
			Keeper other = {.topic = topic};

			other.position = position_of(topic, q, unread[q].offset);
			strlcpy(other.group, NameStr(unread[q].group), NAMEDATALEN);
			if (other.position < keeper->position)
				*keeper = other;
			mq_yield();
		}
		pfree(unread);
	}
}

static void
report_keeper(const Keeper *keeper, uint64 bytes)
{
	MqStatus *status = &mq_shared->status;

	SpinLockAcquire(&mq_shared->mutex);
	status->held_bytes = bytes;
	if (bytes > 0)
	{
		status->held_by_database = keeper->topic->head.database;
		memcpy(status->held_by_topic, keeper->topic->head.name, NAMEDATALEN);
		memcpy(status->held_by_group, keeper->group, NAMEDATALEN);
	}
	SpinLockRelease(&mq_shared->mutex);
}

static uint64
choose_start(uint64 limit)
{
	uint64 file_size = mq_geometry->log_file_size;
	uint64 log_start = mq_get(&mq_shared->log_start);
	Keeper keeper = {0};
	uint64 aged;
	uint64 start;

	limit = Min(limit, mq_get(&mq_shared->decided));
	keeper.position = aged = end_of_older_files(mq_retention_s, limit);
	if (aged <= log_start)
	{
		report_keeper(NULL, 0);
		return log_start;
	}
	find_keeper(&keeper);

	start = Max(keeper.position - keeper.position % file_size,
				end_of_older_files(mq_max_retention_s, aged));

	/* Nothing overrules a prepared transaction. */
	mq_foreach_topic(topic)
	{
		uint64 prepared = position_of(topic, MQ_PREPARED_QUEUE, 0);

		mq_yield();
		if (prepared >= start)
			continue;
		keeper = (Keeper){.position = prepared, .topic = topic};
		start = prepared - prepared % file_size;
	}
	report_keeper(&keeper, aged - Max(start, log_start));
	return Min(start, log_start + Max(STEP_BYTES / file_size, 1) * file_size);
}

static void
expire_queues(uint64 position, bool internal)
{
	mq_foreach_topic(topic)
		mq_foreach_queue(q, topic)
			if ((q < 0) == internal)
				mq_expire_entries(topic, q, position);
}

/* One step towards a new start; true if there is no more to do for now. */
static bool
advance(void)
{
	MqCarried carried;

	if (retention.new_start <= mq_get(&mq_shared->log_start))
	{
		uint64 start = choose_start(retention.limit);

		if (start <= mq_get(&mq_shared->log_start))
			return true;
		expire_queues(start, false);
		retention.new_start = start;
	}
	carried = mq_carry_forward(retention.new_start);
	if (carried != MQ_CARRIED_ALL)
		return carried == MQ_CARRY_BLOCKED;
	if (!mq_write_back_for_mark())
		return false;

	expire_queues(retention.new_start, true);
	mq_publish(&mq_shared->log_start, retention.new_start);
	mq_mark_wanted = true;
	MQ_FAULT("expire_before_mark");
	mq_gate_mark();
	return false;
}

/* So that mq_expire() covers all that had ended when it was called. */
static void
catch_up_on_outcomes(void)
{
	uint64 applied = mq_get(&mq_shared->applied);

	while (mq_get(&mq_shared->decided) < applied && !mq_decide(true))
		mq_yield();
	(void) mq_settle_new_topics(true);
}

/* Only applying a record makes a hole, so an idle store has none to trim. */
static void
trim_topics(void)
{
	uint64 applied = mq_get(&mq_shared->applied);

	if (applied == retention.trimmed_at)
		return;
	mq_foreach_topic(topic)
	{
		mq_trim_internal_queues(topic);
		mq_yield();
	}
	retention.trimmed_at = applied;
}

bool
mq_expire_files(bool asked)
{
	bool resumed = retention.is_running;

	retention.is_running = false;

	/* A rebuild is reading the files.  Whoever has asked waits for its end. */
	if (mq_rebuild_is_running())
		return !asked;
	if (!resumed)
	{
		if (asked)
			catch_up_on_outcomes();
		trim_topics();
		retention.limit = mq_get(&mq_shared->applied);
	}
	retention.is_running = !advance() || (asked && !mq_write_back_for_mark());
	if (!retention.is_running && asked)
		mq_gate_mark();
	return !retention.is_running;
}
