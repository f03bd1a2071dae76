/*
 * archive.c
 *	  Reading a topic's archive: the offsets before mq_queue_archived().
 *
 * Shared memory has only the number of each topic's list.  Lists and segments
 * never change, so a process keeps the lists that it has read, and for each
 * queue the block that it last unpacked, for as long as that number stands.
 * Whether a message is a tombstone is read from the segment every time.
 *
 * Readers take no lock.  Files go only after another list has replaced theirs,
 * so that is ruled out before anything is called damage.  The writer makes its
 * tombstones here too, since it finds their places as a reader does.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "fault.h"
#include "log/read/archive.h"
#include "log/read/block_cache.h"
#include "store/archive_file.h"

#define CACHED_LISTS 64

#define BLOCKS_PER_MEASURE 256

/* A scan unpacks a block after each count, so they should be many. */
#define BLOCKS_PER_COUNT 4096

/* Where an offset is, or what stands in its place. */
typedef struct Place
{
	MqSegment segment;
	const MqBlockEntry *block;
	const MqSlot *slots;
	uint32 slot;

	/* Without a message, the offsets around that are no different. */
	int64 from;
	int64 to;
} Place;

typedef struct CachedList
{
	uint64 number;
	MqList *list;
} CachedList;

const char mq_invalid_state[] = "the message's state is invalid";
const char mq_archived_loss[] =
	"a message was already damaged when it was put here";

static CachedList lists[CACHED_LISTS];

static CachedList *
cached_list(const MqTopic *topic)
{
	return &lists[topic->id % CACHED_LISTS];
}

static bool
load_list(MqTopic *topic, uint64 number, MqDamage *damage)
{
	CachedList *cached = cached_list(topic);
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	char path[MQ_PATH_SIZE];
	MqList *list = NULL;

	mq_archive_path(path, topic->dir, MQ_LIST_FILE, number);
	for (int copy = 0; !list && copy < MQ_LIST_COPIES; copy++)
		list = mq_list_read(path, copy, damage);
	MemoryContextSwitchTo(caller);
	if (list &&
		(list->topic != topic->id || list->queues != topic->head.queues))
	{
		mq_damage_set(damage, path, 0, "the list is another topic's");
		pfree(list);
		return false;
	}
	if (list && cached->list)
		pfree(cached->list);
	if (list)
		*cached = (CachedList){number, list};
	return list != NULL;
}

/* The topic's segments, good until the next call into this file; or NULL. */
const MqList *
mq_archive_list(MqTopic *topic, MqDamage *damage)
{
	static const MqList empty;
	uint64 number;

	do
	{
		number = mq_get(&topic->archive.list);
		if (number == 0)
			return &empty;
		if (likely(cached_list(topic)->number == number) ||
			load_list(topic, number, damage))
			return cached_list(topic)->list;
	} while (number != mq_get(&topic->archive.list));
	topic->archive.has_lost_list = true;
	return NULL;
}

static int64
offset_of_slot(const Place *place, uint32 slot)
{
	return place->block->first_offset + place->slots[slot].distance;
}

/* Narrow a place down to the sound blocks before a number, and from it on. */
static void
bound_by_blocks(Place *place, int queue, int64 offset, uint32 number)
{
	const MqSegment *segment = &place->segment;
	const MqBlockEntry *block = NULL;
	MqDamage ignored;

	if (number > 0)
		block = mq_segment_block(segment, number - 1, &ignored);
	if (block && block->queue == queue && block->last_offset < offset)
		place->from = block->last_offset + 1;
	for (block = NULL; !block && number < segment->head->blocks; number++)
		block = mq_segment_block(segment, number, &ignored);
	if (block && block->queue == queue && block->last_offset >= offset)
		place->block = block;
	if (place->block)
		place->to = block->first_offset;
}

static MqFound
locate_in_block(Place *place, int64 offset, MqDamage *damage)
{
	const MqBlockEntry *block = place->block;

	place->slots = mq_segment_slots(&place->segment, block, damage);
	place->from = block->first_offset;
	place->to = block->last_offset + 1;
	if (!place->slots)
		return MQ_FOUND_DAMAGE;
	place->slot = mq_block_find(block, place->slots, offset);
	if (offset_of_slot(place, place->slot) == offset)
		return MQ_FOUND;
	place->from = offset_of_slot(place, place->slot - 1) + 1;
	place->to = offset_of_slot(place, place->slot);
	return MQ_FOUND_TOMBSTONE;
}

