/*
 * snapshot.c
 *	  Asking how transactions ended, from a process that runs none itself.
 */
#include "postgres.h"

#include "storage/procarray.h"

#include "worker/snapshot.h"

/*
 * A new snapshot, good until the job returns.  Without one,
 * RecentXmin would be stale and running transactions would look aborted.
 */
MqVisibility
mq_worker_visibility(void)
{
	static SnapshotData snapshot = {.snapshot_type = SNAPSHOT_MVCC};

	return (MqVisibility){.snapshot = GetSnapshotData(&snapshot)};
}
