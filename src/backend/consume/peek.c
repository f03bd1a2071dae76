/*
 * peek.c
 *	  Listing what a group has yet to get, without taking it.
 *
 * The due retries come first, and then the unread messages.  Each part is in
 * the order of the log.  Like the views, a peek sees what has committed and
 * what its own transaction has done, so another's open pull hides nothing.  It
 * takes no claim or hold and makes no subscriber, and so runs on a standby.
 */
#include "postgres.h"

#include "lib/binaryheap.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "array.h"
#include "backend/consume/inspect.h"
#include "backend/consume/move.h"
#include "backend/consume/peek.h"
#include "backend/read/cursor.h"
#include "backend/read/visibility.h"
#include "log/request.h"

/* A cursor that ends with each stretch of unread offsets. */
typedef struct QueueReader
{
	MqCursor cursor;
	int64 queue_end; /* when the peek began */
} QueueReader;

struct MqPeek
{
	MqTopic *topic;
	MqGroup group;
	NameData consumer;
	MqVisibility visibility;
	TimestampTz now;

	MqPendingScan *pending; /* NULL if the group has no pending message */
	MqAddress *retries;
	size_t retry_count;
	size_t next_retry;

	binaryheap *readers; /* those that stand at an entry */
	bool first_is_used;
};

typedef struct Stretch
{
	int queue;
	int64 after;
	int64 from;
	int64 to;
} Stretch;

static bool
is_due(const MqDelivery *delivery, TimestampTz now)
{
	return mq_delivery_state(delivery, now) == MQ_RETRYING &&
		   delivery->due_at <= now;
}

static int
compare_retries(const void *a, const void *b)
{
	const MqAddress *left = a;
	const MqAddress *right = b;

	if (left->position != right->position)
		return MQ_COMPARE(left->position, right->position);
	return mq_address_compare(left, right);
}

static void
list_retries(MqPeek *peek)
{
	MqPendingScan *scan = mq_pending_scan_begin(peek->topic, peek->group.id,
												false);
	MqAddress last = {.queue = -1};
	MqPendingInfo info;

	while (mq_pending_scan_next(scan, &info))
	{
		MqAddress address = info.delivery.address;

		CHECK_FOR_INTERRUPTS();
		peek->pending = scan;
		if (!is_due(&info.delivery, peek->now))
			continue;

		/* Cleaning copies a message forward, but its queue keeps its order. */
		if (address.queue == last.queue)
			address.position = Max(address.position, last.position);
		peek->retries = mq_grow_array(CurrentMemoryContext, peek->retries,
									  peek->retry_count, sizeof(MqAddress));
		peek->retries[peek->retry_count++] = last = address;
	}
	if (!peek->pending)
		mq_pending_scan_end(scan);
	if (peek->retry_count > 1)
		qsort(peek->retries, peek->retry_count, sizeof(MqAddress),
			  compare_retries);
}

/* Each is looked up again: the query may have changed it, or stood still. */
static bool
next_retry(MqPeek *peek, MqMessage *message, int32 *attempt)
{
	while (peek->next_retry < peek->retry_count)
	{
		MqPendingInfo info;

		CHECK_FOR_INTERRUPTS();
		if (mq_pending_scan_find(peek->pending,
								 &peek->retries[peek->next_retry++], &info) &&
			is_due(&info.delivery, peek->now) &&
			mq_pending_scan_read(peek->pending, &info, message) &&
			mq_message_visibility(&peek->visibility,
								  peek->visibility.snapshot->curcid,
								  peek->topic, message,
								  &(MqRemover){0}) == MQ_VISIBLE)
		{
			*attempt = mq_delivery_at(info.delivery, peek->now).attempt;
			return true;
		}
	}
	return false;
}

static void
find_stretch(const MqSubscriber *subscriber, void *argument)
{
	Stretch *stretch = argument;
	MqView view = mq_subscriber_view(subscriber, stretch->queue);

	if (mq_view_exists(subscriber))
		stretch->from =
			mq_bookmark_next_unread(&subscriber->bookmarks[stretch->queue],
									&view, stretch->after, &stretch->to);
}

/*
 * Set the cursor to the next unread offsets; false if there are none.  A
 * subscriber that does not exist has read all of a queue or none of it.
 */