static MqFound
locate_in_list(MqTopic *topic, const MqList *list, int queue, int64 offset,
			   Place *place, MqDamage *damage)
{
	uint64 index = mq_list_find(list, queue, offset);
	uint32 number;

	if (index > 0)
		place->from = mq_list_segment(list, index - 1)->ends[queue];
	if (index == list->segments)
		return MQ_FOUND_TOMBSTONE;
	place->to = mq_list_segment(list, index)->ends[queue];
	if (!mq_segment_open(topic->dir, list, mq_list_segment(list, index),
						 &place->segment, damage))
		return MQ_FOUND_DAMAGE;

	number = mq_segment_find(&place->segment, queue, offset);
	bound_by_blocks(place, queue, offset, number);
	if (place->block && place->block->first_offset <= offset)
		return locate_in_block(place, offset, damage);
	place->block = NULL;
	return number == place->segment.head->blocks ||
				   mq_segment_block(&place->segment, number, damage) ?
			   MQ_FOUND_TOMBSTONE :
			   MQ_FOUND_DAMAGE;
}

/*
 * Find an archived offset's slot, whatever its state, without unpacking
 * anything.  An offset that no segment has is a tombstone.
 */
static MqFound
locate(MqTopic *topic, int queue, int64 offset, Place *place, MqDamage *damage)
{
	MqFound found;
	uint64 number;

	Assert(queue >= 0);
	do
	{
		const MqList *list;

		/* The writer publishes the list first, so read that second. */
		*place = (Place){.to = mq_queue_archived(topic, queue)};
		number = mq_get(&topic->archive.list);
		list = mq_archive_list(topic, damage);
		found = list ?
					locate_in_list(topic, list, queue, offset, place, damage) :
					MQ_FOUND_DAMAGE;
	} while (found == MQ_FOUND_DAMAGE &&
			 number != mq_get(&topic->archive.list));
	place->to = Max(place->to, offset + 1);
	return found;
}

static uint64
state_at(const Place *place)
{
	return mq_segment_states_at(place->segment.head) +
		   place->block->first_state + place->slot;
}

static uint8
state_of(const Place *place)
{
	return ((const volatile uint8 *) place->segment.base)[state_at(place)];
}

/* For a place that has just been located. */
static bool
unpack(MqTopic *topic, const Place *place, MqDamage *damage)
{
	const MqBlockEntry *block = place->block;
	MqCachedBlock **cached = mq_cached_block(topic, block->queue);

	mq_block_cache_reserve(cached, block);
	(*cached)->list = 0;
	(*cached)->block = *block;
	if (!mq_segment_unpack(&place->segment, block, mq_cached_records(*cached),
						   mq_cached_starts(*cached), damage))
		return false;
	memcpy(mq_cached_slots(*cached), place->slots,
		   block->count * sizeof(MqSlot));
	(*cached)->segment = mq_list_find(cached_list(topic)->list, block->queue,
									  block->first_offset);
	(*cached)->list = cached_list(topic)->number;
	return true;
}

/* A short cut to an offset's place, if it is in the queue's unpacked block. */
static bool
locate_cached(MqTopic *topic, int queue, int64 offset, Place *place)
{
	MqCachedBlock *cached = *mq_cached_block(topic, queue);
	const CachedList *list = cached_list(topic);
	MqDamage ignored;

	if (!cached || cached->list == 0 || cached->list != list->number ||
		cached->list != mq_get(&topic->archive.list) ||
		cached->block.queue != queue || offset < cached->block.first_offset ||
		offset > cached->block.last_offset)
		return false;
	place->block = &cached->block;
	place->slots = mq_cached_slots(cached);
	place->slot = mq_block_find(place->block, place->slots, offset);
	return mq_segment_open(topic->dir, list->list,
						   mq_list_segment(list->list, cached->segment),
						   &place->segment, &ignored);
}

static MqFound
read_place(MqTopic *topic, int queue, int64 offset, bool even_removed,
		   Place *place, const MqRecord **record, MqDamage *damage)
{
	bool is_cached = locate_cached(topic, queue, offset, place);
	MqFound found = MQ_FOUND;
	MqCachedBlock *cached;
	uint8 state;

	*record = NULL;
	if (!is_cached)
		found = locate(topic, queue, offset, place, damage);
	else if (offset_of_slot(place, place->slot) != offset)
		found = MQ_FOUND_TOMBSTONE;
	if (found != MQ_FOUND)
		return found;

	state = even_removed ? MQ_STATE_LIVE : state_of(place);
	if (state == MQ_STATE_TOMBSTONE)
		return MQ_FOUND_TOMBSTONE;
	if (state != MQ_STATE_LIVE)
	{
		mq_damage_set(damage, place->segment.path, state_at(place),
					  mq_invalid_state);
		return MQ_FOUND_DAMAGE;
	}
	if (!is_cached && !unpack(topic, place, damage))
		return MQ_FOUND_DAMAGE;
	cached = *mq_cached_block(topic, queue);
	*record = (const MqRecord *) (mq_cached_records(cached) +
								  mq_cached_starts(cached)[place->slot]);
	return MQ_FOUND;
}

