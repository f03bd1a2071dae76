/*
 * move.c
 *	  The operations ("moves") that this transaction will commit.
 *
 * Moves are numbered from 1.  A seek links to the one it replaces, so that
 * rolling back is popping, and only the last is logged.  They go into CONTROL
 * records before the commit, and are published after it.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/timestamp.h"

#include "backend/consume/move.h"
#include "backend/remove/removed.h"
#include "backend/xact.h"
#include "group/operation.h"
#include "log/request.h"

#define CONTROL_BYTES (64 * 1024)

/* Changes nothing in the store, but cannot be prepared either. */
#define OP_DDL 0

typedef struct Move
{
	MqOp op;
	const char *name;
	MqTopic *topic;
	MqMember *member;	   /* if it moves or drops one */
	MqSubscriber *changes; /* the same, or one whose offsets it passes */
	int replaces;

	/* For a seek: see mq_moves_count_expired(). */
	int64 first_kept; /* the first offset from it on that was in the queue */
	int64 missed_before; /* the count of those that had expired unread */
	int64 unreported;	 /* what it adds to that, beyond what expiry has */
} Move;

static Move *moves;
static int move_count;

static Move *
move_at(int number)
{
	return number > 0 ? &moves[number - 1] : NULL;
}

/* Our last seek in a queue, if we have not dropped the member since. */
static const Move *
own_seek(const MqMember *member, int queue)
{
	return member->queues[queue].last_seek > member->last_drop ?
			   move_at(member->queues[queue].last_seek) :
			   NULL;
}

bool
mq_view_exists(const MqSubscriber *subscriber)
{
	const MqMember *member = mq_member_of(subscriber);

	if (member && own_seek(member, 0))
		return true;
	return (!member || member->last_drop == 0) &&
		   mq_subscriber_exists(subscriber, mq_me());
}

bool
mq_member_exists(const MqMember *member)
{
	bool exists;

	LWLockAcquire(&member->subscriber->lock, LW_SHARED);
	exists = mq_view_exists(member->subscriber);
	LWLockRelease(&member->subscriber->lock);
	return exists;
}

MqView
mq_member_view(const MqMember *member, int queue)
{
	const Move *seek = own_seek(member, queue);

	return (MqView){.owner = mq_me(),
					.seek = Max(member->queues[queue].last_seek,
								member->last_drop),
					.offset = seek ? seek->op.offset : 0};
}

/* The same for one that we need not be a member of. */
MqView
mq_subscriber_view(const MqSubscriber *subscriber, int queue)
{
	const MqMember *member = mq_member_of(subscriber);

	return member ? mq_member_view(member, queue) : (MqView){.owner = mq_me()};
}

/* How many messages have expired unread.  Needs the subscriber's lock. */
int64
mq_view_missed(const MqSubscriber *subscriber, int queue)
{
	const MqMember *member = mq_member_of(subscriber);
	const Move *seek = member ? own_seek(member, queue) : NULL;
	int64 missed = member && member->last_drop != 0 ?
					   0 :
					   subscriber->bookmarks[queue].durable.missed;

	return seek ? Max(seek->op.value, missed) : missed;
}

/* The bookmark's offset without the lock: good for choosing a queue. */
int64
mq_member_glance(const MqMember *member, int queue)
{
	MqView view = mq_member_view(member, queue);

	return view.seek != 0 ?
			   view.offset :
			   member->subscriber->bookmarks[queue].durable.offset;
}

/* Whether a seek after so many moves has gone back to an offset, or before. */
bool
mq_member_went_back(const MqMember *member, int queue, int64 offset,
					int moves_before)
{
	for (int number = member->queues[queue].last_seek; number > moves_before;
		 number = move_at(number)->replaces)
		if (move_at(number)->op.offset <= offset)
			return true;
	return false;
}

static Move *
push_move(MqTopic *topic, const MqOp *op, const char *name)
{
	Move *move;

	moves = mq_xact_grow(moves, move_count, sizeof(Move));
	name = name[0] ? MemoryContextStrdup(mq_xact_context, name) : "";
	move = &moves[move_count++];
	*move = (Move){.op = *op, .name = name, .topic = topic};
	move->op.topic = topic ? topic->id : 0;
	return move;
}

