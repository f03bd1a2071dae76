/*
 * restore.c
 *	  Giving a restored topic its delayed messages, and its groups their places.
 *
 * 1. Find each queue's run: the dump's messages, known by the last id and their
 *	  number.  If their digest differs, the groups read that queue again.
 * 2. Send the messages that the table did not show.  If a group has passed
 *	  some of those, the runs are found again, with them.
 * 3. Send those that are only left as pending ("held"), to become tombstones once
 *	  the groups have them, as compaction would leave them.  If a group must get
 *	  one before later messages, move those behind it.
 * 4. Set bookmarks, pass what lies beyond them, and enter pending messages.
 *
 * These steps need offsets, so the transaction's sends are appended ahead of
 * the rest of its commit.  If that then fails, they become tombstones as usual.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "array.h"
#include "backend/consume/hold.h"
#include "backend/consume/move.h"
#include "backend/registry.h"
#include "backend/remove/remove.h"
#include "backend/send/buffer.h"
#include "backend/send/send.h"
#include "backend/xact.h"
#include "dump/restore.h"
#include "group/take.h"
#include "log/read/reader.h"
#include "log/request.h"
#include "log/xact_status.h"
#include "store/files/readers.h"

/* The note of when a topic was last loaded is renewed so often at most. */
#define RENEW_US USECS_PER_MINUTE

#define OPS_BYTES (64 * 1024)

typedef struct Run
{
	int64 count; /* 0 if the dump has no message of the queue */
	int64 digest;
	pg_uuid_t last_id;
	int64 first;	  /* MQ_NONE if it is not there as it was dumped */
	bool leads_queue; /* no other message is before it */
	int64 held_from;  /* where the queue ended before held ones were sent */
	bool must_move;
} Run;

typedef struct Held
{
	pg_uuid_t id;
	MqAddress address;
} Held;

struct MqRestore
{
	MqTopic *topic;
	MemoryContext context;
	MqVisibility visibility;
	uint64 xid;
	List *groups; /* an MqGroup for each that may be moved */
	const MqGroup *last_group;
	Held *held;
	int64 held_count;
	Run runs[FLEXIBLE_ARRAY_MEMBER];
};

static MqOp
restoring_op(MqTopic *topic, int64 value)
{
	return (MqOp){.kind = MQ_OP_SETTING,
				  .topic = topic->id,
				  .id = MQ_SET_RESTORING,
				  .value = value};
}

/* At once, since the messages that it protects may take long to append. */
void
mq_keep_while_restoring(MqTopic *topic)
{
	TimestampTz now = GetCurrentTimestamp();
	MqOp op = restoring_op(topic, mq_setting_of(0, now).value);
	StringInfoData ops;

	if (mq_topic_is_restoring(topic) &&
		now - mq_topic_loaded_at(topic) < RENEW_US)
		return;
	initStringInfo(&ops);
	mq_op_add(&ops, &op, "");
	mq_apply_now(&ops);
}

/* With the commit, and after the moves that were made before. */
void
mq_stop_restoring(MqTopic *topic)
{
	MqOp op = restoring_op(topic, MQ_UNSET);

	if (mq_topic_is_restoring(topic))
		mq_move_add(topic, &op, "");
}

static void
append_sends(MqRestore *restore)
{
	if (mq_buffer_length() > 0)
	{
		mq_buffer_append(restore->xid, false);
		mq_buffer_check_conflicts();
		mq_buffer_roll_back((MqBufferMark){0});
	}
	mq_wait_for_topic(restore->topic);
}

/* There is a snapshot that sees whatever has been loaded. */
MqRestore *
mq_restore_begin(MqTopic *topic)
{
	MqRestore *restore = palloc0(offsetof(MqRestore, runs) +
								 topic->head.queues * sizeof(Run));

	restore->topic = topic;
	restore->context = CurrentMemoryContext;
	restore->visibility.snapshot = GetActiveSnapshot();
	restore->visibility.ignores_standbys = true;
	restore->xid = U64FromFullTransactionId(GetTopFullTransactionId());
	for (int q = 0; q < topic->head.queues; q++)
		restore->runs[q].first = MQ_NONE;
	return restore;
}

/* False unless there is a message that has committed, or is our own. */
static bool
read_at(MqRestore *restore, int queue, int64 offset, MqMessage *message)
{
	MqDamage damage;
	MqFound found;

	CHECK_FOR_INTERRUPTS();
	if (mq_is_removed(restore->topic,
					  &(MqAddress){.queue = queue, .offset = offset}))
		return false;
	found = mq_read_queued(restore->topic, queue, offset, message, &damage);
	if (found == MQ_FOUND_DAMAGE)
		mq_meet_damage(&damage);
	return found == MQ_FOUND &&
		   (message->xid == restore->xid ||
			mq_sender_status(&restore->visibility, message) == MQ_COMMITTED);
}

