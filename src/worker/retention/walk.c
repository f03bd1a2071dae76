/*
 * walk.c
 *	  Going through a topic's entries in order of position, a step at a time.
 *
 * A heap has each queue that has more.  One whose next entry is not known yet
 * keeps its last position, and so stays on top until it is.  A walk points to
 * no file and no topic, and can be left and resumed.
 */
#include "postgres.h"

#include "lib/binaryheap.h"

#include "shared/verdicts.h"
#include "worker/retention/walk.h"

typedef struct Place
{
	int queue;
	int64 offset;
	int64 end;
	uint64 position;
	bool is_known; /* the position is that of the entry at the offset */
} Place;

struct MqWalk
{
	uint64 position;
	bool needs_verdicts;
	binaryheap *heap;
	Place places[FLEXIBLE_ARRAY_MEMBER];
};

/* A binaryheap has its greatest element first. */
static int
compare_places(Datum a, Datum b, void *argument)
{
	uint64 left = ((Place *) DatumGetPointer(a))->position;
	uint64 right = ((Place *) DatumGetPointer(b))->position;

	(void) argument;
	return (left < right) - (left > right);
}

/* Over each queue's offsets in a range, short of a position and, if asked, of what is undecided. */
MqWalk *
mq_walk_begin(MqTopic *topic, const int64 *from, const int64 *to,
			  uint64 position, bool needs_verdicts)
{
	int queues = topic->head.queues;
	MqWalk *walk = palloc(offsetof(MqWalk, places) + queues * sizeof(Place));

	walk->position = position;
	walk->needs_verdicts = needs_verdicts;
	walk->heap = binaryheap_allocate(queues, compare_places, NULL);
	for (int q = 0; q < queues; q++)
	{
		walk->places[q] = (Place){.queue = q, .offset = from[q], .end = to[q]};
		if (from[q] < to[q])
			binaryheap_add_unordered(walk->heap,
									 PointerGetDatum(&walk->places[q]));
	}
	binaryheap_build(walk->heap);
	return walk;
}

/* The first that has not been passed. */
int64
mq_walk_offset(const MqWalk *walk, int queue)
{
	return walk->places[queue].offset;
}

/* A changed byte must not end a queue early, so its record has to agree. */
static bool
is_beyond(const MqWalk *walk, MqTopic *topic, MqStep *step)
{
	MqFileQueue files = mq_queue_files(topic, step->queue);

	if (step->entry.position < walk->position &&
		(!walk->needs_verdicts || mq_record_is_decided(step->entry.position)))
		return false;
	if (step->found == MQ_FOUND_TOMBSTONE ||
		step->offset < mq_queue_archived(topic, step->queue) ||
		mq_entry_is_confirmed(&files, step->offset, &step->entry))
		return true;
	mq_file_queue_damage(&files, step->offset * MQ_ENTRY_BYTES,
						 "the entry does not match its record", &step->damage);
	step->found = MQ_FOUND_DAMAGE;
	return false;
}

/* False at the end. */
bool
mq_walk_step(MqWalk *walk, MqTopic *topic, MqStep *step)
{
	Place *place;

	if (binaryheap_empty(walk->heap))
		return false;
	place = (Place *) DatumGetPointer(binaryheap_first(walk->heap));
	step->queue = place->queue;
	step->offset = place->offset;
	step->entry = (MqEntry){0};
	step->found = mq_queue_entry(topic, place->queue, place->offset,
								 &step->entry, &step->damage);

	if (step->found != MQ_FOUND_DAMAGE && is_beyond(walk, topic, step))
	{
		step->found = MQ_FOUND_TOMBSTONE;
		place->end = place->offset;
	}
	else if (step->found == MQ_FOUND && !place->is_known)
	{
		step->found = MQ_FOUND_TOMBSTONE;
		place->position = step->entry.position;
		place->is_known = true;
		binaryheap_replace_first(walk->heap, PointerGetDatum(place));
		return true;
	}
	else if (step->found == MQ_FOUND)
		place->offset++;
	else
		place->offset = Min(mq_queue_skip(topic, place->queue, place->offset,
										  1),
							place->end);

	if (step->found == MQ_FOUND_DAMAGE)
		step->entry = (MqEntry){0};
	place->is_known = false;
	if (place->offset >= place->end)
		(void) binaryheap_remove_first(walk->heap);
	return true;
}
