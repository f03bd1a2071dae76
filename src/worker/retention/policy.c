/*
 * policy.c
 *	  What a topic's settings, and the cluster's, mean at this moment.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "settings.h"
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

MqPolicy
mq_policy_of(MqTopic *topic)
{
	MqSetting settings[MQ_TOPIC_SETTINGS];
	TimestampTz now = GetCurrentTimestamp();
	MqPolicy policy;

	LWLockAcquire(&topic->lock, LW_SHARED);
	memcpy(settings, topic->settings, sizeof(settings));
	policy.by_file = !mq_topic_has_settings(topic);
	LWLockRelease(&topic->lock);

	if (settings[MQ_SET_RESTORING].value != MQ_UNSET)
		return (MqPolicy){false, DT_NOBEGIN, DT_NOBEGIN, DT_NOBEGIN};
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

/* Whether sends are refused for space, or soon will be. */
bool
mq_space_is_short(void)
{
	uint64 max_size = mq_max_size_mb * MQ_MEGABYTE;
	uint64 min_free = mq_min_free_disk_mb * MQ_MEGABYTE;

	return (mq_max_size_mb >= 0 &&
			mq_disk_bytes() > max_size - max_size / NEAR_LIMIT_FRACTION) ||
		   mq_get(&mq_shared->free_bytes) <
			   min_free + 2 * (uint64) mq_geometry->log_file_size;
}
