/*
 * write_back.c
 *	  Writing the commitlog to the disk ahead of the next mark.
 *
 * Nothing depends on it but latency.  It shares the disk with every commit's
 * flush, so a burst of sends is spread over the seconds that follow.  Before a
 * mark, that backlog is forced out in slices, with the worker's other jobs
 * between them: one fsync of it all would keep everybody waiting.
 */
#include "postgres.h"

#include "clock.h"
#include "log/write/indexer.h"
#include "settings.h"
#include "shared/shared.h"
#include "store/commitlog.h"
#include "worker/write_back.h"

/* Each flush_interval takes this part of the backlog, within two bounds. */
#define SPREAD_INTERVALS 16
#define MIN_PORTION_BYTES (8 * MQ_MEGABYTE)
#define MAX_BACKLOG_BYTES (1024 * MQ_MEGABYTE)

/* The calls wait when the disk's queue is full. */
#define SLICE_BYTES (8 * MQ_MEGABYTE)

/* The page that is being filled would only be written again. */
#define UNIT_BYTES 65536

static uint64 written;

/* The backlog that may remain, while it is being forced out. */
static uint64 left = PG_UINT64_MAX;

/* The whole units that the kernel has not been told to write. */
static uint64
backlog_bytes(void)
{
	uint64 end = mq_get(&mq_shared->applied) / UNIT_BYTES * UNIT_BYTES;
	uint64 flushed = mq_get(&mq_shared->flushed);

	if (flushed > written)
	{
		written = flushed;
		left = PG_UINT64_MAX;
	}
	return end > written ? end - written : 0;
}

static void
write_next(uint64 bytes, MqFileAction action)
{
	MqFileQueue files = mq_commitlog_files();
	uint64 from = written;

	written += bytes;
	mq_file_queue_each(&files, from, written, action);
}

static uint64
portion_of(uint64 backlog)
{
	uint64 portion = Max(backlog / SPREAD_INTERVALS, MIN_PORTION_BYTES);

	if (backlog > portion + MAX_BACKLOG_BYTES)
		return backlog - MAX_BACKLOG_BYTES;
	return Min(portion, backlog);
}

bool
mq_write_back(bool asked)
{
	static MqInstant started_at;
	static uint64 goal;
	uint64 backlog = backlog_bytes();

	(void) asked;
	if (backlog == 0)
		return true;
	if (goal <= written)
	{
		if (mq_ms_since(started_at) < mq_flush_interval_ms)
			return true;
		started_at = mq_instant();
		goal = written + portion_of(backlog);
		mq_indexer_write_back();
	}
	write_next(Min(goal - written, SLICE_BYTES), mq_file_write_back);
	return goal <= written;
}

/*
 * Call until it is true, and then mark.  Each call leaves a slice less than
 * the last did, whatever has come since, so that senders cannot outrun it.
 */
bool
mq_write_back_for_mark(void)
{
	uint64 backlog = backlog_bytes();

	left = Min(left, backlog);
	if (left <= 2 * SLICE_BYTES)
	{
		left = PG_UINT64_MAX;
		return true;
	}
	left -= SLICE_BYTES;
	write_next(backlog - left, mq_file_sync_range);
	return false;
}
