/*
 * operation.c
 *	  What a committed operation does to a topic's subscribers.
 *
 * An operation arrives twice: from the backend that commits it, and later in
 * a verdict, which is all that redo sees.  Versions make the order of arrival
 * irrelevant.  For that, a dropped subscriber stays until the verdicts have
 * passed everything that named it.
 */
#include "postgres.h"

#include "group/operation.h"

typedef struct Operation
{
	const MqOp *op;
	const char *name;
	uint64 version;
	MqNeed need;
} Operation;

/* This and its callers need the subscriber's lock, exclusive. */
static void
set_existence(MqSubscriber *subscriber, bool exists, uint64 version)
{
	Assert(LWLockHeldByMeInMode(&subscriber->lock, LW_EXCLUSIVE));
	if (version <= subscriber->durable.version)
		return;
	if (exists && !subscriber->exists)
		subscriber->began = version;
	subscriber->durable.version = version;
	subscriber->exists = exists;
}

static void
drop(MqSubscriber *subscriber, uint64 version)
{
	set_existence(subscriber, false, version);
	for (int q = 0; q < subscriber->queues; q++)
		if (version > subscriber->bookmarks[q].durable.version)
			mq_bookmark_set(&subscriber->bookmarks[q],
							(MqBookmarkImage){.version = version});
}

static void
move(MqSubscriber *subscriber, const MqOp *op, uint64 version, MqNeed need)
{
	MqBookmark *bookmark = &subscriber->bookmarks[op->queue];
	MqBookmarkImage *durable = &bookmark->durable;

	/* Only a seek has a version: passing adds up, and outranks nothing. */
	set_existence(subscriber, true, version);
	if (version <= durable->version)
		return;
	switch (op->kind)
	{
		case MQ_OP_BOOKMARK:
			subscriber->seeks++;
			mq_bookmark_set(bookmark,
							(MqBookmarkImage){op->offset, version,
											  Max(op->value, durable->missed),
											  durable->last_pull_at});
			break;
		case MQ_OP_PASS:
			mq_bookmark_pass(bookmark, op->offset, op->offset + op->value,
							 need);
			durable->version = Max(durable->version, 1);
			break;
		default:
			/* MQ_OP_ADVANCE and MQ_OP_MISS, from the WAL of 1.0 and 1.1. */
			(void) mq_bookmark_expire(bookmark, 0, op->offset,
									  op->kind == MQ_OP_MISS &&
											  durable->version != 0 ?
										  PG_INT64_MAX :
										  0);
	}
}

static void
configure(MqSubscriber *group, const MqOp *op, const char *name,
		  uint64 version)
{
	set_existence(group, true, version);
	if (version <= group->durable.settings_version)
		return;
	group->durable.settings_version = version;
	group->durable.flags = op->value;
	strlcpy(group->durable.group_name, name, NAMEDATALEN);
}

static void
apply_to(MqSubscriber *subscriber, void *argument)
{
	const Operation *operation = argument;
	const MqOp *op = operation->op;

	if (op->kind == MQ_OP_GROUP)
		configure(subscriber, op, operation->name, operation->version);
	else if (op->kind == MQ_OP_DROP_GROUP || op->kind == MQ_OP_DROP_CONSUMER)
		drop(subscriber, operation->version);
	else if (op->queue >= 0 && op->queue < subscriber->queues)
		move(subscriber, op, operation->version, operation->need);
}

static void
apply(MqSubscribers *all, const MqOp *op, const char *name, uint64 version,
	  MqNeed need)
{
	Operation operation = {op, name, version, need};

	Assert(mq_op_is_published(op) && version != 0);
	if (op->kind == MQ_OP_GROUP && (op->value & MQ_GROUP_HANDLER))
		all->has_handlers = true;
	if (op->kind == MQ_OP_DROP_GROUP)
		mq_subscribers_change(all, op->id, NULL, apply_to, &operation);
	else
		mq_subscriber_enter_and_change(all, op->id,
									   op->kind == MQ_OP_GROUP ? "" : name,
									   apply_to, &operation);
}

/* For the writer. */
void
mq_subscribers_apply(MqSubscribers *all, const MqOp *op, const char *name,
					 uint64 version)
{
	apply(all, op, name, version, MQ_IS_LOGGED);
}

/*
 * For the backend that has committed it, and has pinned the subscriber that it
 * names.  Cannot fail: see mq_bookmark_release().
 */
void
mq_subscribers_publish(MqSubscribers *all, const MqOp *op, const char *name)
{
	apply(all, op, name, op->version, MQ_MAY_REFUSE);
}
