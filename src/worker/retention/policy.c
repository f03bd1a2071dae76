/*
 * policy.c
 *	  What a topic's settings, and the cluster's, mean at this moment.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "log/read/time_search.h"
#include "log/read/times.h"
#include "settings.h"
#include "shared/disk_share.h"
#include "worker/retention/policy.h"

/* How close to a limit the store is when it begins to scrape for space. */
#define NEAR_LIMIT_FRACTION 8

static TimestampTz
time_before(const MqSetting *setting, TimestampTz now, TimestampTz if_unset)
{
	Interval age = {.month = setting->months};

	if (setting->value == MQ_UNSET)
		return if_unset;
	if (setting->value == MQ_FOREVER)
		return DT_NOBEGIN;
	if (age.month != 0)
		now = DatumGetTimestampTz(
			DirectFunctionCall2(timestamptz_mi_interval,
								TimestampTzGetDatum(now),
								IntervalPGetDatum(&age)));
	return now - mq_setting_amount(setting);
}

static TimestampTz
seconds_before(TimestampTz now, int seconds)
{
	return seconds < 0 ? DT_NOBEGIN : now - seconds * USECS_PER_SEC;
}

/* A dump needs what its snapshot saw, but not at the price of a full store. */
static bool
is_kept_for_dump(MqTopic *topic)
{
	return pg_atomic_read_u32(&topic->dumps) > 0 && !mq_space_is_short();
}

MqPolicy
mq_policy_of(MqTopic *topic)
{
	MqSetting settings[MQ_TOPIC_SETTINGS];
	MqPolicy policy = {.clock = mq_clock_read(),
					   .read_before = DT_NOBEGIN,
					   .unread_before = DT_NOBEGIN,
					   .compact_before = DT_NOBEGIN,
					   .is_suspended = true};
	TimestampTz now = policy.clock.now;

	LWLockAcquire(&topic->lock, LW_SHARED);
	memcpy(settings, topic->settings, sizeof(settings));
	LWLockRelease(&topic->lock);

	if (settings[MQ_SET_RESTORING].value != MQ_UNSET ||
		is_kept_for_dump(topic))
		return policy;
	policy.is_suspended = false;
	policy.compact_before = time_before(&settings[MQ_SET_COMPACT_AFTER], now,
										DT_NOBEGIN);
	policy.read_before = time_before(&settings[MQ_SET_RETENTION], now,
									 settings[MQ_SET_COMPACT_AFTER].value !=
											 MQ_UNSET ?
										 DT_NOBEGIN :
										 seconds_before(now, mq_retention_s));
	policy.unread_before = time_before(&settings[MQ_SET_MAX_RETENTION], now,
									   seconds_before(now,
													  mq_max_retention_s));
	policy.unread_before = Min(policy.unread_before, policy.read_before);
	return policy;
}

/*
 * The first offset of a queue that is not known to be older than one of a
 * policy's times.  store_clock.c has the reasons for the first and last step.
 */
int64
mq_offset_at_cutoff(MqTopic *topic, int queue, const MqPolicy *policy,
					TimestampTz cutoff)
{
	const MqClockSteps *steps = &policy->clock.steps;
	int64 from;
	int64 end;
	TimestampTz first;

	if (cutoff == DT_NOBEGIN)
		return mq_queue_min(topic, queue);

	/* 1. Pass what was stored before a step that is itself old enough. */
	from = mq_offset_at_position(topic, queue,
								 mq_clock_old_position(&policy->clock,
													   cutoff));

	/* 2. Go on by the stamps.  Most often the cached first one is too new. */
	first = mq_queue_time(topic, queue, from);
	if (first != DT_NOEND && first >= cutoff)
		return from;
	end = mq_end_of_older(topic, queue, from, cutoff);

	/* 3. Use a stricter cutoff for those that may have been stamped too early. */
	for (int i = 0; i < steps->count; i++)
	{
		TimestampTz stricter = mq_step_cutoff(&policy->clock, i, cutoff);
		int64 at;

		if (stricter == cutoff)
			continue;
		at = mq_offset_at_position(topic, queue, steps->items[i].position);
		at = mq_end_of_older(topic, queue, Max(at, from), stricter);
		end = Min(end, at);
	}
	return end;
}

/* Whether sends are refused for space, or soon will be. */
bool
mq_space_is_short(void)
{
	uint64 max_size = mq_max_size_mb * MQ_MEGABYTE;
	uint64 min_free = mq_min_free_disk_mb * MQ_MEGABYTE;

	return mq_disk_is_rationed() ||
		   (mq_max_size_mb >= 0 &&
			mq_disk_bytes() > max_size - max_size / NEAR_LIMIT_FRACTION) ||
		   mq_get(&mq_shared->free_bytes) <
			   min_free + 2 * (uint64) mq_geometry->log_file_size;
}
