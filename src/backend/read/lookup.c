/*
 * lookup.c
 *	  The messages with an id or key that a snapshot sees, newest first.
 */
#include "postgres.h"

#include "backend/read/lookup.h"
#include "backend/read/removed.h"
#include "backend/serializable.h"
#include "log/read/queue.h"
#include "log/xact_status.h"

struct MqLookup
{
	MqTopic *topic;
	MqSearch *search;
	MqVisibility visibility;
};

/* The topic is NULL if the store has never heard of it. */
MqLookup *
mq_lookup_begin(MqTopic *topic, MqSearchKind kind, const char *key,
				size_t length, TimestampTz since, TimestampTz until)
{
	MqLookup *lookup = palloc0(sizeof(MqLookup));

	lookup->topic = topic;
	if (topic)
		lookup->search = mq_search_begin(topic, kind, key, length, since,
										 until);
	return lookup;
}

/* Its entry was read after "decided": see removal_set.c. */
static bool
is_removed(MqLookup *lookup, const MqAddress *address, uint64 decided)
{
	Snapshot snapshot = lookup->visibility.snapshot;
	MqRemover remover;
	MqRemoved removed = mq_find_removal(lookup->topic, address->queue,
										address->offset, snapshot->curcid,
										&remover);

	if (removed == MQ_BEING_REMOVED)
		mq_serializable_missed(lookup->topic, snapshot,
							   &(MqMessage){.xid = remover.xid});
	return removed == MQ_REMOVED ||
		   (decided != mq_get(&mq_shared->decided) &&
			!mq_queue_has(lookup->topic, address->queue, address->offset));
}

bool
mq_lookup_next(MqLookup *lookup, Snapshot snapshot, MqMessage *message)
{
	lookup->visibility.snapshot = snapshot;
	for (;;)
	{
		uint64 decided = mq_get(&mq_shared->decided);
		MqXactStatus status;

		if (!lookup->search || !mq_search_next(lookup->search, message))
			return false;
		status = mq_message_status(&lookup->visibility, message, decided);
		if (status == MQ_COMMITTED &&
			!is_removed(lookup, &message->address, decided))
			return true;
		if (status == MQ_RUNNING)
			mq_serializable_missed(lookup->topic, snapshot, message);
	}
}
