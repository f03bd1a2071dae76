/*
 * shown.h
 *	  Which messages of each topic a transaction that may be a dump has read.
 */
#ifndef MQ_SHOWN_H
#define MQ_SHOWN_H

#include "nodes/pg_list.h"

#include "shared/topic.h"

typedef struct MqShownQueue
{
	int64 from; /* the queue's first offset when the scan began */
	int64 end;	/* after the last that it showed */
	int64 count;
	int64 digest;
	pg_uuid_t last_id;
	struct MqStretch *stretches;
	size_t stretch_count;
} MqShownQueue;

typedef struct MqShown
{
	MqTopic *topic;
	pg_uuid_t last_id;
	MqShownQueue queues[FLEXIBLE_ARRAY_MEMBER];
} MqShown;

/*
 * Add an id to the digest of a sequence, which begins as 0.  That is part of a
 * dump's format: never negative, and the same on any machine.
 */
static inline int64
mq_fold_id(int64 digest, const pg_uuid_t *id)
{
	uint64 sum = digest;

	for (int i = 0; i < UUID_LEN; i++)
		sum = sum * 257 + id->data[i];
	return sum & PG_INT64_MAX;
}

/* For a scan of a whole topic, oldest first. */
extern MqShown *mq_shown_begin(MqTopic *topic);
extern void mq_shown_add(MqShown *shown, const MqMessage *message);
extern void mq_shown_end(MqShown *shown);

extern const MqShown *mq_shown_of(Oid relation);
extern MqShown *mq_shown_copy(const MqShown *shown);
extern int64 mq_shown_rank(const MqShown *shown, int queue, int64 offset);
extern bool mq_was_shown(const MqShown *shown, int queue, int64 offset);

#endif