static bool
has_id(const MqMessage *message, const pg_uuid_t *id)
{
	return memcmp(&message->head.id, id, UUID_LEN) == 0;
}

static bool
find_run(MqRestore *restore, int queue)
{
	Run *run = &restore->runs[queue];
	int64 min = mq_first_offset(restore->topic, queue);
	MqMessage message;

	for (run->first = mq_queue_next(restore->topic, queue) - run->count;
		 run->first >= min; run->first--)
		if (read_at(restore, queue, run->first + run->count - 1, &message) &&
			has_id(&message, &run->last_id))
			return true;
	run->first = MQ_NONE;
	return false;
}

/* False if its messages have not all loaded. */
bool
mq_restore_find_queue(MqRestore *restore, const MqItem *item)
{
	restore->runs[item->queue] = (Run){.count = item->rank,
									   .digest = item->number,
									   .last_id = item->id};
	append_sends(restore);
	return find_run(restore, item->queue);
}

static void
send_again(MqTopic *topic, const MqMessage *message, TimestampTz due_at)
{
	mq_send_message(topic, &(MqSend){.message = *message,
									 .has_id = true,
									 .has_sent_at = true,
									 .queue = message->head.queue,
									 .due_at = due_at});
}

void
mq_restore_send(MqRestore *restore, const MqItem *item)
{
	mq_keep_while_restoring(restore->topic);
	send_again(restore->topic, item->message, item->due_at);
}

static bool
is_as_dumped(MqRestore *restore, int queue)
{
	const Run *run = &restore->runs[queue];
	int64 digest = 0;
	MqMessage message;

	for (int64 i = 0; i < run->count; i++)
	{
		if (run->first == MQ_NONE ||
			!read_at(restore, queue, run->first + i, &message))
			return false;
		digest = mq_fold_id(digest, &message.head.id);
	}
	return digest == run->digest;
}

static void
check_run(MqRestore *restore, int queue)
{
	if (is_as_dumped(restore, queue))
		return;
	restore->runs[queue].first = MQ_NONE;
	ereport(
		WARNING,
		(errmsg(
			 "could not restore the groups' places in queue %d of topic \"%s\"",
			 queue, restore->topic->head.name),
		 errdetail(
			 "Some of the dump's messages are missing, or others lie among them. The groups will receive them all, the dead and retrying ones included."),
		 errhint(
			 "Do not send or remove messages until a topic is restored.")));
}

/* Held messages do not count: they will be tombstones. */
static bool
leads_queue(MqRestore *restore, int queue)
{
	const Run *run = &restore->runs[queue];
	MqMessage message;

	for (int64 at = mq_first_offset(restore->topic, queue); at < run->first;
		 at = mq_queue_skip(restore->topic, queue, at, 1))
		if (read_at(restore, queue, at, &message) &&
			(at < run->held_from || message.xid != restore->xid))
			return false;
	return true;
}

typedef struct Use
{
	const MqRestore *restore;
	bool is_used;
} Use;

static void
look_for_use(const MqSubscriber *subscriber, void *argument)
{
	Use *use = argument;

	use->is_used |= mq_pending_total(subscriber) > 0 ||
					subscriber->pending.is_unloaded;
	for (int q = 0; q < subscriber->queues; q++)
	{
		int64 first = use->restore->runs[q].first;

		use->is_used |= !mq_ahead_is_empty(&subscriber->bookmarks[q].ahead) ||
						(first != MQ_NONE &&
						 mq_view_bookmark(subscriber, q).offset > first);
	}
}

static bool
may_move(const MqRestore *restore, const MqGroup *group)
{
	Use use = {restore, false};

	mq_subscribers_visit(&restore->topic->subscribers, group->id, NULL,
						 look_for_use, &use);
	if (use.is_used)
		ereport(
			WARNING,
			(errmsg(
				 "could not restore the place of group \"%s\" in topic \"%s\"",
				 group->name, restore->topic->head.name),
			 errdetail(
				 "It is in use already. It goes on from where it is, without the dump's retries and dead letters."),
			 errhint("Do not start consumers until a topic is restored.")));
	return !use.is_used;
}

