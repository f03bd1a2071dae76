/*
 * lookup.c
 *	  The messages with an id or key that a snapshot sees, newest first.
 */
#include "postgres.h"

#include "backend/read/lookup.h"
#include "backend/read/visibility.h"
#include "backend/serializable.h"

struct MqLookup
{
	MqLocator locator;
	MqVisibility visibility;
};

/* The topic is NULL if the store has never heard of it. */
MqLookup *
mq_lookup_begin(MqTopic *topic, const MqSought *sought)
{
	MqLookup *lookup = palloc0(sizeof(MqLookup));

	mq_locator_begin(&lookup->locator, topic, sought, topic ? MQ_QUEUED : 0);
	return lookup;
}

bool
mq_lookup_next(MqLookup *lookup, Snapshot snapshot, MqMessage *message)
{
	MqTopic *topic = lookup->locator.topic;

	lookup->visibility.snapshot = snapshot;
	while (mq_locator_next(&lookup->locator, message))
	{
		MqRemover remover;
		MqSight sight = mq_message_visibility(&lookup->visibility,
											  snapshot->curcid, topic, message,
											  &remover);

		if (sight == MQ_NOT_YET)
			mq_serializable_missed(topic, snapshot, message->xid);
		else if (sight == MQ_VISIBLE && remover.xid != 0)
			mq_serializable_missed(topic, snapshot, remover.xid);
		if (sight == MQ_VISIBLE)
			return true;
	}
	return false;
}
