/*
 * hold.c
 *	  This transaction's changes to pending messages, and their records.
 *
 * At commit the last hold on an entry gets a new PENDING record, unless the
 * message is done with, and the entry's old record becomes a tombstone.  A crash in
 * between leaves records that the first verdict voids.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/timestamp.h"

#include "backend/consume/hold.h"
#include "backend/xact.h"
#include "log/request.h"

#define BATCH_BYTES (64 * 1024)

static MqHolder holder;

/* To take a hold with.  The caller then says which topic has changed. */
MqHolder *
mq_holder(void)
{
	mq_xact_will_change(NULL);
	holder.process = mq_me();
	holder.context = mq_xact_context;
	return &holder;
}

const MqHolder *
mq_holder_so_far(void)
{
	return &holder;
}

/*
 * Searches for what is out stop at a message that we have pulled, or handed
 * back, in order.  Call this when the holds so far no longer prove that much.
 */
void
mq_holds_doubt(void)
{
	holder.doubted = holder.count;
}

void
mq_holds_truncate(int count)
{
	mq_pending_roll_back(&holder, count);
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
append_records(uint64 xid, int first, StringInfo buffer)
{
	TimestampTz now = GetCurrentTimestamp();
	MqHold *holds = holder.holds;
	int end = first;

	CHECK_FOR_INTERRUPTS();
	resetStringInfo(buffer);
	for (; end < holder.count && buffer->len < BATCH_BYTES; end++)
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
append_tombstones(uint64 xid, StringInfo buffer)
{
	MqRecord header = {.type = MQ_RECORD_CONTROL, .xid = xid};
	StringInfoData ops;
	int last_tombstone = -1;

	initStringInfo(&ops);
	for (int i = 0; i < holder.count; i++)
	{
		const MqHold *hold = mq_sorted_hold(&holder, i);

		if (!hold->replaced && hold->old_place.size != 0)
			mq_op_add_tombstone(&ops, &last_tombstone, hold->group->topic,
								MQ_PENDING_QUEUE, hold->old_place.offset,
								hold->old_place.size);
		if (ops.len == 0 || (ops.len < BATCH_BYTES && i < holder.count - 1))
			continue;
		CHECK_FOR_INTERRUPTS();
		resetStringInfo(buffer);
		mq_record_add(buffer, &header, NULL, NULL, 0, ops.data, ops.len);
		mq_append(buffer->data, buffer->len, MQ_FOR_CONSUMING);
		resetStringInfo(&ops);
		last_tombstone = -1;
	}
}

void
mq_holds_append(uint64 xid)
{
	StringInfoData buffer;

	if (holder.count == 0)
		return;
	for (int i = 0; i < holder.count; i++)
		mq_subscriber_will_change(holder.holds[i].group, xid);
	mq_holder_sort(&holder);
	mq_pending_announce(&holder, (TransactionId) xid);
	initStringInfo(&buffer);
	for (int i = 0; i < holder.count;)
		i = append_records(xid, i, &buffer);
	append_tombstones(xid, &buffer);
}

/* After a commit, and before its moves: a lease is there once it is passed. */
void
mq_holds_publish(void)
{
	mq_pending_publish(&holder);
}

void
mq_holds_end(void)
{
	mq_holds_truncate(0);
	holder = (MqHolder){0};
}
