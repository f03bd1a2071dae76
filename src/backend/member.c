/*
 * member.c
 *	  This transaction as a member of groups, and the operations ("moves")
 *	  that it will commit.
 *
 * Moves are numbered from 1.  One on a position links to the one it replaces,
 * so that rolling back is popping, and only the last is logged.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "utils/timestamp.h"

#include "backend/member.h"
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
	MqMember *member; /* if it moves or drops one */
	int replaces;
} Move;

static List *members;
static Move *moves;
static int move_count;

static Move *
move_at(int number)
{
	return number > 0 ? &moves[number - 1] : NULL;
}

MqMember *
mq_member_if_any(MqTopic *topic, uint64 group, const char *consumer)
{
	ListCell *cell;

	foreach(cell, members)
	{
		MqMember *member = lfirst(cell);

		if (member->topic == topic &&
			member->subscriber->durable.group == group &&
			strcmp(member->subscriber->durable.consumer, consumer) == 0)
			return member;
	}
	return NULL;
}

/* The consumer is empty for the group itself. */
MqMember *
mq_member(MqTopic *topic, uint64 group, const char *consumer)
{
	MqMember *member = mq_member_if_any(topic, group, consumer);
	MemoryContext caller;

	if (member)
		return member;
	mq_xact_join();
	caller = MemoryContextSwitchTo(mq_xact_context);
	member = palloc0(offsetof(MqMember, last_move) +
					 topic->head.queues * sizeof(int));
	member->topic = topic;
	member->lock_key = hash_bytes_extended((const unsigned char *) consumer,
										   strlen(consumer), group);

	LWLockAcquire(&topic->lock, LW_EXCLUSIVE);
	member->subscriber = mq_subscriber_enter(topic, group, consumer);
	members = lappend(members, member);
	member->subscriber->pins++;
	LWLockRelease(&topic->lock);
	MemoryContextSwitchTo(caller);
	return member;
}

/* Our last move of a position, if we have not dropped the member since. */
static const Move *
own_move(const MqMember *member, int queue)
{
	return member->last_move[queue] > member->last_drop ?
			   move_at(member->last_move[queue]) :
			   NULL;
}

/* The next three show our own changes too; two need the topic's lock. */
bool
mq_member_exists(const MqMember *member)
{
	return own_move(member, 0) ||
		   (member->last_drop == 0 && member->subscriber->exists);
}

MqPositionImage
mq_member_position(const MqMember *member, int queue)
{
	MqPositionImage position = member->subscriber->positions[queue].durable;
	const Move *move = own_move(member, queue);

	if (move && move->op.kind == MQ_OP_ADVANCE)
		position.offset = Max(position.offset, move->op.offset);
	else if (move)
		position = (MqPositionImage){move->op.offset, 1, move->op.value,
									 position.last_pull_at};
	else if (member->last_drop != 0)
		position = (MqPositionImage){0};
	return position;
}

bool
mq_member_has_claimed(const MqMember *member, int queue)
{
	const Move *move = own_move(member, queue);

	return move && move->op.kind == MQ_OP_BOOKMARK;
}