/* The record is good until another of its queue, or topic, is read. */
MqFound
mq_archive_read(MqTopic *topic, int queue, int64 offset, bool even_removed,
				const MqRecord **record, MqDamage *damage)
{
	Place place;
	MqFound found = read_place(topic, queue, offset, even_removed, &place,
							   record, damage);

	if (found != MQ_FOUND || likely(!((*record)->flags & MQ_ERASED)))
		return found;
	*record = NULL;
	mq_damage_set(damage, place.segment.path, place.block->at,
				  mq_archived_loss);
	return MQ_FOUND_DAMAGE;
}

/* What the consumequeue had.  A tombstone's position is not known, and is 0. */
MqFound
mq_archive_entry(MqTopic *topic, int queue, int64 offset, MqEntry *entry,
				 MqDamage *damage)
{
	const MqRecord *record;
	Place place;
	MqFound found = read_place(topic, queue, offset, false, &place, &record,
							   damage);

	*entry = (MqEntry){0};
	if (found == MQ_FOUND)
	{
		*entry = mq_entry_of(record);
		entry->size = place.slots[place.slot].size;
	}
	return found;
}

/*
 * The entries of up to so many messages from an offset on, as long as they follow
 * one another in its block.  Returns how many.
 */
int
mq_archive_entries(MqTopic *topic, int queue, int64 offset, int count,
				   MqEntry *entries)
{
	const MqRecord *record;
	Place place;
	MqDamage ignored;
	int done = 0;

	if (read_place(topic, queue, offset, false, &place, &record, &ignored) !=
		MQ_FOUND)
		return 0;
	for (; done < count && place.slot < place.block->count &&
		   offset_of_slot(&place, place.slot) == offset + done &&
		   state_of(&place) == MQ_STATE_LIVE;
		 place.slot++)
	{
		/* What stands for a loss has no size, so it would pass for a tombstone. */
		if (place.slots[place.slot].size == 0)
			break;
		entries[done] = mq_entry_of(record);
		entries[done++].size = place.slots[place.slot].size;
		record = (const MqRecord *) ((const char *) record +
									 MQ_ALIGN(record->size));
	}
	return done;
}

/* True also if damage keeps it from being known. */
bool
mq_archive_has(MqTopic *topic, int queue, int64 offset)
{
	Place place;
	MqDamage ignored;
	MqFound found = locate(topic, queue, offset, &place, &ignored);

	return found == MQ_FOUND ? state_of(&place) != MQ_STATE_TOMBSTONE :
							   found == MQ_FOUND_DAMAGE;
}

/*
 * From an offset that gave no message, the next in a direction (1 or -1) that
 * may.  What one fault costs is passed in one step.
 */
int64
mq_archive_skip(MqTopic *topic, int queue, int64 offset, int direction)
{
	Place place;
	MqDamage ignored;

	if (!locate_cached(topic, queue, offset, &place) &&
		(locate(topic, queue, offset, &place, &ignored) != MQ_FOUND ||
		 (state_of(&place) == MQ_STATE_LIVE &&
		  !unpack(topic, &place, &ignored))))
		return direction > 0 ? place.to : Min(place.from, offset) - 1;

	/* The slot is at the offset, or the first beyond it. */
	if (direction < 0 || offset_of_slot(&place, place.slot) == offset)
		place.slot += direction;
	for (; place.slot < place.block->count; place.slot += direction)
		if (state_of(&place) != MQ_STATE_TOMBSTONE)
			return offset_of_slot(&place, place.slot);
	return direction > 0 ? place.block->last_offset + 1 :
						   place.block->first_offset - 1;
}

/* Moves the offset to the first slot from it on.  False for none, or damage. */
static bool
locate_next(MqTopic *topic, int queue, int64 *offset, Place *place)
{
	MqDamage ignored;
	MqFound found;

	while ((found = locate(topic, queue, *offset, place, &ignored)) ==
			   MQ_FOUND_TOMBSTONE &&
		   place->to < mq_queue_archived(topic, queue))
		*offset = place->to;
	return found == MQ_FOUND;
}

