/*
 * grace.c
 *	  A stay of expiry for a topic that has just been restored or upgraded.
 *
 * Whoever restores an old dump wants to see what is in it, and a topic of
 * format 2 may hold messages that only lived on because their file did.  So if
 * such a topic has messages that are past their time, nothing of it expires by
 * age for one mqstore.retention, or until its own retention is set.
 *
 * The writer notes that a topic has earned this.  Only the image records when
 * it began, so a crash can make it begin again.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "settings.h"
#include "shared/verdicts.h"
#include "worker/retention/grace.h"

static bool
has_overdue_messages(MqTopic *topic, const MqPolicy *policy)
{
	for (int q = 0; q < topic->head.queues; q++)
		if (mq_queue(topic, q)->messages > 0 &&
			mq_offset_at_cutoff(topic, q, policy, policy->read_before) >
				mq_queue_min(topic, q))
			return true;
	return false;
}

/*
 * Whether some messages are stamped in the future.  Unless the clock bounds
 * their age, nothing behind them could expire before that time.
 */
static bool
has_future_stamps(const MqTopic *topic, TimestampTz now)
{
	for (int i = 0; i < topic->runs.count; i++)
		if (topic->runs.items[i].high > now + USECS_PER_MINUTE)
			return true;
	return false;
}

/* Whether the topic's stay of expiry is in force.  Also begins and ends it. */
bool
mq_grace_is_in_force(MqTopic *topic, const MqPolicy *policy)
{
	MqGrace *grace = &topic->grace;
	TimestampTz now = policy->clock.now;
	int64 length = mq_retention_s * USECS_PER_SEC;
	bool is_waived = topic->settings[MQ_SET_RETENTION].version >=
					 grace->position;

	if (grace->position == 0)
		return false;
	if (grace->since == 0)
	{
		/* Such a policy would find nothing overdue. */
		if (policy->is_suspended || !mq_record_is_decided(grace->position - 1))
			return true;
		if (has_future_stamps(topic, now))
			mq_clock_note_future(grace->position);
		if (!is_waived && has_overdue_messages(topic, policy))
		{
			grace->since = now;
			ereport(
				LOG,
				(errmsg(
					 "topic \"%s\" in database %u has messages that are past their retention, and keeps them until %s",
					 topic->head.name, topic->head.database,
					 timestamptz_to_str(now + length)),
				 errdetail("It has just been restored or upgraded."),
				 errhint(
					 "To keep them longer, set its retention with mq_alter_topic().")));
		}
	}
	grace->since = Min(grace->since, now);
	if (grace->since == 0 || is_waived || now >= grace->since + length)
		*grace = (MqGrace){0};
	return grace->position != 0;
}
