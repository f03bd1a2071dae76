/*
 * held.c
 *	  Telling mq_status who keeps messages past their time.
 *
 * A group keeps its own topic's messages, and a prepared transaction whole
 * commitlog files.  The view has room for the one that keeps more.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "worker/retention/held.h"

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

void
mq_report_group(const MqHeld *held)
{
	by_group = *held;
	report();
}

void
mq_report_prepared(const MqHeld *held)
{
	by_prepared = *held;
	report();
}
