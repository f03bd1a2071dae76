/*
 * trace.c
 *	  What has become of the messages with a key, in each group.
 *
 * Delayed messages come first, then those in the queues, then those that only
 * a group still has.  A message moves on in that order, so it cannot be missed,
 * and those that could be met again are remembered.  No index has the last
 * kind, so all pending entries are walked, and those below their queues read.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "backend/consume/inspect.h"
#include "backend/consume/trace.h"
#include "backend/read/removed.h"
#include "log/read/queue.h"
#include "log/read/search.h"
#include "log/xact_status.h"

/* A message, whichever queue it is in, or a place in a numbered queue. */
typedef struct Seen
{
	pg_uuid_t id;
	int64 queue;  /* MQ_DELAYED_QUEUE for the first kind */
	int64 detail; /* sent_at, or the offset */
} Seen;

typedef struct Trace
{
	MqTopic *topic;
	const MqTraceRequest *request;
	MqVisibility visibility;
	List *scans; /* of each group's pending messages */
	HTAB *seen;
	MemoryContext scratch; /* for one message */
} Trace;

static Seen
as_delayed(const MqMessage *message)
{
	return (Seen){message->head.id, MQ_DELAYED_QUEUE, message->head.sent_at};
}

static Seen
as_pending(const pg_uuid_t *id, const MqAddress *address)
{
	return (Seen){*id, address->queue, address->offset};
}

static bool
was_seen(Trace *trace, Seen seen, HASHACTION action)
{
	bool found;

	(void) hash_search(trace->seen, &seen, action, &found);
	return found;
}

/* A broadcast group is as far behind as its slowest consumer. */
static bool
is_unread(MqTopic *topic, const MqGroup *group, const MqAddress *address)
{
	List *consumers;
	ListCell *cell;

	if (!group->broadcast)
		return mq_is_unread(topic, group->id, "", address);
	consumers = mq_consumer_names(topic, group->id);
	foreach(cell, consumers)
		if (mq_is_unread(topic, group->id, lfirst(cell), address))
			return true;
	return consumers == NIL;
}

/* A row for each group.  Returns whether any has the message pending. */
static bool
emit_groups(Trace *trace, pg_uuid_t id, MqAddress address, bool is_queued)
{
	MemoryContext caller = MemoryContextSwitchTo(trace->scratch);
	bool is_pending = false;
	ListCell *group;
	ListCell *scan;

	forboth(group, trace->request->groups, scan, trace->scans)
	{
		MqTraceRow row = {.id = &id,
						  .queue = address.queue,
						  .offset = address.offset,
						  .group = lfirst(group)};
		MqPendingInfo info;
		MqMessage ignored;

		if (mq_pending_scan_find(lfirst(scan), &address, &info) &&
			mq_pending_scan_read(lfirst(scan), &info, &ignored))
			row.pending = &info;
		else
			row.is_unread = is_queued &&
							is_unread(trace->topic, row.group, &address);
		is_pending |= row.pending != NULL;
		trace->request->emit(&row, trace->request->argument);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextReset(trace->scratch);
	return is_pending;
}

static bool
next_visible(Trace *trace, MqSearch *search, MqMessage *message)
{
	for (;;)
	{
		uint64 decided = mq_get(&mq_shared->decided);

		if (!mq_search_next(search, message))
			return false;
		if (mq_message_status(&trace->visibility, message, decided) ==
				MQ_COMMITTED &&
			!mq_is_removed(trace->topic, &message->address))
			return true;
	}
}

static void
trace_delayed(Trace *trace)
{
	const MqTraceRequest *request = trace->request;
	MqSearch *search = mq_search_waiting(trace->topic, MQ_BY_ANY_KEY,
										 request->key, request->length);
	MqMessage message;

	while (next_visible(trace, search, &message))
		if (message.due_at != 0 &&
			!was_seen(trace, as_delayed(&message), HASH_ENTER))
			request->emit(&(MqTraceRow){.id = &message.head.id,
										.queue = message.head.queue,
										.due_at = message.due_at},
						  request->argument);
}

static void
trace_queued(Trace *trace, MqSearch *search)
{
	MqMessage message;

	while (next_visible(trace, search, &message))
		if (!was_seen(trace, as_delayed(&message), HASH_FIND) &&
			emit_groups(trace, message.head.id, message.address, true))
			(void) was_seen(trace,
							as_pending(&message.head.id, &message.address),
							HASH_ENTER);
}

/* Only a removal makes a tombstone of a logged entry, and it ends the deliveries. */
static bool
has_left_queue(MqTopic *topic, const MqAddress *address)
{
	return address->offset < mq_queue_logged(topic, address->queue) &&
		   !mq_queue_has(topic, address->queue, address->offset);
}

static bool
is_wanted(Trace *trace, const MqSearch *search, MqPendingScan *scan,
		  MqPendingInfo *info)
{
	MemoryContext caller = MemoryContextSwitchTo(trace->scratch);
	MqMessage message;
	bool wanted = mq_pending_scan_read(scan, info, &message) &&
				  mq_search_matches(search, &message) &&
				  mq_message_status(&trace->visibility, &message,
									PG_UINT64_MAX) != MQ_RUNNING;

	MemoryContextSwitchTo(caller);
	MemoryContextReset(trace->scratch);
	return wanted;
}

static void
trace_left_over(Trace *trace, const MqSearch *search, MqPendingScan *scan)
{
	MqPendingInfo info;

	while (mq_pending_scan_next(scan, &info))
	{
		const MqDelivery *delivery = &info.delivery;

		CHECK_FOR_INTERRUPTS();
		if (has_left_queue(trace->topic, &delivery->address) &&
			is_wanted(trace, search, scan, &info) &&
			!was_seen(trace, as_pending(&delivery->id, &delivery->address),
					  HASH_ENTER))
			(void) emit_groups(trace, delivery->id, delivery->address, false);
	}
}

/* What it allocates stays in the current context. */
void
mq_trace_key(MqTopic *topic, const MqTraceRequest *request)
{
	HASHCTL control = {.keysize = sizeof(Seen),
					   .entrysize = sizeof(Seen),
					   .hcxt = CurrentMemoryContext};
	Trace trace = {.topic = topic,
				   .request = request,
				   .visibility = {.snapshot = request->snapshot}};
	MqSearch *search;
	ListCell *cell;

	trace.seen = hash_create("mqstore trace", 16, &control,
							 HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	trace.scratch = AllocSetContextCreate(CurrentMemoryContext,
										  "mqstore traced message",
										  ALLOCSET_SMALL_SIZES);
	foreach(cell, request->groups)
		trace.scans =
			lappend(trace.scans,
					mq_pending_scan_begin(topic,
										  ((MqGroup *) lfirst(cell))->id,
										  false));
	trace_delayed(&trace);
	search = mq_search_begin(topic, MQ_BY_ANY_KEY, request->key,
							 request->length, DT_NOBEGIN, DT_NOEND);
	trace_queued(&trace, search);
	foreach(cell, trace.scans)
		trace_left_over(&trace, search, lfirst(cell));
}
