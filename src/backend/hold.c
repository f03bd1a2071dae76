/*
 * hold.c
 *	  This transaction's changes to pending messages.
 *
 * Holds are numbered from 1, and each links to the one it replaces.  At commit
 * the last hold on an entry gets a new PENDING record, unless the message is
 * done with, and the entry's old record becomes a hole.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "backend/hold.h"
#include "backend/xact.h"
#include "log/request.h"
#include "settings.h"

#define BATCH_BYTES (64 * 1024)

typedef struct Hold
{
	MqMember *member;
	int32 entry;
	int replaces;
	bool replaced;
	MqChange change;
	MqPendingPlace old_place;
	MqPendingPlace new_place;
} Hold;

static Hold *holds;
static int hold_count;

/* Call before taking the topic's lock to hold anything. */
void
mq_hold_prepare(void)
{
	mq_xact_will_change(NULL);
	mq_lock_holder(mq_me(), false);
}

/* An entry as this transaction sees it. */
MqChange
mq_hold_view(const MqPending *entry)
{
	MqChange change = {.head = entry->head};

	if (entry->holder != mq_me())
		return change;
	change = holds[entry->change - 1].change;
	if (change.from_commit_us != 0)
		change.head.due_at = GetCurrentTimestamp() + change.from_commit_us;
	return change;
}

/* Nobody else holds the entry.  The reason must last the transaction. */
void
mq_hold_change(MqMember *member, int32 number, const MqChange *change)
{
	MqPending *entry = mq_pending_at(member->subscriber, number);
	int replaces = entry->holder == mq_me() ? entry->change : 0;

	mq_xact_will_change(member->topic);
	holds = mq_xact_grow(holds, hold_count, sizeof(Hold));
	holds[hold_count++] = (Hold){.member = member,
								 .entry = number,
								 .replaces = replaces,
								 .change = *change,
								 .old_place = entry->place};
	if (replaces != 0)
		holds[replaces - 1].replaced = true;
	mq_pending_hold(member->subscriber, number, mq_me());
	entry->change = hold_count;
}

/* Make a message pending.  Returns 0 if it has expired meanwhile. */
int32
mq_hold_new(MqMember *member, const MqChange *change)
{
	int32 number;

	if (mq_pending_count(member->subscriber) >= mq_max_pending)
		ereport(
			ERROR,
			(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
			 errmsg(
				 "a group cannot have more than %d leased, retrying and dead messages",
				 mq_max_pending),
			 errhint(
				 "Acknowledge leases with mq_ack(), remove dead letters with mq_discard(), or raise mqstore.max_pending.")));
	if (change->head.queue_offset <
		mq_queue_min(member->topic, change->head.queue))
		return 0;

	/* Whatever can fail comes first, or the entry would have no holder. */
	mq_xact_will_change(member->topic);
	holds = mq_xact_grow(holds, hold_count, sizeof(Hold));
	number = mq_pending_add(member->subscriber, &change->head);
	mq_hold_change(member, number, change);
	return number;
}

int
mq_hold_count(void)
{
	return hold_count;
}

void
mq_holds_truncate(int count)
{
	for (; hold_count > count; hold_count--)
	{
		const Hold *hold = &holds[hold_count - 1];
		MqSubscriber *group = hold->member->subscriber;
		MqPending *entry;

		LWLockAcquire(&hold->member->topic->lock, LW_EXCLUSIVE);
		entry = mq_pending_at(group, hold->entry);
		entry->change = hold->replaces;
		if (hold->replaces != 0)
			holds[hold->replaces - 1].replaced = false;
		else
			mq_pending_release(group, hold->entry, &entry->head);
		LWLockRelease(&hold->member->topic->lock);
	}
}

static bool
needs_record(const Hold *hold)
{
	return !hold->replaced && hold->change.head.state != MQ_NOT_PENDING;
}

/* Others can learn of a lease from the commit a moment before it is published. */
static void
announce_commit(const Hold *hold)
{
	LWLockAcquire(&hold->member->topic->lock, LW_EXCLUSIVE);
	mq_pending_at(hold->member->subscriber, hold->entry)
		->is_worth_waiting_for = true;
	LWLockRelease(&hold->member->topic->lock);
}

/* Append records for holds from an index on; returns the next index. */
static int
append_records(uint64 xid, int first, StringInfo buffer)
{
	TimestampTz now = GetCurrentTimestamp();
	int end = first;

	resetStringInfo(buffer);
	for (; end < hold_count && buffer->len < BATCH_BYTES; end++)
	{
		MqChange *change = &holds[end].change;
		MqRecord header = {.type = MQ_RECORD_PENDING,
						   .queue = MQ_PENDING_QUEUE,
						   .topic = holds[end].member->topic->id,
						   .xid = xid};

		if (!needs_record(&holds[end]))
			continue;
		if (change->from_commit_us != 0)
			change->head.due_at = now + change->from_commit_us;
		change->head.has_reason = change->reason != NULL;
		announce_commit(&holds[end]);
		mq_record_add(buffer, &header, NULL, &change->head,
					  sizeof(change->head), change->reason,
					  change->reason ? strlen(change->reason) : 0);
	}
	mq_append(buffer->data, buffer->len, MQ_FOR_CONSUMING);

	mq_foreach_record(record, buffer->data, buffer->len)
	{
		while (!needs_record(&holds[first]))
			first++;
		holds[first++].new_place =
			(MqPendingPlace){record->position, record->offset, record->size};
	}
	return end;
}

static void
append_holes(uint64 xid, StringInfo buffer)
{
	MqRecord header = {.type = MQ_RECORD_CONTROL, .xid = xid};
	StringInfoData ops;
	int last_hole = -1;

	initStringInfo(&ops);
	for (int i = 0; i < hold_count; i++)
	{
		const Hold *hold = &holds[i];

		if (!hold->replaced && hold->old_place.size != 0)
			mq_op_add_hole(&ops, &last_hole, hold->member->topic->id,
						   MQ_PENDING_QUEUE, hold->old_place.offset,
						   hold->old_place.size);
		if (ops.len == 0 || (ops.len < BATCH_BYTES && i < hold_count - 1))
			continue;
		resetStringInfo(buffer);
		mq_record_add(buffer, &header, NULL, NULL, 0, ops.data, ops.len);
		mq_append(buffer->data, buffer->len, MQ_FOR_CONSUMING);
		resetStringInfo(&ops);
		last_hole = -1;
	}
}

void
mq_holds_append(uint64 xid)
{
	StringInfoData buffer;

	if (hold_count == 0)
		return;
	initStringInfo(&buffer);
	for (int i = 0; i < hold_count;)
		i = append_records(xid, i, &buffer);
	append_holes(xid, &buffer);
}

void
mq_holds_publish(void)
{
	for (int i = 0; i < hold_count; i++)
	{
		const Hold *hold = &holds[i];
		MqSubscriber *group = hold->member->subscriber;

		if (hold->replaced)
			continue;
		LWLockAcquire(&hold->member->topic->lock, LW_EXCLUSIVE);
		mq_pending_at(group, hold->entry)->place = hold->new_place;
		mq_pending_release(group, hold->entry, &hold->change.head);
		LWLockRelease(&hold->member->topic->lock);
	}
	hold_count = 0;
}

void
mq_holds_end(void)
{
	mq_holds_truncate(0);
	holds = NULL;
}
