/*
 * removed.c
 *	  What a reader makes of the removals that await their verdicts.
 *
 * Another's removal counts from its commit on; for a read that recalls, only if
 * its snapshot sees that commit.  A truncation counts for every snapshot, as a
 * table's does.  An own removal counts from the next command on, as with a row.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "port/pg_bitutils.h"
#include "storage/procarray.h"

#include "backend/remove/removed.h"
#include "backend/xact.h"
#include "log/read/reader.h"
#include "log/xact_status.h"
#include "settings.h"
#include "shared/verdicts.h"

/* As of now, and not as of a snapshot. */
static MqXactStatus
status_of(uint64 xid)
{
	static MqVisibility last;
	bool committed;

	if (xid == last.xid)
		return last.status;
	if (TransactionIdIsInProgress((TransactionId) xid))
		return MQ_RUNNING;
	if (mq_status_is_unknown(xid))
		mq_report_unknown_status(ERROR, xid);
	if (!mq_find_outcome(xid, &committed))
		return mq_unknown_outcome == MQ_ASSUME_COMMITTED ? MQ_COMMITTED :
														   MQ_ABORTED;
	last = (MqVisibility){.xid = xid,
						  .status = committed ? MQ_COMMITTED : MQ_ABORTED};
	return last.status;
}

/* The snapshot may be NULL, for the latest state. */
static MqXactStatus
status_for(uint64 xid, Snapshot snapshot)
{
	MqXactStatus status = status_of(xid);

	return status == MQ_COMMITTED && snapshot && mq_is_running(xid, snapshot) ?
			   MQ_RUNNING :
			   status;
}

static MqRemoved
effect_of(const MqRemoval *removal, CommandId command, Snapshot snapshot)
{
	MqXactStatus status;

	if (removal->owner == mq_me())
		return removal->command < command ? MQ_REMOVED : MQ_NOT_REMOVED;
	if (removal->first == MQ_TRUNCATION)
		snapshot = NULL;
	status = removal->position == 0 ? MQ_RUNNING :
									  status_for(removal->xid, snapshot);
	if (status == MQ_COMMITTED)
		return MQ_REMOVED;

	/* One that has aborted is in the way until its backend has let go. */
	return status == MQ_RUNNING || removal->owner != 0 ? MQ_BEING_REMOVED :
														 MQ_NOT_REMOVED;
}

typedef struct Finding
{
	int64 offset;
	CommandId command;
	Snapshot snapshot; /* or NULL for the latest state */
	MqRemoved removed;
	MqRemover *remover;
} Finding;

static void
find_offset(const MqRemoval *removal, void *argument)
{
	Finding *finding = argument;
	MqRemoved effect = mq_removal_has(removal, finding->offset) ?
						   effect_of(removal, finding->command,
									 finding->snapshot) :
						   MQ_NOT_REMOVED;

	if (effect <= finding->removed)
		return;
	finding->removed = effect;
	*finding->remover = (MqRemover){removal->xid, removal->subxid,
									removal->first == MQ_TRUNCATION ?
										removal->end :
										finding->offset + 1};
}

/*
 * Own removals count if they were made before the command.  The removal leaves
 * the set with its verdict, so the caller reads the entry afterwards.  The
 * visibility may be NULL.
 */
MqRemoved
mq_find_removal(MqTopic *topic, int queue, int64 offset, CommandId command,
				const MqVisibility *visibility, MqRemover *remover)
{
	Finding finding = {offset, command, NULL, MQ_NOT_REMOVED, remover};

	if (visibility && visibility->recall)
		finding.snapshot = visibility->snapshot;
	mq_removals_visit(topic->id, queue, offset, offset + 1, find_offset,
					  &finding);
	return finding.removed;
}

/* For a pending message, which may have outlived its entry. */
bool
mq_is_removed(MqTopic *topic, const MqAddress *address)
{
	MqRemover ignored;

	return mq_find_removal(topic, address->queue, address->offset,
						   MQ_ALL_COMMANDS, NULL, &ignored) == MQ_REMOVED;
}

static void
find_truncation(const MqRemoval *removal, void *argument)
{
	int64 *first = argument;

	if (removal->end > *first &&
		effect_of(removal, MQ_ALL_COMMANDS, NULL) == MQ_REMOVED)
		*first = removal->end;
}

/* 0 unless a truncation is waiting for its verdict. */
int64
mq_truncated_to(MqTopic *topic, int queue)
{
	int64 end = 0;

	mq_removals_visit(topic->id, queue, 0, 0, find_truncation, &end);
	return end;
}

/* A queue's first offset, with the truncations that have yet to raise it. */
int64
mq_first_offset(MqTopic *topic, int queue)
{
	int64 truncated = mq_truncated_to(topic, queue);
	int64 min = mq_queue_min(topic, queue);

	return Max(truncated, min);
}

typedef struct Counting
{
	int64 from;
	int64 to;
	Snapshot snapshot;
	MqAmount removed;
} Counting;

static void
count_removed(const MqRemoval *removal, void *argument)
{
	Counting *counting = argument;
	int count;

	if (removal->first == MQ_TRUNCATION ||
		(removal->position != 0 &&
		 mq_is_decided(removal->position, removal->xid)))
		return;
	count = pg_popcount64(removal->bits & mq_bits_between(removal->first,
														  counting->from,
														  counting->to));
	if (count == 0 ||
		effect_of(removal, MQ_ALL_COMMANDS, counting->snapshot) != MQ_REMOVED)
		return;
	counting->removed.messages += count;
	counting->removed.bytes += removal->bytes * count /
							   pg_popcount64(removal->bits);
}

/*
 * What the set hides of a range that begins at mq_first_offset() or later, from
 * a snapshot, or with NULL as of now.
 */
MqAmount
mq_removed_between(MqTopic *topic, int queue, int64 from, int64 to,
				   Snapshot snapshot)
{
	Counting counting = {.from = from, .to = to, .snapshot = snapshot};

	mq_removals_visit(topic->id, queue, from, to, count_removed, &counting);
	return counting.removed;
}

/*
 * Of the delayed queue's entries before an offset, those that are to replace
 * another, whose removal does not count yet for the snapshot.
 */
int64
mq_count_unfinished_moves(MqTopic *topic, int64 end, Snapshot snapshot)
{
	int64 count = 0;

	/* A standby learns of the removal only after the new entry. */
	if (mq_shared->was_opened && !mq_may_have_removals(topic->id))
		return 0;
	for (int64 offset = mq_offset_at_position(topic, MQ_DELAYED_QUEUE,
											  mq_decided().position);
		 offset < end; offset++)
	{
		MqMessage message;
		MqDamage ignored;

		CHECK_FOR_INTERRUPTS();
		count += mq_read_queued(topic, MQ_DELAYED_QUEUE, offset, &message,
								&ignored) == MQ_FOUND &&
				 mq_is_rescheduled(&message) &&
				 !mq_is_decided(message.address.position, message.xid) &&
				 !message.is_settled &&
				 status_for(message.xid, snapshot) != MQ_COMMITTED;
	}
	return count;
}
