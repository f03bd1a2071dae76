/*
 * group.c
 *	  Starting, moving and dropping groups and their consumers.
 *
 * A group's settings are a row in the catalog, and its bookmarks are in the
 * store.  Each change here is a move that commits with the caller, and so with
 * the row.  To start, seek or drop, the caller is alone with the group: it has
 * waited for every member's transaction, so no claim or hold is in the way.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/datum.h"
#include "utils/timestamp.h"

#include "backend/consume/group.h"
#include "backend/consume/member.h"
#include "backend/consume/move.h"
#include "backend/read/cursor.h"
#include "backend/remove/removed.h"
#include "log/request.h"
#include "pending/keys.h"
#include "pending/rules.h"

/* With all that it points to, in the current context. */
void
mq_group_copy(const MqGroup *group, MqGroup *copy)
{
	const MqFilter *filter = &group->filter;
	size_t delays_size = group->retry_delay_count * sizeof(Interval);

	*copy = *group;
	copy->retry_delays = memcpy(palloc(delays_size), group->retry_delays,
								delays_size);
	if (filter->predicate)
		copy->filter.predicate = datumCopy(filter->predicate, false, -1);
	if (filter->tags)
		copy->filter.tags = palloc(filter->tag_count * sizeof(MqTag));
	for (int i = 0; filter->tags && i < filter->tag_count; i++)
	{
		copy->filter.tags[i] = filter->tags[i];
		copy->filter.tags[i].text = pnstrdup(filter->tags[i].text,
											 filter->tags[i].length);
	}
}

/* For a call that has to do with leases or retries. */
void
mq_refuse_broadcast(const MqGroup *group)
{
	if (group->broadcast)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("broadcast group \"%s\" has no leases or retries",
						group->name),
				 errhint(
					 "Roll the transaction back to get a message again.")));
}

/* What the store must know of a group's settings: for retention and handlers. */
MqOp
mq_group_op(const MqGroup *group)
{
	return (MqOp){.kind = MQ_OP_GROUP,
				  .id = group->id,
				  .value = (group->keep_unread ? MQ_GROUP_KEEP_UNREAD : 0) |
						   (group->broadcast ? MQ_GROUP_BROADCAST : 0) |
						   (group->has_handler ? MQ_GROUP_HANDLER : 0) |
						   (group->has_handler && group->paused ?
								MQ_GROUP_PAUSED :
								0)};
}

void
mq_group_configure(MqTopic *topic, const MqGroup *group)
{
	MqOp op = mq_group_op(group);
	MqSubscriber *subscriber = mq_member(topic, group->id, "")->subscriber;

	mq_move_add(topic, &op, group->name);

	/* A new group keeps messages before it commits, and is named for that. */
	LWLockAcquire(&subscriber->lock, LW_EXCLUSIVE);
	if (subscriber->durable.settings_version == 0)
		strlcpy(subscriber->durable.group_name, group->name, NAMEDATALEN);
	LWLockRelease(&subscriber->lock);
}

/* Give a new group or broadcast consumer its first bookmarks. */
void
mq_group_start(MqMember *member, const MqGroup *group)
{
	if (group->start_latest)
		mq_wait_for_topic(member->topic);
	for (int q = 0; q < member->topic->head.queues; q++)
		(void) mq_move_by_seek(member, q,
							   group->start_latest ?
								   mq_offset_of_latest(member->topic, q) :
								   mq_first_offset(member->topic, q),
							   0, group->keep_unread);
}

static void
add_own_consumer(const MqSubscriber *subscriber, void *argument)
{
	List **members = argument;
	MqMember *member = mq_member_of(subscriber);

	if (member && subscriber->durable.consumer[0] != '\0')
		*members = lappend(*members, member);
}

void
mq_group_drop(MqTopic *topic, uint64 group)
{
	MqMember *member = mq_member(topic, group, "");
	List *consumers = NIL;
	ListCell *cell;

	/* Or the commit would pass what they have pulled, and so make them anew. */
	mq_subscribers_visit(&topic->subscribers, group, NULL, add_own_consumer,
						 &consumers);
	foreach(cell, consumers)
		mq_move_drop(lfirst(cell), MQ_OP_DROP_CONSUMER);
	mq_pending_forget(member->subscriber, mq_holder(), NULL);
	mq_move_drop(member, MQ_OP_DROP_GROUP);
}

/* For one who will consume.  The consumer counts in a broadcast group only. */
MqMember *
mq_group_member(MqTopic *topic, const MqGroup *group, const char *consumer)
{
	MqMember *member = mq_member(topic, group->id,
								 group->broadcast ? consumer : "");

	mq_pending_require(member->subscriber);
	return member;
}

/* For a pull or a look that begins now. */
MqFlow
mq_group_flow(const MqMember *member, const MqGroup *group)
{
	return (MqFlow){.group = member->subscriber,
					.holder = mq_holder_so_far(),
					.limits = group->limits,
					.ordered = group->ordered,
					.by_key = group->ordered_by_key,
					.now = GetCurrentTimestamp()};
}

static bool
waits_in_a_queue(const MqMember *member, const MqFlow *flow)
{
	for (int q = 0; q < member->topic->head.queues; q++)
	{
		MqView view = mq_member_view(member, q);

		if (mq_pending_holds_back(flow, &view, q,
								  mq_queue_next(member->topic, q)))
			return true;
	}
	return false;
}

