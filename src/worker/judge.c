/*
 * judge.c
 *	  Asking how transactions ended, from a process that runs none itself.
 */
#include "postgres.h"

#include "storage/procarray.h"

#include "worker/judge.h"

/*
 * A judge with a new snapshot, good until the job returns.  Without one,
 * RecentXmin would be stale and running transactions would look aborted.
 */
MqJudge
mq_worker_judge(void)
{
	static SnapshotData snapshot = {.snapshot_type = SNAPSHOT_MVCC};

	return (MqJudge){.snapshot = GetSnapshotData(&snapshot)};
}
