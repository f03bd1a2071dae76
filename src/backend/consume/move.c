/*
 * move.c
 *	  The operations ("moves") that this transaction will commit.
 *
 * Moves are numbered from 1.  One on a bookmark links to the one it replaces,
 * so that rolling back is popping, and only the last is logged.  They go into
 * CONTROL records before the commit, and are published after it.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/timestamp.h"

#include "backend/consume/move.h"
#include "backend/xact.h"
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
	int last_seek; /* of that bookmark, up to this move */
} Move;

static Move *moves;
static int move_count;

static Move *
move_at(int number)
{
	return number > 0 ? &moves[number - 1] : NULL;
}

/* Our last move of a bookmark, if we have not dropped the member since. */
static const Move *
own_move(const MqMember *member, int queue)
{
	return member->queues[queue].last_move > member->last_drop ?
			   move_at(member->queues[queue].last_move) :
			   NULL;
}

bool
mq_view_exists(const MqSubscriber *subscriber)
{
	const MqMember *member = mq_member_of(subscriber);

	if (member && own_move(member, 0))
		return true;
	return (!member || member->last_drop == 0) &&
		   mq_subscriber_exists(subscriber, mq_me());
}

static MqBookmarkImage
with_own_move(const MqMember *member, int queue, MqBookmarkImage bookmark)
{
	const Move *move = own_move(member, queue);

	if (move && move->op.kind == MQ_OP_ADVANCE)
		bookmark.offset = Max(bookmark.offset, move->op.offset);
	else if (move)
		bookmark = (MqBookmarkImage){move->op.offset, 1, move->op.value,
									 bookmark.last_pull_at};
	else if (member->last_drop != 0)
		bookmark = (MqBookmarkImage){0};
	return bookmark;
}

MqBookmarkImage
mq_view_bookmark(const MqSubscriber *subscriber, int queue)
{
	const MqMember *member = mq_member_of(subscriber);
	MqBookmarkImage bookmark = subscriber->bookmarks[queue].durable;

	return member ? with_own_move(member, queue, bookmark) : bookmark;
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

MqBookmarkImage
mq_member_bookmark(const MqMember *member, int queue)
{
	return with_own_move(member, queue,
						 mq_bookmark_of(member->subscriber, queue).durable);
}

/* Its offset without the lock: good for choosing which queue to claim. */
int64
mq_member_glance(const MqMember *member, int queue)
{
	return with_own_move(member, queue,
						 member->subscriber->bookmarks[queue].durable)
		.offset;
}

/*
 * Whether we have set the bookmark, under a claim.  What the shared one has
 * ahead of it is then void for us, and nobody else takes from the queue.
 */
bool
mq_member_is_alone(const MqMember *member, int queue)
{
	const Move *move = own_move(member, queue);

	return move && move->op.kind == MQ_OP_BOOKMARK;
}

/* How many expired before they were read, and are not yet counted as missed. */
int64
mq_member_missing(const MqMember *member, int queue, int64 min_offset)
{
	MqSubscriber *subscriber = member->subscriber;
	MqBookmarkImage own;
	int64 missing;

	if (mq_member_glance(member, queue) >= min_offset)
		return 0;
	LWLockAcquire(&subscriber->lock, LW_SHARED);
	own = mq_view_bookmark(subscriber, queue);
	missing = mq_bookmark_behind(&own, min_offset);
	if (missing > 0 && !mq_member_is_alone(member, queue))
		missing -= mq_ahead_count(&subscriber->bookmarks[queue].ahead,
								  own.offset, min_offset);
	LWLockRelease(&subscriber->lock);
	return missing;
}

/* The last seek among a bookmark's moves up to this one, or 0. */
static int
seek_up_to(int number)
{
	return number != 0 ? move_at(number)->last_seek : 0;
}

/* Whether a seek after so many moves has gone back to an offset, or before. */
bool
mq_member_went_back(const MqMember *member, int queue, int64 offset,
					int moves_before)
{
	for (int number = seek_up_to(member->queues[queue].last_move);
		 number > moves_before; number = seek_up_to(move_at(number)->replaces))
		if (move_at(number)->op.offset <= offset)
			return true;
	return false;
}

static Move *
add_move(MqTopic *topic, const MqOp *op, const char *name)
{
	Move *move;

	mq_xact_will_change(topic);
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
	(void) add_move(topic, op, name);
}

void
mq_move_note_ddl(void)
{
	(void) add_move(NULL, &(MqOp){.kind = OP_DDL}, "");
}

static bool
moves_bookmark(const Move *move)
{
	return move->member &&
		   mq_op_rules(move->op.kind)->target == MQ_ON_BOOKMARK;
}

static int *
link_of(const Move *move)
{
	return moves_bookmark(move) ?
			   &move->member->queues[move->op.queue].last_move :
			   &move->member->last_drop;
}

static void
add_member_move(MqMember *member, MqOp op)
{
	Move *move;

	op.id = member->subscriber->durable.group;
	move = add_move(member->topic, &op, member->subscriber->durable.consumer);
	move->member = member;
	move->changes = member->subscriber;
	move->replaces = *link_of(move);
	move->last_seek = move->replaces ? move_at(move->replaces)->last_seek : 0;
	*link_of(move) = move_count;
}

/* The caller has claimed the queue. */
void
mq_move_to(MqMember *member, int queue, int64 offset, int64 missed)
{
	Assert(mq_has_claimed(member, queue));
	add_member_move(member, (MqOp){.kind = MQ_OP_BOOKMARK,
								   .queue = queue,
								   .offset = offset,
								   .value = missed});
}

/* The caller is alone with the subscriber, and may move it either way. */
void
mq_move_by_seek(MqMember *member, int queue, int64 offset, int64 missed)
{
	if (!mq_claim(member, queue))
		elog(ERROR, "queue %d is claimed by another transaction", queue);
	mq_move_to(member, queue, offset, missed);
	move_at(move_count)->last_seek = move_count;
	mq_claim_keep(member->subscriber, queue, GetCurrentTimestamp(), false);
}

/* Skip what is not for the group, which needs no claim. */
void
mq_move_past(MqMember *member, int queue, int64 offset)
{
	add_member_move(member, (MqOp){.kind = MQ_OP_ADVANCE,
								   .queue = queue,
								   .offset = offset});
}

/* These two add up, and replace no other move. */
void
mq_move_over(MqMember *member, const MqRange *range)
{
	(void) add_move(member->topic,
					&(MqOp){.kind = MQ_OP_PASS,
							.queue = range->queue,
							.id = member->subscriber->durable.group,
							.offset = range->from,
							.value = range->to - range->from},
					member->subscriber->durable.consumer);
	move_at(move_count)->changes = member->subscriber;
}

/* The count is made when it is applied; our own view only goes past them. */
void
mq_move_miss(MqMember *member, int queue, int64 min_offset)
{
	(void) add_move(member->topic,
					&(MqOp){.kind = MQ_OP_MISS,
							.queue = queue,
							.id = member->subscriber->durable.group,
							.offset = min_offset},
					member->subscriber->durable.consumer);
	mq_move_past(member, queue, min_offset);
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
		   (!moves_bookmark(move) || *link_of(move) == number);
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
			mq_topic_set(move->topic, &move->op, move->op.version);
		else
			mq_subscribers_apply(&move->topic->subscribers, &move->op,
								 move->name, move->op.version);
	}
}

void
mq_moves_end(void)
{
	moves = NULL;
	move_count = 0;
}