/* Each is an MqGroup.  The active snapshot sees every earlier sender. */
void
mq_restore_begin_groups(MqRestore *restore, List *groups)
{
	ListCell *cell;

	restore->visibility = (MqVisibility){.snapshot = GetActiveSnapshot()};
	append_sends(restore);
	for (int q = 0; q < restore->topic->head.queues; q++)
	{
		check_run(restore, q);
		restore->runs[q].held_from = mq_queue_next(restore->topic, q);
	}
	foreach(cell, groups)
		if (may_move(restore, lfirst(cell)))
			restore->groups = lappend(restore->groups, lfirst(cell));
}

void
mq_restore_send_held(MqRestore *restore, const MqItem *item)
{
	MemoryContext caller = MemoryContextSwitchTo(restore->context);

	restore->held = mq_grow_array(CurrentMemoryContext, restore->held,
								  restore->held_count, sizeof(Held));
	MemoryContextSwitchTo(caller);
	restore->held[restore->held_count++] = (Held){item->id,
												  {.queue = item->queue}};
	restore->runs[item->queue].must_move |= item->rank != MQ_NONE;
	mq_keep_while_restoring(restore->topic);
	send_again(restore->topic, item->message, 0);
}

/* The worker may have put a message that was due among them. */
static void
find_held(MqRestore *restore)
{
	int64 *next = palloc(restore->topic->head.queues * sizeof(int64));

	for (int q = 0; q < restore->topic->head.queues; q++)
		next[q] = restore->runs[q].held_from;
	for (int64 i = 0; i < restore->held_count; i++)
	{
		Held *held = &restore->held[i];
		int queue = held->address.queue;
		MqMessage message;

		do
		{
			if (next[queue] >= mq_queue_next(restore->topic, queue))
				elog(ERROR, "could not find a message that was just restored");
		} while (!read_at(restore, queue, next[queue]++, &message) ||
				 message.xid != restore->xid);
		held->address = message.address;
	}
}

/* With whatever has followed it, to keep their order. */
static void
move_run(MqRestore *restore, int queue)
{
	const Run *run = &restore->runs[queue];
	MqMessage message;

	for (int64 offset = run->first; offset < run->held_from; offset++)
	{
		bool is_there;

		mq_begin_reading();
		is_there = read_at(restore, queue, offset, &message);
		if (is_there)
			send_again(restore->topic, &message, 0);
		mq_end_reading();
		if (is_there)
			(void) mq_remove_message(restore->topic, &message.address,
									 GetCurrentCommandId(true));
	}
	append_sends(restore);
	(void) find_run(restore, queue);
	check_run(restore, queue);
}

void
mq_restore_place_held(MqRestore *restore)
{
	append_sends(restore);
	find_held(restore);
	for (int q = 0; q < restore->topic->head.queues; q++)
	{
		if (restore->runs[q].must_move && restore->runs[q].first != MQ_NONE)
			move_run(restore, q);
		restore->runs[q].leads_queue = leads_queue(restore, q);
	}
	mq_removals_finish();
}

static void
refuse(const MqRestore *restore, const MqItem *item, const char *detail)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
		 errmsg("invalid state for group \"%s\" in the dump of topic \"%s\"",
				item->group, restore->topic->head.name),
		 errdetail_internal("%s", detail)));
}

/* NULL if it is not to be moved.  A group's items come together. */
static const MqGroup *
group_named(MqRestore *restore, const char *name)
{
	ListCell *cell;

	if (restore->last_group && strcmp(restore->last_group->name, name) == 0)
		return restore->last_group;
	foreach(cell, restore->groups)
		if (strcmp(((const MqGroup *) lfirst(cell))->name, name) == 0)
			return restore->last_group = lfirst(cell);
	return NULL;
}

static void
pass(MqRestore *restore, MqMember *member, const MqItem *item, int64 rank,
	 int64 count)
{
	int64 from = restore->runs[item->queue].first + rank;
	MqTaker taker = {.group = member->subscriber,
					 .holder = mq_holder(),
					 .queue = item->queue,
					 .min_offset =
						 &mq_queue(restore->topic, item->queue)->min_offset,
					 .first_range = mq_holder()->range_count};

	if (count == 0)
		return;
	if (!mq_take_unwanted(&taker, from, from + count))
		refuse(restore, item, "It passes a message twice.");
	for (int i = taker.first_range; i < taker.holder->range_count; i++)
		mq_move_over(member, &taker.holder->ranges[i]);
}

