/*
 * dump.c
 *	  Telling what a dump needs besides the messages that it has read.
 *
 * 1. The messages that the snapshot sees and the table did not show: prepared,
 *	  then delayed, then at the end of each queue.  A message only moves on in
 *	  that order, so none is missed; one that is met again is left out.
 * 2. The groups as they were at the snapshot: see history.c.  One can be beyond
 *	  the table's rows, which end at a running commit that its tags stepped over.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "lib/qunique.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "array.h"
#include "backend/consume/inspect.h"
#include "backend/read/cursor.h"
#include "backend/read/removed.h"
#include "dump/dump.h"
#include "dump/history.h"
#include "log/request.h"
#include "store/files/readers.h"

#define MAX_REDO_WAIT_MS 1000

/* What a waiting message keeps as it moves on. */
typedef struct Identity
{
	pg_uuid_t id;
	TimestampTz sent_at;
} Identity;

/* A pending message that the table did not show. */
typedef struct Held
{
	const MqStoredPending *stored;
	bool is_in_order; /* some group must get it before later ones */
	int64 number;	  /* MQ_NONE if it could not be read */
} Held;

typedef struct Dump
{
	const MqDumpRequest *request;
	MqDumpTopic *out;
	MqTopic *topic;
	MqShown *shown; /* by the table, and then as MQ_ITEM_QUEUED */
	MqVisibility visibility;
	TimestampTz now;
	HTAB *waiting;			/* the Identity of each that was emitted */
	bool has_met_tombstone; /* in an internal queue, since the last wait */
	bool has_lost_tail;
	bool has_passed_tail; /* some group is beyond what the table showed */
	MqPast *past;
	Held *held;
	size_t held_count;
	MqPendingScan *present; /* of one group, once a record has moved */
	uint64 present_group;
} Dump;

static MqItem
new_item(MqItemKind kind, int queue)
{
	return (MqItem){.kind = kind,
					.queue = queue,
					.rank = MQ_NONE,
					.number = MQ_NONE};
}

static void
emit(Dump *dump, const MqItem *item)
{
	CHECK_FOR_INTERRUPTS();
	dump->out->items++;
	dump->request->emit(dump->out, item, dump->request->argument);
}

static MqItem
message_item(MqItemKind kind, const MqMessage *message)
{
	MqItem item = new_item(kind, message->head.queue);

	item.id = message->head.id;
	item.due_at = kind == MQ_ITEM_DELAYED ? message->due_at : 0;
	item.message = message;
	return item;
}

/* Only the worker's successor of a waiting message can have been met before. */
static void
emit_unshown(Dump *dump, const MqMessage *message, bool may_be_known)
{
	Identity identity = {message->head.id, message->head.sent_at};
	bool is_waiting = message->address.queue < 0;
	MqItem item = message_item(is_waiting ? MQ_ITEM_DELAYED : MQ_ITEM_QUEUED,
							   message);
	bool is_known;

	(void) hash_search(dump->waiting, &identity,
					   is_waiting ? HASH_ENTER : HASH_FIND, &is_known);
	if (is_known && may_be_known)
		return;
	emit(dump, &item);
	if (!is_waiting)
		mq_shown_add(dump->shown, message);
}

/* Not with a cursor, to which a fired delay may be running: see mq_sender_status(). */
static int64
emit_one_from(Dump *dump, int queue, int64 offset)
{
	MqMessage message;
	MqDamage damage;
	MqFound found;

	CHECK_FOR_INTERRUPTS();
	if (mq_is_removed(dump->topic,
					  &(MqAddress){.queue = queue, .offset = offset}))
		return offset + 1;
	found = mq_read_queued(dump->topic, queue, offset, &message, &damage);
	if (found == MQ_FOUND_DAMAGE)
		mq_meet_damage(&damage);
	dump->has_met_tombstone |= found != MQ_FOUND && queue < 0;
	dump->has_lost_tail |= found == MQ_FOUND_EXPIRED && queue >= 0;
	if (found != MQ_FOUND)
		return mq_queue_skip(dump->topic, queue, offset, 1);
	if (mq_sender_status(&dump->visibility, &message) == MQ_COMMITTED)
		emit_unshown(dump, &message,
					 message.is_settled && queue != MQ_PREPARED_QUEUE);
	return offset + 1;
}

