/*
 * peek.c
 *	  Listing what a group has yet to get, without taking it.
 *
 * The due retries come first, and then the unread messages.  Each part is in
 * the order of the log.  Like the views, a peek sees what has committed and
 * what its own transaction has done, so another's open pull hides nothing.  It
 * takes no claim or hold and makes no subscriber, and so runs on a standby.
 *
 * Both parts are fixed at the start, like a query's snapshot.  Otherwise a
 * message that goes from one to the other would show twice, or not at all.
 */
#include "postgres.h"

#include "lib/binaryheap.h"
#include "miscadmin.h"
#include "utils/timestamp.h"

#include "array.h"
#include "backend/consume/inspect.h"
#include "backend/consume/lag.h"
#include "backend/consume/peek.h"
#include "backend/read/cursor.h"
#include "backend/read/visibility.h"
#include "log/request.h"

typedef struct Retry
{
	MqAddress address; /* its position only serves to sort */
	int32 attempt;
} Retry;

/* A cursor that ends with each stretch of unread offsets. */
typedef struct QueueReader
{
	MqCursor cursor;
	int64 queue_end; /* when the peek began */
	MqOffsetSet unread;
	size_t next_stretch;
} QueueReader;

struct MqPeek
{
	MqTopic *topic;
	MqGroup group;
	MqVisibility visibility;

	MqPendingScan *pending;
	Retry *retries;
	size_t retry_count;
	size_t next_retry;

	binaryheap *readers; /* those that stand at an entry */
	bool first_is_used;
};

static int
compare_retries(const void *a, const void *b)
{
	const MqAddress *left = &((const Retry *) a)->address;
	const MqAddress *right = &((const Retry *) b)->address;

	if (left->position != right->position)
		return MQ_COMPARE(left->position, right->position);
	return mq_address_compare(left, right);
}

/* Call in the order of their addresses. */
static void
add_if_due(MqPeek *peek, const MqDelivery *delivery)
{
	/* Not the peek's start: the delivery may have been released since. */
	TimestampTz now = GetCurrentTimestamp();
	Retry retry = {delivery->address, mq_delivery_at(*delivery, now).attempt};
	const MqAddress *last = peek->retry_count > 0 ?
								&peek->retries[peek->retry_count - 1].address :
								NULL;

	if (mq_delivery_state(delivery, now) != MQ_RETRYING ||
		delivery->due_at > now)
		return;

	/* Cleaning copies a message forward, but its queue keeps its order. */
	if (last && last->queue == retry.address.queue)
		retry.address.position = Max(retry.address.position, last->position);
	peek->retries = mq_grow_array(CurrentMemoryContext, peek->retries,
								  peek->retry_count, sizeof(Retry));
	peek->retries[peek->retry_count++] = retry;
}

/* Also takes out of "unread" what has become pending since that was copied. */
static void
list_retries(MqPeek *peek, MqOffsetSet *unread)
{
	int queues = peek->topic->head.queues;
	MqOffsetSet *taken = palloc0(queues * sizeof(MqOffsetSet));
	MqPendingInfo info;

	peek->retries = NULL;
	peek->retry_count = 0;
	peek->pending = mq_pending_scan_begin(peek->topic, peek->group.id, false);
	while (mq_pending_scan_next(peek->pending, &info))
	{
		const MqAddress *address = &info.delivery.address;

		CHECK_FOR_INTERRUPTS();
		add_if_due(peek, &info.delivery);
		if (mq_offset_set_has(&unread[address->queue], address->offset))
			mq_offset_set_add(&taken[address->queue], CurrentMemoryContext,
							  address->offset, address->offset + 1);
	}
	for (int q = 0; q < queues; q++)
		if (taken[q].count > 0)
			unread[q] = mq_offsets_without(&unread[q], &taken[q]);
	if (peek->retry_count > 1)
		qsort(peek->retries, peek->retry_count, sizeof(Retry),
			  compare_retries);
}

/* From its entry, or from its queue if it has ceased to be pending. */
static bool
read_retry(MqPeek *peek, const MqAddress *address, MqMessage *message)
{
	MqPendingInfo info;
	MqCursor cursor;

	if (mq_pending_scan_find(peek->pending, address, &info) &&
		mq_pending_scan_read(peek->pending, &info, message))
		return mq_message_visibility(&peek->visibility,
									 peek->visibility.snapshot->curcid,
									 peek->topic, message,
									 &(MqRemover){0}) == MQ_VISIBLE;
	mq_cursor_open(&cursor, peek->topic, address->queue, address->offset, NULL,
				   &peek->visibility);
	return mq_cursor_read(&cursor, message);
}

static bool
next_retry(MqPeek *peek, MqMessage *message, int32 *attempt)
{
	while (peek->next_retry < peek->retry_count)
	{
		const Retry *retry = &peek->retries[peek->next_retry++];

		CHECK_FOR_INTERRUPTS();
		if (read_retry(peek, &retry->address, message))
		{
			*attempt = retry->attempt;
			return true;
		}
	}
	return false;
}

/* Move to an unread entry that may pass the filter. */
static bool
find_entry(QueueReader *reader)
{
	MqCursor *cursor = &reader->cursor;

	while (!mq_cursor_peek(cursor))
	{
		const MqOffsetRange *stretch;

		CHECK_FOR_INTERRUPTS();
		if (reader->next_stretch == reader->unread.count)
			return false;
		stretch = &reader->unread.ranges[reader->next_stretch++];
		cursor->offset = Max(cursor->offset, stretch->from);
		cursor->end = Min(stretch->to, reader->queue_end);
	}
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
open_queues(MqPeek *peek, const MqOffsetSet *unread)
{
	MqTopic *topic = peek->topic;
	QueueReader *readers = palloc0(topic->head.queues * sizeof(QueueReader));

	peek->readers = binaryheap_allocate(topic->head.queues, compare_readers,
										NULL);
	for (int q = 0; q < topic->head.queues; q++)
	{
		QueueReader *reader = &readers[q];

		mq_cursor_open(&reader->cursor, topic, q, 0, &peek->group.filter,
					   &peek->visibility);
		reader->queue_end = reader->cursor.end;
		reader->cursor.end = 0;
		reader->unread = unread[q];
		if (find_entry(reader))
			binaryheap_add_unordered(peek->readers, PointerGetDatum(reader));
	}
	binaryheap_build(peek->readers);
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
			return true;
		}

		/* A commit that is under way hides only its own messages. */
		if (peek->first_is_used || cursor->blocked)
			mq_cursor_step(cursor);
		peek->first_is_used = false;
		if (find_entry(reader))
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
	MqOffsetSet *unread;
	uint32 seeks;

	peek->topic = topic;
	mq_group_copy(group, &peek->group);
	mq_wait_for_topic(topic);
	mq_meet_loss(topic, false);
	if (group->broadcast)
		unread = mq_copy_unread(topic, group->id, consumer,
								group->start_latest);
	else
		do
		{
			seeks = mq_count_seeks(topic, group->id);
			unread = mq_copy_unread(topic, group->id, "", false);
			list_retries(peek, unread);
		} while (seeks != mq_count_seeks(topic, group->id));
	open_queues(peek, unread);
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
