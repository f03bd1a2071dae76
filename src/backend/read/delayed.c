/*
 * delayed.c
 *	  Reading a topic's delayed messages, each once, while they move.
 *
 * Cleaning relocates a delayed message, and another transaction may reschedule
 * it.  Either way its entry goes, and a successor joins the end of the queue.
 * So a scan follows that end, and remembers which messages it has met.  The
 * successors that this transaction has made are in its buffer, and come last.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/hsearch.h"

#include "backend/read/delayed.h"
#include "backend/read/visibility.h"
#include "backend/send/buffer.h"
#include "log/read/reader.h"
#include "log/request.h"
#include "store/files/readers.h"

typedef struct Met
{
	MqMessageIdentity identity;
	int64 offset;
} Met;

struct MqDelayedScan
{
	MqTopic *topic;
	MqVisibility *visibility;
	MemoryContext context;
	HTAB *met; /* those given, and those that are too new */

	int64 offset;
	int64 end;
	bool awaits_successor; /* which may still be in the ring */

	bool is_past_queue;
	MqBufferScan own;
};

/*
 * Its memory is the current context's.  "from_end" is for a caller who picks the
 * entries with mq_delayed_read(), and then scans for what has moved meanwhile.
 */
MqDelayedScan *
mq_delayed_begin(MqTopic *topic, MqVisibility *visibility, bool from_end)
{
	HASHCTL control = {.keysize = sizeof(MqMessageIdentity),
					   .entrysize = sizeof(Met),
					   .hcxt = CurrentMemoryContext};
	MqDelayedScan *scan = palloc(sizeof(MqDelayedScan));
	int64 end;

	mq_wait_for_topic(topic);
	end = mq_queue_next(topic, MQ_DELAYED_QUEUE);
	*scan = (MqDelayedScan){.topic = topic,
							.visibility = visibility,
							.context = CurrentMemoryContext,
							.met = hash_create("mqstore delayed", 16, &control,
											   HASH_ELEM | HASH_BLOBS |
												   HASH_CONTEXT),
							.offset = from_end ? end : 0,
							.end = end};
	return scan;
}

static bool
has_gone(MqTopic *topic, int64 offset)
{
	return mq_is_removed(topic, &(MqAddress){.queue = MQ_DELAYED_QUEUE,
											 .offset = offset}) ||
		   !mq_queue_has(topic, MQ_DELAYED_QUEUE, offset);
}

/* Restoring a dump twice makes two messages with one identity. */
static bool
was_met(MqDelayedScan *scan, const MqMessage *message, HASHACTION action)
{
	MqMessageIdentity identity = mq_identity_of(message);
	bool found;
	Met *met = hash_search(scan->met, &identity, action, &found);

	if (met && !found)
		met->offset = message->address.offset;
	if (!found || met->offset == message->address.offset)
		return found;
	return (message->is_settled || mq_is_rescheduled(message)) &&
		   has_gone(scan->topic, met->offset);
}

static bool
read_entry(MqDelayedScan *scan, int64 offset, MqMessage *message)
{
	MqAddress address = {.queue = MQ_DELAYED_QUEUE, .offset = offset};
	MqDamage damage;
	MqFound found = mq_read_queued(scan->topic, address.queue, offset, message,
								   &damage);

	if (found == MQ_FOUND_DAMAGE && !mq_is_removed(scan->topic, &address))
		mq_meet_damage(&damage);
	return found == MQ_FOUND;
}

/* MQ_NOT_YET only while its commit is under way, or if it is too new. */
static MqSight
meet(MqDelayedScan *scan, int64 offset, MqMessage *message)
{
	MqVisibility *visibility = scan->visibility;
	bool is_shown = true;
	MqSight sight;

	CHECK_FOR_INTERRUPTS();
	if (!read_entry(scan, offset, message))
		return MQ_GONE;
	sight = mq_present_visibility(visibility, visibility->snapshot->curcid,
								  scan->topic, message);
	if (sight == MQ_GONE &&
		(mq_is_rescheduled(message) ||
		 !mq_is_running(message->xid, visibility->snapshot)))
		scan->awaits_successor |= !was_met(scan, message, HASH_FIND);
	if (sight != MQ_VISIBLE)
		return sight;

	if (mq_is_rescheduled_since(visibility->snapshot, message) &&
		!was_met(scan, message, HASH_FIND))
	{
		is_shown = mq_sees_first_send(visibility->snapshot, scan->topic,
									  message);
		if (is_shown && !read_entry(scan, offset, message))
			return MQ_GONE;
	}
	return !was_met(scan, message, HASH_ENTER) && is_shown ? MQ_VISIBLE :
															 MQ_GONE;
}

/* False if that offset has nothing to give.  Needs a bracket. */
bool
mq_delayed_read(MqDelayedScan *scan, int64 offset, MqMessage *message)
{
	MqSight sight = meet(scan, offset, message);

	/* Its commit may end before the caller comes to the entry that it replaces. */
	if (sight == MQ_NOT_YET && mq_is_rescheduled(message))
		scan->offset = Min(scan->offset, offset);
	return sight == MQ_VISIBLE;
}

static bool
has_grown(MqDelayedScan *scan)
{
	if (scan->awaits_successor)
		mq_wait_for_topic(scan->topic);
	scan->awaits_successor = false;
	mq_wait_while_half_applied();
	scan->end = mq_queue_next(scan->topic, MQ_DELAYED_QUEUE);
	return scan->offset < scan->end;
}

static bool
next_stored(MqDelayedScan *scan, MqMessage *message)
{
	for (;;)
	{
		int64 offset = scan->offset =
			Max(scan->offset, mq_queue_min(scan->topic, MQ_DELAYED_QUEUE));

		if (offset >= scan->end && !has_grown(scan))
			return false;
		mq_read_soon(scan->topic, MQ_DELAYED_QUEUE, offset, scan->end);
		if (meet(scan, scan->offset++, message) == MQ_VISIBLE)
			return true;
		mq_renew_reading();
	}
}

/* Needs a bracket. */
bool
mq_delayed_next(MqDelayedScan *scan, MqMessage *message)
{
	CommandId command = scan->visibility->snapshot->curcid;
	uint32 ignored;

	if (!scan->is_past_queue)
	{
		MemoryContext caller;

		if (next_stored(scan, message))
			return true;
		caller = MemoryContextSwitchTo(scan->context);
		mq_buffer_scan_begin(&scan->own, scan->topic->id, command);
		MemoryContextSwitchTo(caller);
		scan->is_past_queue = true;
	}
	while (mq_buffer_next(&scan->own, &ignored, message))
		if (message->address.queue == MQ_DELAYED_QUEUE &&
			mq_is_rescheduled(message) && mq_buffer_shows(message, command))
			return true;
	return false;
}
