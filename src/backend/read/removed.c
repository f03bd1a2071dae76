/*
 * removed.c
 *	  What a reader makes of the removals that await their verdicts.
 *
 * Another's removal counts from its commit on, whatever the reader's snapshot:
 * the verdict will hide the message from every snapshot a moment later.  An own
 * removal counts from the next command on, as with a row.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "port/pg_bitutils.h"
#include "storage/procarray.h"

#include "backend/read/removed.h"
#include "backend/xact.h"
#include "log/read/queue.h"
#include "log/request.h"
#include "log/xact_status.h"
#include "settings.h"

#define TALLY_TRIES 3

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

static MqRemoved
effect_of(const MqRemoval *removal, CommandId command)
{
	MqXactStatus status;

	if (removal->owner == mq_me())
		return removal->command < command ? MQ_REMOVED : MQ_NOT_REMOVED;
	status = removal->position == 0 ? MQ_RUNNING : status_of(removal->xid);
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
	MqRemoved removed;
	MqRemover *remover;
} Finding;

static void
find_offset(const MqRemoval *removal, void *argument)
{
	Finding *finding = argument;
	MqRemoved effect = mq_removal_has(removal, finding->offset) ?
						   effect_of(removal, finding->command) :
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
 * the set with its verdict, so the caller reads the entry afterwards.
 */
MqRemoved
mq_find_removal(MqTopic *topic, int queue, int64 offset, CommandId command,
				MqRemover *remover)
{
	Finding finding = {offset, command, MQ_NOT_REMOVED, remover};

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
						   MQ_ALL_COMMANDS, &ignored) == MQ_REMOVED;
}

static void
find_truncation(const MqRemoval *removal, void *argument)
{
	int64 *first = argument;

	if (removal->end > *first &&
		effect_of(removal, MQ_ALL_COMMANDS) == MQ_REMOVED)
		*first = removal->end;
}

/* 0 unless a truncation is waiting for its verdict. */
static int64
truncated_to(MqTopic *topic, int queue)
{
	int64 end = 0;

	mq_removals_visit(topic->id, queue, 0, 0, find_truncation, &end);
	return end;
}

/* A queue's first offset, with the truncations that have yet to raise it. */
int64
mq_first_offset(MqTopic *topic, int queue)
{
	int64 truncated = truncated_to(topic, queue);
	int64 min = mq_queue_min(topic, queue);

	return Max(truncated, min);
}

typedef struct Counting
{
	int64 from;
	int64 to;
	MqAmount removed;
} Counting;

static void
count_removed(const MqRemoval *removal, void *argument)
{
	Counting *counting = argument;
	int count;

	if (removal->first == MQ_TRUNCATION ||
		(removal->position != 0 &&
		 mq_was_decided(mq_decided(), removal->position, removal->xid)))
		return;
	count = pg_popcount64(removal->bits & mq_bits_between(removal->first,
														  counting->from,
														  counting->to));
	if (count == 0 || effect_of(removal, MQ_ALL_COMMANDS) != MQ_REMOVED)
		return;
	counting->removed.messages += count;
	counting->removed.bytes += removal->bytes * count /
							   pg_popcount64(removal->bits);
}

static MqAmount
removed_between(MqTopic *topic, int queue, int64 from, int64 to)
{
	Counting counting = {.from = from, .to = to};

	mq_removals_visit(topic->id, queue, from, to, count_removed, &counting);
	return counting.removed;
}

/* By reading the entries, from the first offset on. */
static MqAmount
measure(MqTopic *topic, int queue, int64 from, int64 to)
{
	MqAmount amount = {0};

	while (from < to)
	{
		CHECK_FOR_INTERRUPTS();
		from = mq_queue_measure(topic, queue, from, to, &amount);
	}
	return amount;
}

/* The counts and the set are read apart, so a verdict can come in between. */
typedef struct Tally
{
	MqDecided decided;
	int tries_left;
} Tally;

static Tally
begin_tally(const MqTopic *topic)
{
	MqDecided decided = mq_decided();

	return (Tally){decided, mq_may_have_removals(topic->id) ? TALLY_TRIES : 0};
}

static bool
is_spoilt(Tally *tally)
{
	if (tally->tries_left-- == 0)
		return false;
	mq_wait_for_ring();
	if (!mq_has_decided_since(tally->decided))
		return false;
	tally->decided = mq_decided();
	return true;
}

static MqAmount
amount_of(MqTopic *topic, int queue)
{
	int64 truncated = truncated_to(topic, queue);
	int64 first = mq_first_offset(topic, queue);
	int64 next = mq_queue_next(topic, queue);
	MqAmount amount = {.messages = mq_queue(topic, queue)->messages,
					   .bytes = mq_queue(topic, queue)->bytes};
	MqAmount removed = removed_between(topic, queue, first, next);

	if (truncated > 0)
		amount = measure(topic, queue, first, next);
	return (MqAmount){.end = next,
					  .messages = Max(amount.messages - removed.messages, 0),
					  .bytes = Max(amount.bytes - removed.bytes, 0)};
}

/* What a queue holds. */
MqAmount
mq_queue_amount(MqTopic *topic, int queue)
{
	Tally tally = begin_tally(topic);
	MqAmount amount;

	do
		amount = amount_of(topic, queue);
	while (is_spoilt(&tally));
	return amount;
}

static int64
count_messages(MqTopic *topic, int queue, int64 from, int64 to, int64 *budget)
{
	*budget -= to - from;
	return measure(topic, queue, from, to).messages -
		   removed_between(topic, queue, from, to).messages;
}

static int64
messages_from(MqTopic *topic, int queue, int64 from, int64 *budget)
{
	int64 first = mq_first_offset(topic, queue);
	MqAmount all;

	if (from >= mq_queue_next(topic, queue))
		return 0;
	all = amount_of(topic, queue);
	if (from <= first)
		return all.messages;
	if (all.messages >= all.end - first ||
		Min(from - first, all.end - from) > *budget)
		return Min(all.end - from, all.messages);
	if (from - first < all.end - from)
		return all.messages -
			   count_messages(topic, queue, first, from, budget);
	return count_messages(topic, queue, from, all.end, budget);
}

/*
 * How many messages a queue has from an offset on.  Where it has tombstones, that
 * takes reading entries; past a budget of those, the result is an upper bound.
 */
int64
mq_messages_from(MqTopic *topic, int queue, int64 from, int64 *budget)
{
	Tally tally = begin_tally(topic);
	int64 count;

	do
		count = messages_from(topic, queue, from, budget);
	while (is_spoilt(&tally));
	return count;
}
