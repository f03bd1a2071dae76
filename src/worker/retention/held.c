/*
 * held.c
 *	  Telling mq_status who keeps messages past their time.
 *
 * A group keeps its own topic's messages, and a prepared transaction whole
 * commitlog files.  The view has room for the one that keeps more.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "settings.h"
#include "shared/disk_share.h"
#include "worker/retention/held.h"

/* A group gets into the log when it keeps this part of the room that is left. */
#define WARNING_FRACTION 4
#define WARNING_INTERVAL_MS (INT64CONST(3600) * 1000)

static MqHeld by_group;
static MqHeld by_prepared;

MqHeld
mq_held_by(const MqTopic *topic, const char *group, uint64 bytes)
{
	MqHeld held = {.bytes = bytes, .database = topic->head.database};

	namestrcpy(&held.topic, topic->head.name);
	namestrcpy(&held.group, group);
	return held;
}

static void
report(void)
{
	const MqHeld *held = by_prepared.bytes >= by_group.bytes ? &by_prepared :
															   &by_group;
	MqStatus *status = &mq_shared->status;

	SpinLockAcquire(&mq_shared->mutex);
	status->held_bytes = held->bytes;
	status->held_by_database = held->database;
	memcpy(status->held_by_topic, &held->topic, NAMEDATALEN);
	memcpy(status->held_by_group, &held->group, NAMEDATALEN);
	SpinLockRelease(&mq_shared->mutex);
}

/* Nothing else stops a group that has been abandoned, short of a full store. */
static void
warn_if_much(const MqHeld *held)
{
	static MqInstant warned_at;
	const char *ignored;
	uint64 room = mq_disk_room(&ignored);

	if (held->bytes < MQ_MEGABYTE || held->bytes < room / WARNING_FRACTION ||
		mq_ms_since(warned_at) < WARNING_INTERVAL_MS)
		return;
	warned_at = mq_instant();
	ereport(
		WARNING,
		(errmsg(
			 "group \"%s\" of topic \"%s\" in database %u keeps %llu MB of unread messages past their retention",
			 NameStr(held->group), NameStr(held->topic), held->database,
			 (unsigned long long) (held->bytes / MQ_MEGABYTE)),
		 errdetail(
			 "All sends are refused once the store has grown by another %lld MB.",
			 (long long) (room / MQ_MEGABYTE)),
		 errhint(
			 "Consume them, unsubscribe the group, or set the topic's max_retention.")));
}

void
mq_report_group(const MqHeld *held)
{
	warn_if_much(held);
	by_group = *held;
	report();
}

void
mq_report_prepared(const MqHeld *held)
{
	by_prepared = *held;
	report();
}
