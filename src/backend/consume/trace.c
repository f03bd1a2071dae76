/*
 * trace.c
 *	  What has become of the messages with a key, in each group.
 *
 * A message that moves on during the search can be found twice, so those that
 * could be met again are remembered.
 */
#include "postgres.h"

#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "backend/consume/inspect.h"
#include "backend/consume/lag.h"
#include "backend/consume/trace.h"
#include "backend/read/locator.h"
#include "backend/read/visibility.h"
#include "log/read/reader.h"
#include "log/read/recall.h"
#include "store/files/readers.h"

/* A message, whichever queue it is in, or a place in a numbered queue. */
typedef struct Seen
{
	pg_uuid_t id;
	int64 queue;  /* MQ_DELAYED_QUEUE for the first kind */
	int64 detail; /* the origin, or the offset */
} Seen;

typedef struct TracedGroup
{
	const MqGroup *group;
	MqPendingScan *pending;

	/* On a standby: what was unread before the pending messages were copied. */
	MqOffsetSet *unread;
} TracedGroup;

typedef struct Trace
{
	MqTopic *topic;
	const MqTraceRequest *request;
	List *groups; /* of TracedGroup */
	HTAB *seen;
	MqVisibility visibility;
	MemoryContext scratch; /* for one message */
} Trace;