/* Of the first slot from an offset on; PG_INT64_MAX if that is not known. */
int64
mq_archive_position(MqTopic *topic, int queue, int64 offset)
{
	const MqRecord *record;
	Place place;
	MqDamage ignored;

	if (locate_cached(topic, queue, offset, &place))
		offset = offset_of_slot(&place, place.slot);
	else if (!locate_next(topic, queue, &offset, &place))
		return PG_INT64_MAX;
	if (offset == place.block->first_offset)
		return place.block->first_position;
	return read_place(topic, queue, offset, true, &place, &record, &ignored) ==
				   MQ_FOUND ?
			   (int64) record->position :
			   PG_INT64_MAX;
}

/* The same for its time. */
TimestampTz
mq_archive_time(MqTopic *topic, int queue, int64 offset)
{
	const MqRecord *record;
	Place place;
	MqDamage ignored;

	if (!locate_next(topic, queue, &offset, &place))
		return DT_NOEND;
	if (offset == place.block->last_offset)
		return place.block->last_at;
	if (offset == place.block->first_offset ||
		place.block->first_at == place.block->last_at)
		return place.block->first_at;
	return read_place(topic, queue, offset, true, &place, &record, &ignored) ==
				   MQ_FOUND ?
			   record->stored_at :
			   DT_NOEND;
}

static int64
offset_in_block(MqTopic *topic, const MqBlockEntry *block, TimestampTz time)
{
	int queue = block->queue;
	int64 offset = block->first_offset;
	int64 last = block->last_offset;
	const MqRecord *record;
	MqCachedBlock *cached;
	Place place;
	MqDamage ignored;

	if (block->first_at >= time)
		return offset;
	MQ_FAULT("time_in_block");
	if (read_place(topic, queue, offset, true, &place, &record, &ignored) !=
		MQ_FOUND)
		return offset;
	cached = *mq_cached_block(topic, queue);
	for (int i = 0; i < cached->block.count; i++)
	{
		record = (const MqRecord *) (mq_cached_records(cached) +
									 mq_cached_starts(cached)[i]);
		if (record->stored_at >= time)
			return record->offset;
	}
	return last; /* the cache may lack that one */
}

/* Every block of a queue before a number is known to be older. */
static int64
offset_after_blocks(const MqSegment *segment, int queue, uint32 number,
					int64 start)
{
	MqDamage ignored;
	const MqBlockEntry *block =
		number > 0 ? mq_segment_block(segment, number - 1, &ignored) : NULL;

	return block && block->queue == queue ? block->last_offset + 1 : start;
}

/*
 * The first of some archived offsets, all of one run, that was stored at or
 * after a time, or a damaged one that may be.  If all are older, their end.
 */
int64
mq_archive_offset_at(MqTopic *topic, int queue, int64 from, int64 to,
					 TimestampTz time)
{
	MqDamage ignored;
	const MqList *list = mq_archive_list(topic, &ignored);

	if (!list)
		return from;
	for (uint64 i = mq_list_find(list, queue, from);
		 i < list->segments && from < to; i++)
	{
		const MqSegmentHead *head = mq_list_segment(list, i);
		const MqBlockEntry *block;
		MqSegment segment;
		uint32 number;

		if (head->last_at < time || head->ends[queue] == from)
		{
			from = head->ends[queue];
			continue;
		}
		if (!mq_segment_open(topic->dir, list, head, &segment, &ignored))
			return from;
		number = mq_segment_find_time(&segment, queue, from, to, time);
		block = mq_segment_block(&segment, number, &ignored);
		if (number < head->blocks && (!block || block->queue == queue))
		{
			int64 offset = block ? offset_in_block(topic, block, time) :
								   offset_after_blocks(&segment, queue, number,
													   from);

			return Min(Max(offset, from), to);
		}
		from = head->ends[queue];
	}
	return to;
}

/* Add the blocks that follow a place's, while they are whole.  Few pages. */
static void
measure_whole_blocks(Place *place, int64 end, MqAmount *amount)
{
	const MqSegment *segment = &place->segment;
	const char *states = segment->base + mq_segment_states_at(segment->head);
	int queue = place->block->queue;
	uint32 first = mq_segment_find(segment, queue, place->to);
	uint32 stop = Min(first + BLOCKS_PER_MEASURE, segment->head->blocks);
	MqDamage ignored;

	for (uint32 number = first; number < stop; number++)
	{
		const MqBlockEntry *block = mq_segment_block(segment, number,
													 &ignored);

		if (!block || block->queue != queue || block->last_offset >= end ||
			memchr(states + block->first_state, MQ_STATE_TOMBSTONE,
				   block->count))
			break;
		amount->end = place->to = block->last_offset + 1;
		amount->messages += block->count;
		amount->bytes += block->bytes;
	}
}

