/*
 * subscriber.c
 *	  The positions of a group, or of one consumer of a broadcast group.
 *
 * An operation arrives twice: from the backend that commits it, and later in
 * a verdict, which is all that redo sees.  Versions make the order of arrival
 * irrelevant.  For that, a dropped subscriber stays until the verdicts have
 * passed everything that named it.
 */
#include "postgres.h"

#include "log/subscriber.h"

MqSubscriber *
mq_subscriber_find(MqTopic *topic, uint64 group, const char *consumer)
{
	mq_foreach_subscriber(subscriber, topic)
		if (subscriber->durable.group == group &&
			strcmp(subscriber->durable.consumer, consumer) == 0)
			return subscriber;
	return NULL;
}

/* Find one, or make the memory for it: only an operation makes it exist. */
MqSubscriber *
mq_subscriber_enter(MqTopic *topic, uint64 group, const char *consumer)
{
	MqSubscriber *subscriber = mq_subscriber_find(topic, group, consumer);
	dsa_pointer pointer;

	if (subscriber)
		return subscriber;
	pointer = dsa_allocate0(mq_area,
							offsetof(MqSubscriber, positions) +
								topic->head.queues * sizeof(MqPosition));
	subscriber = dsa_get_address(mq_area, pointer);
	subscriber->durable.group = group;
	strlcpy(subscriber->durable.consumer, consumer, NAMEDATALEN);
	subscriber->next = topic->subscribers;
	topic->subscribers = pointer;
	return subscriber;
}

/* Free those that nothing can name any more, or all.  For the writer only. */
void
mq_subscribers_free(MqTopic *topic, uint64 decided, bool all)
{
	dsa_pointer *link = &topic->subscribers;

	while (DsaPointerIsValid(*link))
	{
		dsa_pointer pointer = *link;
		MqSubscriber *subscriber = dsa_get_address(mq_area, pointer);

		if (!all && (subscriber->exists || subscriber->pins > 0 ||
					 subscriber->durable.version >= decided))
		{
			link = &subscriber->next;
			continue;
		}
		*link = subscriber->next;
		if (DsaPointerIsValid(subscriber->pending))
			dsa_free(mq_area, subscriber->pending);
		dsa_free(mq_area, pointer);
	}
}

static void
set_existence(MqSubscriber *subscriber, bool exists, uint64 version)
{
	if (version <= subscriber->durable.version)
		return;
	subscriber->durable.version = version;
	subscriber->exists = exists;
}

static void
drop(MqTopic *topic, MqSubscriber *subscriber, uint64 version)
{
	set_existence(subscriber, false, version);
	for (int q = 0; q < topic->head.queues; q++)
		if (version > subscriber->positions[q].durable.version)
			subscriber->positions[q].durable = (MqPositionImage){
				.version = version};
}

static void
move(MqTopic *topic, const MqOp *op, const char *name, uint64 version)
{
	MqSubscriber *subscriber = mq_subscriber_enter(topic, op->id, name);
	MqPositionImage *position = &subscriber->positions[op->queue].durable;

	set_existence(subscriber, true, version);
	if (version <= position->version)
		return;

	/* Made without a claim, so it must not outrank the claimant's progress. */
	if (op->kind == MQ_OP_ADVANCE)
	{
		position->offset = Max(position->offset, op->offset);
		return;
	}
	position->offset = op->offset;
	position->missed = op->value;
	position->version = version;
}

static void
configure(MqTopic *topic, const MqOp *op, const char *name, uint64 version)
{
	MqSubscriber *group = mq_subscriber_enter(topic, op->id, "");

	set_existence(group, true, version);
	if (version <= group->durable.settings_version)
		return;
	group->durable.settings_version = version;
	group->durable.flags = op->value;
	strlcpy(group->durable.group_name, name, NAMEDATALEN);
}

/* Allocates nothing if the subscriber that it names has been entered. */
void
mq_subscribers_apply(MqTopic *topic, const MqOp *op, const char *name,
					 uint64 version)
{
	switch (op->kind)
	{
		case MQ_OP_BOOKMARK:
		case MQ_OP_ADVANCE:
			if (op->queue >= 0 && op->queue < topic->head.queues)
				move(topic, op, name, version);
			break;
		case MQ_OP_GROUP:
			configure(topic, op, name, version);
			break;
		case MQ_OP_DROP_CONSUMER:
			drop(topic, mq_subscriber_enter(topic, op->id, name), version);
			break;
		case MQ_OP_DROP_GROUP:
			mq_foreach_subscriber(subscriber, topic)
				if (subscriber->durable.group == op->id)
					drop(topic, subscriber, version);
			break;
		default:
			break;
	}
}
