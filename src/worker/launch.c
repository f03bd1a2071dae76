/*
 * launch.c
 *	  Starting the launcher of handlers, once there is a handler.
 *
 * A cluster without any thus spends no slot of max_worker_processes on it, and
 * a standby, which has no worker, never has one.
 */
#include "postgres.h"

#include "postmaster/bgworker.h"
#include "utils/memutils.h"

#include "shared/notify.h"
#include "shared/topic.h"
#include "worker/launch.h"
#include "worker/registration.h"

#define LAUNCHER_NAME "mqstore handler launcher"

static BackgroundWorkerHandle *handle;

static void
start_launcher(void)
{
	static bool has_warned;
	BackgroundWorker launcher = mq_registration(LAUNCHER_NAME,
												"mq_launcher_main");
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	bool is_registered = RegisterDynamicBackgroundWorker(&launcher, &handle);

	MemoryContextSwitchTo(caller);
	if (!is_registered && !has_warned)
		ereport(WARNING,
				(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
				 errmsg("could not start the %s: no worker slot is free",
						LAUNCHER_NAME),
				 errhint("Raise \"max_worker_processes\".")));
	has_warned = !is_registered;
}

bool
mq_keep_launcher(bool asked)
{
	MqNotifications *notifications = &mq_shared->notifications;
	pid_t pid;

	(void) asked;
	if (!notifications->has_begun)
	{
		notifications->began_at = mq_get(&mq_shared->reserved);
		notifications->has_begun = true;
		mq_foreach_topic(topic)
			mq_notify_launcher(&topic->subscribers);
	}
	notifications->needs_launcher |= notifications->count > 0;
	if (handle && GetBackgroundWorkerPid(handle, &pid) == BGWH_STOPPED)
	{
		pfree(handle);
		handle = NULL;
	}
	if (notifications->needs_launcher && !handle && !notifications->launcher)
		start_launcher();
	return true;
}