void
mq_move_add(MqTopic *topic, const MqOp *op, const char *name)
{
	mq_xact_will_change(topic);
	(void) push_move(topic, op, name);
}

void
mq_move_note_ddl(void)
{
	mq_move_add(NULL, &(MqOp){.kind = OP_DDL}, "");
}

static int *
link_of(const Move *move)
{
	return move->op.kind == MQ_OP_BOOKMARK ?
			   &move->member->queues[move->op.queue].last_seek :
			   &move->member->last_drop;
}

static void
add_member_move(MqMember *member, MqOp op)
{
	Move *move;

	op.id = member->subscriber->durable.group;
	mq_xact_will_change(member->topic);
	move = push_move(member->topic, &op, member->subscriber->durable.consumer);
	move->member = member;
	move->changes = member->subscriber;
	move->replaces = *link_of(move);
	*link_of(move) = move_count;
	member->ends_pulls = member->pulls;
}

/*
 * The caller is alone with the subscriber, and may move it either way.  A
 * restore can raise its count of messages that expired unread.
 */
void
mq_move_by_seek(MqMember *member, int queue, int64 offset, int64 missed)
{
	int64 first_kept = Max(offset, mq_first_offset(member->topic, queue));
	int64 missed_before;

	if (!mq_claim(member, queue))
		elog(ERROR, "queue %d is claimed by another transaction", queue);
	LWLockAcquire(&member->subscriber->lock, LW_SHARED);
	missed_before = Max(missed, mq_view_missed(member->subscriber, queue));
	LWLockRelease(&member->subscriber->lock);
	add_member_move(member, (MqOp){.kind = MQ_OP_BOOKMARK,
								   .queue = queue,
								   .offset = offset,
								   .value = missed});
	move_at(move_count)->first_kept = first_kept;
	move_at(move_count)->missed_before = missed_before;
	mq_claim_keep(member->subscriber, queue, GetCurrentTimestamp());
}

/* For the commit, to pass a range that we own. */
void
mq_move_over(MqMember *member, int queue, int64 from, int64 to)
{
	push_move(member->topic,
			  &(MqOp){.kind = MQ_OP_PASS,
					  .queue = queue,
					  .id = member->subscriber->durable.group,
					  .offset = from,
					  .value = to - from},
			  member->subscriber->durable.consumer)
		->changes = member->subscriber;
}

void
mq_move_drop(MqMember *member, MqOpKind kind)
{
	add_member_move(member, (MqOp){.kind = kind});
}

int
mq_move_count(void)
{
	return move_count;
}

void
mq_moves_truncate(int count)
{
	for (; move_count > count; move_count--)
		if (move_at(move_count)->member)
			*link_of(move_at(move_count)) = move_at(move_count)->replaces;
}

static bool
is_logged(int number)
{
	const Move *move = move_at(number);

	return move->op.kind != OP_DDL &&
		   (move->op.kind != MQ_OP_BOOKMARK || *link_of(move) == number);
}

/*
 * For the last seek in a queue, if expiry has overtaken it: the queue's first
 * offset.  Otherwise 0.
 */
static int64
overtaken_to(const Move *move)
{
	int64 min;

	if (move->op.kind != MQ_OP_BOOKMARK ||
		move != own_seek(move->member, move->op.queue))
		return 0;
	min = mq_queue_min(move->topic, move->op.queue);
	return min > move->first_kept ? min : 0;
}

/* The count of messages that expired unread, then.  Needs the subscriber's lock. */
static int64
missed_up_to(const Move *seek, int64 min)
{
	MqView view = mq_member_view(seek->member, seek->op.queue);

	return seek->missed_before + min - seek->first_kept -
		   mq_bookmark_count_read(&seek->changes->bookmarks[seek->op.queue],
								  &view, seek->first_kept, min);
}

/*
 * Before the commit.  Expiry knows only the committed bookmarks, so a seek, or a
 * new group, counts for itself what has expired ahead of it since it was made.
 */
