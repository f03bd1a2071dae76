/*
 * dump_messages.c
 *	  Dumping a topic's messages, wherever each is by now.
 *
 * A snapshot says which messages exist, but not where they are: while the dump
 * reads, the worker moves them from the prepared queue to the delayed one, and
 * from both to their own.  So the dump goes in these phases:
 *
 * 1. The numbered queues, merged in log order, up to where they end now.
 * 2. The prepared queue, then the delayed one.
 * 3. The delayed messages that were cancelled or rescheduled after the
 *	  snapshot, from the commitlog.
 * 4. What the numbered queues have gained since the first phase.
 *
 * A message only moves on from the second phase's queues to the fourth's, so
 * none is missed.  One that is met a second time is left out.  One that fires
 * during the second phase is dumped as delayed all the same, or it would
 * overtake those that were met in time.  Delays that are due at one moment fire
 * in the dump's order, so for those the fourth phase is brought forward.
 *
 * One that was deleted after the snapshot is read where its tombstone points,
 * since the same transaction may have put it into a table.  So is one that
 * compaction has taken meanwhile, if a group had yet to read it, or if it ends a
 * key, whose value may be in the dump already.
 *
 * A pending message may have left its queue.  It is dumped as "left over", in
 * its old place among the others, so that a retry still comes before its key's
 * later messages.  If the first phase's messages went out as rows of the
 * topic's table, it is too late for that, and those left over come last.  The
 * fourth phase then also has whatever the table's scan passed over, such as a
 * fired delay that a synchronous standby had yet to confirm.
 */
#include "postgres.h"

#include "lib/binaryheap.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "backend/read/visibility.h"
#include "dump/dump_messages.h"
#include "log/read/reader.h"
#include "log/request.h"
#include "store/files/readers.h"

typedef enum Phase
{
	QUEUES,
	PREPARED,
	DELAYED,
	CANCELLED,
	TAILS,
	LATE_LEFT_OVER,
	DONE
} Phase;

/* A numbered queue, and its next message. */
typedef struct Source
{
	int queue;
	int64 offset;
	int64 end;
	MqLandmark *left_over; /* if that is one which has left the queue */
	uint64 position;	   /* if not */
	TimestampTz stored_at; /* 0 until it is needed */
} Source;

struct MqMessageDump
{
	MqHistory *history;
	MqPast *past;
	MqTopic *topic;
	MqQueueRanks *ranks;
	const MqItemSink *sink;
	MqVisibility visibility;

	Phase phase;
	int64 next; /* where the phase is: an offset, or an index */
	int64 end;
	int queue;

	Source *sources;
	binaryheap *merge; /* of the sources that have a next message */

	HTAB *waiting;			   /* the origin of each that was dumped as such */
	uint64 delayed_from;	   /* the log's end when that phase began, or 0 */
	bool has_passed_tombstone; /* there, since the last merge began */
	uint64 *cancelled;		   /* positions */
	int64 left_over_count;
};

static void
put_message(MqMessageDump *dump, MqItemKind kind, const MqMessage *message)
{
	MqItem item = mq_message_item(kind, message);

	mq_put_item(dump->sink, &item);
}

/*
 * A message that moves on leaves its tombstone a moment before it is counted in
 * its next queue.  So let the writer finish the record.
 */
static int64
queue_end(MqMessageDump *dump, int queue)
{
	mq_wait_while_half_applied();
	mq_wait_for_topic(dump->topic);
	return mq_queue_next(dump->topic, queue);
}

/* Whether a tombstone in a numbered queue is of a removal after the snapshot. */
static bool
was_deleted(MqMessageDump *dump, int queue, int64 offset)
{
	if (!mq_find_deleted(dump->history, dump->past))
		dump->past->lacks_records = true;
	return mq_offset_set_has(&dump->past->deleted[queue], offset);
}

