/*
 * lookup.c
 *	  The messages with an id or key that a snapshot sees, newest first.
 */
#include "postgres.h"

#include "backend/lookup.h"
#include "backend/serializable.h"
#include "log/fate.h"

struct MqLookup
{
	MqTopic *topic;
	MqSearch *search;
	MqJudge judge;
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

bool
mq_lookup_next(MqLookup *lookup, Snapshot snapshot, MqMessage *message)
{
	lookup->judge.snapshot = snapshot;
	for (;;)
	{
		uint64 decided = mq_get(&mq_shared->decided);
		MqFate fate;

		if (!lookup->search || !mq_search_next(lookup->search, message))
			return false;
		fate = mq_fate(&lookup->judge, message, decided);
		if (fate == MQ_COMMITTED)
			return true;
		if (fate == MQ_RUNNING)
			mq_serializable_missed(lookup->topic, snapshot, message);
	}
}
