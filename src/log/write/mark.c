/*
 * mark.c
 *	  Marks: the points up to which the files are durable without the WAL.
 *
 * A mark is a MARK record, then a sync of every file, a flush of the WAL and
 * a new checkpoint file.  Only then are the files deleted that it no longer
 * names.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "access/xloginsert.h"
#include "miscadmin.h"

#include "fault.h"
#include "log/ring.h"
#include "log/rmgr.h"
#include "log/write/apply.h"
#include "log/write/identity.h"
#include "log/write/indexer.h"
#include "log/write/mark.h"
#include "log/write/state.h"
#include "log/write/sweep.h"
#include "shared/topic.h"
#include "store/config.h"
#include "store/files/mapped_file.h"
#include "store/format.h"
#include "yield.h"

/*
 * The topics whose sweep may fail in one mark.  The next goes on from there.
 */
#define MAX_FAILED_SWEEPS 100

/*
 * Do something that recovery and marks can do without: an ERROR is logged, and
 * makes the result false.  The caller holds no LWLock.
 */
bool
mq_try(void (*action)(void))
{
	MemoryContext caller = CurrentMemoryContext;
	uint32 holdoffs = InterruptHoldoffCount;
	volatile bool succeeded = true;

	PG_TRY();
	{
		action();
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(caller);
		EmitErrorReport();
		FlushErrorState();
		LWLockReleaseAll();
		InterruptHoldoffCount = holdoffs;
		succeeded = false;
	}
	PG_END_TRY();
	return succeeded;
}

/*
 * Make the files agree with an image, whose record ends at lsn.  Where the
 * WAL will keep the image, failing to write it may be less than an ERROR;
 * the result is then false.
 */
bool
mq_mark_complete(const MqImage *image, XLogRecPtr lsn, int elevel)
{
	bool written;

	/* 1. Sync every file that has changed. */
	mq_mark_wanted = mq_drops_wanted = false;
	mq_indexer_note_mark(image->log_end);
	(void) mq_try(mq_indexer_write_header);
	mq_file_sync_all();
	mq_indexer_unmap();
	mq_publish(&mq_shared->flushed, image->log_end);
	MQ_FAULT("mark_after_sync");

	/*
	 * 2. Flush the WAL, which on a standby advances minRecoveryPoint.  Only
	 * then may the checkpoint file be replaced.
	 */
	mq_yield();
	XLogFlush(lsn);
	written = mq_identity_save(image, elevel);
	if (written)
		mq_config_write(image);
	MQ_FAULT("mark_after_checkpoint");

	/*
	 * 3. Delete what the image no longer names.  A failure only wastes space.
	 */
	(void) mq_try(mq_sweep_files);
	for (int i = 0; i < MAX_FAILED_SWEEPS; i++)
		if (mq_try(mq_sweep_topics))
			break;
	mq_sweep_memory();
	mq_measure_derived_files();
	return written;
}

/*
 * Move the store to the current format.  Older releases let a topic without
 * settings outlive its retention, so give each a grace period.
 */
static void
convert(void)
{
	mq_foreach_topic(topic)
		if (!mq_topic_has_settings(topic))
			topic->grace = (MqGrace){mq_get(&mq_shared->applied), 0};
	mq_shared->format = MQ_FORMAT_VERSION;
}

/*
 * Make a mark, and return the size of its MARK.  For the worker, which holds no
 * LWLock.  It yields once the MARK is logged.
 */
uint32
mq_mark(int elevel)
{
	bool converts = mq_shared->format != MQ_FORMAT_VERSION;
	MqImage *volatile image = NULL;
	volatile XLogRecPtr lsn = InvalidXLogRecPtr;
	uint32 size;

	/*
	 * 1. Drain with the ring open, so that little is left for senders to wait
	 * for.
	 */
	MQ_FAULT("mark_before");
	mq_ring_drain();

	/*
	 * 2. Log the image, which must be of exactly the APPENDs that precede it.
	 */
	mq_ring_pause();
	PG_TRY();
	{
		MQ_FORBID_YIELDS();
		MQ_FAULT("mark_ring_paused");
		mq_ring_drain();
		Assert(mq_get(&mq_shared->applied) == mq_get(&mq_shared->reserved));
		if (converts)
			convert();
		mq_identity_advance();
		image = mq_state_capture();
		XLogBeginInsert();
		XLogRegisterData((char *) image, image->size);
		XLogSetRecordFlags(XLOG_MARK_UNIMPORTANT);
		lsn = XLogInsert(MQ_RMGR2_ID, MQ_WAL_MARK);
		MQ_ALLOW_YIELDS();
	}
	PG_FINALLY();
	{
		mq_ring_resume();
	}
	PG_END_TRY();
	MQ_FAULT("mark_after_wal");

	/*
	 * 3. Flush the first MARK of this format at once.  No older library can
	 * recover past it, and so none will meet what is written from now on.
	 */
	if (converts)
	{
		XLogFlush(lsn);
		ereport(LOG, (errmsg("converted the message store to format %d",
							 MQ_FORMAT_VERSION)));
	}

	/*
	 * 4. Sync the files, replace the checkpoint file, and sweep.  The
	 * checkpoint is still waiting, so a crash finds all the WAL since the last
	 * mark.
	 */
	(void) mq_mark_complete(image, lsn, elevel);
	size = image->size;
	pfree(image);
	return size;
}
