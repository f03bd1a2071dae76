/*
 * ring.c
 *	  Appending records: to the WAL, and to the ring that the worker drains.
 *
 * The ring holds the commitlog from "applied" to "reserved".  Whenever it is
 * empty it starts again at its first byte, so that the same few pages stay in
 * every process's page table and cache.  Positions, queue offsets, store times
 * and WAL order are all given under one lock, so they always agree.
 *
 * Under wal_compression a chunk is compressed before that lock is taken.  The
 * result is logged if all of the chunk then finds a place; if only a part does,
 * that part is logged plain.  The ring always gets plain records.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "access/xloginsert.h"
#include "miscadmin.h"
#include "utils/timestamp.h"

#include "fault.h"
#include "log/ring.h"
#include "log/rmgr.h"
#include "log/write/apply.h"
#include "shared/store_clock.h"
#include "shared/topic.h"
#include "store/commitlog.h"
#include "store/format.h"
#include "store/packed_append.h"
#include "yield.h"

/* A smaller chunk has too little that repeats. */
#define MIN_PACKED_BYTES 2048

/* With less in the ring, the worker is left to its next round. */
#define WAKE_BYTES ((uint64) 1024 * 1024)

#define DRAIN_PASSES 3

/*
 * Backends leave so much of the ring to the worker's own records.  Otherwise
 * they could fill it again after every drain.
 */
#define WORKERS_BYTES ((uint64) 1024 * 1024)

/*
 * The worker has to create or extend a file for an entry that is not allocated,
 * with the rest of the ring waiting.  So a backend has only this many queues'
 * worth of that in the ring; for more it asks for room, which the worker makes
 * between its other jobs.
 */
#define MAX_UNREADY_QUEUES 64

StaticAssertDecl(MQ_RING_BYTES - WORKERS_BYTES >=
					 MQ_MAX_RECORD_BYTES + sizeof(MqRecord),
				 "the ring must hold the largest record");

typedef struct Chunk
{
	uint64 position; /* of the next record */
	uint64 ring_limit;
	uint64 space_limit;
	uint64 *wanted;
	bool space_is_ample;
	bool is_the_workers;
	TimestampTz now;
	MqTopic *topic;			/* of the last queued record */
	MqPackedAppend *packed; /* or NULL */
	MqStall stall;
} Chunk;

/*
 * The unready queues that this process has in the ring, and where the last is.
 */
static int unready_queues;
static uint64 last_unready;

static inline uint64
ring_index(uint64 position)
{
	return (position - mq_shared->ring_base) % MQ_RING_BYTES;
}

static uint64
space_limit(MqPriority priority)
{
	uint64 allocated = mq_get(&mq_shared->allocated);
	uint64 kept = priority == MQ_FOR_SENDING   ? mq_reserve_bytes() :
				  priority == MQ_FOR_CONSUMING ? mq_reserve_bytes() / 2 :
												 0;

	return allocated > kept ? allocated - kept : 0;
}

/*
 * Publish how far the chunk's current topic has been appended to.  Once for
 * each run of its records is enough, and the worker reads the same cache line.
 */
static void
leave_topic(Chunk *chunk)
{
	if (chunk->topic)
		pg_atomic_write_u64(&chunk->topic->appended, chunk->position);
}

/* Whether a record may take an entry at or beyond the allocated ones. */
static bool
may_outrun(const Chunk *chunk, const MqRecord *record, int64 room)
{
	if (!chunk->space_is_ample)
		return false;
	if (record->offset > room || chunk->is_the_workers)
		return true;
	if (last_unready < mq_get(&mq_shared->applied))
		unready_queues = 0;
	if (unready_queues == MAX_UNREADY_QUEUES)
		return false;
	unready_queues++;
	last_unready = record->position;
	return true;
}

/* False if the queue has no allocated entry left.  Needs the append lock. */
static bool
assign_offset(Chunk *chunk, MqRecord *record)
{
	MqQueueTail *tail;
	int64 room;

	if (!chunk->topic || chunk->topic->id != record->topic)
	{
		leave_topic(chunk);
		chunk->topic = mq_topic_pinned(record->topic);
	}
	if (!chunk->topic)
		return true; /* dropped: nobody will look for the record */
	tail = mq_queue_tail(chunk->topic, record->queue);
	record->offset = pg_atomic_read_u64(&tail->assigned);
	room = pg_atomic_read_u64(&tail->room);
	if (record->offset >= room && !may_outrun(chunk, record, room))
		return false;
	pg_atomic_write_u64(&tail->assigned, record->offset + 1);
	return true;
}