/* The same for a removal that has no verdict, and may still be in the ring. */
static bool
is_too_new(const MqMessageDump *dump, const MqRemover *remover)
{
	return remover->xid != 0 && XidInMVCCSnapshot((TransactionId) remover->xid,
												  dump->visibility.snapshot);
}

/* False if the snapshot does not see it; or, and noted, if it has gone. */
static bool
read_deleted(MqMessageDump *dump, int queue, int64 offset, MqMessage *message)
{
	const MqRecord *record = mq_read_even_removed(dump->topic, queue, offset);

	if (!record)
	{
		dump->past->lacks_records = true;
		return false;
	}
	mq_record_message(record, message);
	message->decided = MQ_ALL_DECIDED; /* or nobody could have deleted it */
	if (mq_sender_status(&dump->visibility, message) != MQ_COMMITTED)
		return false;

	/* It is too late to give it its place among the table's rows. */
	dump->past->lacks_records |= dump->past->scanned != NULL;
	return true;
}

/* Read a message; one that the snapshot does not see counts as a tombstone. */
static MqFound
read_visible(MqMessageDump *dump, int queue, int64 offset, MqMessage *message)
{
	MqRemover remover = {0};
	MqSight sight = MQ_GONE;
	MqDamage damage;
	MqFound found = mq_read_queued(dump->topic, queue, offset, message,
								   &damage);

	if (found == MQ_FOUND_DAMAGE &&
		!mq_is_removed(dump->topic,
					   &(MqAddress){.queue = queue, .offset = offset}))
		mq_meet_damage(&damage);
	if (found == MQ_FOUND)
		sight = mq_message_visibility(&dump->visibility, MQ_ALL_COMMANDS,
									  dump->topic, message, &remover);
	if (found == MQ_FOUND && sight != MQ_VISIBLE)
		found = MQ_FOUND_TOMBSTONE;

	if (found == MQ_FOUND_TOMBSTONE && sight == MQ_GONE && queue >= 0 &&
		(is_too_new(dump, &remover) || was_deleted(dump, queue, offset)) &&
		read_deleted(dump, queue, offset, message))
		found = MQ_FOUND;
	return found;
}

/* Whether it was dumped as a waiting message; if not, it may be now. */
static bool
was_waiting(MqMessageDump *dump, const MqMessage *message, HASHACTION action)
{
	bool is_known;

	(void) hash_search(dump->waiting, &message->origin, action, &is_known);
	return is_known;
}

/* Go past an offset that has no message, and any others like it. */
static void
skip(MqMessageDump *dump, Source *source, MqFound found)
{
	int64 from = source->offset;

	source->offset = mq_queue_skip(dump->topic, source->queue, from, 1);

	/* The archive passes many tombstones at once, and some may be too new. */
	if (found == MQ_FOUND_TOMBSTONE && source->offset > from + 1 &&
		(!mq_find_deleted(dump->history, dump->past) ||
		 dump->past->deleted[source->queue].count > 0 ||
		 from < mq_queue_min(dump->topic, source->queue)))
		source->offset = from + 1;
	if (dump->past->scanned)
		from = Max(from, dump->past->scanned->queues[source->queue].end);
	if (found == MQ_FOUND_EXPIRED)
		mq_offset_set_add(&dump->ranks[source->queue].expired,
						  GetMemoryChunkContext(dump), from, source->offset);
}

