/*
 * records.c
 *	  The records of a topic's pending queue, which is the truth about pending
 *	  messages.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/timestamp.h"

#include "log/request.h"
#include "pending/records.h"
#include "shared/log_extent.h"
#include "store/commitlog.h"
#include "store/files/readers.h"

#define BATCH_BYTES (64 * 1024)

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

/*
 * Before the commit: the last hold on an entry gets a new record, unless the
 * message is done with.  A crash from here on leaves records that the first
 * verdict voids.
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
}

/* Some time after that: the old record of each entry becomes a tombstone. */
void
mq_pending_retire(const MqHolder *holder, uint64 xid)
{
	MqRecord header = {.type = MQ_RECORD_CONTROL, .xid = xid};
	StringInfoData ops;
	StringInfoData buffer;
	int last_tombstone = -1;

	if (holder->count == 0)
		return;
	initStringInfo(&ops);
	initStringInfo(&buffer);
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
		resetStringInfo(&buffer);
		mq_record_add(&buffer, &header, NULL, NULL, 0, ops.data, ops.len);
		mq_append(buffer.data, buffer.len, MQ_FOR_CONSUMING);
		resetStringInfo(&ops);
		last_tombstone = -1;
	}
}