/* The setting that keeps a group from its next message, or NULL. */
const char *
mq_group_waits_for(MqTopic *topic, const MqGroup *group)
{
	static const char *const names[] = {[MQ_AT_MAX_LEASED] = "max_leased",
										[MQ_AT_RATE] = "rate",
										[MQ_BEHIND_IN_KEY] = "ordered_by_key",
										[MQ_KEY_IN_PULL] = "share_queues",
										[MQ_AT_MAX_PER_KEY] = "max_per_key",
										[MQ_AT_RATE_PER_KEY] = "rate_per_key"};
	MqMember *member;
	TimestampTz ignored = DT_NOEND;
	MqObstacle obstacle;
	MqFlow flow;

	if (group->paused)
		return "paused";
	if (!mq_shared->was_opened ||
		!(member = mq_member_if_known(topic, group->id)))
		return NULL;
	flow = mq_group_flow(member, group);
	obstacle = mq_flow_look(&flow, &ignored);
	if (obstacle == MQ_NO_OBSTACLE)
		obstacle = mq_waiting_keys_obstacle(&flow);
	if (obstacle == MQ_NO_OBSTACLE && group->ordered &&
		waits_in_a_queue(member, &flow))
		return "ordered";
	return names[obstacle];
}

/* Say which order the next pull or nack keeps. */
void
mq_member_keep_order(MqMember *member, bool ordered, bool by_key)
{
	if (member->ordered != ordered || member->ordered_by_key != by_key)
		mq_holder_doubt(mq_holder_so_far());
	member->ordered = ordered;
	member->ordered_by_key = by_key;
}

static void
add_name(const MqSubscriber *subscriber, void *argument)
{
	List **names = argument;

	if (subscriber->durable.consumer[0] != '\0' && mq_view_exists(subscriber))
		*names = lappend(*names, pstrdup(subscriber->durable.consumer));
}

/* Those of a broadcast group, as this transaction sees them. */
List *
mq_consumer_names(MqTopic *topic, uint64 group)
{
	List *names = NIL;

	mq_subscribers_visit(&topic->subscribers, group, NULL, add_name, &names);
	return names;
}

/* When the newest that has expired was stored.  Format 1 did not keep that. */
static TimestampTz
expired_until(MqTopic *topic)
{
	if (topic->archive.expired_at != 0)
		return topic->archive.expired_at;
	return mq_log_time_at(0);
}

/* Sets *expired if messages of that time may have been in the queue. */
static int64
find_target(MqTopic *topic, int queue, const MqSeek *seek, bool *expired)
{
	int64 min = mq_first_offset(topic, queue);
	int64 next = mq_queue_next(topic, queue);
	int64 offset;

	switch (seek->kind)
	{
		case MQ_SEEK_EARLIEST:
			return min;
		case MQ_SEEK_LATEST:
			return mq_offset_of_latest(topic, queue);
		case MQ_SEEK_TIME:
			offset = mq_offset_at_time(topic, queue, seek->since);
			offset = Max(offset, min);
			if (offset == min && min > 0 &&
				seek->since <= expired_until(topic))
				*expired = true;
			return offset;
		default:
			if (seek->offset < min || seek->offset > next)
				ereport(ERROR,
						(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						 errmsg("offset %lld is out of range for queue %d",
								(long long) seek->offset, queue),
						 errdetail("It must be between %lld and %lld.",
								   (long long) min, (long long) next),
						 errhint(
							 "The view mq_queues shows each queue's range.")));
			return seek->offset;
	}
}

static void
seek_member(MqMember *member, const MqGroup *group, const MqSeek *seek,
			const int64 *targets, bool *expired)
{
	/* A target that has expired since is an error or a warning, as if before. */
	for (int q = 0; q < member->topic->head.queues; q++)
		if (targets[q] != PG_INT64_MAX &&
			!mq_move_by_seek(member, q, targets[q], 0, group->keep_unread))
			(void) find_target(member->topic, q, seek, expired);
	mq_pending_forget(member->subscriber, mq_holder(), targets);
	mq_forget_keys(member->subscriber);
}

/* Without a consumer, all of a broadcast group's are moved. */
void
mq_group_seek(MqTopic *topic, const MqGroup *group, const char *consumer,
			  const MqSeek *seek)
{
	int64 *targets = palloc(topic->head.queues * sizeof(int64));
	List *consumers = group->broadcast && consumer[0] == '\0' ?
						  mq_consumer_names(topic, group->id) :
						  list_make1(pstrdup(consumer));
	bool expired = false;
	ListCell *cell;

	mq_wait_for_topic(topic);
	for (int q = 0; q < topic->head.queues; q++)
		targets[q] = seek->queue < 0 || seek->queue == q ?
						 find_target(topic, q, seek, &expired) :
						 PG_INT64_MAX;
	foreach(cell, consumers)
	{
		MqMember *member = mq_group_member(topic, group, lfirst(cell));

		CHECK_FOR_INTERRUPTS();
		if (group->broadcast && !mq_member_exists(member))
			mq_group_start(member, group);
		seek_member(member, group, seek, targets, &expired);
	}
	if (expired)
		ereport(
			WARNING,
			(errmsg(
				 "some of the messages that group \"%s\" was to read again have expired",
				 group->name),
			 errdetail("It goes on from the oldest that remain.")));
}