static bool
next_stretch(const MqPeek *peek, QueueReader *reader, bool if_absent_all_read)
{
	MqCursor *cursor = &reader->cursor;
	Stretch stretch = {.queue = cursor->queue,
					   .after = cursor->offset,
					   .from = if_absent_all_read ? PG_INT64_MAX :
													cursor->offset,
					   .to = PG_INT64_MAX};

	mq_subscribers_visit(&peek->topic->subscribers, peek->group.id,
						 NameStr(peek->consumer), find_stretch, &stretch);
	cursor->offset = Min(stretch.from, reader->queue_end);
	cursor->end = Min(stretch.to, reader->queue_end);
	return cursor->offset < cursor->end;
}

/* Move to an unread entry that may pass the filter.  A drop ends the peek. */
static bool
find_entry(const MqPeek *peek, QueueReader *reader)
{
	while (!mq_cursor_peek(&reader->cursor))
		if (!next_stretch(peek, reader, true))
			return false;
	return true;
}

/* A binaryheap has its greatest element first. */
static int
compare_readers(Datum a, Datum b, void *argument pg_attribute_unused())
{
	return MQ_COMPARE(
		((QueueReader *) DatumGetPointer(b))->cursor.entry.position,
		((QueueReader *) DatumGetPointer(a))->cursor.entry.position);
}

static void
open_queues(MqPeek *peek)
{
	MqTopic *topic = peek->topic;
	QueueReader *readers = palloc(topic->head.queues * sizeof(QueueReader));

	/* Where its first pull would put a consumer that has yet to pull. */
	bool starts_at_end = peek->group.broadcast && peek->group.start_latest;

	peek->readers = binaryheap_allocate(topic->head.queues, compare_readers,
										NULL);
	for (int q = 0; q < topic->head.queues; q++)
	{
		QueueReader *reader = &readers[q];

		mq_cursor_open(&reader->cursor, topic, q, mq_first_offset(topic, q),
					   &peek->group.filter, &peek->visibility);
		reader->queue_end = reader->cursor.end;
		if (next_stretch(peek, reader, starts_at_end) &&
			find_entry(peek, reader))
			binaryheap_add_unordered(peek->readers, PointerGetDatum(reader));
	}
	binaryheap_build(peek->readers);
}

/* It may have been leased since its stretch was found to be unread. */
static bool
is_pending(const MqPeek *peek, const MqMessage *message)
{
	MqPendingInfo ignored;

	return peek->pending &&
		   mq_pending_scan_find(peek->pending, &message->address, &ignored);
}

/* Looks no further than the message that it returns: the next may be damaged. */
static bool
next_unread(MqPeek *peek, MqMessage *message)
{
	while (!binaryheap_empty(peek->readers))
	{
		Datum first = binaryheap_first(peek->readers);
		QueueReader *reader = (QueueReader *) DatumGetPointer(first);
		MqCursor *cursor = &reader->cursor;

		if (!peek->first_is_used && mq_cursor_read(cursor, message))
		{
			peek->first_is_used = true;
			if (!is_pending(peek, message))
				return true;
		}

		/* A commit that is under way hides only its own messages. */
		if (peek->first_is_used || cursor->blocked)
			mq_cursor_step(cursor);
		peek->first_is_used = false;
		if (find_entry(peek, reader))
			binaryheap_replace_first(peek->readers, first);
		else
			(void) binaryheap_remove_first(peek->readers);
	}
	return false;
}

MqPeek *
mq_peek_begin(MqTopic *topic, const MqGroup *group, const char *consumer)
{
	MqPeek *peek = palloc0(sizeof(MqPeek));

	peek->topic = topic;
	mq_group_copy(group, &peek->group);
	namestrcpy(&peek->consumer, group->broadcast ? consumer : "");
	mq_wait_for_topic(topic);
	mq_meet_loss(topic, false);
	peek->now = GetCurrentTimestamp();
	if (!peek->group.broadcast)
		list_retries(peek);
	open_queues(peek);
	return peek;
}

bool
mq_peek_next(MqPeek *peek, Snapshot snapshot, MqMessage *message,
			 int32 *attempt)
{
	peek->visibility.snapshot = snapshot;
	*attempt = 1;
	return next_retry(peek, message, attempt) || next_unread(peek, message);
}
