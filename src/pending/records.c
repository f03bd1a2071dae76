/*
 * records.c
 *	  Reading and writing a topic's pending queue, which is the truth about
 *	  pending messages.
 */
#include "postgres.h"

#include "lib/qunique.h"
#include "miscadmin.h"
#include "utils/timestamp.h"

#include "array.h"
#include "log/read/queue.h"
#include "log/request.h"
#include "pending/records.h"
#include "shared/log_extent.h"
#include "shared/verdicts.h"
#include "store/commitlog.h"
#include "store/files/readers.h"

#define BATCH_BYTES (64 * 1024)

static int
compare_messages(const void *a, const void *b)
{
	const MqStoredPending *left = a;
	const MqStoredPending *right = b;

	if (left->group != right->group)
		return MQ_COMPARE(left->group, right->group);
	return mq_address_compare(&left->info.delivery.address,
							  &right->info.delivery.address);
}

static int
compare_newest_first(const void *a, const void *b)
{
	int order = compare_messages(a, b);

	return order != 0 ?
			   order :
			   MQ_COMPARE(((const MqStoredPending *) b)->info.place.offset,
						  ((const MqStoredPending *) a)->info.place.offset);
}

/* Sort by group and address, with one record for each.  Returns how many. */
size_t
mq_pending_keep_newest(MqStoredPending *all, size_t count)
{
	if (count > 0)
		qsort(all, count, sizeof(MqStoredPending), compare_newest_first);
	return qunique(all, count, sizeof(MqStoredPending), compare_messages);
}

/* A verdict has its effects first, and only then covers its records. */
static bool
has_its_verdict(uint64 position, uint64 xid)
{
	if (mq_is_decided(position, xid))
		return true;
	mq_wait_for_verdict_under_way();
	return mq_is_decided(position, xid);
}

/* False unless the record at an offset says that a message is pending. */
static bool
read_stored(MqTopic *topic, int64 offset, MqRemovalTest is_removed,
			MqStoredPending *found)
{
	const MqRecord *record = mq_queue_waiting_record(topic, MQ_PENDING_QUEUE,
													 offset);
	const MqAddress *address = &found->info.delivery.address;

	if (!record)
		return false;
	found->group = mq_record_delivery(record, &found->info.delivery);
	found->info.place = (MqPendingPlace){record->position, offset,
										 record->size};

	/* Look again at the end: a verdict may have voided or retired it. */
	return address->queue < topic->head.queues &&
		   ((record->flags & MQ_SETTLED) ||
			has_its_verdict(record->position, record->xid)) &&
		   !(is_removed && is_removed(topic, address)) &&
		   mq_queue_has(topic, MQ_PENDING_QUEUE, offset);
}

/*
 * What the verdicts have left pending, by group and address.  They go on
 * meanwhile, so this follows the queue's end: a record is only ever replaced by
 * a later one.  "is_removed" may be NULL.
 */
MqStoredPending *
mq_pending_read_all(MqTopic *topic, MqRemovalTest is_removed, size_t *count)
{
	MqStoredPending *all = mq_grow_array(CurrentMemoryContext, NULL, 0,
										 sizeof(MqStoredPending));

	*count = 0;
	for (int64 offset = mq_queue_min(topic, MQ_PENDING_QUEUE);
		 offset < mq_queue_next(topic, MQ_PENDING_QUEUE); offset++)
	{
		MqStoredPending found = {0};

		CHECK_FOR_INTERRUPTS();
		if (!read_stored(topic, offset, is_removed, &found))
			continue;
		all = mq_grow_array(CurrentMemoryContext, all, *count,
							sizeof(MqStoredPending));
		all[(*count)++] = found;
	}

	/* One that has retired a record for a seek has yet to move the bookmark. */
	mq_wait_for_verdict_under_way();

	/* A record may have been read before it was replaced. */
	*count = mq_pending_keep_newest(all, *count);
	return all;
}

/* One of those, or NULL. */
const MqStoredPending *
mq_pending_among(const MqStoredPending *all, size_t count, uint64 group,
				 const MqAddress *address)
{
	MqStoredPending probe = {.group = group,
							 .info.delivery.address = *address};

	return count == 0 ?
			   NULL :
			   bsearch(&probe, all, count, sizeof(probe), compare_messages);
}

static const char *
copy_of(const char *text, size_t length)
{
	return text ? pnstrdup(text, length) : NULL;
}

