/*
 * recall.c
 *	  Reading the removed messages whose removers a snapshot does not see.
 *
 * A tombstone still leads to its record, and shared/removal_history.c says who
 * made it.  The history has a removal before its tombstones exist, so a reader
 * asks here after it has looked at the entries, and then misses none.
 *
 * Delayed messages are not recalled in their places, but all together after the
 * queue has been read, from shared/cancellations.c.
 *
 * Nothing is kept for a snapshot's sake.  If the record has gone, or the history
 * has forgotten a remover that the snapshot may not see, the read fails.
 *
 * For a visibility without a recall, there is never anything to recall.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "port/pg_bitutils.h"
#include "utils/snapmgr.h"

#include "log/read/reader.h"
#include "log/read/recall.h"
#include "shared/cancellations.h"
#include "store/files/readers.h"

/* After so many words, going through the history is likely to be shorter. */
#define MAX_PROBES 1024

#define REMEMBERED_CHECKS 8

/*
 * What mq_require_recallable() has found in order.  Two snapshots with one xmax
 * differ only in that the later lists fewer transactions.
 */
typedef struct Check
{
	uint64 topic;
	uint64 sheddings;
	uint64 xmax;
	uint64 listed;
	uint64 listed_subxacts;
} Check;

static Check checks[REMEMBERED_CHECKS];

/* The recall must last as long as the current memory context. */
void
mq_recall_begin(MqVisibility *visibility, MqRecall *recall, MqTopic *topic)
{
	*recall = (MqRecall){.topic = topic, .context = CurrentMemoryContext};
	visibility->recall = recall;
}

static void
widen_snapshot(const MqVisibility *visibility)
{
	Snapshot snapshot = visibility->snapshot;
	MqRecall *recall = visibility->recall;

	recall->xmax = mq_widen_xid(snapshot->xmax);
	recall->xmin = recall->xmax - (uint32) (snapshot->xmax - snapshot->xmin);
}

/*
 * A transaction that began after they had all ended may have ended before the
 * snapshot too.  That settles it even beside one that runs for hours.
 */
static bool
may_miss(const MqVisibility *visibility, MqEnded ended)
{
	const MqRecall *recall = visibility->recall;

	if (ended.highest_xid < recall->xmin || ended.next_xid < recall->xmax)
		return false;
	return ended.highest_xid >= recall->xmax ||
		   mq_listed_has_ended(visibility->snapshot, ended.highest_xid + 1);
}

/* False if the snapshot sees the remover of every tombstone made so far. */
bool
mq_recall_is_needed(MqVisibility *visibility)
{
	MqRecall *recall = visibility ? visibility->recall : NULL;
	MqEnded forgotten;
	MqEnded all;
	uint64 version;

	if (!recall)
		return false;
	pg_read_barrier();
	version = mq_get(&recall->topic->removers.version);
	if (likely(version == recall->version))
		return recall->may_miss;

	widen_snapshot(visibility);
	mq_removal_history_bounds(recall->topic, &all, &forgotten);
	recall->may_miss = may_miss(visibility, all);
	recall->may_miss_forgotten = may_miss(visibility, forgotten);
	recall->first = -1;
	recall->version = version;
	return recall->may_miss;
}

static void
report_too_old(const MqTopic *topic, const char *detail)
{
	ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
					errmsg("snapshot is too old to read topic \"%s\"",
						   topic->head.name),
					errdetail_internal("%s", detail),
					errhint("The transaction might succeed if retried.")));
}

static void
report_gone(const MqTopic *topic)
{
	report_too_old(
		topic,
		"A message was removed after the snapshot was taken, and is no longer stored.");
}

static void
report_forgotten(const MqTopic *topic)
{
	report_too_old(
		topic,
		"More has been removed since it was taken than mqstore.shared_memory allows to keep track of.");
}

/* Call after searching the history, which may forget at any time. */
static void
require_remembered(MqVisibility *visibility)
{
	if (mq_recall_is_needed(visibility) &&
		visibility->recall->may_miss_forgotten)
		report_forgotten(visibility->recall->topic);
}