/* What the topic had before the restore stays unread. */
static void
set_bookmark(MqRestore *restore, MqMember *member, const MqItem *item)
{
	const Run *run = &restore->runs[item->queue];
	int64 first = mq_first_offset(restore->topic, item->queue);
	int64 offset = mq_member_bookmark(member, item->queue).offset;
	bool is_direct = run->first != MQ_NONE && run->leads_queue;

	mq_move_by_seek(member, item->queue,
					is_direct ? run->first + item->rank : Max(offset, first),
					item->number);
	if (run->first != MQ_NONE && !is_direct)
		pass(restore, member, item, 0, item->rank);
}

static bool
has_passed(const MqMember *member, const MqAddress *address)
{
	int64 end;

	return address->offset <
			   mq_member_bookmark(member, address->queue).offset ||
		   mq_first_free(member->subscriber, address->queue, address->offset,
						 &end) != address->offset;
}

static const char *
keep(const char *text)
{
	return text ? MemoryContextStrdup(mq_xact_context, text) : NULL;
}

static void
enter_pending(MqRestore *restore, MqMember *member, const MqItem *item,
			  const MqMessage *message)
{
	MqDelivery delivery = {.id = item->id,
						   .address = message->address,
						   .key_hash = mq_order_hash(message),
						   .due_at = item->due_at,
						   .changed_at = item->changed_at,
						   .attempt = item->attempt,
						   .failures = item->failures,
						   .state = item->kind == MQ_ITEM_DEAD ? MQ_DEAD :
																 MQ_RETRYING};
	MqChange *change = mq_pending_hold_message(
		member->subscriber, mq_holder(), &delivery,
		&mq_queue(restore->topic, item->queue)->min_offset);

	if (!change)
		refuse(restore, item, "A pending message has expired.");
	mq_xact_will_change(restore->topic);
	change->note = (MqDeliveryNote){keep(item->consumer), keep(item->reason)};
}

static void
set_pending(MqRestore *restore, MqMember *member, const MqItem *item)
{
	bool is_held = item->rank == MQ_NONE;
	MqMessage message;

	if (is_held && (item->number >= restore->held_count ||
					restore->held[item->number].address.queue != item->queue))
		refuse(restore, item, "It names a message that the dump lacks.");
	mq_begin_reading();
	if (!read_at(restore, item->queue,
				 is_held ? restore->held[item->number].address.offset :
						   restore->runs[item->queue].first + item->rank,
				 &message) ||
		!has_id(&message, &item->id))
		refuse(restore, item, "A pending message has another id.");
	if (!is_held && !has_passed(member, &message.address))
		refuse(restore, item, "A pending message is also unread.");
	enter_pending(restore, member, item, &message);
	mq_end_reading();
}

/* How many messages of its run an item needs, from its rank on. */
static int64
extent_of(const MqItem *item)
{
	if (item->kind == MQ_ITEM_PASSED)
		return item->number;
	return item->kind != MQ_ITEM_BOOKMARK;
}

/* For a bookmark, then what is passed, then what is pending. */
void
mq_restore_move(MqRestore *restore, const MqItem *item)
{
	const MqGroup *group = group_named(restore, item->group);
	const Run *run = &restore->runs[item->queue];
	bool is_pending = item->kind >= MQ_ITEM_RETRYING;
	MqMember *member;

	if (!group)
		return;
	if (item->rank != MQ_NONE && extent_of(item) > run->count - item->rank)
		refuse(restore, item, "It names a message that the dump lacks.");
	if (group->broadcast != (item->consumer && !is_pending))
		refuse(
			restore, item,
			"It is a broadcast group in the dump, or here, but not in both.");
	member = mq_group_member(restore->topic, group,
							 item->consumer ? item->consumer : "");
	if (item->kind == MQ_ITEM_BOOKMARK)
		set_bookmark(restore, member, item);
	else if (item->rank != MQ_NONE && run->first == MQ_NONE)
		return;
	else if (is_pending)
		set_pending(restore, member, item);
	else
		pass(restore, member, item, item->rank, item->number);
}

/* At once, so that nobody finds a held message in its queue after the commit. */
void
mq_restore_end_groups(MqRestore *restore)
{
	StringInfoData tombstones;
	int last = -1;

	initStringInfo(&tombstones);
	for (int64 i = 0; i < restore->held_count; i++)
	{
		const MqAddress *address = &restore->held[i].address;
		MqEntry entry;
		MqDamage ignored;

		if (mq_queue_entry(restore->topic, address->queue, address->offset,
						   &entry, &ignored) == MQ_FOUND)
			mq_op_add_tombstone(&tombstones, &last, restore->topic->id,
								address->queue, address->offset, entry.size);
		if (tombstones.len < OPS_BYTES && i < restore->held_count - 1)
			continue;
		mq_apply_now(&tombstones);
		resetStringInfo(&tombstones);
		last = -1;
	}
}
