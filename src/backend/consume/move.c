/*
 * move.c
 *	  The operations ("moves") that this transaction will commit.
 *
 * Moves are numbered from 1.  A seek links to the one it replaces, so that
 * rolling back is popping, and only the last is logged.  They go into CONTROL
 * records before the commit, and are published after it.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/timestamp.h"

#include "backend/consume/move.h"
#include "backend/xact.h"
#include "group/open_seek.h"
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

	/* For a seek. */
	MqOpenSeek *open; /* NULL if no rollback can bring it back */
	SubTransactionId subxact;
} Move;

static Move *moves;
static int move_count;

static Move *
move_at(int number)
{
	return number > 0 ? &moves[number - 1] : NULL;
}

/* A seek of ours, if we have not dropped the member since. */
static const Move *
seek_unless_dropped(const MqMember *member, int number)
{
	return number > member->last_drop ? move_at(number) : NULL;
}

static const Move *
own_seek(const MqMember *member, int queue)
{
	return seek_unless_dropped(member, member->queues[queue].last_seek);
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

/* Expiry can raise its offset, unless the caller has the subscriber's lock. */
MqView
mq_member_view(const MqMember *member, int queue)
{
	const Move *seek = own_seek(member, queue);

	return (MqView){.owner = mq_me(),
					.seek = Max(member->queues[queue].last_seek,
								member->last_drop),
					.offset = !seek		 ? 0 :
							  seek->open ? seek->open->offset :
										   seek->op.offset};
}

/* The same for one that we need not be a member of. */
MqView
mq_subscriber_view(const MqSubscriber *subscriber, int queue)
{
	const MqMember *member = mq_member_of(subscriber);

	return member ? mq_member_view(member, queue) : (MqView){.owner = mq_me()};
}

/* The count that a seek of ours, if any, would commit.  Needs the lock. */
static int64
missed_with(const MqMember *member, int queue, const Move *seek)
{
	int64 missed = member->last_drop != 0 ?
					   0 :
					   member->subscriber->bookmarks[queue].durable.missed;

	return seek ? Max(seek->open->missed, missed) : missed;
}

/* How many messages have expired unread.  Needs the subscriber's lock. */
int64
mq_view_missed(const MqSubscriber *subscriber, int queue)
{
	const MqMember *member = mq_member_of(subscriber);

	return member ? missed_with(member, queue, own_seek(member, queue)) :
					subscriber->bookmarks[queue].durable.missed;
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

/* Needs the subscriber's lock, exclusive. */
static void
close_seek(Move *seek)
{
	mq_open_seek_remove(seek->changes, seek->open);
	seek->open = NULL;
}

/* The same for the open seek before one, unless a savepoint lies between them. */
static void
close_replaced(int number)
{
	const Move *seek = move_at(number);
	const MqOpenSeek *open = mq_open_seek_up_to(seek->changes, seek->op.queue,
												number - 1);

	if (open && move_at(open->number)->subxact == seek->subxact)
		close_seek(move_at(open->number));
}

/* Show expiry the last move, a seek. */
static void
open_seek(bool keeps_unread)
{
	Move *seek = move_at(move_count);
	const Move *earlier = seek_unless_dropped(seek->member, seek->replaces);
	MqOpenSeek open = {.queue = seek->op.queue,
					   .keeps_unread = keeps_unread,
					   .number = move_count};
	LWLock *expiry_lock = &seek->topic->subscribers.expiry_lock;
	int64 min;

	seek->subxact = GetCurrentSubTransactionId();
	LWLockAcquire(expiry_lock, LW_SHARED);
	LWLockAcquire(&seek->changes->lock, LW_EXCLUSIVE);
	min = mq_queue_min(seek->topic, open.queue);
	open.offset = seek->op.offset = Max(seek->op.offset, min);
	open.missed = missed_with(seek->member, open.queue, earlier);
	open.missed = Max(open.missed, seek->op.value);
	open.unreported = earlier ? Max(earlier->open->unreported, 0) : 0;
	open.starts = !seek->changes->exists || seek->member->last_drop != 0;
	close_replaced(move_count);
	seek->open = mq_open_seek_add(seek->changes, open);
	LWLockRelease(&seek->changes->lock);
	LWLockRelease(expiry_lock);
}

/*
 * The caller is alone with the subscriber, and may move it either way.  A
 * restore can raise its count of messages that expired unread.  False if the
 * offset has expired: then it moves to the queue's first.
 */
bool
mq_move_by_seek(MqMember *member, int queue, int64 offset, int64 missed,
				bool keeps_unread)
{
	if (!mq_claim(member, queue))
		elog(ERROR, "queue %d is claimed by another transaction", queue);
	add_member_move(member, (MqOp){.kind = MQ_OP_BOOKMARK,
								   .queue = queue,
								   .offset = offset,
								   .value = missed});
	open_seek(keeps_unread);
	mq_claim_keep(member->subscriber, queue, GetCurrentTimestamp());
	return move_at(move_count)->op.offset == offset;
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
	{
		Move *move = move_at(move_count);

		if (move->member)
			*link_of(move) = move->replaces;
		if (!move->open)
			continue;
		LWLockAcquire(&move->changes->lock, LW_EXCLUSIVE);
		close_seek(move);
		LWLockRelease(&move->changes->lock);
	}
}

/* A subtransaction that began after so many moves has committed. */
void
mq_moves_merge(int count, SubTransactionId parent)
{
	for (int number = count + 1; number <= move_count; number++)
	{
		Move *move = move_at(number);

		if (!move->open)
			continue;
		move->subxact = parent;
		LWLockAcquire(&move->changes->lock, LW_EXCLUSIVE);
		close_replaced(number);
		LWLockRelease(&move->changes->lock);
	}
}

static bool
is_logged(int number)
{
	const Move *move = move_at(number);

	return move->op.kind != OP_DDL &&
		   (move->op.kind != MQ_OP_BOOKMARK || *link_of(move) == number);
}

/* Bring a seek's operation up to what expiry has done since it was made. */
static void
update_seek(Move *seek)
{
	LWLockAcquire(&seek->changes->lock, LW_SHARED);
	seek->op.offset = seek->open->offset;
	seek->op.value = seek->open->missed;
	LWLockRelease(&seek->changes->lock);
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
		if (move_at(end)->open)
			update_seek(move_at(end));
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

static void
publish_seek(Move *seek)
{
	MqSubscribers *all = &seek->topic->subscribers;

	LWLockAcquire(&all->expiry_lock, LW_SHARED);
	update_seek(seek);
	mq_subscribers_publish(all, &seek->op, seek->name);
	LWLockAcquire(&seek->changes->lock, LW_EXCLUSIVE);
	mq_open_seek_commit(all, seek->changes, seek->open);
	close_seek(seek);
	LWLockRelease(&seek->changes->lock);
	LWLockRelease(&all->expiry_lock);
}

/* After the commit, and before the claims go.  Cannot fail. */
void
mq_moves_publish(void)
{
	for (int number = 1; number <= move_count; number++)
	{
		Move *move = move_at(number);

		if (!is_logged(number) || !mq_op_is_published(&move->op))
			continue;
		if (move->op.kind == MQ_OP_SETTING)
			mq_topic_apply_setting(move->topic, &move->op, move->op.version);
		else if (move->open && number > move->member->last_drop)
			publish_seek(move);
		else
			mq_subscribers_publish(&move->topic->subscribers, &move->op,
								   move->name);
	}
}

void
mq_moves_end(void)
{
	mq_moves_truncate(0);
	moves = NULL;
}