/* Give a record its place, or say in the chunk why it cannot have one. */
static bool
place(Chunk *chunk, MqRecord *record)
{
	uint64 after;

	record->position = chunk->position;
	after = mq_commitlog_after(record);
	if (after > chunk->ring_limit)
		chunk->stall = MQ_STALL_RING;
	else if (after > chunk->space_limit)
	{
		*chunk->wanted = Max(*chunk->wanted, after);
		chunk->stall = MQ_STALL_ROOM;
	}
	else if (mq_record_is_queued(record) && !assign_offset(chunk, record))
		chunk->stall = MQ_STALL_ROOM;
	if (chunk->stall != MQ_NOT_STALLED)
		return false;

	if (unlikely(record->flags & MQ_RESTORED))
		record->stored_at = Max(Min(record->stored_at, MQ_MAX_TIME),
								-MQ_MAX_TIME);
	else
		record->stored_at = chunk->now;
	chunk->position = after;
	return true;
}

static void
insert_wal(MqPackedAppend *packed, char *data, size_t length)
{
	XLogBeginInsert();
	if (packed && packed->raw_size == length)
	{
		Assert(mq_shared->format == MQ_FORMAT_VERSION);
		mq_packed_append_complete(packed, data);
		XLogRegisterData((char *) packed, mq_packed_append_size(packed));
		(void) XLogInsert(MQ_RMGR2_ID, MQ_WAL_PACKED);
	}
	else
	{
		XLogRegisterData(data, length);
		(void) XLogInsert(MQ_RMGR_ID, MQ_WAL_APPEND);
	}
}

/*
 * Needs the append lock and a critical section: the WAL and the ring must both
 * get the records that have been given a place.
 */
static void
log_chunk(Chunk *chunk, char *data, size_t length)
{
	uint64 index = ring_index(((MqRecord *) data)->position);
	size_t first_part = Min(length, MQ_RING_BYTES - index);

	Assert(LWLockHeldByMeInMode(&mq_shared->append_lock, LW_EXCLUSIVE));
	Assert(CritSectionCount > 0);
	Assert(((MqRecord *) data)->position == mq_get(&mq_shared->reserved));
	Assert(((MqRecord *) data)->position + length <=
		   Min(mq_get(&mq_shared->allocated),
			   mq_get(&mq_shared->applied) + MQ_RING_BYTES));
	insert_wal(chunk->packed, data, length);
	MQ_FAULT("append_after_wal");

	memcpy(mq_ring + index, data, first_part);
	memcpy(mq_ring, data + first_part, length - first_part);
	mq_publish(&mq_shared->reserved, chunk->position);
}

/* Append what fits into the present file, or else close that file. */
static size_t
fill_chunk(Chunk *chunk, char *data, size_t length)
{
	uint64 file_end = mq_commitlog_file_end(chunk->position);
	size_t taken = 0;

	while (taken < Min(length, MQ_CHUNK_BYTES))
	{
		MqRecord *record = (MqRecord *) (data + taken);

		if (chunk->position + record->size > file_end || !place(chunk, record))
			break;
		taken += MQ_ALIGN(record->size);
	}
	leave_topic(chunk);
	if (taken > 0)
		log_chunk(chunk, data, taken);
	else if (chunk->stall == MQ_NOT_STALLED)
	{
		MqRecord pad = {.size = sizeof(pad),
						.type = MQ_RECORD_PAD,
						.flags = MQ_SETTLED};

		if (place(chunk, &pad))
			log_chunk(chunk, (char *) &pad, sizeof(pad));
	}
	return taken;
}

/*
 * Tell the worker how many entries the remaining records need, so that one
 * request for room will do.
 */
static void
want_entries(char *data, size_t length)
{
	mq_foreach_record(record, data, length)
	{
		MqTopic *topic = mq_record_is_queued(record) ?
							 mq_topic_pinned(record->topic) :
							 NULL;

		if (!topic)
			continue;
		pg_atomic_fetch_add_u64(&mq_queue_tail(topic, record->queue)->wanted,
								1);
		pg_atomic_write_u32(&topic->wants_room, 1);
	}
}

