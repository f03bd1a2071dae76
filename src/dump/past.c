/*
 * past.c
 *	  A topic's subscribers and pending messages as they were at a snapshot.
 *
 * The store keeps only the present, so that is copied, and then corrected by
 * what history.c finds in the commitlog:
 *
 * - What the snapshot sees is done again, since the copy may have missed it.
 * - Offsets that a later transaction has passed are taken out again.
 * - A later seek or drop leaves nothing of use in the present.  The last
 *	 setting of the bookmark before it has to be found, with the passes since.
 * - So has the record of each pending message that a later transaction ended.
 *
 * The functions are in the order in which history.c calls them.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/memutils.h"

#include "array.h"
#include "backend/consume/inspect.h"
#include "backend/remove/removed.h"
#include "dump/past.h"
#include "group/offset_bits.h"
#include "log/read/reader.h"
#include "log/request.h"
#include "pending/records.h"
#include "store/files/readers.h"

static void
add_range(MqOffsetSet *set, int64 from, int64 to)
{
	mq_offset_set_add(set, CurrentMemoryContext, from, to);
}

static MqPastSubscriber *
enter(MqPast *past, const MqPastName *name)
{
	MqPastSubscriber *subscriber = hash_search(past->subscribers, name,
											   HASH_ENTER, NULL);

	*subscriber = (MqPastSubscriber){.name = *name,
									 .places = palloc0(
										 past->topic->head.queues *
										 sizeof(MqPastPlace))};
	past->all = lappend(past->all, subscriber);
	return subscriber;
}

/* NULL unless the snapshot has it. */
MqPastSubscriber *
mq_past_group(const MqPast *past, uint64 id)
{
	return hash_search(past->subscribers, &(MqPastName){.group = id},
					   HASH_FIND, NULL);
}

/* NULL unless the snapshot has its group. */
static MqPastSubscriber *
subscriber_of(MqPast *past, uint64 id, const char *consumer)
{
	MqPastName name = {.group = id};
	MqPastSubscriber *group = mq_past_group(past, id);
	MqPastSubscriber *found;

	if (!group || consumer[0] == '\0')
		return group;
	namestrcpy(&name.consumer, consumer);
	found = hash_search(past->subscribers, &name, HASH_FIND, NULL);
	if (!found)
	{
		found = enter(past, &name);
		group->consumers = lappend(group->consumers, found);
	}
	return found;
}

static void
copy_subscriber(const MqSubscriber *shared, void *argument)
{
	MqPast *past = argument;
	MqPastSubscriber *copy = subscriber_of(past, shared->durable.group,
										   shared->durable.consumer);

	if (!copy)
		return;
	copy->exists = shared->exists;
	copy->began = shared->began;
	for (int q = 0; q < shared->queues; q++)
	{
		const MqBookmark *bookmark = &shared->bookmarks[q];
		MqPastPlace *place = &copy->places[q];

		place->setting = (MqLastSetting){bookmark->durable.version,
										 !shared->exists,
										 bookmark->durable.missed};
		for (int64 from = 0; from < PG_INT64_MAX;)
		{
			int64 end;

			/* No process has this number, so open pulls count as unread. */
			add_range(&place->passed, from,
					  mq_bookmark_next_unread(bookmark,
											  &(MqView){.owner = PG_INT32_MAX},
											  from, &end));
			from = end;
		}

		/* Expiry may have moved it over rows that the dump has. */
		place->needs_log = past->scanned && bookmark->expired_to >
												past->scanned->queues[q].from;
	}
}

