/*
 * scanned.c
 *	  Which messages of each topic a transaction that may be a dump has read.
 *
 * pg_dump --include-foreign-data reads each topic's table before it comes to
 * mq_dump.state, which must then leave those messages out.  The rest has to fit
 * the very rows that went out, and a snapshot does not fix them: delays fire,
 * and messages expire.  So a read-only transaction with one snapshot keeps a
 * note of its last whole scan of each topic.  That takes 32 bytes for each
 * unbroken stretch of a queue, and no more for the gaps within 64 offsets.
 */
#include "postgres.h"

#include "access/xact.h"
#include "port/pg_bitutils.h"
#include "utils/memutils.h"

#include "array.h"
#include "backend/remove/removed.h"
#include "dump/scanned.h"
#include "group/offset_bits.h"

/* Some of the offsets of a word, and then all up to the end. */
typedef struct MqStretch
{
	int64 first;
	uint64 bits;
	int64 end;
	int64 rank; /* of its first message */
} MqStretch;

/* In TopTransactionContext, whose reset empties it. */
static List *finished;

static size_t
size_for(const MqTopic *topic)
{
	return offsetof(MqScanned, queues) +
		   topic->head.queues * sizeof(MqScannedQueue);
}

/* NULL if this is no dump.  An unfinished one goes with the current context. */
MqScanned *
mq_scanned_begin(MqTopic *topic)
{
	MqScanned *scanned;

	if (!topic || !XactReadOnly || !IsolationUsesXactSnapshot())
		return NULL;
	scanned =
		MemoryContextAllocZero(AllocSetContextCreate(CurrentMemoryContext,
													 "mqstore dump",
													 ALLOCSET_SMALL_SIZES),
							   size_for(topic));
	scanned->topic = topic;
	scanned->log_end = mq_get(&mq_shared->applied);
	for (int q = 0; q < topic->head.queues; q++)
		scanned->queues[q].from = scanned->queues[q].end =
			mq_first_offset(topic, q);
	return scanned;
}

static MqStretch *
stretch_for(MqScanned *scanned, MqScannedQueue *queue, int64 offset)
{
	MemoryContext caller;
	MqStretch *stretch;

	if (queue->stretch_count > 0 &&
		offset <= queue->stretches[queue->stretch_count - 1].end)
		return &queue->stretches[queue->stretch_count - 1];
	caller = MemoryContextSwitchTo(GetMemoryChunkContext(scanned));
	queue->stretches = mq_grow_array(CurrentMemoryContext, queue->stretches,
									 queue->stretch_count, sizeof(MqStretch));
	MemoryContextSwitchTo(caller);
	stretch = &queue->stretches[queue->stretch_count++];
	stretch->first = mq_word_start(offset);
	stretch->bits = 0;
	stretch->end = stretch->first + MQ_WORD_OFFSETS;
	stretch->rank = queue->count;
	return stretch;
}

void
mq_scanned_add(MqScanned *scanned, const MqMessage *message)
{
	MqScannedQueue *queue = &scanned->queues[message->address.queue];
	int64 offset = message->address.offset;
	MqStretch *stretch = stretch_for(scanned, queue, offset);

	Assert(offset >= queue->end);
	if (offset > queue->end)
	{
		int64 min = mq_queue_min(scanned->topic, message->address.queue);

		mq_offset_set_add(&queue->overtaken, GetMemoryChunkContext(scanned),
						  queue->end, Min(min, offset));
	}
	if (offset < stretch->first + MQ_WORD_OFFSETS)
		stretch->bits |= mq_offset_bit(offset);
	else
		stretch->end++;
	queue->end = offset + 1;
	queue->count++;
	queue->digest = mq_fold_id(queue->digest, &message->head.id);
	scanned->last_id = queue->last_id = message->head.id;
}

static void
forget_all(void *argument)
{
	(void) argument;
	finished = NIL;
}

void
mq_scanned_end(MqScanned *scanned)
{
	static MemoryContextCallback at_reset = {.func = forget_all};
	MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);
	bool is_first = finished == NIL;
	ListCell *cell;

	finished = lappend(finished, scanned);
	MemoryContextSetParent(GetMemoryChunkContext(scanned),
						   TopTransactionContext);
	if (is_first)
		MemoryContextRegisterResetCallback(TopTransactionContext, &at_reset);
	foreach(cell, finished)
	{
		MqScanned *older = lfirst(cell);

		if (older == scanned || older->topic != scanned->topic)
			continue;
		finished = foreach_delete_current(finished, cell);
		MemoryContextDelete(GetMemoryChunkContext(older));
	}
	MemoryContextSwitchTo(caller);
}

/* NULL unless the topic was read to its end. */
const MqScanned *
mq_scanned_of(Oid relation)
{
	ListCell *cell;

	foreach(cell, finished)
		if (((MqScanned *) lfirst(cell))->topic->head.relation == relation)
			return lfirst(cell);
	return NULL;
}

/* In the current context, where a later scan does not replace it. */
MqScanned *
mq_scanned_copy(const MqScanned *scanned)
{
	size_t size = size_for(scanned->topic);
	MqScanned *copy = memcpy(palloc(size), scanned, size);

	for (int q = 0; q < scanned->topic->head.queues; q++)
	{
		MqScannedQueue *queue = &copy->queues[q];

		queue->overtaken = mq_offset_set_copy(&queue->overtaken);
		queue->stretches = NULL;
		for (size_t i = 0; i < queue->stretch_count; i++)
		{
			queue->stretches = mq_grow_array(CurrentMemoryContext,
											 queue->stretches, i,
											 sizeof(MqStretch));
			queue->stretches[i] = scanned->queues[q].stretches[i];
		}
	}
	return copy;
}

/* How many of a queue's messages were scanned before an offset. */
int64
mq_scanned_rank(const MqScanned *scanned, int queue, int64 offset)
{
	const MqScannedQueue *from = &scanned->queues[queue];
	const MqStretch *stretch;
	size_t low = 0;
	size_t high = from->stretch_count;

	while (low < high)
	{
		size_t middle = (low + high) / 2;

		if (from->stretches[middle].end <= offset)
			low = middle + 1;
		else
			high = middle;
	}
	if (low == from->stretch_count)
		return from->count;
	stretch = &from->stretches[low];
	return stretch->rank +
		   pg_popcount64(stretch->bits &
						 mq_bits_before(stretch->first, offset)) +
		   Max(offset - stretch->first - MQ_WORD_OFFSETS, 0);
}

bool
mq_was_scanned(const MqScanned *scanned, int queue, int64 offset)
{
	return mq_scanned_rank(scanned, queue, offset + 1) >
		   mq_scanned_rank(scanned, queue, offset);
}