/*
 * How wal_compression has us compress.  Never with pglz, which would take many
 * times as long as all the rest of a send.
 */
static MqPacking
wal_packing(void)
{
	return wal_compression == WAL_COMPRESSION_LZ4  ? MQ_PACKED_LZ4 :
		   wal_compression == WAL_COMPRESSION_ZSTD ? MQ_PACKED_ZSTD :
													 MQ_PACKED_NOT;
}

/* The first chunk of the records, compressed; or NULL.  Cannot fail. */
static MqPackedAppend *
pack_chunk(char *data, size_t length)
{
	MqPackedAppend *packed;
	size_t size = 0;

	if (length < MIN_PACKED_BYTES || wal_packing() == MQ_PACKED_NOT)
		return NULL;
	while (size < Min(length, MQ_CHUNK_BYTES))
	{
		const MqRecord *record = (const MqRecord *) (data + size);

		/* The result has room for only one stored_at. */
		if (record->flags & MQ_RESTORED)
			return NULL;
		size += MQ_ALIGN(record->size);
	}
	packed = palloc_extended(size, MCXT_ALLOC_NO_OOM);
	if (!packed || mq_packed_append_begin(packed, wal_packing(), data, size))
		return packed;
	pfree(packed);
	return NULL;
}

/*
 * Append one chunk of the records, completing their headers in place, and
 * return its length.  Never waits: the caller deals with a stall, and goes on
 * with the rest.
 */
size_t
mq_ring_append(char *data, size_t length, MqPriority priority, MqStall *stall)
{
	/* 1. Compress first: it is too slow to do under the lock. */
	MqPackedAppend *packed = pack_chunk(data, length);
	Chunk chunk = {.now = GetCurrentTimestamp(),
				   .packed = packed,
				   .is_the_workers = priority == MQ_FOR_WORKER,
				   .wanted = priority == MQ_FOR_WORKER ?
								 &mq_shared->wanted_by_worker :
								 &mq_shared->wanted};
	size_t taken = 0;
	uint64 applied;

	Assert(priority != MQ_FOR_WORKER || !mq_ring_is_paused());
	Assert(length > 0 && length % 8 == 0);
	Assert(!RecoveryInProgress());
	Assert((priority == MQ_FOR_WORKER) == mq_file_is_writer() ||
		   !IsUnderPostmaster);

	/* 2. See how far the ring and the allocated space let us go. */
	MQ_FAULT("append_before");
	LWLockAcquire(&mq_shared->append_lock, LW_EXCLUSIVE);
	chunk.position = pg_atomic_read_u64(&mq_shared->reserved);
	applied = mq_get(&mq_shared->applied);
	chunk.ring_limit = applied + MQ_RING_BYTES -
					   (chunk.is_the_workers ? 0 : WORKERS_BYTES);
	Assert(applied <= chunk.position || mq_state() != MQ_OPEN);
	if (applied == chunk.position)
		mq_shared->ring_base = chunk.position;
	chunk.space_limit = space_limit(priority);
	chunk.space_is_ample = pg_atomic_read_u32(&mq_shared->space_is_ample) != 0;

	/*
	 * 3. Give out positions and offsets, log the records, and copy them into
	 * the ring.  An ERROR in between would leave a gap, hence the critical
	 * section.
	 */
	if (mq_state() != MQ_OPEN && priority != MQ_FOR_WORKER)
		chunk.stall = MQ_STALL_CLOSED;
	else if (mq_ring_is_paused())
		chunk.stall = MQ_STALL_PAUSED;
	else
	{
		chunk.now = mq_clock_stamp(chunk.now, chunk.position);
		START_CRIT_SECTION();
		taken = fill_chunk(&chunk, data, length);
		END_CRIT_SECTION();
	}
	LWLockRelease(&mq_shared->append_lock);

	/* 4. Tell the worker what is needed of it. */
	if (packed)
		pfree(packed);
	if (chunk.stall == MQ_STALL_ROOM)
		want_entries(data + taken, length - taken);
	if (chunk.position >= applied + WAKE_BYTES)
		mq_wake_worker();
	*stall = chunk.stall;
	return taken;
}

/*
 * Let nothing be appended until mq_ring_resume().  Unlike the append lock,
 * this leaves senders in a wait that they can cancel.  For the worker only.
 */