/* Find a queue's next message; false if it has none. */
static bool
find_next(MqMessageDump *dump, Source *source)
{
	source->left_over = NULL;
	source->stored_at = 0;
	while (source->offset < source->end)
	{
		MqDamage damage;
		MqMessage deleted;
		MqEntry entry;
		MqFound found;

		CHECK_FOR_INTERRUPTS();
		if (dump->past->scanned &&
			mq_was_scanned(dump->past->scanned, source->queue, source->offset))
		{
			source->offset++;
			continue;
		}
		found = mq_queue_entry(dump->topic, source->queue, source->offset,
							   &entry, &damage);
		if (found == MQ_FOUND)
		{
			source->position = entry.position;
			break;
		}
		if (found == MQ_FOUND_TOMBSTONE &&
			was_deleted(dump, source->queue, source->offset) &&
			read_deleted(dump, source->queue, source->offset, &deleted))
		{
			source->position = deleted.address.position;
			source->stored_at = deleted.stored_at;
			break;
		}
		if (found == MQ_FOUND_DAMAGE)
			mq_meet_damage(&damage);
		skip(dump, source, found);
	}
	while (!dump->past->scanned &&
		   (source->left_over =
				mq_ranks_pending_before(&dump->ranks[source->queue],
										source->offset)))
	{
		MqMessage message;

		if (mq_past_read_message(dump->past, source->left_over->pending,
								 &message))
		{
			source->stored_at = message.stored_at;
			return true;
		}
		source->left_over->pending = NULL;
	}
	return source->offset < source->end;
}

static TimestampTz
stored_at(MqTopic *topic, Source *source)
{
	if (source->stored_at == 0)
		source->stored_at = mq_time_at_offset(topic, source->queue,
											  source->offset);
	return source->stored_at;
}

/*
 * The oldest is the greatest.  A left-over message may have been relocated, so only
 * its time tells its place.
 */
static int
compare_sources(Datum a, Datum b, void *argument)
{
	MqTopic *topic = argument;
	Source *left = (Source *) DatumGetPointer(a);
	Source *right = (Source *) DatumGetPointer(b);

	if (left->left_over || right->left_over)
		return MQ_COMPARE(stored_at(topic, right), stored_at(topic, left));
	return MQ_COMPARE(right->position, left->position);
}

/* From where each queue was left, up to its present end. */
static void
begin_merge(MqMessageDump *dump)
{
	for (int q = 0; q < dump->topic->head.queues; q++)
		dump->sources[q].end = queue_end(dump, q);
	for (int q = 0; q < dump->topic->head.queues; q++)
	{
		mq_begin_reading();
		if (find_next(dump, &dump->sources[q]))
			binaryheap_add(dump->merge, PointerGetDatum(&dump->sources[q]));
		mq_end_reading();
	}
}

static void
dump_left_over(MqMessageDump *dump, Source *source)
{
	MqMessage message;

	if (!mq_past_read_message(dump->past, source->left_over->pending,
							  &message))
	{
		source->left_over->pending = NULL;
		return;
	}
	put_message(dump, MQ_ITEM_LEFT_OVER, &message);
	source->left_over->is_left_over = true;
	mq_ranks_count(&dump->ranks[source->queue], source->left_over->offset);
}

/* Only a record of the worker's can be the successor of a waiting message. */
static void
dump_queued(MqMessageDump *dump, Source *source)
{
	MqMessage message;
	MqFound found;

	mq_read_soon(dump->topic, source->queue, source->offset, source->end);
	found = read_visible(dump, source->queue, source->offset, &message);
	if (found != MQ_FOUND)
	{
		skip(dump, source, found);
		return;
	}
	if (dump->phase == QUEUES || !message.is_settled ||
		!was_waiting(dump, &message, HASH_FIND))
	{
		bool was_delayed = dump->delayed_from != 0 && message.due_at != 0 &&
						   message.address.position >= dump->delayed_from;

		put_message(dump, was_delayed ? MQ_ITEM_DELAYED : MQ_ITEM_QUEUED,
					&message);
		if (!was_delayed)
			mq_ranks_count(&dump->ranks[source->queue], source->offset);
	}
	source->offset++;
}

static bool
step_in_merge(MqMessageDump *dump)
{
	Source *source;
	bool has_more;

	if (binaryheap_empty(dump->merge))
		return false;
	source = (Source *) DatumGetPointer(binaryheap_first(dump->merge));
	mq_begin_reading();
	if (source->left_over)
		dump_left_over(dump, source);
	else
		dump_queued(dump, source);
	has_more = find_next(dump, source);
	mq_end_reading();
	if (has_more)
		binaryheap_replace_first(dump->merge, PointerGetDatum(source));
	else
		(void) binaryheap_remove_first(dump->merge);
	return true;
}

