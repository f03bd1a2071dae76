/*
 * holes.c
 *	  Which queue entries the commitlog says are holes.
 *
 * The record that makes a hole stands after the entry's own, so a scan from
 * any position learns of all holes among the entries from there on.  Whatever
 * apply.c makes a hole of must be known here, to rebuild and to verify.  The
 * set takes at most a byte for each entry.
 */
#include "postgres.h"

#include "log/read/holes.h"
#include "store/op.h"

#define WORD_BITS 64

typedef struct HoleKey
{
	uint32 topic;
	int32 queue;
	int64 word;
} HoleKey;

typedef struct HoleWord
{
	HoleKey key;
	uint64 bits;
} HoleWord;

/* It lasts as long as the context. */
MqHoles *
mq_holes_create(MemoryContext context)
{
	HASHCTL control = {.keysize = sizeof(HoleKey),
					   .entrysize = sizeof(HoleWord),
					   .hcxt = context};

	return hash_create("mqstore holes", 1024, &control,
					   HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
}

static void
add(MqHoles *holes, uint32 topic, int queue, int64 offset)
{
	HoleKey key = {topic, queue, offset / WORD_BITS};
	bool found;
	HoleWord *word = hash_search(holes, &key, HASH_ENTER, &found);

	word->bits = (found ? word->bits : 0) | UINT64CONST(1)
												<< (offset % WORD_BITS);
}

/* Add the holes that a sound record makes. */
void
mq_holes_learn(MqHoles *holes, const MqRecord *record)
{
	const MqRoute *route = mq_record_route(record);

	if (!(record->flags & MQ_SETTLED))
		return;
	if (route && route->source_queue != 0)
		add(holes, record->topic, route->source_queue, route->source_offset);
	mq_foreach_op(op, record)
		for (int64 i = 0; op->kind == MQ_OP_HOLE && i < op->value; i++)
			add(holes, op->topic, op->queue, op->offset + i);
}

bool
mq_holes_contain(MqHoles *holes, uint32 topic, int queue, int64 offset)
{
	HoleKey key = {topic, queue, offset / WORD_BITS};
	HoleWord *word = hash_search(holes, &key, HASH_FIND, NULL);

	return word && (word->bits >> (offset % WORD_BITS) & 1);
}
