/*
 * delayed.c
 *	  Reading the delayed messages that a snapshot sees, each once.
 *
 * Cleaning relocates a delayed message to the end of its queue, so a scan
 * follows that end, and remembers what it has given.  Then it recalls those that
 * others have cancelled or rescheduled since the snapshot.  Last come those that
 * this transaction has rescheduled, from its buffer.  One that fires meanwhile
 * may be left out.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "backend/read/delayed.h"
#include "backend/read/visibility.h"
#include "backend/send/buffer.h"
#include "log/read/reader.h"
#include "log/read/recall.h"
#include "log/request.h"
#include "store/files/readers.h"

struct MqDelayedScan
{
	MqTopic *topic;
	MqVisibility *visibility;
	MqRecall recall;
	HTAB *given; /* their origins */
	MqOffsetSet given_offsets;

	int64 offset;
	int64 end;
	bool is_past_queue;
	MqCancelled cancelled;
	MqBufferScan own;
};

/*
 * Its memory is the current context's.  "from_end" is for a caller who picks the
 * entries with mq_delayed_read(), and then scans for those that it could not.
 */
MqDelayedScan *
mq_delayed_begin(MqTopic *topic, MqVisibility *visibility, bool from_end)
{
	HASHCTL control = {.keysize = sizeof(uint64),
					   .entrysize = sizeof(uint64),
					   .hcxt = CurrentMemoryContext};
	MqDelayedScan *scan = palloc0(sizeof(MqDelayedScan));

	mq_wait_for_topic(topic);
	scan->topic = topic;
	scan->visibility = visibility;
	mq_recall_begin(scan->visibility, &scan->recall, topic);
	scan->given = hash_create("mqstore delayed", 16, &control,
							  HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	scan->end = mq_queue_next(topic, MQ_DELAYED_QUEUE);
	scan->offset = from_end ? scan->end : 0;
	mq_buffer_scan_begin(&scan->own, topic->id, visibility->snapshot->curcid);
	return scan;
}

static bool
was_given(MqDelayedScan *scan, const MqMessage *message, HASHACTION action)
{
	bool found;

	(void) hash_search(scan->given, &message->origin, action, &found);
	return found;
}

/* For a message that may have fired since. */
bool
mq_delayed_has_given(MqDelayedScan *scan, const MqMessage *message)
{
	return was_given(scan, message, HASH_FIND);
}

/* False if that offset has nothing to give.  Needs a bracket. */
bool
mq_delayed_read(MqDelayedScan *scan, int64 offset, MqMessage *message)
{
	MqAddress address = {.queue = MQ_DELAYED_QUEUE, .offset = offset};
	MqRemover ignored;
	MqDamage damage;
	MqFound found;

	CHECK_FOR_INTERRUPTS();
	found = mq_read_queued(scan->topic, address.queue, offset, message,
						   &damage);
	if (found == MQ_FOUND_DAMAGE && !mq_is_removed(scan->topic, &address))
		mq_meet_damage(&damage);
	if (found != MQ_FOUND ||
		mq_message_visibility(scan->visibility,
							  scan->visibility->snapshot->curcid, scan->topic,
							  message, &ignored) != MQ_VISIBLE)
		return false;
	mq_offset_set_add(&scan->given_offsets, GetMemoryChunkContext(scan),
					  offset, offset + 1);
	return !was_given(scan, message, HASH_ENTER);
}

static bool
next_in_queue(MqDelayedScan *scan, MqMessage *message)
{
	for (;;)
	{
		int64 first = mq_queue_min(scan->topic, MQ_DELAYED_QUEUE);

		scan->offset = Max(scan->offset, first);
		if (scan->offset >= scan->end)
		{
			mq_wait_while_half_applied();
			scan->end = mq_queue_next(scan->topic, MQ_DELAYED_QUEUE);
		}
		if (scan->offset >= scan->end)
			return false;
		mq_read_soon(scan->topic, MQ_DELAYED_QUEUE, scan->offset, scan->end);
		if (mq_delayed_read(scan, scan->offset++, message))
			return true;
		mq_renew_reading();
	}
}

static bool
next_own(MqDelayedScan *scan, MqMessage *message)
{
	uint32 ignored;

	while (mq_buffer_next(&scan->own, &ignored, message))
		if (message->address.queue == MQ_DELAYED_QUEUE &&
			mq_is_rescheduled(message) &&
			mq_buffer_shows(message, scan->own.command))
			return true;
	return false;
}

/* Needs a bracket. */
bool
mq_delayed_next(MqDelayedScan *scan, MqMessage *message)
{
	if (!scan->is_past_queue)
	{
		if (next_in_queue(scan, message))
			return true;
		scan->is_past_queue = true;
		scan->cancelled =
			mq_recall_cancelled(scan->visibility,
								mq_truncated_to(scan->topic,
												MQ_DELAYED_QUEUE));
	}
	while (mq_next_cancelled(scan->visibility, &scan->cancelled,
							 &scan->given_offsets, message))
		if (!was_given(scan, message, HASH_ENTER))
			return true;
	return next_own(scan, message);
}
