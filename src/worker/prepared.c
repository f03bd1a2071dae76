/*
 * prepared.c
 *	  Finishing the sends of prepared transactions.
 *
 * PREPARE logs a transaction's messages into the topic's prepared queue,
 * where they hold up nothing.  Once it has ended, the worker appends each
 * again to its real queue, or makes tombstones of them.
 */
#include "postgres.h"

#include "nodes/pg_list.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "fault.h"
#include "log/read/queue.h"
#include "log/write/apply.h"
#include "shared/removal_set.h"
#include "worker/append.h"
#include "worker/prepared.h"
#include "worker/snapshot.h"
#include "worker/space.h"
#include "yield.h"

/* Consecutive entries of one transaction. */
typedef struct Run
{
	uint64 xid;
	uint32 topic;
	int64 from;
	int64 to;
	MqXactStatus status; /* kept, since a full disk can outlast pg_xact */
	bool is_reported;
} Run;

static List *runs;

void
mq_prepared_reset(void)
{
	list_free_deep(runs);
	runs = NIL;
	mq_foreach_topic(topic)
		mq_queue(topic, MQ_PREPARED_QUEUE)->timer_offset = 0;
	mq_prepared_wanted = true;
}

static void
remember(const MqRecord *record)
{
	Run *run = runs ? llast(runs) : NULL;
	MemoryContext caller;

	if (run && run->xid == record->xid && run->topic == record->topic &&
		run->to == record->offset)
	{
		run->to++;
		return;
	}
	caller = MemoryContextSwitchTo(TopMemoryContext);
	run = palloc(sizeof(Run));
	*run = (Run){record->xid,		 record->topic, record->offset,
				 record->offset + 1, MQ_RUNNING,	false};
	runs = lappend(runs, run);
	mq_shared->has_prepared = true;
	MemoryContextSwitchTo(caller);
}

static bool
load(void)
{
	uint64 loaded = 0;

	mq_foreach_topic(topic)
	{
		MqQueue *queue = mq_queue(topic, MQ_PREPARED_QUEUE);

		queue->timer_offset = Max(queue->timer_offset,
								  mq_queue_min(topic, MQ_PREPARED_QUEUE));
		for (; queue->timer_offset < mq_queue_next(topic, MQ_PREPARED_QUEUE);
			 queue->timer_offset++)
		{
			const MqRecord *record;

			if (++loaded % 16 == 0 && mq_yield_is_due())
				return false;
			record = mq_queue_waiting_record(topic, MQ_PREPARED_QUEUE,
											 queue->timer_offset);
			if (record)
				remember(record);
		}
	}
	return true;
}

/* Deal with one batch of a run whose transaction has ended. */
static void
finish_some(Run *run, MqTopic *topic, MqXactStatus status)
{
	TimestampTz now = GetCurrentTimestamp();
	int budget = MQ_BATCH_RECORDS;
	int64 offset;
	StringInfoData records;
	StringInfoData tombstones;
	int last_tombstone = -1;

	Assert(status != MQ_RUNNING && run->from < run->to);
	initStringInfo(&records);
	initStringInfo(&tombstones);
	for (offset = run->from; offset < run->to && budget > 0 &&
							 records.len + tombstones.len < MQ_BATCH_BYTES;
		 offset++)
	{
		const MqRecord *record =
			mq_queue_waiting_record(topic, MQ_PREPARED_QUEUE, offset);
		const MqRoute *route = record ? mq_record_route(record) : NULL;

		if (record && !mq_may_move(topic->id, MQ_PREPARED_QUEUE, offset))
			break;
		budget -= record && status == MQ_COMMITTED ?
					  mq_release_cost(topic, record) :
					  1;
		if (record && status == MQ_COMMITTED)
			mq_add_successor(&records, record, route && route->time > now);
		else if (record)
			mq_op_add_tombstone(&tombstones, &last_tombstone, topic->id,
								MQ_PREPARED_QUEUE, offset, record->size);
	}
	MQ_FAULT("fire_before");
	mq_worker_append(&records);
	mq_worker_append_ops(&tombstones);
	MQ_FAULT("fire_after");
	mq_moving_is_over();
	run->from = offset;
}

/* One whose outcome is unknown waits as if running, and holds up no other. */
static MqXactStatus
status_of(Run *run, MqVisibility *visibility)
{
	if (run->status != MQ_RUNNING)
		return run->status;
	if (!mq_status_is_unknown(run->xid))
		run->status = mq_xact_status(visibility, run->xid);
	else if (!run->is_reported)
	{
		mq_report_unknown_status(WARNING, run->xid);
		run->is_reported = true;
	}
	return run->status;
}

/*
 * A job.  A crash leaves each message in exactly one queue, and the next worker
 * finishes the rest of its transaction.  Does not yield.
 */
bool
mq_finish_prepared(bool asked)
{
	bool progressed = false;
	MqVisibility visibility;
	ListCell *cell;

	(void) asked;
	if (mq_prepared_wanted && !load())
		return false;
	mq_prepared_wanted = false;
	if (runs == NIL)
		return true;

	visibility = mq_worker_visibility();
	foreach(cell, runs)
	{
		Run *run = lfirst(cell);
		MqTopic *topic = mq_topic_by_id(run->topic);
		MqXactStatus status = status_of(run, &visibility);
		int64 tried = -1;

		if (topic && (status == MQ_RUNNING ||
					  (status == MQ_COMMITTED && !mq_may_release_messages())))
			continue;

		/* A message that is being removed holds up the rest of its run. */
		while (topic && run->from < run->to && run->from != tried)
		{
			if (progressed &&
				(mq_yield_is_due() ||
				 (status == MQ_COMMITTED && !mq_may_release_messages())))
				return false;
			tried = run->from;
			finish_some(run, topic, status);
			progressed |= run->from != tried;

			/* Appending drains the ring, which may drop the topic. */
			topic = mq_topic_by_id(run->topic);
		}
		if (topic && run->from < run->to)
			continue;
		runs = foreach_delete_current(runs, cell);
		pfree(run);
	}
	return true;
}