/* Whether a move after so many has gone back to an offset, or before it. */
bool
mq_member_went_back(const MqMember *member, int queue, int64 offset,
					int moves_before)
{
	for (int number = member->last_move[queue]; number > moves_before;
		 number = move_at(number)->replaces)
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
moves_position(const Move *move)
{
	return move->op.kind == MQ_OP_BOOKMARK || move->op.kind == MQ_OP_ADVANCE;
}

static int *
link_of(const Move *move)
{
	return moves_position(move) ? &move->member->last_move[move->op.queue] :
								  &move->member->last_drop;
}

static void
add_member_move(MqMember *member, MqOp op)
{
	Move *move;

	op.id = member->subscriber->durable.group;
	move = add_move(member->topic, &op, member->subscriber->durable.consumer);
	move->member = member;
	move->replaces = *link_of(move);
	*link_of(move) = move_count;
}

/* For the views and for mq_wait; the claim itself is a lock. */
static void
show_claim(MqMember *member, int queue, bool claimed)
{
	MqPosition *position = &member->subscriber->positions[queue];
	int32 me = mq_me();
	TimestampTz now;

	if ((position->claimed_by == me) == claimed)
		return;
	now = claimed ? GetCurrentTimestamp() : 0;
	LWLockAcquire(&member->topic->lock, LW_EXCLUSIVE);
	position->claimed_by = claimed ? me : 0;
	position->claimed_at = now;
	LWLockRelease(&member->topic->lock);
}

/* The caller has claimed the queue, or is alone with the group. */
void
mq_move_to(MqMember *member, int queue, int64 offset, int64 missed)
{
	add_member_move(member, (MqOp){.kind = MQ_OP_BOOKMARK,
								   .queue = queue,
								   .offset = offset,
								   .value = missed});
	show_claim(member, queue, true);
}

/* Skip what is not for the group, which needs no claim. */
void
mq_move_past(MqMember *member, int queue, int64 offset)
{
	add_member_move(member, (MqOp){.kind = MQ_OP_ADVANCE,
								   .queue = queue,
								   .offset = offset});
}

void
mq_move_drop(MqMember *member, MqOpKind kind)
{
	add_member_move(member, (MqOp){.kind = kind});
}

/* By this transaction, which may yet roll back. */
bool
mq_is_being_dropped(const MqTopic *topic)
{
	for (int i = 0; i < move_count; i++)
		if (moves[i].topic == topic && moves[i].op.kind == MQ_OP_DROP_TOPIC)
			return true;
	return false;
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
		const Move *move = move_at(move_count);

		if (!move->member)
			continue;
		*link_of(move) = move->replaces;
		if (move->op.kind == MQ_OP_BOOKMARK &&
			!mq_member_has_claimed(move->member, move->op.queue))
			show_claim(move->member, move->op.queue, false);
	}
}

static bool
is_logged(int number)
{
	const Move *move = move_at(number);

	return move->op.kind != OP_DDL &&
		   (!moves_position(move) || *link_of(move) == number);
}

/* DDL must not fail for the store's sake: mq_expire() makes up for it. */
static bool
can_be_lost(const Move *move)
{
	return move->op.kind == MQ_OP_DROP_TOPIC ||
		   move->op.kind == MQ_OP_RENAME_TOPIC;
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
		mq_op_add(&ops, &move_at(end)->op, move_at(end)->name);
		needed |= !can_be_lost(move_at(end));
	}
	if (ops.len == 0)
		return end;

	initStringInfo(&buffer);
	record = mq_record_add(&buffer, &header, NULL, NULL, 0, ops.data, ops.len);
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
		number = append_some(xid, number);
}

/* A call's moves show all at once: a new consumer never lacks a position. */
void
mq_moves_publish(void)
{
	for (int number = 1; number <= move_count;)
	{
		MqTopic *topic = move_at(number)->topic;

		if (!topic)
		{
			number++;
			continue;
		}
		LWLockAcquire(&topic->lock, LW_EXCLUSIVE);
		for (; number <= move_count && move_at(number)->topic == topic;
			 number++)
		{
			const Move *move = move_at(number);

			if (is_logged(number))
				mq_subscribers_apply(topic, &move->op, move->name,
									 move->op.version);
		}
		LWLockRelease(&topic->lock);
	}
}

void
mq_members_end(void)
{
	ListCell *cell;

	mq_moves_truncate(0);
	foreach(cell, members)
	{
		MqMember *member = lfirst(cell);

		LWLockAcquire(&member->topic->lock, LW_EXCLUSIVE);
		member->subscriber->pins--;
		LWLockRelease(&member->topic->lock);
	}
	members = NIL;
	moves = NULL;
}
