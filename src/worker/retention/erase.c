/*
 * erase.c
 *	  Taking the bytes of messages that have gone out of every file.
 *
 * Whatever lets a message go notes where garbage may be (usage.c).  When the
 * oldest note is half of mqstore.erase_within old:
 *
 * 1. Read the commitlog from there, and overwrite in place each record that
 *	  has a message, or a nack's reason, which nothing refers to any more.
 * 2. If one of those stood in an earlier record first, go back for that too.
 * 3. Purge the archive (tidy.c), and have a mark delete what that replaced.
 *
 * The note stays until the end, so a crash only makes it all begin again.
 */
#include "postgres.h"

#include "utils/hsearch.h"
#include "utils/timestamp.h"

#include "fault.h"
#include "pending/list.h"
#include "log/read/queue.h"
#include "log/write/apply.h"
#include "log/write/upkeep.h"
#include "settings.h"
#include "shared/usage.h"
#include "store/commitlog.h"
#include "store/erasure.h"
#include "worker/retention/erase.h"
#include "worker/retention/tidy.h"
#include "yield.h"

/* One flush of the WAL is for so much overwriting at most. */
#define BATCH_RECORDS 8192
#define BATCH_BYTES ((uint64) 4 * 1024 * 1024)

#define RECORDS_PER_LOOK 64

/* The age of the oldest note, in eighths of mqstore.erase_within. */
#define DUE_EIGHTHS 4
#define LATE_EIGHTHS 5
#define PUT_OFF_EIGHTHS 3 /* so it is tried again after one */

typedef struct TopicGroups
{
	uint32 topic;
	MqGroupIds groups; /* those that have pending messages */
} TopicGroups;

typedef struct Erasure
{
	bool is_running;
	bool is_purging;
	MqLogScan scan;
	uint64 scanned_from;
	uint64 origin; /* the lowest place where an erased message stood before */
	HTAB *groups;  /* of TopicGroups, for one batch */
} Erasure;

static Erasure erasure;

void
mq_erase_reset(void)
{
	erasure.is_running = false;
}

