/*
 * readers.c
 *	  Keeping a file until those who were reading it have finished.
 *
 * A deleted file is emptied, so a pointer into it would fault.  Each backend
 * has a count that is odd while it reads.  The writer first moves the bounds
 * past a file, and then waits for every odd count to change: whoever begins
 * later sees the new bounds, and finds the message in its new place, or gone.
 * It waits in the same way before it erases a message where it stands.
 *
 * No backend may hold up a checkpoint, so the wait has a limit.  A long read
 * that outlasts it is safe too, since it looks at the bounds for each message.
 * Only a process that stands still for so long gets the error in window.c or
 * reader.c.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/proc.h"
#include "storage/shmem.h"

#include "compat.h"
#include "store/files/file_cache.h"
#include "store/files/readers.h"
#include "yield.h"

#define MAX_WAIT_MS 1000

typedef union Slot
{
	pg_atomic_uint32 count;
	char padding[PG_CACHE_LINE_SIZE];
} Slot;

int mq_reading_depth;

static Slot *slots;

Size
mq_readers_size(void)
{
	return MaxBackends * sizeof(Slot);
}

/* Needs AddinShmemInitLock. */
void
mq_readers_start(void)
{
	bool found;

	slots = ShmemInitStruct("mqstore readers", mq_readers_size(), &found);
	for (int i = 0; !found && i < MaxBackends; i++)
		pg_atomic_init_u32(&slots[i].count, 0);
}

static void
stop_reading(void)
{
	if (mq_reading_depth > 0)
		mq_readers_flip();
	mq_reading_depth = 0;
}

static void
at_xact_event(XactEvent event, void *argument)
{
	(void) argument;
	if (event == XACT_EVENT_ABORT || event == XACT_EVENT_PARALLEL_ABORT)
		stop_reading();
	Assert(mq_reading_depth == 0);
}

static void
at_subxact_event(SubXactEvent event, SubTransactionId id,
				 SubTransactionId parent, void *argument)
{
	(void) id;
	(void) parent;
	(void) argument;
	if (event == SUBXACT_EVENT_ABORT_SUB)
		stop_reading();
}

void
mq_readers_install(void)
{
	RegisterXactCallback(at_xact_event, NULL);
	RegisterSubXactCallback(at_subxact_event, NULL);
}

/*
 * Make this backend's count odd as it begins to read, or even as it ends.
 * Beginning needs a full barrier.  Ending need only come after the reads,
 * which is much cheaper, and a scan does both for each row.
 */
void
mq_readers_flip(void)
{
	pg_atomic_uint32 *count;
	uint32 before;

	if (mq_file_is_writer() || MQ_MY_PROC_NUMBER >= MaxBackends)
		return;
	count = &slots[MQ_MY_PROC_NUMBER].count;
	before = pg_atomic_read_u32(count);
	if (before % 2 == 0)
		pg_atomic_fetch_add_u32(count, 1);
	else
	{
		__atomic_thread_fence(__ATOMIC_RELEASE);
		pg_atomic_write_u32(count, before + 1);
	}
}

/*
 * Wait for the reads that are under way now, for MAX_WAIT_MS at most.  For the
 * writer, which holds no LWLock.  It yields, since a reader may be waiting for
 * the ring to be drained.
 */
void
mq_await_readers(void)
{
	int waited_ms = 0;

	pg_memory_barrier();
	for (int i = 0; i < MaxBackends; i++)
	{
		uint32 count = pg_atomic_read_u32(&slots[i].count);

		while (count % 2 == 1 &&
			   count == pg_atomic_read_u32(&slots[i].count) &&
			   waited_ms++ < MAX_WAIT_MS)
		{
			pg_usleep(1000);
			mq_yield();
		}
	}
	pg_memory_barrier();
}