static bool
is_unseen(const MqVisibility *visibility, uint64 xid)
{
	return xid >= visibility->recall->xmin &&
		   XidInMVCCSnapshot((TransactionId) xid, visibility->snapshot);
}

/* Those offsets of a word whose removers the snapshot does not see. */
static uint64
unseen_in_word(MqVisibility *visibility, int queue, int64 first)
{
	MqRecall *recall = visibility->recall;

	if (recall->first == first && recall->queue == queue)
		return recall->bits;
	if (!recall->removers)
		recall->removers = MemoryContextAlloc(recall->context,
											  MQ_WORD_OFFSETS *
												  sizeof(uint64));
	recall->queue = queue;
	recall->first = first;
	recall->bits = mq_removal_history_of_word(recall->topic->id, queue, first,
											  visibility->snapshot,
											  recall->xmin, recall->removers);
	return recall->bits;
}

/* Who made a tombstone, if the snapshot does not see that; or else 0. */
uint64
mq_unseen_remover(MqVisibility *visibility, int queue, int64 offset)
{
	if (queue < 0 || !mq_recall_is_needed(visibility))
		return 0;
	if (unseen_in_word(visibility, queue, mq_word_start(offset)) &
		mq_offset_bit(offset))
		return visibility->recall->removers[offset % MQ_WORD_OFFSETS];
	require_remembered(visibility);
	return 0;
}

/* Move *to back to the first of a word's offsets on the way from "from". */
static void
stop_short(int64 from, int64 *to, int64 first, uint64 bits)
{
	if (from < *to && (bits &= mq_bits_between(first, from + 1, *to)) != 0)
		*to = first + pg_rightmost_one_pos64(bits);
	else if (from > *to &&
			 (bits &= mq_bits_between(first, *to + 1, from)) != 0)
		*to = first + pg_leftmost_one_pos64(bits);
}

static void
stop_short_by_walk(const MqVisibility *visibility, int queue, int64 from,
				   int64 *to)
{
	const MqRecall *recall = visibility->recall;
	MqRemovalWalk walk = {recall->topic->id, recall->xmax, PG_UINT64_MAX};
	MqPastRemoval removal;

	while (mq_removal_history_next(&walk, &removal))
		if (removal.queue == queue && is_unseen(visibility, removal.xid))
			stop_short(from, to, removal.first, removal.bits);
}

/*
 * For a reader that has passed tombstones, in either direction: the first offset
 * between the two that has an unseen remover, or else "to".
 */
int64
mq_next_recalled(MqVisibility *visibility, int queue, int64 from, int64 to)
{
	bool is_forward = from < to;
	int64 first = mq_word_start(from);

	if (to - from == (is_forward ? 1 : -1) || queue < 0 ||
		!mq_recall_is_needed(visibility))
		return to;
	for (int probes = 0;
		 is_forward ? first < to : first + MQ_WORD_OFFSETS > to + 1;
		 first += is_forward ? MQ_WORD_OFFSETS : -MQ_WORD_OFFSETS)
	{
		if (++probes > MAX_PROBES)
		{
			stop_short_by_walk(visibility, queue, from, &to);
			break;
		}
		stop_short(from, &to, first, unseen_in_word(visibility, queue, first));
	}
	require_remembered(visibility);
	return to;
}

/*
 * The record of a tombstone, if the snapshot does not see its remover.  Needs a
 * bracket.  The result is never damage: a new snapshot does not need the record.
 */
MqFound
mq_recall_record(MqVisibility *visibility, int queue, int64 offset,
				 const MqRecord **record)
{
	MqTopic *topic;

	if (mq_unseen_remover(visibility, queue, offset) == 0)
		return MQ_FOUND_TOMBSTONE;
	topic = visibility->recall->topic;
	*record = mq_read_even_removed(topic, queue, offset);
	if (!*record && offset >= mq_queue_min(topic, queue))
		report_gone(topic);
	return *record ? MQ_FOUND : MQ_FOUND_EXPIRED;
}