/* Whether the worker may have relocated a delayed message to these offsets. */
static bool
has_relocated(MqTopic *topic, int64 offset, int64 end)
{
	for (; offset < end; offset++)
	{
		MqMessage message;
		MqDamage ignored;

		if (mq_read_queued(topic, MQ_DELAYED_QUEUE, offset, &message,
						   &ignored) != MQ_FOUND ||
			message.is_settled)
			return true;
	}
	return false;
}

static bool
step_in_waiting(MqMessageDump *dump, int queue)
{
	MqMessage message;
	MqFound found;

	if (step_in_merge(dump))
		return true;
	if (dump->next >= dump->end)
	{
		/* New sends alone must not keep us here: the snapshot sees none. */
		dump->end = queue_end(dump, queue);
		return queue == MQ_DELAYED_QUEUE &&
			   has_relocated(dump->topic, dump->next, dump->end);
	}
	mq_begin_reading();
	found = read_visible(dump, queue, dump->next, &message);
	dump->has_passed_tombstone |= found != MQ_FOUND &&
								  queue == MQ_DELAYED_QUEUE;
	if (found == MQ_FOUND && dump->has_passed_tombstone &&
		message.due_at <= GetCurrentTimestamp())
	{
		mq_end_reading();
		dump->has_passed_tombstone = false;
		begin_merge(dump);
		return true;
	}
	if (found == MQ_FOUND && !was_waiting(dump, &message, HASH_ENTER))
		put_message(dump, MQ_ITEM_DELAYED, &message);
	mq_end_reading();
	dump->next = mq_queue_skip(dump->topic, queue, dump->next, 1);
	return true;
}

static bool
step_in_cancelled(MqMessageDump *dump)
{
	MqMessage message;

	if (dump->next >= dump->end)
		return false;
	mq_begin_reading();
	if (!mq_read_cancelled(dump->cancelled[dump->next++], &message))
		dump->past->lacks_records = true;
	else if (mq_sender_status(&dump->visibility, &message) == MQ_COMMITTED &&
			 !was_waiting(dump, &message, HASH_ENTER))
		put_message(dump, MQ_ITEM_DELAYED, &message);
	mq_end_reading();
	return true;
}

/*
 * Dump the left-over messages after the table's rows.  Groups name them by number
 * and not by rank; a rank of 0 says that one must precede its queue's rows.
 */
static bool
step_in_late_left_over(MqMessageDump *dump)
{
	MqLandmark *landmark;
	MqMessage message;

	if (!dump->past->scanned || dump->queue == dump->topic->head.queues)
		return false;
	if ((size_t) dump->next == dump->ranks[dump->queue].count)
	{
		dump->queue++;
		dump->next = 0;
		return true;
	}
	landmark = &dump->ranks[dump->queue].landmarks[dump->next++];
	mq_begin_reading();
	if (landmark->pending && !landmark->is_dumped &&
		mq_past_read_message(dump->past, landmark->pending, &message))
	{
		MqItem item = mq_message_item(MQ_ITEM_LEFT_OVER, &message);

		item.rank = landmark->is_retried ? 0 : MQ_NONE;
		landmark->number = dump->left_over_count++;
		mq_put_item(dump->sink, &item);
	}
	mq_end_reading();
	return true;
}

static int64
count_offsets(const MqOffsetSet *set)
{
	int64 count = 0;

	for (size_t i = 0; i < set->count; i++)
		count += set->ranges[i].to - set->ranges[i].from;
	return count;
}

/*
 * Note if a message was deleted after the snapshot, and its tombstone expired;
 * or if that, or a truncation, may have happened unknown to us.
 */