void
mq_moves_count_expired(void)
{
	for (Move *move = moves; move < moves + move_count; move++)
	{
		int queue = move->op.queue;
		MqSubscriber *subscriber = move->changes;
		int64 min = overtaken_to(move);

		if (min == 0)
			continue;
		LWLockAcquire(&subscriber->lock, LW_SHARED);
		move->op.value = missed_up_to(move, min);
		move->unreported = move->op.value -
						   Max(move->missed_before,
							   subscriber->bookmarks[queue].durable.missed);
		LWLockRelease(&subscriber->lock);
		move->op.offset = min;
	}
}

/*
 * The same for what has expired since, as while the commit waited for a standby.
 * The seek has been published.  Cannot fail: passing from the start takes no
 * memory.
 */
static void
count_expired_in_commit(const Move *move)
{
	int64 min = overtaken_to(move);
	MqBookmark *bookmark;

	if (min == 0)
		return;
	bookmark = &move->changes->bookmarks[move->op.queue];
	LWLockAcquire(&move->changes->lock, LW_EXCLUSIVE);

	/* If the verdict came first, our own TRUNCATE may have moved both up. */
	if (bookmark->durable.offset < min)
	{
		int64 more = Max(missed_up_to(move, min) - bookmark->durable.missed,
						 0);

		bookmark->durable.missed += more;
		mq_note_missed(&move->topic->subscribers, move->changes, more);
		mq_bookmark_pass(bookmark, 0, min, MQ_MAY_REFUSE);
	}
	LWLockRelease(&move->changes->lock);
}

/* Append one record with moves from a number on; returns the next number. */
static int
append_some(uint64 xid, int first)
{
	MqRecord header = {.type = MQ_RECORD_CONTROL, .xid = xid};
	StringInfoData ops;
	StringInfoData buffer;
	const MqRecord *record;
	const MqOp *op = NULL;
	bool needed = false;
	int end = first;

	initStringInfo(&ops);
	for (; end <= move_count && ops.len < CONTROL_BYTES; end++)
	{
		if (!is_logged(end))
			continue;
		if (move_at(end)->changes)
			mq_subscriber_will_change(move_at(end)->changes, xid);
		mq_op_add(&ops, &move_at(end)->op, move_at(end)->name);
		needed |= !mq_op_rules(move_at(end)->op.kind)->may_be_lost;
	}
	if (ops.len == 0)
		return end;

	initStringInfo(&buffer);
	record = mq_record_add(&buffer, &header, NULL, NULL, 0, ops.data, ops.len);

	/* DDL must not fail for the store's sake: mq_expire() makes up for it. */
	if (needed)
		mq_append(buffer.data, buffer.len, MQ_FOR_CONSUMING);
	else if (!mq_try_append(buffer.data, buffer.len))
		ereport(
			WARNING,
			(errmsg(
				 "could not tell the message store of a dropped or renamed topic"),
			 errhint("mq_expire() removes the files of dropped topics.")));

	for (int number = first; number < end; number++)
	{
		if (!is_logged(number))
			continue;
		op = mq_record_next_op(record, op);
		move_at(number)->op.version = mq_op_version(record, op);
	}
	pfree(ops.data);
	pfree(buffer.data);
	return end;
}

void
mq_moves_append(uint64 xid)
{
	for (int number = 1; number <= move_count;)
	{
		CHECK_FOR_INTERRUPTS();
		number = append_some(xid, number);
	}
}

/* After the commit, and before the claims go.  Cannot fail. */
void
mq_moves_publish(void)
{
	for (int number = 1; number <= move_count; number++)
	{
		const Move *move = move_at(number);

		if (!is_logged(number) || !mq_op_is_published(&move->op))
			continue;
		if (move->op.kind == MQ_OP_SETTING)
			mq_topic_apply_setting(move->topic, &move->op, move->op.version);
		else
			mq_subscribers_publish(&move->topic->subscribers, &move->op,
								   move->name);
		count_expired_in_commit(move);
		if (move->unreported <= 0)
			continue;
		LWLockAcquire(&move->changes->lock, LW_EXCLUSIVE);
		mq_note_missed(&move->topic->subscribers, move->changes,
					   move->unreported);
		LWLockRelease(&move->changes->lock);
	}
}

void
mq_moves_end(void)
{
	moves = NULL;
	move_count = 0;
}