void
mq_ring_pause(void)
{
	Assert(mq_file_is_writer() && !mq_ring_is_paused());
	LWLockAcquire(&mq_shared->append_lock, LW_EXCLUSIVE);
	pg_atomic_write_u32(&mq_shared->is_paused, 1);
	LWLockRelease(&mq_shared->append_lock);
}

void
mq_ring_resume(void)
{
	(void) pg_atomic_exchange_u32(&mq_shared->is_paused, 0);
	ConditionVariableBroadcast(&mq_shared->progress);
}

/*
 * End the newest commitlog file where it stands, so that it can be cleaned.
 * For the worker.  Without room for one more record it does nothing.
 *
 * The positions that this skips can be more than the ring holds.  So it empties
 * the ring first, and nothing fits there until the PAD has been applied.
 */
void
mq_ring_close_file(void)
{
	MqRecord pad = {.size = sizeof(pad),
					.type = MQ_RECORD_PAD,
					.flags = MQ_SETTLED};
	Chunk chunk = {0};

	mq_ring_pause();
	PG_TRY();
	{
		mq_ring_drain();
		LWLockAcquire(&mq_shared->append_lock, LW_EXCLUSIVE);
		pad.position = mq_shared->ring_base = mq_get(&mq_shared->reserved);
		pad.stored_at = mq_clock_stamp(GetCurrentTimestamp(), pad.position);
		chunk.position = mq_commitlog_after(&pad);
		if (pad.position + sizeof(pad) <= mq_get(&mq_shared->allocated))
		{
			START_CRIT_SECTION();
			log_chunk(&chunk, (char *) &pad, sizeof(pad));
			mq_publish(&mq_shared->skipped_bytes,
					   chunk.position - pad.position);
			mq_publish(&mq_shared->skipped_to, chunk.position);
			mq_publish(&mq_shared->allocated,
					   Max(mq_get(&mq_shared->allocated), chunk.position));
			END_CRIT_SECTION();
		}
		LWLockRelease(&mq_shared->append_lock);
		mq_ring_drain();
	}
	PG_FINALLY();
	{
		mq_ring_resume();
	}
	PG_END_TRY();
}

/* Apply the one record that runs over the ring's end. */
static void
drain_wrapped(uint64 position)
{
	uint64 index = ring_index(position);
	size_t first_part = MQ_RING_BYTES - index;
	size_t length = MQ_ALIGN(((MqRecord *) (mq_ring + index))->size);
	char *copy = palloc(length);

	memcpy(copy, mq_ring + index, first_part);
	memcpy(copy + first_part, mq_ring, length - first_part);
	mq_record_seal((MqRecord *) copy);
	mq_apply(copy, length, XactLastRecEnd);
	pfree(copy);
}

/*
 * Apply the longest run of records that lie together in ring and file.  Sealing
 * each as it is found reads the run straight through, and leaves it in the
 * processor's cache for all that follows.
 */
static void
drain_run(uint64 position, uint64 end)
{
	char *run = mq_ring + ring_index(position);
	size_t available = MQ_RING_BYTES - ring_index(position);
	size_t length = 0;

	end = Min(end, mq_commitlog_file_end(position));
	while (position + length < end && length < Min(available, MQ_CHUNK_BYTES))
	{
		MqRecord *record = (MqRecord *) (run + length);

		if (length + record->size > available)
			break;
		mq_record_seal(record);
		length += MQ_ALIGN(record->size);
		if (mq_commitlog_after(record) != position + length)
			break;
	}
	if (length > 0)
		mq_apply(run, length, XactLastRecEnd);
	else
		drain_wrapped(position);
}

/* Apply all that has been appended so far.  For the worker only. */
void
mq_ring_drain(void)
{
	Assert(mq_file_is_writer());

	/*
	 * Go round again for what has arrived meanwhile, if that is little.  An
	 * empty ring starts again at its first byte, which is still in the cache.
	 */
	for (int pass = 0; pass < DRAIN_PASSES; pass++)
	{
		uint64 end = mq_get(&mq_shared->reserved);
		uint64 position = mq_get(&mq_shared->applied);

		if (position >= end || (pass > 0 && end - position >= WAKE_BYTES))
			return;
		MQ_FORBID_YIELDS();
		for (; position < end; position = mq_get(&mq_shared->applied))
			drain_run(position, end);
		MQ_ALLOW_YIELDS();
		ConditionVariableBroadcast(&mq_shared->progress);
	}
}