/* Expiry may pass what the archive has dropped, whatever its age was. */
static void
require_records(MqTopic *topic, const MqPastRemoval *removal)
{
	mq_begin_reading();
	for (uint64 left = removal->bits; left != 0; left &= left - 1)
	{
		int64 offset = removal->first + pg_rightmost_one_pos64(left);

		if (!mq_read_even_removed(topic, removal->queue, offset) &&
			(offset >= mq_queue_min(topic, removal->queue) ||
			 offset < mq_queue_archived(topic, removal->queue)))
			report_gone(topic);
	}
	mq_end_reading();
	mq_renew_reading();
}

/*
 * A search by key, time or position passes over a message that has gone without
 * a sign of it.  So afterwards it calls this, which fails if any has gone that
 * the snapshot would see.  Returns true if it has read records to find out.
 */
bool
mq_require_recallable(MqVisibility *visibility)
{
	const MqRecall *recall;
	MqPastRemoval removal;
	MqShedding shedding;
	MqRemovalWalk walk;
	Check *known;
	Check check;
	bool has_read = false;

	if (!mq_recall_is_needed(visibility))
		return false;
	recall = visibility->recall;
	shedding = mq_last_shedding();
	check = (Check){recall->topic->id, shedding.count, recall->xmax,
					visibility->snapshot->xcnt, visibility->snapshot->subxcnt};
	known = &checks[recall->topic->id % REMEMBERED_CHECKS];
	walk = (MqRemovalWalk){recall->topic->id, recall->xmax, shedding.before};
	if (memcmp(known, &check, sizeof(check)) == 0)
		walk.before = 0;
	while (mq_removal_history_next(&walk, &removal))
	{
		CHECK_FOR_INTERRUPTS();
		if (!is_unseen(visibility, removal.xid))
			continue;
		require_records(recall->topic, &removal);
		has_read = true;
	}
	require_remembered(visibility);
	if (shedding.count % 2 == 0)
		*known = check;
	return has_read;
}

/*
 * Call after reading the delayed queue, with what mq_truncated_to() says of it,
 * and go on with mq_next_cancelled().
 */
MqCancelled
mq_recall_cancelled(MqVisibility *visibility, int64 truncated_to)
{
	const MqRecall *recall = visibility->recall;
	MqCancellers cancellers = mq_cancellers_of(recall->topic);

	if (cancellers.all.highest_xid == 0)
		return (MqCancelled){0};
	widen_snapshot(visibility);
	if (!may_miss(visibility, cancellers.all))
		return (MqCancelled){0};
	return (MqCancelled){{recall->topic->id, recall->xmax, PG_UINT64_MAX},
						 Max(truncated_to, cancellers.truncated_to)};
}

/*
 * The next delayed message that the snapshot sees, and whose remover it does
 * not, except at the offsets that the caller has read.  Needs a bracket.
 */
bool
mq_next_cancelled(MqVisibility *visibility, MqCancelled *cancelled,
				  MqOffsetSet *known, MqMessage *message)
{
	MqTopic *topic = visibility->recall->topic;
	MqCancellation next;

	if (cancelled->walk.topic == 0)
		return false;
	while (mq_cancellation_next(&cancelled->walk, &next))
	{
		MqAddress address = {next.position, next.offset, MQ_DELAYED_QUEUE};
		MqDamage ignored;

		CHECK_FOR_INTERRUPTS();
		mq_renew_reading();
		if (next.offset < cancelled->first ||
			!is_unseen(visibility, next.xid) ||
			mq_offset_set_has(known, next.offset))
			continue;
		if (mq_read_pending(topic, &address, message, &ignored) != MQ_FOUND)
			report_gone(topic);
		message->is_recalled = true;
		if (mq_sender_status(visibility, message) == MQ_COMMITTED)
			return true;
	}
	if (may_miss(visibility, mq_cancellers_of(topic).forgotten))
		report_forgotten(topic);
	cancelled->walk.topic = 0;
	return false;
}
