/*
 * tombstones.c
 *	  Which queue entries the commitlog says are tombstones.
 *
 * The record that makes a tombstone stands after the entry's own, so a scan from
 * any position learns of all tombstones among the entries from there on.  Whatever
 * apply.c makes a tombstone of must be known here, to rebuild and to verify.  The
 * set takes at most a byte for each entry.
 */
#include "postgres.h"

#include "log/read/tombstones.h"
#include "store/op.h"

#define WORD_BITS 64

typedef struct TombstoneKey
{
	uint32 topic;
	int32 queue;
	int64 word;
} TombstoneKey;

typedef struct TombstoneWord
{
	TombstoneKey key;
	uint64 bits;
} TombstoneWord;

/* It lasts as long as the context. */
MqTombstones *
mq_tombstones_create(MemoryContext context)
{
	HASHCTL control = {.keysize = sizeof(TombstoneKey),
					   .entrysize = sizeof(TombstoneWord),
					   .hcxt = context};

	return hash_create("mqstore tombstones", 1024, &control,
					   HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
}

static void
add(MqTombstones *tombstones, uint32 topic, int queue, int64 offset)
{
	TombstoneKey key = {topic, queue, offset / WORD_BITS};
	bool found;
	TombstoneWord *word = hash_search(tombstones, &key, HASH_ENTER, &found);

	word->bits = (found ? word->bits : 0) | UINT64CONST(1)
												<< (offset % WORD_BITS);
}

/* Add the tombstones that a sound record makes. */
void
mq_tombstones_learn(MqTombstones *tombstones, const MqRecord *record)
{
	const MqRoute *route = mq_record_route(record);

	if (!(record->flags & MQ_SETTLED))
		return;
	if (route && route->source_queue != 0)
		add(tombstones, record->topic, route->source_queue,
			route->source_offset);
	mq_foreach_op(op, record)
		for (int64 i = 0; op->kind == MQ_OP_TOMBSTONE && i < op->value; i++)
			add(tombstones, op->topic, op->queue, op->offset + i);
}

bool
mq_tombstones_contain(MqTombstones *tombstones, uint32 topic, int queue,
					  int64 offset)
{
	TombstoneKey key = {topic, queue, offset / WORD_BITS};
	TombstoneWord *word = hash_search(tombstones, &key, HASH_FIND, NULL);

	return word && (word->bits >> (offset % WORD_BITS) & 1);
}