/* Whether the worker has carried a delayed message to an offset or beyond. */
static bool
has_carried(MqTopic *topic, int64 offset, int64 end)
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

/* Not for long: it may be waiting for us. */
static void
wait_for_redo(void)
{
	XLogRecPtr end = GetCurrentReplayRecPtr(NULL);

	for (int i = 0; i < MAX_REDO_WAIT_MS && GetXLogReplayRecPtr(NULL) < end;
		 i++)
	{
		CHECK_FOR_INTERRUPTS();
		pg_usleep(1000);
	}
}

/* A message leaves its tombstone a moment before it is counted in its next queue. */
static int64
queue_end(Dump *dump, int queue)
{
	if (dump->has_met_tombstone && RecoveryInProgress())
		wait_for_redo();
	dump->has_met_tombstone = false;
	mq_wait_for_topic(dump->topic);
	return mq_queue_next(dump->topic, queue);
}

static void
emit_queue_from(Dump *dump, int queue, int64 offset)
{
	int64 end = queue_end(dump, queue);

	do
	{
		while (offset < end)
		{
			mq_begin_reading();
			offset = emit_one_from(dump, queue, offset);
			mq_end_reading();
		}
		end = queue_end(dump, queue);
	} while (queue == MQ_DELAYED_QUEUE &&
			 has_carried(dump->topic, offset, end));
}