static Seen
as_delayed(const MqMessage *message)
{
	return (Seen){message->head.id, MQ_DELAYED_QUEUE, (int64) message->origin};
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

static TracedGroup *
begin_group(MqTopic *topic, const MqGroup *group)
{
	TracedGroup *traced = palloc0(sizeof(TracedGroup));
	uint32 seeks;

	traced->group = group;
	do
	{
		seeks = mq_count_seeks(topic, group->id);
		if (!mq_shared->was_opened && !group->broadcast)
			traced->unread = mq_copy_unread(topic, group->id, "", false);
		traced->pending = mq_pending_scan_begin(topic, group->id, false);
	} while (seeks != mq_count_seeks(topic, group->id));
	return traced;
}

/* Looks in the order that lag.c asks for. */
static void
find_standing(MqTopic *topic, const TracedGroup *traced, bool is_queued,
			  const MqAddress *address, MqTraceRow *row, MqPendingInfo *info)
{
	MqMessage ignored;
	uint32 seeks;

	do
	{
		seeks = mq_count_seeks(topic, traced->group->id);
		row->is_unread = is_queued &&
						 (is_unread(topic, traced->group, address) ||
						  (traced->unread &&
						   mq_offset_set_has(&traced->unread[address->queue],
											 address->offset)));
		if (!mq_pending_scan_find(traced->pending, address, info))
			row->is_unread |= is_queued && info->is_expected;
		else if (mq_pending_scan_read(traced->pending, info, &ignored))
			row->pending = info;
	} while (!row->pending && !row->is_unread &&
			 seeks != mq_count_seeks(topic, traced->group->id));
}

/*
 * For a message that the snapshot sees.  Ask after find_standing(): a verdict
 * takes it from the groups, and it would seem that they had handled it.
 */
static bool
is_deleted(Trace *trace, const MqAddress *address)
{
	return mq_is_removed(trace->topic, address) ||
		   mq_unseen_remover(&trace->visibility, address->queue,
							 address->offset) != 0;
}

/* A row for each group.  Returns whether it could be met again, as left over. */
static bool
emit_groups(Trace *trace, pg_uuid_t id, MqAddress address, bool is_queued)
{
	MemoryContext caller = MemoryContextSwitchTo(trace->scratch);
	bool may_recur = false;
	ListCell *cell;

	foreach(cell, trace->groups)
	{
		const TracedGroup *traced = lfirst(cell);
		MqTraceRow row = {.id = &id,
						  .queue = address.queue,
						  .offset = address.offset,
						  .group = traced->group};
		MqPendingInfo info;

		find_standing(trace->topic, traced, is_queued, &address, &row, &info);
		row.is_deleted = is_deleted(trace, &address);
		may_recur |= row.pending || row.is_deleted;
		trace->request->emit(&row, trace->request->argument);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextReset(trace->scratch);
	return may_recur;
}

/* The store can still have the entries of a group that has been dropped. */
static bool
has_group(const Trace *trace, uint64 id)
{
	ListCell *cell;

	foreach(cell, trace->request->groups)
		if (((MqGroup *) lfirst(cell))->id == id)
			return true;
	return false;
}

static void
emit_delayed(Trace *trace, const MqMessage *message)
{
	trace->request->emit(&(MqTraceRow){.id = &message->head.id,
									   .queue = message->head.queue,
									   .due_at = message->due_at},
						 trace->request->argument);
}

static void
emit_waiting(Trace *trace, const MqMessage *message)
{
	if (message->due_at != 0 &&
		!was_seen(trace, as_delayed(message), HASH_ENTER))
		emit_delayed(trace, message);
}

/* A stored message that this transaction has given another time, or none. */
static void
emit_own(Trace *trace, const MqMessage *message)
{
	ListCell *cell;

	if (message->due_at != 0)
	{
		emit_delayed(trace, message);
		return;
	}
	foreach(cell, trace->request->groups)
		trace->request->emit(&(MqTraceRow){.id = &message->head.id,
										   .queue = message->head.queue,
										   .offset = -1,
										   .group = lfirst(cell),
										   .is_unread = true},
							 trace->request->argument);
}

/* Those that others have taken back since the snapshot. */
static void
trace_cancelled(Trace *trace, const MqSought *sought)
{
	MqVisibility *visibility = &trace->visibility;
	MqCancelled cancelled =
		mq_recall_cancelled(visibility,
							mq_truncated_to(trace->topic, MQ_DELAYED_QUEUE));
	MqMessage message;

	mq_begin_reading();
	while (
		mq_next_cancelled(visibility, &cancelled, &(MqOffsetSet){0}, &message))
	{
		bool is_sought = mq_is_sought(sought, &message);

		mq_confirm_message(&message);
		if (is_sought)
			emit_waiting(trace, &message);
	}
	mq_end_reading();
}

static void
trace_message(Trace *trace, const MqLocator *locator, const MqMessage *message)
{
	Seen pending = as_pending(&message->head.id, &message->address);

	if (locator->place == MQ_IN_BUFFER)
	{
		if (mq_is_rescheduled(message))
			emit_own(trace, message);
	}
	else if (locator->place == MQ_WAITING)
		emit_waiting(trace, message);
	else if (locator->place == MQ_QUEUED)
	{
		if (!was_seen(trace, as_delayed(message), HASH_FIND) &&
			emit_groups(trace, message->head.id, message->address, true))
			(void) was_seen(trace, pending, HASH_ENTER);
	}
	else if (locator->pending.info.delivery.state != MQ_NOT_PENDING &&
			 has_group(trace, locator->pending.group) &&
			 !was_seen(trace, pending, HASH_ENTER))
		(void) emit_groups(trace, message->head.id, message->address, false);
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
				   .visibility.snapshot = request->snapshot};
	MqRecall recall;
	MqSought sought = mq_sought(MQ_BY_ANY_KEY, request->key, request->length);
	MqLocator locator;
	MqMessage message;
	MqRemover ignored;
	ListCell *cell;

	trace.seen = hash_create("mqstore trace", 16, &control,
							 HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	trace.scratch = AllocSetContextCreate(CurrentMemoryContext,
										  "mqstore traced message",
										  ALLOCSET_SMALL_SIZES);
	foreach(cell, request->groups)
		trace.groups = lappend(trace.groups, begin_group(topic, lfirst(cell)));
	mq_recall_begin(&trace.visibility, &recall, topic);
	mq_locator_begin(&locator, topic, &sought, MQ_ANYWHERE);
	locator.visibility = &trace.visibility;
	while (mq_locator_next(&locator, &message))
		if (mq_message_visibility(&trace.visibility, request->snapshot->curcid,
								  topic, &message, &ignored) == MQ_VISIBLE)
			trace_message(&trace, &locator, &message);
	trace_cancelled(&trace, &sought);
}
