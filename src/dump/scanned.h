/*
 * scanned.h
 *	  Which messages of each topic a transaction that may be a dump has read.
 */
#ifndef MQ_SCANNED_H
#define MQ_SCANNED_H

#include "nodes/pg_list.h"

#include "offset_set.h"
#include "shared/topic.h"

typedef struct MqScannedQueue
{
	int64 from; /* the queue's first offset when the scan began */
	int64 end;	/* after the last that it read */
	int64 count;
	int64 digest;
	pg_uuid_t last_id;
	struct MqStretch *stretches;
	size_t stretch_count;
	MqOffsetSet overtaken; /* by expiry, while the scan was under way */
} MqScannedQueue;

typedef struct MqScanned
{
	MqTopic *topic;
	uint64 log_end; /* when the scan began */
	pg_uuid_t last_id;
	MqScannedQueue queues[FLEXIBLE_ARRAY_MEMBER];
} MqScanned;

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
extern MqScanned *mq_scanned_begin(MqTopic *topic);
extern void mq_scanned_add(MqScanned *scanned, const MqMessage *message);
extern void mq_scanned_end(MqScanned *scanned);

extern const MqScanned *mq_scanned_of(Oid relation);
extern MqScanned *mq_scanned_copy(const MqScanned *scanned);
extern int64 mq_scanned_rank(const MqScanned *scanned, int queue,
							 int64 offset);
extern bool mq_was_scanned(const MqScanned *scanned, int queue, int64 offset);

#endif