/* A message that has gone cannot become pending, so these do for a batch. */
static MqGroupIds
groups_of(MqTopic *topic)
{
	HASHCTL control = {.keysize = sizeof(uint32),
					   .entrysize = sizeof(TopicGroups),
					   .hcxt = CurrentMemoryContext};
	TopicGroups *entry;
	bool found;

	if (!erasure.groups)
		erasure.groups = hash_create("mqstore erasure", 64, &control,
									 HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	entry = hash_search(erasure.groups, &topic->id, HASH_ENTER, &found);
	if (!found)
		entry->groups = mq_pending_groups(&topic->subscribers);
	return entry->groups;
}

/* A group that is not in memory may have any of them. */
static bool
is_pending(MqTopic *topic, const MqRecord *record)
{
	const MqMessageHead *head = mq_record_payload(record);
	MqGroupIds groups = groups_of(topic);
	bool result = false;

	for (int i = 0; i < groups.count && !result; i++)
	{
		MqSubscriber *group = mq_subscriber_pin(&topic->subscribers,
												groups.ids[i], "", false);
		MqPendingInfo info = {
			.delivery = {.id = head->id,
						 .address = {.queue = record->queue,
									 .offset = record->offset}}};

		if (!group)
			continue;
		result = mq_set_of(group)->is_unloaded ||
				 (mq_pending_refresh(group, &info) &&
				  info.delivery.address.position == record->position);
		mq_subscriber_unpin(&topic->subscribers, group);
	}
	return result;
}

static bool
is_erased(const MqRecord *record)
{
	return (record->flags & (MQ_ERASED | MQ_ERASING)) == MQ_ERASED;
}

static bool
is_garbage(const MqRecord *record)
{
	MqTopic *topic = mq_topic_by_id(record->topic);

	if (!topic || record->queue >= topic->head.queues)
		return true;
	if (record->type != MQ_RECORD_COPY &&
		mq_queue_has(topic, record->queue, record->offset))
		return false;
	if (record->queue < 0 || !is_pending(topic, record))
		return true;

	/*
	 * An ack notes no garbage, so have the next run look at this record again.
	 */
	mq_note_pending_garbage(record->position);
	return false;
}

/* Only what is acted on has its checksum computed. */
static bool
look_at_next(uint64 *position, uint64 *bytes)
{
	const MqRecord *record;

	if (!mq_log_scan_next(&erasure.scan) || erasure.scan.damaged)
		return false;
	record = erasure.scan.record;

	/* The run that erased it may have been cut short before its step 2. */
	if (is_erased(record))
	{
		if (mq_record_origin(record) < erasure.origin &&
			!mq_stored_record_problem(record))
			erasure.origin = mq_record_origin(record);
		return false;
	}
	if (!mq_record_can_be_erased(record) || !is_garbage(record) ||
		mq_stored_record_problem(record))
		return false;
	erasure.origin = Min(erasure.origin, mq_record_origin(record));
	if (record->type == MQ_RECORD_COPY)
		mq_usage_subtract(record->position, record->size, true);
	*position = record->position;
	*bytes += record->size;
	return true;
}

static void
erase_batch(void)
{
	MqLogScan *scan = &erasure.scan;
	uint64 *positions = palloc(BATCH_RECORDS * sizeof(uint64));
	uint64 bytes = 0;
	int count = 0;

	erasure.groups = NULL;
	scan->position = Max(scan->position, mq_get(&mq_shared->log_start));
	for (int step = 1; scan->position < scan->end && count < BATCH_RECORDS &&
					   bytes < BATCH_BYTES;
		 step++)
	{
		count += look_at_next(&positions[count], &bytes);
		if (step % RECORDS_PER_LOOK != 0)
			continue;
		mq_commitlog_read_ahead(scan->position, scan->end);
		if (mq_yield_is_due())
			break;
	}
	MQ_FAULT("erase_before");
	mq_upkeep_erase(positions, count);
	MQ_FAULT("erase_after");
	pfree(positions);
}

static void
begin_scan(uint64 from, uint64 to)
{
	mq_log_scan_begin(&erasure.scan, from, to);
	erasure.scan.trusted = 0;
	erasure.scanned_from = erasure.origin = from;
}

static void
begin_run(void)
{
	MqGarbage garbage = mq_shared->upkeep.garbage;
	uint64 end = Min(garbage.to, mq_get(&mq_shared->applied));

	erasure = (Erasure){0};
	mq_shared->fresh_garbage = (MqGarbage){0};
	begin_scan(garbage.to > mq_get(&mq_shared->log_start) ? garbage.from : end,
			   end);
}

static TimestampTz
eighths_before(TimestampTz now, int eighths)
{
	return now - mq_erase_within_s * USECS_PER_SEC / 8 * eighths;
}

static bool
has_garbage_of_age(int eighths)
{
	TimestampTz since = mq_shared->upkeep.garbage.since;
	TimestampTz now = GetCurrentTimestamp();

	return since != 0 &&
		   (now < since || since <= eighths_before(now, eighths));
}

/*
 * Whether the deadline is so near that erasure no longer gives way to senders.
 */
bool
mq_erase_is_behind(void)
{
	return has_garbage_of_age(LATE_EIGHTHS);
}

/* What the purge has left is old already, and cannot wait for a whole round. */
static void
end_run(void)
{
	MqGarbage *garbage = &mq_shared->upkeep.garbage;

	*garbage = mq_shared->fresh_garbage;
	mq_shared->purge_was_put_off = mq_tidy_left_garbage();
	if (mq_shared->purge_was_put_off)
	{
		mq_note_garbage(0, 0);
		garbage->since = Min(garbage->since,
							 eighths_before(GetCurrentTimestamp(),
											PUT_OFF_EIGHTHS));
	}
	mq_mark_wanted = true;
}

static MqTaskResult
run_slice(bool asked)
{
	if (erasure.scan.position < erasure.scan.end)
		erase_batch();
	else if (erasure.origin < erasure.scanned_from)
		begin_scan(erasure.origin, erasure.scanned_from);
	else if (!erasure.is_purging)
	{
		mq_tidy_begin_purge();
		erasure.is_purging = true;
	}
	else if (mq_tidy_is_purging())
		return !asked || mq_tidy(true) == MQ_TASK_WAITING ? MQ_TASK_WAITING :
															MQ_TASK_MORE;
	else
	{
		end_run();
		return MQ_TASK_DONE;
	}
	return MQ_TASK_MORE;
}

MqTaskResult
mq_erase_garbage(bool asked)
{
	MqTaskResult result;

	if (!erasure.is_running && !has_garbage_of_age(asked ? 0 : DUE_EIGHTHS))
		return MQ_TASK_DONE;
	if (!erasure.is_running)
		begin_run();
	erasure.is_running = false;
	result = run_slice(asked);
	erasure.is_running = result != MQ_TASK_DONE;
	return result;
}