static void
emit_waiting(Dump *dump)
{
	HASHCTL control = {.keysize = sizeof(Identity),
					   .entrysize = sizeof(Identity),
					   .hcxt = CurrentMemoryContext};

	dump->waiting = hash_create("mqstore waiting", 8, &control,
								HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	emit_queue_from(dump, MQ_PREPARED_QUEUE, 0);
	emit_queue_from(dump, MQ_DELAYED_QUEUE, 0);
	for (int q = 0; q < dump->topic->head.queues; q++)
		emit_queue_from(dump, q, dump->shown->queues[q].end);
}

static void
emit_cancelled(Dump *dump)
{
	MqPast *past = dump->past;

	for (size_t i = 0; i < past->cancelled_count; i++)
	{
		MqMessage message;

		mq_begin_reading();
		if (mq_read_cancelled(past->cancelled[i], &message))
		{
			message.decided = MQ_ALL_DECIDED;
			if (mq_sender_status(&dump->visibility, &message) == MQ_COMMITTED)
				emit_unshown(dump, &message, true);
		}
		else
			past->lacks_records = true;
		mq_end_reading();
	}
}

static void
emit_queues(Dump *dump, MqItemKind kind, const MqShown *shown)
{
	for (int q = 0; q < dump->topic->head.queues; q++)
	{
		const MqShownQueue *queue = &shown->queues[q];
		MqItem item = new_item(kind, q);

		item.rank = queue->count;
		item.number = queue->digest;
		item.id = queue->last_id;
		if (queue->count > 0)
			emit(dump, &item);
	}
}

/* Where the worker has carried a pending message and its record since. */
static bool
find_carried(Dump *dump, const MqStoredPending *stored, MqPendingInfo *info)
{
	if (dump->present && dump->present_group != stored->group)
	{
		mq_pending_scan_end(dump->present);
		dump->present = NULL;
	}
	if (!dump->present)
		dump->present = mq_pending_scan_begin(dump->topic, stored->group,
											  false);
	dump->present_group = stored->group;
	return mq_pending_scan_find(dump->present, &stored->info.delivery.address,
								info);
}

static bool
read_held(Dump *dump, const MqStoredPending *stored, MqMessage *message)
{
	MqPendingInfo info;
	MqDamage damage;
	MqFound found = mq_read_pending(dump->topic,
									&stored->info.delivery.address, message,
									&damage);

	if (found == MQ_FOUND_DAMAGE)
		mq_meet_damage(&damage);
	if (found != MQ_FOUND_EXPIRED)
		return found == MQ_FOUND;
	return find_carried(dump, stored, &info) &&
		   mq_pending_scan_read(dump->present, &info, message);
}

static bool
read_note(Dump *dump, const MqStoredPending *stored, MqDeliveryNote *note)
{
	MqPendingInfo info;
	MqDamage ignored;

	if (mq_pending_read_note(&stored->info, note, &ignored))
		return true;
	if (!find_carried(dump, stored, &info))
		return false;
	mq_wait_for_position(info.place.position + 1);
	return mq_pending_read_note(&info, note, &ignored);
}

static int
compare_held(const void *a, const void *b)
{
	return mq_address_compare(
		&((const Held *) a)->stored->info.delivery.address,
		&((const Held *) b)->stored->info.delivery.address);
}

static int
compare_ordered_first(const void *a, const void *b)
{
	int order = compare_held(a, b);

	return order != 0 ? order :
						((const Held *) b)->is_in_order -
							((const Held *) a)->is_in_order;
}

static const MqPastSubscriber *
group_of(const Dump *dump, const MqStoredPending *stored)
{
	return hash_search(dump->past->subscribers,
					   &(MqPastName){.group = stored->group}, HASH_FIND, NULL);
}

static void
collect_held(Dump *dump)
{
	for (size_t i = 0; i < dump->past->pending_count; i++)
	{
		const MqStoredPending *stored = &dump->past->pending[i];
		const MqGroup *group = group_of(dump, stored)->group;

		if (mq_was_shown(dump->shown, &stored->info.delivery.address))
			continue;
		dump->held = mq_grow_array(CurrentMemoryContext, dump->held,
								   dump->held_count, sizeof(Held));
		dump->held[dump->held_count++] =
			(Held){stored,
				   (group->ordered || group->ordered_by_key) &&
					   stored->info.delivery.state != MQ_DEAD,
				   MQ_NONE};
	}
	if (dump->held_count > 0)
		qsort(dump->held, dump->held_count, sizeof(Held),
			  compare_ordered_first);
	dump->held_count = qunique(dump->held, dump->held_count, sizeof(Held),
							   compare_held);
}

/* Each once, however many groups have it. */
static void
emit_held(Dump *dump)
{
	int64 number = 0;

	collect_held(dump);
	for (size_t i = 0; i < dump->held_count; i++)
	{
		Held *held = &dump->held[i];
		MqMessage message;
		MqItem item;

		mq_begin_reading();
		if (read_held(dump, held->stored, &message))
		{
			item = message_item(MQ_ITEM_HELD, &message);
			item.rank = held->is_in_order ? 0 : MQ_NONE;
			held->number = number++;
			emit(dump, &item);
		}
		else
			dump->past->lacks_records = true;
		mq_end_reading();
	}
}

/* A lease that is still running counts as released. */
static MqItem
pending_item(const MqDelivery *stored, TimestampTz now)
{
	MqDelivery delivery = mq_delivery_at(*stored, now);
	bool is_leased = mq_delivery_state(&delivery, now) == MQ_LEASED;
	MqItem item = new_item(delivery.state == MQ_DEAD ? MQ_ITEM_DEAD :
													   MQ_ITEM_RETRYING,
						   delivery.address.queue);

	item.id = delivery.id;
	item.due_at = delivery.state == MQ_DEAD ? 0 : delivery.due_at;
	item.changed_at = delivery.changed_at;
	item.attempt = is_leased ? mq_one_more(delivery.attempt) :
							   delivery.attempt;
	item.failures = delivery.failures;
	return item;
}

static void
emit_pending(Dump *dump, const MqStoredPending *stored)
{
	const MqAddress *address = &stored->info.delivery.address;
	const MqPastSubscriber *group = group_of(dump, stored);
	MqItem item = pending_item(&stored->info.delivery, dump->now);
	MqPendingInfo info = stored->info;

	if (mq_was_shown(dump->shown, address))
		item.rank = mq_shown_rank(dump->shown, address->queue,
								  address->offset);
	else
		item.number = ((const Held *) bsearch(&(Held){.stored = stored},
											  dump->held, dump->held_count,
											  sizeof(Held), compare_held))
						  ->number;
	if (item.number == MQ_NONE &&
		(item.rank == MQ_NONE ||
		 !mq_spans_have(&group->places[address->queue].track.passed,
						address->offset)))
		return;
	mq_begin_reading();
	dump->past->lacks_records |= !read_note(dump, stored, &info.note);
	mq_end_reading();
	item.group = group->group->name;
	item.consumer = info.note.consumer;
	item.reason = mq_pending_reason(&info, dump->now);
	emit(dump, &item);
	if (info.note.consumer)
		pfree((void *) info.note.consumer);
	if (info.note.reason)
		pfree((void *) info.note.reason);
}

/* What is pending was passed, even if the record of that has gone. */
static void
pass_pending(Dump *dump)
{
	const MqPast *past = dump->past;

	for (size_t i = 0; i < past->pending_count; i++)
	{
		const MqAddress *address = &past->pending[i].info.delivery.address;
		const MqPastSubscriber *group = group_of(dump, &past->pending[i]);
		MqPastPlace *place = &group->places[address->queue];

		if (place->is_inexact && !group->is_unknown)
			mq_spans_add(&place->track.passed, address->offset,
						 address->offset + 1, 0);
	}
}

static MqSpans
ranks_of(const Dump *dump, int queue, const MqSpans *offsets)
{
	MqSpans ranks = {0};

	for (size_t i = 0; i < offsets->count; i++)
		mq_spans_add(&ranks,
					 mq_shown_rank(dump->shown, queue, offsets->items[i].from),
					 mq_shown_rank(dump->shown, queue, offsets->items[i].to),
					 0);
	return ranks;
}

/* How many offsets before the dump's first a subscriber had not passed. */
static int64
count_behind(const MqTrack *track, int64 first)
{
	int64 behind = first;

	for (size_t i = 0; i < track->passed.count; i++)
		behind -= Min(track->passed.items[i].to, first) -
				  Min(track->passed.items[i].from, first);
	return track->version != 0 ? behind : 0;
}

/* False if it is not exact. */
static bool
emit_place(Dump *dump, MqItem item, MqPastPlace *place)
{
	MqSpans ranks;
	int64 behind;
	size_t first;

	mq_spans_sort(&place->track.passed);
	ranks = ranks_of(dump, item.queue, &place->track.passed);
	if (ranks.count > 0 && ranks.items[ranks.count - 1].to >
							   dump->out->shown->queues[item.queue].count)
		dump->has_passed_tail = true;
	behind = count_behind(&place->track, dump->shown->queues[item.queue].from);
	first = ranks.count > 0 && ranks.items[0].from == 0;
	item.rank = first ? ranks.items[0].to : 0;
	item.number = place->track.missed + (place->is_inexact ? 0 : behind);
	emit(dump, &item);

	item.kind = MQ_ITEM_PASSED;
	for (size_t i = first; i < ranks.count; i++)
	{
		item.rank = ranks.items[i].from;
		item.number = ranks.items[i].to - ranks.items[i].from;
		emit(dump, &item);
	}
	return !place->is_inexact &&
		   !(place->has_moved && (behind > 0 || dump->has_lost_tail));
}

/* In doubt it did, or it would begin anew, perhaps at the latest message. */
static bool
has_existed(const Dump *dump, const MqPastSubscriber *consumer)
{
	bool is_in_doubt = true;

	for (int q = 0; q < dump->topic->head.queues; q++)
	{
		const MqPastPlace *place = &consumer->places[q];

		if (place->track.version != 0)
			return !place->track.is_dropped;
		is_in_doubt &= place->is_inexact;
	}
	return is_in_doubt;
}

static bool
emit_subscriber(Dump *dump, const MqGroup *group,
				const MqPastSubscriber *subscriber)
{
	bool is_exact = true;

	for (int q = 0; q < dump->topic->head.queues; q++)
	{
		MqItem item = new_item(MQ_ITEM_BOOKMARK, q);

		item.group = group->name;
		if (group->broadcast)
			item.consumer = NameStr(subscriber->name.consumer);
		is_exact &= emit_place(dump, item, &subscriber->places[q]);
	}
	return is_exact;
}

static List *
subscribers_of(MqPastSubscriber *group)
{
	return group->group->broadcast ? group->consumers : list_make1(group);
}

static void
emit_group(Dump *dump, MqPastSubscriber *past)
{
	const MqGroup *group = past->group;
	MqItem item = new_item(MQ_ITEM_GROUP, MQ_NONE);
	bool is_exact = !(group->broadcast &&
					  (past->was_dropped || past->is_unknown));
	ListCell *cell;

	foreach(cell, subscribers_of(past))
		if (!group->broadcast || has_existed(dump, lfirst(cell)))
			is_exact &= emit_subscriber(dump, group, lfirst(cell));
	item.group = group->name;
	item.is_inexact = !is_exact;
	emit(dump, &item);
}

static void
emit_groups(Dump *dump)
{
	MqPast *past = dump->past;
	ListCell *cell;

	pass_pending(dump);
	foreach(cell, past->groups)
		emit_group(dump, lfirst(cell));
	emit_held(dump);
	for (size_t i = 0; i < past->pending_count; i++)
		emit_pending(dump, &past->pending[i]);
}

static void
finish_topic(Dump *dump)
{
	MqItem end = new_item(MQ_ITEM_END, MQ_NONE);

	emit_cancelled(dump);
	emit_queues(dump, MQ_ITEM_QUEUE, dump->out->shown);
	emit_groups(dump);
	if (dump->has_passed_tail)
		emit_queues(dump, MQ_ITEM_TAIL, dump->shown);
	end.number = dump->out->items;
	end.id = dump->out->shown->last_id;
	end.is_inexact = dump->past->lacks_records || dump->past->is_unknown;
	emit(dump, &end);
}

/* A topic's first item may come long before its last, which is MQ_ITEM_END. */
void
mq_dump_topics(const MqDumpRequest *request)
{
	int count = list_length(request->topics);
	Dump *dumps = palloc0(count * sizeof(Dump));
	uint64 decided;
	List *pasts = NIL;

	for (int i = 0; i < count; i++)
	{
		MqDumpTopic *out = list_nth(request->topics, i);

		dumps[i] = (Dump){.request = request,
						  .out = out,
						  .topic = out->shown->topic,
						  .shown = mq_shown_copy(out->shown),
						  .visibility.snapshot = request->snapshot,
						  .visibility.ignores_standbys = true,
						  .now = GetCurrentTimestamp()};
		mq_meet_loss(dumps[i].topic, false);
		emit_waiting(&dumps[i]);
	}
	decided = mq_get(&mq_shared->decided);
	for (int i = 0; i < count; i++)
	{
		dumps[i].past = mq_past_begin(dumps[i].shown, dumps[i].out->groups);
		pasts = lappend(pasts, dumps[i].past);
	}
	mq_go_back_to(request->snapshot, pasts, decided);
	for (int i = 0; i < count; i++)
		finish_topic(&dumps[i]);
}
