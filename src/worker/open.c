/*
 * open.c
 *	  Creating the store, and opening it when the worker starts.
 *
 * Opening goes in steps, with the gate's rounds between them.  A worker that
 * replaces another finds shared memory intact, and skips most of them.
 */
#include "postgres.h"

#include "storage/ipc.h"

#include "compat.h"
#include "fault.h"
#include "log/read/queue.h"
#include "log/write/identity.h"
#include "log/write/indexer.h"
#include "log/write/old_topic_dirs.h"
#include "log/write/state.h"
#include "log/write/wal.h"
#include "settings.h"
#include "store/checkpoint.h"
#include "store/commitlog.h"
#include "worker/gate.h"
#include "worker/open.h"
#include "worker/pending_records.h"
#include "worker/prepared.h"
#include "worker/rebuild.h"
#include "worker/space.h"
#include "worker/timers.h"
#include "worker/verdict.h"

typedef enum Step
{
	STEP_GATE,
	STEP_MARK,
	STEP_REPAIR,
	STEP_CHECK,
	STEP_REBUILD,
	STEP_DECIDE,
	STEP_OPEN,
	STEP_DONE
} Step;

static MqGeometry
configured_geometry(void)
{
	return (MqGeometry){mq_commitlog_file_mb * MQ_MEGABYTE,
						mq_consumequeue_file_entries, mq_index_slots,
						mq_index_entries};
}

static void
begin_store(void)
{
	if (mq_store_exists())
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg(
				 "directory \"%s\" is not empty: restart the server to use the store in it, or move that away",
				 MQ_DIR)));
	mq_shared->geometry = configured_geometry();
	mq_shared->next_topic_id = 1;
	mq_identity_begin_store();
}

static void
log_other_geometry(void)
{
	MqGeometry set = configured_geometry();

	if (memcmp(&set, mq_geometry, sizeof(set)) != 0)
		ereport(
			LOG,
			(errmsg(
				 "the message store keeps the file sizes that it was created with"),
			 errdetail(
				 "They are commitlog_file_size = %uMB, consumequeue_file_entries = %u, index_slots = %u and index_entries = %u.",
				 (uint32) (mq_geometry->log_file_size / MQ_MEGABYTE),
				 mq_geometry->queue_file_entries, mq_geometry->index_slots,
				 mq_geometry->index_entries)));
}

/* A store that cannot be written is left alone, and puts nothing in the WAL. */
static void
close_gate(void)
{
	bool is_new = mq_store_is_missing();

	MQ_FAULT("worker_start");
	if (is_new)
		begin_store();
	else
		log_other_geometry();
	if (!mq_shared->was_opened && mq_wal_replay_deferred())
		proc_exit(1); /* and be started again */

	/* Later, the state may hold positions whose commits are not flushed. */
	if (!mq_shared->was_opened)
		(void) mq_identity_save(mq_state_capture(), ERROR);
	if (is_new)
		mq_set_state(MQ_RECOVERING);

	if (!mq_shared->was_opened)
	{
		mq_publish(&mq_shared->reserved, mq_get(&mq_shared->applied));
		mq_publish(&mq_shared->allocated, mq_get(&mq_shared->applied));
		mq_foreach_topic(topic)
			mq_foreach_queue(q, topic)
			{
				mq_publish(&mq_queue_tail(topic, q)->assigned,
						   mq_queue_next(topic, q));
				mq_publish(&mq_queue_tail(topic, q)->room,
						   mq_queue_next(topic, q));
			}
	}
	mq_gate_close();
}

/* The files may hold records whose WAL never reached the disk. */
static void
cut_tails(void)
{
	MqFileQueue commitlog = mq_commitlog_files();

	mq_file_queue_cut(&commitlog, mq_get(&mq_shared->applied));
	mq_foreach_topic(topic)
		mq_foreach_queue(q, topic)
		{
			MqFileQueue files = mq_queue_files(topic, q);

			mq_file_queue_cut(&files,
							  mq_queue_next(topic, q) * MQ_ENTRY_BYTES);
		}
	mq_announce_file_changes();
}

static void
repair(void)
{
	mq_abort_file_create();
	if (mq_shared->needs_repair)
		cut_tails();
	mq_indexer_open(mq_shared->needs_repair && !mq_shared->index_repaired);
	mq_shared->needs_repair = false;
}

/* The pending queue is read only once, so all of it has to be sound. */
static bool
topic_is_whole(MqTopic *topic)
{
	mq_foreach_queue(q, topic)
	{
		MqFileQueue files = mq_queue_files(topic, q);

		if (!mq_consumequeue_is_whole(&files, mq_queue_logged(topic, q),
									  mq_queue_next(topic, q)))
			return false;
	}
	for (int64 offset = mq_queue_min(topic, MQ_PENDING_QUEUE);
		 offset < mq_queue_next(topic, MQ_PENDING_QUEUE); offset++)
	{
		const MqRecord *record;
		MqDamage ignored;

		if (mq_queue_read(topic, MQ_PENDING_QUEUE, offset, &record,
						  &ignored) == MQ_FOUND_DAMAGE)
			return false;
	}
	return true;
}

static bool
queues_are_whole(void)
{
	mq_foreach_topic(topic)
	{
		if (topic_is_whole(topic))
			continue;
		ereport(LOG,
				(errmsg("rebuilding consumequeue files from the commitlog"),
				 errdetail("A file under \"%s/%s\" is missing or damaged.",
						   MQ_QUEUE_DIR, topic->dir)));
		return false;
	}
	return true;
}

static void
open_to_backends(void)
{
	if (!mq_shared->was_opened)
		mq_foreach_topic(topic)
			mq_load_pending(topic);
	mq_shared->was_opened = true;
	mq_timers_reset();
	mq_prepared_reset();
	(void) mq_measure_space(true);
	mq_set_state(MQ_OPEN);
}

/* Unless somebody asks, there is no store before the first topic. */
bool
mq_open_store(bool asked)
{
	static Step step = STEP_GATE;
	bool first_time = !mq_shared->was_opened;

	mq_state_load(); /* again, if it has been accepted since */
	if (step == STEP_DONE || mq_state() == MQ_DAMAGED ||
		(mq_store_is_missing() ? !asked : mq_state() == MQ_REFUSED))
		return true;
	switch (step)
	{
		case STEP_GATE:
			close_gate();
			step = STEP_MARK;
			pg_fallthrough;
		case STEP_MARK:
			mq_gate_mark();
			if (mq_topic_dirs_convert())
				mq_gate_mark();
			step = STEP_REPAIR;
			break;
		case STEP_REPAIR:
			repair();
			step = first_time ? STEP_CHECK : STEP_OPEN;
			break;
		case STEP_CHECK:
			step = queues_are_whole() ? STEP_DECIDE : STEP_REBUILD;
			break;
		case STEP_REBUILD:
			mq_set_state(MQ_REBUILDING);
			step = STEP_DECIDE; /* after an ERROR, serve what is left */
			if (!mq_rebuild_queues())
				step = STEP_REBUILD;
			break;
		case STEP_DECIDE:
			/* If the disk is too full for a verdict, reads still work. */
			PG_TRY();
			{
				if (mq_decide(true))
					step = STEP_OPEN;
			}
			PG_CATCH();
			{
				mq_set_state(MQ_CLOSED);
				PG_RE_THROW();
			}
			PG_END_TRY();
			break;
		default:
			open_to_backends();
			step = STEP_DONE;
	}
	return step == STEP_DONE;
}
