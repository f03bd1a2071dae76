/*
 * keeper.c
 *	  Telling mq_status who keeps messages past their time.
 *
 * A group keeps its own topic's messages, and a prepared transaction whole
 * commitlog files.  The view has room for the one that keeps more.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "settings.h"
#include "shared/disk_share.h"
#include "worker/retention/keeper.h"

/* A group gets into the log when it keeps this part of the room that is left. */
#define WARNING_FRACTION 4
#define WARNING_INTERVAL_MS (INT64CONST(3600) * 1000)

static MqKeeper by_group;
static MqKeeper by_prepared;

MqKeeper
mq_keeper_of(const MqTopic *topic, const char *group, uint64 bytes)
{
	MqKeeper keeper = {.bytes = bytes, .database = topic->head.database};

	namestrcpy(&keeper.topic, topic->head.name);
	namestrcpy(&keeper.group, group);
	return keeper;
}

static void
report(void)
{
	const MqKeeper *keeper = by_prepared.bytes >= by_group.bytes ?
								 &by_prepared :
								 &by_group;
	MqStatus *status = &mq_shared->status;

	SpinLockAcquire(&mq_shared->mutex);
	status->held_bytes = keeper->bytes;
	status->held_by_database = keeper->database;
	memcpy(status->held_by_topic, &keeper->topic, NAMEDATALEN);
	memcpy(status->held_by_group, &keeper->group, NAMEDATALEN);
	SpinLockRelease(&mq_shared->mutex);
}

/* Nothing else stops a group that has been abandoned, short of a full store. */
static void
warn_if_much(const MqKeeper *keeper)
{
	static MqInstant warned_at;
	const char *ignored;
	uint64 room = mq_disk_room(&ignored);

	if (keeper->bytes < MQ_MEGABYTE ||
		keeper->bytes < room / WARNING_FRACTION ||
		mq_ms_since(warned_at) < WARNING_INTERVAL_MS)
		return;
	warned_at = mq_instant();
	ereport(
		WARNING,
		(errmsg(
			 "group \"%s\" of topic \"%s\" in database %u keeps %llu MB of unread messages past their retention",
			 NameStr(keeper->group), NameStr(keeper->topic), keeper->database,
			 (unsigned long long) (keeper->bytes / MQ_MEGABYTE)),
		 errdetail(
			 "All sends are refused once the store has grown by another %lld MB.",
			 (long long) (room / MQ_MEGABYTE)),
		 errhint(
			 "Consume them, unsubscribe the group, or set the topic's max_retention.")));
}

void
mq_report_group(const MqKeeper *keeper)
{
	warn_if_much(keeper);
	by_group = *keeper;
	report();
}

void
mq_report_prepared(const MqKeeper *keeper)
{
	by_prepared = *keeper;
	report();
}
