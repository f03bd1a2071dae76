/*
 * tombstones.c
 *	  Which queue entries the commitlog says are tombstones.
 *
 * The record that makes a tombstone stands after the entry's own, so a scan from
 * any position learns of all tombstones among the entries from there on.  Whatever
 * apply.c makes a tombstone of must be known here, to rebuild and to verify.
 * Where that record has gone into a gap, a later one repeats what it said.
 */
#include "postgres.h"

#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "log/read/tombstones.h"
#include "offset_set.h"
#include "store/op.h"

typedef struct QueueKey
{
	uint32 topic;
	int32 queue;
} QueueKey;

typedef struct QueueTombstones
{
	QueueKey key;
	MqOffsetSet offsets;
} QueueTombstones;

struct MqTombstones
{
	MemoryContext context;
	HTAB *queues;
};

MqTombstones *
mq_tombstones_create(MemoryContext parent)
{
	MemoryContext context = AllocSetContextCreate(parent, "mqstore tombstones",
												  ALLOCSET_DEFAULT_SIZES);
	MqTombstones *tombstones = MemoryContextAlloc(context,
												  sizeof(MqTombstones));
	HASHCTL control = {.keysize = sizeof(QueueKey),
					   .entrysize = sizeof(QueueTombstones),
					   .hcxt = context};

	tombstones->context = context;
	tombstones->queues = hash_create("mqstore tombstones", 64, &control,
									 HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	return tombstones;
}

void
mq_tombstones_free(MqTombstones *tombstones)
{
	MemoryContextDelete(tombstones->context);
}

static void
add(MqTombstones *tombstones, QueueKey key, int64 offset, int64 count)
{
	bool found;
	QueueTombstones *queue = hash_search(tombstones->queues, &key, HASH_ENTER,
										 &found);

	if (!found)
		queue->offsets = (MqOffsetSet){0};
	mq_offset_set_add(&queue->offsets, tombstones->context, offset,
					  offset + count);
}

/* Add the tombstones that a sound record makes. */
void
mq_tombstones_learn(MqTombstones *tombstones, const MqRecord *record)
{
	const MqRoute *route = mq_record_route(record);

	if (!(record->flags & MQ_SETTLED))
		return;
	if (route && route->source_queue != 0)
		add(tombstones, (QueueKey){record->topic, route->source_queue},
			route->source_offset, 1);
	mq_foreach_op(op, record)
		if (op->kind == MQ_OP_TOMBSTONE || op->kind == MQ_OP_OLD_TOMBSTONE)
			add(tombstones, (QueueKey){op->topic, op->queue}, op->offset,
				op->value);
}

bool
mq_tombstones_contain(MqTombstones *tombstones, uint32 topic, int queue,
					  int64 offset)
{
	QueueKey key = {topic, queue};
	QueueTombstones *found = hash_search(tombstones->queues, &key, HASH_FIND,
										 NULL);

	return found && mq_offset_set_has(&found->offsets, offset);
}
