/*
 * shared.c
 *	  The state that all processes share.  setup.c makes it.
 */
#include "postgres.h"

#include "shared/shared.h"
#include "store/files/mapped_file.h"

MqShared *mq_shared;
char *mq_ring;
NameData *mq_consumer_labels;
MqProcess *mq_processes;

static uint64 known_file_generation;

/* Drop stale mappings.  The caller holds no pointer into any file. */
void
mq_notice_file_changes(void)
{
	uint64 generation = mq_get(&mq_shared->file_generation);

	if (generation != known_file_generation)
		mq_file_forget_all();
	known_file_generation = generation;
}

void
mq_announce_file_changes(void)
{
	pg_atomic_fetch_add_u64(&mq_shared->file_generation, 1);
}

MqStatus
mq_status(void)
{
	MqStatus status;

	SpinLockAcquire(&mq_shared->mutex);
	status = mq_shared->status;
	SpinLockRelease(&mq_shared->mutex);
	return status;
}
