/*
 * setup.c
 *	  Setting up shared memory, and attaching to it.
 *
 * Topics and groups are in the area (shmem/area.c), which the postmaster does
 * not use: the first process that needs the checkpoint file loads it.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/shmem.h"

#include "compat.h"
#include "shared/cancellations.h"
#include "shared/count_cache.h"
#include "shared/key_floors.h"
#include "shared/removal_history.h"
#include "shared/removal_set.h"
#include "shared/setup.h"
#include "shared/shared.h"
#include "shared/verdicts.h"
#include "store/files/mapped_file.h"
#include "store/files/readers.h"

static shmem_request_hook_type next_request_hook;
static shmem_startup_hook_type next_startup_hook;

static Size
shared_size(void)
{
	return CACHELINEALIGN(sizeof(MqShared)) + MQ_RING_BYTES + mq_area_size() +
		   MaxBackends * (sizeof(NameData) + sizeof(MqProcess));
}

static void
request_memory(void)
{
	if (next_request_hook)
		next_request_hook();
	RequestAddinShmemSpace(
		shared_size() + mq_removals_size() + mq_removal_history_size() +
		mq_cancellations_size() + mq_count_cache_size() +
		mq_key_floors_size() + mq_verdicts_size() + mq_readers_size());
}

static void
init_progress(MqProgress *progress)
{
	pg_atomic_init_u32(&progress->pid, 0);
	pg_atomic_init_u64(&progress->done, 0);
	pg_atomic_init_u64(&progress->total, 0);
}

static void
init_shared(MqShared *s)
{
	pg_atomic_uint64 *const counters[] =
		{&s->reserved,		 &s->log_start,		  &s->decided,
		 &s->covered,		 &s->lowest_open_xid, &s->verdict_count,
		 &s->expire_covered, &s->applied,		  &s->steps_end,
		 &s->allocated,		 &s->flushed,		  &s->trusted,
		 &s->derived_bytes,	 &s->free_bytes,	  &s->skipped_to,
		 &s->skipped_bytes,	 &s->indexed,		  &s->index_version,
		 &s->topics_version, &s->file_generation, &s->ring_waits,
		 &s->xid_bound,		 &s->cleaned,		  &s->kept_bytes,
		 &s->gone_xid_bound};
	LWLock *const locks[] = {&s->tombstone_lock, &s->index_lock,
							 &s->topics_lock, &s->load_lock};

	memset(s, 0, sizeof(MqShared));
	for (size_t i = 0; i < lengthof(counters); i++)
		pg_atomic_init_u64(counters[i], 0);
	for (int i = 0; i < MQ_ACCOUNTS; i++)
		pg_atomic_init_u64(&s->owners_disk[i], 0);
	pg_atomic_init_u32(&s->state, MQ_UNLOADED);
	pg_atomic_init_u32(&s->is_paused, 0);
	pg_atomic_init_u32(&s->apply_failing, 0);
	pg_atomic_init_u32(&s->space_is_ample, 0);
	pg_atomic_init_u32(&s->finishers, 0);
	for (int i = 0; i < MQ_REQUESTS; i++)
	{
		pg_atomic_init_u64(&s->requests[i].asked, 0);
		pg_atomic_init_u64(&s->requests[i].served, 0);
	}
	mq_gaps_init();
	init_progress(&s->verify);
	init_progress(&s->rebuild);

	s->tranche = mq_tranche_new("MqstoreState");
	s->topic_tranche = mq_tranche_new("MqstoreTopic");
	s->group_tranche = mq_tranche_new("MqstoreGroup");
	LWLockInitialize(&s->append_lock, mq_tranche_new("MqstoreAppend"));
	for (size_t i = 0; i < lengthof(locks); i++)
		LWLockInitialize(locks[i], s->tranche);
	ConditionVariableInit(&s->progress);
	SpinLockInit(&s->mutex);
	SpinLockInit(&s->notifications.mutex);
}

static void
start_memory(void)
{
	char *area_place;
	bool found;

	if (next_startup_hook)
		next_startup_hook();
	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	mq_shared = ShmemInitStruct("mqstore", shared_size(), &found);
	mq_ring = (char *) mq_shared + CACHELINEALIGN(sizeof(MqShared));
	area_place = mq_ring + MQ_RING_BYTES;
	mq_consumer_labels = (NameData *) (area_place + mq_area_size());
	mq_processes = (MqProcess *) (mq_consumer_labels + MaxBackends);
	mq_geometry = &mq_shared->geometry;
	mq_shared_gaps = &mq_shared->gaps;
	if (!found)
	{
		init_shared(mq_shared);
		memset(mq_processes, 0, MaxBackends * sizeof(MqProcess));
		for (int i = 0; i < MaxBackends; i++)
		{
			pg_atomic_init_u64(&mq_processes[i].dumps_since, 0);
			pg_atomic_init_u64(&mq_processes[i].restores_from, 0);
		}
	}
	mq_area_start(area_place, found, mq_shared->tranche);
	mq_removals_start(mq_shared->tranche);
	mq_removal_history_start(mq_shared->tranche);
	mq_cancellations_start(mq_shared->tranche);
	mq_count_cache_start();
	mq_key_floors_start();
	mq_verdicts_start();
	mq_readers_start();
	LWLockRelease(AddinShmemInitLock);
}

void
mq_shared_install(void)
{
	next_request_hook = shmem_request_hook;
	shmem_request_hook = request_memory;
	next_startup_hook = shmem_startup_hook;
	shmem_startup_hook = start_memory;
	mq_readers_install();
}
