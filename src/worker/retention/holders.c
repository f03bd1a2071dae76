/*
 * holders.c
 *	  Limits on the dumps and restores that keep commitlog files.
 *
 * The files are the whole cluster's; dump/keep.c says whose dump may keep them.
 * A dump reads in them what has happened since its snapshot.  If they have to go
 * all the same, and it needs one, it fails.
 *
 * A restore's records have no verdict until its transaction ends, so their files
 * stay (kept.c) unless its session is ended.  That is done only as a last resort.
 */
#include "postgres.h"

#include <signal.h>

#include "miscadmin.h"
#include "storage/proc.h"
#include "utils/backend_status.h"

#include "clock.h"
#include "shared/shared.h"
#include "worker/retention/holders.h"
#include "worker/retention/policy.h"

#define HOUR_MS (INT64CONST(3600) * 1000)

/* For one dump, and for dumps that overlap; the latter then wait an hour. */
#define MAX_DUMP_MS (24 * HOUR_MS)
#define MAX_DUMPS_MS (48 * HOUR_MS)

#define MAX_IDLE_RESTORE_MS (HOUR_MS / 6)

/* The process of the oldest dump that still counts, or 0. */
static int
oldest_dump(void)
{
	MqInstant oldest = MQ_NEVER;
	int pid = 0;

	for (int i = 0; i < MaxBackends; i++)
	{
		MqInstant since = mq_get(&mq_processes[i].dumps_since);

		if (since == 0 || since >= oldest || mq_ms_since(since) >= MAX_DUMP_MS)
			continue;
		oldest = since;
		pid = GetPGProcByNumber(i)->pid;
	}
	return pid;
}

bool
mq_dump_needs_log(void)
{
	static MqInstant needed_since;
	static MqInstant logged_at;
	int pid = mq_space_is_short() ? 0 : oldest_dump();

	if (pid == 0)
	{
		needed_since = 0;
		return false;
	}
	if (mq_ms_since(needed_since) >= MAX_DUMPS_MS + HOUR_MS)
		needed_since = logged_at = mq_instant();
	if (mq_ms_since(logged_at) >= HOUR_MS)
	{
		logged_at = mq_instant();
		ereport(
			LOG,
			(errmsg("process %d keeps the commitlog files for a dump", pid),
			 errdetail("No file has been cleaned for %d minutes.",
					   (int) (mq_ms_since(needed_since) / 60000)),
			 errhint(
				 "If it is not a dump that you want, end it with pg_terminate_backend().")));
	}
	return mq_ms_since(needed_since) < MAX_DUMPS_MS;
}

/* An idle session whose restore began in the oldest file, or NULL. */
static const volatile PgBackendStatus *
idle_restore(void)
{
	uint64 start = mq_get(&mq_shared->log_start);
	uint64 end = start + mq_geometry->log_file_size;

	if (mq_get(&mq_shared->decided) >= end ||
		mq_get(&mq_shared->applied) < end)
		return NULL;
	for (int i = 0; i < MaxBackends; i++)
	{
		uint64 from = mq_get(&mq_processes[i].restores_from);
		const volatile PgBackendStatus *activity = mq_processes[i].activity;

		if (from != 0 && from <= end &&
			(activity->st_state == STATE_IDLEINTRANSACTION ||
			 activity->st_state == STATE_IDLEINTRANSACTION_ABORTED))
			return activity;
	}
	return NULL;
}

/* A job: end a restore that stays idle, and keeps files, while space is short. */
bool
mq_watch_restores(bool asked)
{
	static int pid;
	static TimestampTz state_began; /* tells one pause from the next */
	static MqInstant since;
	const volatile PgBackendStatus *activity = mq_space_is_short() ?
												   idle_restore() :
												   NULL;

	(void) asked;
	if (!activity)
		pid = 0;
	else if (activity->st_procpid != pid ||
			 activity->st_state_start_timestamp != state_began)
	{
		pid = activity->st_procpid;
		state_began = activity->st_state_start_timestamp;
		since = mq_instant();
	}
	else if (pid > 0 && mq_ms_since(since) >= MAX_IDLE_RESTORE_MS)
	{
		ereport(
			WARNING,
			(errmsg(
				 "terminating process %d, whose idle restore keeps the commitlog files",
				 pid),
			 errdetail(
				 "The message store is short of space. The transaction is rolled back.")));
		(void) kill(pid, SIGTERM);
		pid = 0;
	}
	return true;
}