static void
check_deleted(MqMessageDump *dump)
{
	mq_wait_for_ring();
	if (!mq_find_deleted(dump->history, dump->past))
		dump->past->lacks_records |= mq_may_have_deleted(dump->history,
														 dump->past);
	for (int q = 0; q < dump->topic->head.queues; q++)
	{
		MqOffsetSet *deleted = &dump->past->deleted[q];
		MqOffsetSet met;

		mq_offset_set_sort(deleted);
		mq_offset_set_sort(&dump->ranks[q].expired);
		met = mq_offsets_without(deleted, &dump->ranks[q].expired);
		dump->past->lacks_records |= count_offsets(&met) <
									 count_offsets(deleted);
	}
}

static void
begin_phase(MqMessageDump *dump, Phase phase)
{
	dump->phase = phase;
	dump->next = 0;
	if (phase == QUEUES || phase == TAILS)
		begin_merge(dump);
	else if (phase == PREPARED)
		dump->end = queue_end(dump, MQ_PREPARED_QUEUE);
	else if (phase == DELAYED)
	{
		dump->end = queue_end(dump, MQ_DELAYED_QUEUE);
		dump->delayed_from = mq_get(&mq_shared->applied);
	}
	else if (phase == CANCELLED)
		dump->end = mq_find_cancelled(dump->history, dump->past,
									  &dump->cancelled);
	else if (phase == DONE)
		check_deleted(dump);
}

/* In the current context, in which its steps must run too. */
MqMessageDump *
mq_message_dump_begin(MqHistory *history, MqPast *past, MqQueueRanks *ranks,
					  const MqItemSink *sink)
{
	MqMessageDump *dump = palloc(sizeof(MqMessageDump));
	int queues = past->topic->head.queues;
	HASHCTL control = {.keysize = sizeof(uint64),
					   .entrysize = sizeof(uint64),
					   .hcxt = CurrentMemoryContext};

	*dump = (MqMessageDump){
		.history = history,
		.past = past,
		.topic = past->topic,
		.ranks = ranks,
		.sink = sink,

		/* A dump keeps no offset, so it needs no standby to confirm one. */
		.visibility = {.snapshot = mq_history_snapshot(history),
					   .ignores_standbys = true},
		.sources = palloc(queues * sizeof(Source)),
		.merge = binaryheap_allocate(queues, compare_sources, past->topic),
		.waiting = hash_create("mqstore waiting", 8, &control,
							   HASH_ELEM | HASH_BLOBS | HASH_CONTEXT)};
	if (!past->scanned)
		past->read_from = mq_get(&mq_shared->applied);
	for (int q = 0; q < queues; q++)
	{
		int64 first = past->scanned ? past->scanned->queues[q].from :
									  mq_first_offset(past->topic, q);

		dump->sources[q] = (Source){.queue = q, .offset = first};
		if (!past->scanned)
			mq_offset_set_add(&ranks[q].expired, CurrentMemoryContext, 0,
							  first);
	}
	begin_phase(dump, past->scanned ? PREPARED : QUEUES);
	return dump;
}

/* Gives the sink one item at most.  False once it has had them all. */
bool
mq_message_dump_step(MqMessageDump *dump)
{
	bool goes_on = false;

	switch (dump->phase)
	{
		case QUEUES:
		case TAILS:
			goes_on = step_in_merge(dump);
			break;
		case PREPARED:
			goes_on = step_in_waiting(dump, MQ_PREPARED_QUEUE);
			break;
		case DELAYED:
			goes_on = step_in_waiting(dump, MQ_DELAYED_QUEUE);
			break;
		case CANCELLED:
			goes_on = step_in_cancelled(dump);
			break;
		case LATE_LEFT_OVER:
			goes_on = step_in_late_left_over(dump);
			break;
		case DONE:
			return false;
	}
	if (!goes_on)
		begin_phase(dump, dump->phase + 1);
	return true;
}