/* As mq_queue_measure(). */
int64
mq_archive_measure(MqTopic *topic, int queue, int64 offset, int64 end,
				   MqAmount *amount)
{
	Place place;
	MqDamage ignored;

	if (locate(topic, queue, offset, &place, &ignored) != MQ_FOUND)
		return Min(place.to, end);
	for (; place.slot < place.block->count &&
		   offset_of_slot(&place, place.slot) < end;
		 place.slot++)
	{
		amount->end = offset_of_slot(&place, place.slot) + 1;
		if (state_of(&place) == MQ_STATE_TOMBSTONE)
			continue;
		amount->messages++;
		amount->bytes += place.slots[place.slot].size;
	}
	if (place.to < end)
		measure_whole_blocks(&place, end, amount);
	return Min(place.to, end);
}

/* Of a block that lies whole before the end.  False for an invalid state. */
static bool
count_block(const MqSegment *segment, const MqBlockEntry *block, int64 *count)
{
	const volatile uint8 *states = (const uint8 *) segment->base +
								   mq_segment_states_at(segment->head) +
								   block->first_state;
	int live = 0;

	for (int i = 0; i < block->count; i++)
	{
		uint8 state = states[i];

		if (state != MQ_STATE_LIVE && state != MQ_STATE_TOMBSTONE)
			return false;
		live += state == MQ_STATE_LIVE;
	}
	*count += live;
	return true;
}

/* As mq_queue_count(), from the directory.  It takes only whole blocks. */
int64
mq_archive_count(MqTopic *topic, int queue, int64 offset, int64 end,
				 uint64 before, int64 *count)
{
	Place place;
	MqDamage ignored;
	uint32 number;
	uint32 stop;

	if (locate(topic, queue, offset, &place, &ignored) != MQ_FOUND ||
		place.segment.head->last_position >= before)
		return offset;
	number = mq_segment_find(&place.segment, queue, offset);
	stop = Min(number + BLOCKS_PER_COUNT, place.segment.head->blocks);
	for (; number < stop; number++)
	{
		const MqBlockEntry *block = mq_segment_block(&place.segment, number,
													 &ignored);

		if (!block || block->queue != queue || block->first_offset < offset ||
			block->last_offset >= end ||
			!count_block(&place.segment, block, count))
			break;
		offset = block->last_offset + 1;
	}
	return offset;
}

static void
set_state(const MqSegment *segment, uint64 at)
{
	*(volatile uint8 *) mq_segment_writable(segment, at) = MQ_STATE_TOMBSTONE;
}

static void
make_tombstones_in_list(MqTopic *topic, const MqList *list, int queue,
						int64 offset, int64 end)
{
	while (offset < end)
	{
		Place place = {.to = end};
		MqDamage ignored;
		MqFound found = locate_in_list(topic, list, queue, offset, &place,
									   &ignored);

		offset = Max(place.to, offset + 1);
		if (found != MQ_FOUND)
			continue;
		set_state(&place.segment, mq_segment_summary_at(place.segment.head));
		for (; place.slot < place.block->count &&
			   offset_of_slot(&place, place.slot) < end;
			 place.slot++)
			set_state(&place.segment, state_at(&place));
	}
}

/*
 * Make tombstones of a range of offsets.  For the writer.
 *
 * A backup can lack a file that was deleted while it ran.  Such a segment is
 * passed over, since the WAL that follows has its successor, tombstones and all.  A
 * list's successor names the same segments, so those are found without it.
 */
void
mq_archive_make_tombstones(MqTopic *topic, int queue, int64 offset, int64 end)
{
	MqDamage ignored;
	const MqList *list = mq_archive_list(topic, &ignored);
	ListCell *cell;

	Assert(queue >= 0 && end <= mq_queue_archived(topic, queue));
	if (list)
		make_tombstones_in_list(topic, list, queue, offset, end);
	else
		foreach(cell, mq_trailers_cached(topic->dir, topic->head.queues,
										 mq_get(&topic->archive.list)))
			make_tombstones_in_list(topic, lfirst(cell), queue, offset, end);
}