/* From its record, which has been applied.  False with damage. */
bool
mq_pending_read_note(const MqPendingInfo *info, MqDeliveryNote *note,
					 MqDamage *damage)
{
	const MqRecord *record = NULL;
	const char *text;
	size_t length;

	*note = (MqDeliveryNote){0};
	if (!info->delivery.has_reason && !info->delivery.has_consumer)
		return true;
	mq_begin_reading();
	if (mq_log_has(info->place.position))
		record = mq_commitlog_read(info->place.position, damage);
	else
		mq_commitlog_damage(info->place.position, "the file has expired",
							damage);
	if (record)
	{
		text = mq_record_reason(record, &length);
		note->reason = copy_of(text, length);
		text = mq_record_consumer(record, &length);
		note->consumer = copy_of(text, length);
	}
	mq_end_reading();
	return record != NULL;
}

static void
add_record(StringInfo buffer, MqHold *hold, uint64 xid, TimestampTz now)
{
	MqChange *change = &hold->change;
	MqRecord header = {.type = MQ_RECORD_PENDING,
					   .queue = MQ_PENDING_QUEUE,
					   .topic = hold->group->topic,
					   .xid = xid};

	if (change->from_commit_us != 0)
		change->delivery.due_at = now + change->from_commit_us;
	change->delivery.has_reason = change->note.reason != NULL;
	change->delivery.has_consumer = change->note.consumer != NULL;
	mq_record_add_delivery(buffer, &header, NULL, hold->group->durable.group,
						   &change->delivery, change->note);
}

/* Append records for holds from an index on; returns the next index. */
static int
append_records(MqHolder *holder, uint64 xid, int first, StringInfo buffer)
{
	TimestampTz now = GetCurrentTimestamp();
	MqHold *holds = holder->holds;
	int end = first;

	CHECK_FOR_INTERRUPTS();
	resetStringInfo(buffer);
	for (; end < holder->count && buffer->len < BATCH_BYTES; end++)
		if (mq_hold_needs_record(&holds[end]))
			add_record(buffer, &holds[end], xid, now);
	mq_append(buffer->data, buffer->len, MQ_FOR_CONSUMING);

	mq_foreach_record(record, buffer->data, buffer->len)
	{
		while (!mq_hold_needs_record(&holds[first]))
			first++;
		holds[first++].new_place =
			(MqPendingPlace){record->position, record->offset, record->size};
	}
	return end;
}

static void
append_tombstones(const MqHolder *holder, uint64 xid, StringInfo buffer)
{
	MqRecord header = {.type = MQ_RECORD_CONTROL, .xid = xid};
	StringInfoData ops;
	int last_tombstone = -1;

	initStringInfo(&ops);
	for (int i = 0; i < holder->count; i++)
	{
		const MqHold *hold = mq_sorted_hold(holder, i);

		if (i + MQ_PREFETCH_DISTANCE < holder->count)
			__builtin_prefetch(
				&mq_sorted_hold(holder, i + MQ_PREFETCH_DISTANCE)
					 ->group->topic);
		if (!hold->replaced && hold->old_place.size != 0)
			mq_op_add_tombstone(&ops, &last_tombstone, hold->group->topic,
								MQ_PENDING_QUEUE, hold->old_place.offset,
								hold->old_place.size);
		if (ops.len == 0 || (ops.len < BATCH_BYTES && i < holder->count - 1))
			continue;
		CHECK_FOR_INTERRUPTS();
		resetStringInfo(buffer);
		mq_record_add(buffer, &header, NULL, NULL, 0, ops.data, ops.len);
		mq_append(buffer->data, buffer->len, MQ_FOR_CONSUMING);
		resetStringInfo(&ops);
		last_tombstone = -1;
	}
}

/*
 * Before the commit: the last hold on an entry gets a new record, unless the
 * message is done with, and the entry's old record becomes a tombstone.  A crash
 * in between leaves records that the first verdict voids.
 */
void
mq_pending_append(MqHolder *holder, uint64 xid)
{
	StringInfoData buffer;

	if (holder->count == 0)
		return;
	mq_holder_sort(holder);
	mq_pending_announce(holder, xid);
	initStringInfo(&buffer);
	for (int i = 0; i < holder->count;)
		i = append_records(holder, xid, i, &buffer);
	append_tombstones(holder, xid, &buffer);
}