/* Copy the present.  The groups, each an MqGroup, are those of the snapshot. */
MqPast *
mq_past_begin(MqTopic *topic, const MqScanned *scanned, List *groups)
{
	MqPast *past = palloc0(sizeof(MqPast));
	HASHCTL control = {.keysize = sizeof(MqPastName),
					   .entrysize = sizeof(MqPastSubscriber),
					   .hcxt = CurrentMemoryContext};
	const MqPendingCopy *pending;
	ListCell *cell;

	past->topic = topic;
	past->scanned = scanned;
	past->read_from = scanned ? scanned->log_end : PG_UINT64_MAX;
	past->subscribers = hash_create("mqstore past", 8, &control,
									HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	foreach(cell, groups)
	{
		const MqGroup *group = lfirst(cell);
		MqPastSubscriber *copy = enter(past,
									   &(MqPastName){.group = group->id});

		copy->group = group;
		past->groups = lappend(past->groups, copy);
	}
	past->deleted = palloc0(topic->head.queues * sizeof(MqOffsetSet));
	past->truncated = palloc(topic->head.queues * sizeof(int64));
	for (int q = 0; q < topic->head.queues; q++)
		past->truncated[q] = mq_truncated_to(topic, q);
	mq_subscribers_visit_all(&topic->subscribers, copy_subscriber, past);
	pending = mq_pending_copy(topic, NULL, NULL);
	past->pending = pending->all;
	past->pending_count = pending->count;
	return past;
}

static void
append_pending(MqPast *past, const MqStoredPending *stored)
{
	past->pending = mq_grow_array(CurrentMemoryContext, past->pending,
								  past->pending_count,
								  sizeof(MqStoredPending));
	past->pending[past->pending_count++] = *stored;
}

static void
append_record(MqPast *past, const MqRecord *record)
{
	MqStoredPending stored = {
		.info.place = {record->position, record->offset, record->size}};

	stored.group = mq_record_delivery(record, &stored.info.delivery);
	append_pending(past, &stored);
}

static int
compare_places(const void *a, const void *b)
{
	return MQ_COMPARE(((const MqStoredPending *) a)->info.place.offset,
					  ((const MqStoredPending *) b)->info.place.offset);
}

/* Forget the pending records from a position on: the replay adds them anew. */
void
mq_past_replay_from(MqPast *past, uint64 position)
{
	MqStoredPending *all = past->pending;
	size_t count = past->pending_count;

	qsort(all, count, sizeof(MqStoredPending), compare_places);
	past->pending = NULL;
	past->pending_count = 0;
	for (size_t i = 0; i < count; i++)
		if (all[i].info.place.position < position)
			append_pending(past, &all[i]);
		else
			add_range(&past->forgotten, all[i].info.place.offset,
					  all[i].info.place.offset + 1);
	pfree(all);
}

static MqStoredPending *
pending_at(const MqPast *past, int64 offset)
{
	MqStoredPending probe = {.info.place.offset = offset};

	return past->pending_count == 0 ?
			   NULL :
			   bsearch(&probe, past->pending, past->pending_count,
					   sizeof(probe), compare_places);
}

static void
retire(MqPast *past, int64 offset)
{
	MqStoredPending *stored = pending_at(past, offset);

	if (stored)
		stored->info.delivery.state = MQ_NOT_PENDING;
}

/*
 * A pending record that the replay has met.  If the worker has only relocated
 * it, the snapshot sees it exactly if it sees the one that it replaces.
 */
void
mq_past_add_pending(MqPast *past, const MqRecord *record, bool is_seen)
{
	const MqRoute *route = mq_record_route(record);

	if (!is_seen ||
		(route && mq_offset_set_has(&past->unseen, route->source_offset)))
	{
		add_range(&past->unseen, record->offset, record->offset + 1);
		return;
	}
	if (route)
		retire(past, route->source_offset);
	append_record(past, record);
}

static bool
is_for_a_place(const MqPast *past, const MqOp *op)
{
	return op->queue >= 0 && op->queue < past->topic->head.queues &&
		   (op->kind == MQ_OP_BOOKMARK || op->kind == MQ_OP_ADVANCE ||
			op->kind == MQ_OP_PASS || op->kind == MQ_OP_MISS);
}

/* Operations may come in any order, so each range keeps its version. */
static void
log_op(MqPastPlace *place, const MqOp *op, uint64 version)
{
	if (version <= place->logged_setting.version)
		return;
	if (op->kind == MQ_OP_BOOKMARK || op->kind == MQ_OP_DROP_CONSUMER)
	{
		place->logged_setting =
			(MqLastSetting){version, op->kind == MQ_OP_DROP_CONSUMER,
							op->value};
		while (place->logged_count > 0 &&
			   place->logged_passes[place->logged_count - 1].version < version)
			place->logged_count--;
	}
	place->logged_passes = mq_grow_array(CurrentMemoryContext,
										 place->logged_passes,
										 place->logged_count,
										 sizeof(MqLoggedPass));
	place->logged_passes[place->logged_count++] =
		op->kind == MQ_OP_PASS ?
			(MqLoggedPass){op->offset, op->offset + op->value, version} :
			(MqLoggedPass){0, op->offset, version};
}

/* With "if_needed", only for the places where the present is of no use. */
static void
log_for_subscriber(MqPast *past, const MqOp *op, uint64 version,
				   bool if_needed)
{
	bool is_drop = op->kind == MQ_OP_DROP_CONSUMER;
	MqPastSubscriber *subscriber = is_drop || is_for_a_place(past, op) ?
									   subscriber_of(past, op->id,
													 mq_op_name(op)) :
									   NULL;
	int end = is_drop ? past->topic->head.queues : op->queue + 1;

	for (int q = is_drop ? 0 : op->queue; subscriber && q < end; q++)
		if (!if_needed || subscriber->places[q].needs_log)
			log_op(&subscriber->places[q], op, version);
}

/* An operation that the snapshot sees, and that the present may yet lack. */
void
mq_past_redo(MqPast *past, const MqOp *op, uint64 version)
{
	if (op->kind == MQ_OP_TOMBSTONE && op->queue == MQ_PENDING_QUEUE)
		for (int64 i = 0; i < op->value; i++)
			retire(past, op->offset + i);
	else
		log_for_subscriber(past, op, version, false);
}

/* Ask for the pending records that an operation has retired. */
static void
undo_retirement(MqPast *past, const MqOp *op)
{
	if (op->kind != MQ_OP_TOMBSTONE || op->queue != MQ_PENDING_QUEUE)
		return;
	for (int64 at = op->offset; at < op->offset + op->value; at++)
	{
		if (mq_offset_set_has(&past->unseen, at) || pending_at(past, at))
			continue;
		add_range(&past->retired, at, at + 1);
		past->missing++;
	}
}

static void
undo_move(MqPastPlace *place, const MqOp *op)
{
	place->has_moved = true;
	if (op->kind == MQ_OP_PASS)
		add_range(&place->undone, op->offset, op->offset + op->value);
	else
		place->needs_log = true;
}

/*
 * A waiter has passed what the group's filter rejects, outside any transaction.
 * That may stay passed, unless the filter is newer than the snapshot.
 */
void
mq_past_note_rejected(MqPast *past, const MqOp *op)
{
	MqPastSubscriber *subscriber = is_for_a_place(past, op) ?
									   subscriber_of(past, op->id,
													 mq_op_name(op)) :
									   NULL;

	if (subscriber)
		subscriber->places[op->queue].has_rejected = true;
}

/* An operation that has committed since the snapshot. */
void
mq_past_undo(MqPast *past, const MqOp *op, uint64 version)
{
	MqPastSubscriber *subscriber;

	if (mq_op_rules(op->kind)->target < MQ_ON_SUBSCRIBER)
	{
		undo_retirement(past, op);
		return;
	}
	subscriber = subscriber_of(past, op->id,
							   op->kind == MQ_OP_GROUP ? "" : mq_op_name(op));
	if (!subscriber)
		return;
	subscriber->began_too_late |= version == subscriber->began;
	if (is_for_a_place(past, op))
		undo_move(&subscriber->places[op->queue], op);
	else if (op->kind == MQ_OP_GROUP)
		subscriber->was_configured = true;
	else
		subscriber->was_dropped = true;
}

/* Decide for which places the present is of no use. */
void
mq_past_end_replay(MqPast *past)
{
	ListCell *cell;

	foreach(cell, past->all)
	{
		MqPastSubscriber *subscriber = lfirst(cell);
		const MqPastSubscriber *group =
			subscriber_of(past, subscriber->name.group, "");

		for (int q = 0; q < past->topic->head.queues; q++)
		{
			MqPastPlace *place = &subscriber->places[q];

			place->needs_log |= subscriber->was_dropped ||
								group->was_dropped ||
								(place->has_rejected && group->was_configured);
		}
	}
}

/*
 * Whether a consumer has no history before the snapshot to be looked for.  One
 * that does not exist at present has begun since the copy.
 */
static bool
is_new(const MqPast *past, const MqPastSubscriber *subscriber)
{
	return !subscriber->group && !subscriber->was_dropped &&
		   !mq_past_group(past, subscriber->name.group)->was_dropped &&
		   (subscriber->began_too_late || !subscriber->exists);
}

/* Whether a setting or a pending record is yet to be found in older files. */
bool
mq_past_wants_more(const MqPast *past)
{
	ListCell *cell;

	foreach(cell, past->all)
	{
		const MqPastSubscriber *subscriber = lfirst(cell);

		if ((subscriber->group && subscriber->group->broadcast) ||
			is_new(past, subscriber))
			continue;
		for (int q = 0; q < past->topic->head.queues; q++)
			if (subscriber->places[q].needs_log &&
				subscriber->places[q].logged_setting.version == 0)
				return true;
	}
	return past->missing > 0;
}

/* An operation from a verdict in those files, older than all that was replayed. */
void
mq_past_offer_op(MqPast *past, const MqOp *op)
{
	log_for_subscriber(past, op, op->version, true);
}

/* A record of an internal queue in those files. */
void
mq_past_offer_record(MqPast *past, const MqRecord *record)
{
	if (record->queue != MQ_PENDING_QUEUE ||
		!mq_offset_set_has(&past->retired, record->offset))
		return;
	append_record(past, record);
	past->missing--;
	past->lacks_records |= (record->flags & MQ_ERASED) != 0;
}

typedef struct Stillness
{
	MqPast *past;
	uint64 xmin;
} Stillness;

static void
note_if_still(const MqSubscriber *shared, void *argument)
{
	const Stillness *stillness = argument;
	MqPastName name = {.group = shared->durable.group};
	MqPastSubscriber *copy;

	/* Enter no new one: the past outlives the current context. */
	namestrcpy(&name.consumer, shared->durable.consumer);
	copy = hash_search(stillness->past->subscribers, &name, HASH_FIND, NULL);
	if (copy)
		copy->has_stood_still = pg_atomic_read_u64(
									unconstify(pg_atomic_uint64 *,
											   &shared->last_changer)) <
								stillness->xmin;
}

/* Note who is unchanged since the snapshot.  Only a primary knows that. */
void
mq_past_find_still(MqPast *past, uint64 xmin)
{
	mq_subscribers_visit_all(&past->topic->subscribers, note_if_still,
							 &(Stillness){past, xmin});
}

/* Combine the present with what the commitlog has said. */
static void
settle_place(MqPastPlace *place, bool saw_whole_log)
{
	const MqLastSetting *logged = &place->logged_setting;

	if (place->needs_log || logged->version > place->setting.version)
	{
		int64 missed = place->setting.missed;

		place->setting = *logged;
		if (logged->version == 0)
			place->setting.missed = missed;
		place->passed = (MqOffsetSet){0};
	}
	for (size_t i = 0; i < place->logged_count; i++)
		if (place->logged_passes[i].version >= place->setting.version)
			add_range(&place->passed, place->logged_passes[i].from,
					  place->logged_passes[i].to);
	mq_offset_set_sort(&place->passed);
	mq_offset_set_sort(&place->undone);
	if (place->needs_log)
		place->is_inexact = logged->version == 0 && !saw_whole_log;
	else if (place->undone.count > 0)
		place->passed = mq_offsets_without(&place->passed, &place->undone);
}

/* Keep the newest live record of each message, for the snapshot's groups. */
static void
settle_pending(MqPast *past)
{
	size_t count = 0;

	for (size_t i = 0; i < past->pending_count; i++)
	{
		const MqStoredPending *stored = &past->pending[i];

		if (stored->info.delivery.state != MQ_NOT_PENDING &&
			stored->info.delivery.address.queue < past->topic->head.queues &&
			subscriber_of(past, stored->group, ""))
			past->pending[count++] = *stored;
	}
	past->pending_count = mq_pending_keep_newest(past->pending, count);
}

/* If the whole commitlog was read, a bookmark without a setting never had one. */
void
mq_past_end(MqPast *past, bool saw_whole_log)
{
	ListCell *cell;

	foreach(cell, past->all)
	{
		MqPastSubscriber *subscriber = lfirst(cell);

		for (int q = 0; q < past->topic->head.queues; q++)
		{
			MqPastPlace *place = &subscriber->places[q];

			settle_place(place, saw_whole_log || is_new(past, subscriber));
			add_range(&place->passed, 0, past->truncated[q]);
			mq_offset_set_sort(&place->passed);
		}
	}
	settle_pending(past);
}

/*
 * Whether a subscriber that keeps what is unread had yet to pass an offset, which
 * was compacted at a position.  One that was set to its place later did not hold
 * that back.
 */
bool
mq_past_is_unread(const MqPast *past, int queue, int64 offset, uint64 position)
{
	ListCell *cell;

	foreach(cell, past->all)
	{
		MqPastSubscriber *subscriber = lfirst(cell);
		const MqGroup *group =
			mq_past_group(past, subscriber->name.group)->group;
		MqPastPlace *place = &subscriber->places[queue];

		CHECK_FOR_INTERRUPTS();
		if (group->keep_unread && !(subscriber->group && group->broadcast) &&
			place->setting.version != 0 && place->setting.version < position &&
			!place->setting.is_dropped &&
			!mq_offset_set_has(&place->passed, offset))
			return true;
	}
	return false;
}

/* Where the worker has relocated a pending message and its record since. */
static bool
find_relocated(MqPast *past, const MqStoredPending *stored,
			   MqPendingInfo *info)
{
	if (!past->present || past->present_group != stored->group)
	{
		MemoryContext caller = MemoryContextSwitchTo(
			GetMemoryChunkContext(past));

		if (past->present)
			mq_pending_scan_end(past->present);
		past->present = mq_pending_scan_begin(past->topic, stored->group,
											  false);
		past->present_group = stored->group;
		MemoryContextSwitchTo(caller);
	}
	return mq_pending_scan_find(past->present, &stored->info.delivery.address,
								info);
}

/* The message of one that was pending.  False, and noted, if it has gone. */
bool
mq_past_read_message(MqPast *past, const MqStoredPending *stored,
					 MqMessage *message)
{
	MqPendingInfo info;
	MqDamage damage;
	MqFound found = mq_read_pending(past->topic,
									&stored->info.delivery.address, message,
									&damage);

	if (found == MQ_FOUND_DAMAGE)
		mq_meet_damage(&damage);
	if (found == MQ_FOUND ||
		(found == MQ_FOUND_EXPIRED && find_relocated(past, stored, &info) &&
		 mq_pending_scan_read(past->present, &info, message)))
		return true;
	past->lacks_records = true;
	return false;
}

/* Its consumer and reason, in the current context; likewise. */
void
mq_past_read_note(MqPast *past, const MqStoredPending *stored,
				  MqDeliveryNote *note)
{
	MqPendingInfo info;
	MqDamage ignored;
	bool is_read;

	mq_begin_reading();
	is_read = mq_pending_read_note(&stored->info, note, &ignored);
	if (!is_read && find_relocated(past, stored, &info))
	{
		mq_wait_for_position(info.place.position + 1);
		is_read = mq_pending_read_note(&info, note, &ignored);
	}
	mq_end_reading();
	past->lacks_records |= !is_read;
}
