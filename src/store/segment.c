/*
 * segment.c
 *	  The archive's two kinds of file: their bytes, and how to check them.
 *
 * Each directory entry, block and bucket has a checksum of its own, and is
 * checked when it is used, so that damage to one costs no other.
 */
#include "postgres.h"

#include "store/hash.h"
#include "store/pack.h"
#include "store/segment.h"

StaticAssertDecl(sizeof(MqList) == 24, "MqList is part of the format");
StaticAssertDecl(offsetof(MqSegmentHead, ends) == 72, "so is MqSegmentHead");
StaticAssertDecl(sizeof(MqBlockEntry) == 88, "so is MqBlockEntry");
StaticAssertDecl(sizeof(MqSlot) == 8, "so is MqSlot");
StaticAssertDecl(sizeof(MqBucket) == 8, "so is MqBucket");
StaticAssertDecl(sizeof(MqKey) == 8, "so is MqKey");
StaticAssertDecl(MQ_BLOCK_BYTES / (sizeof(MqRecord) + sizeof(MqMessageHead)) <
					 MQ_MAX_BLOCK_SLOTS,
				 "a key must be able to name every slot");

static pg_crc32c
list_crc(const MqList *list)
{
	return mq_crc(list, offsetof(MqList, topic),
				  mq_list_size(list->queues, list->segments));
}

void
mq_list_seal(MqList *list)
{
	list->magic = MQ_LIST_MAGIC;
	list->crc = list_crc(list);
}

static bool
head_is_sound(const MqSegmentHead *head, const MqSegmentHead *previous,
			  int queues)
{
	for (int q = 0; q < queues; q++)
		if (head->ends[q] < (previous ? previous->ends[q] : 0) ||
			head->ends[q] > MQ_MAX_COUNTER)
			return false;
	return head->directory_at % 8 == 0 &&
		   head->directory_at <= MQ_MAX_COUNTER &&
		   head->blocks <= MQ_MAX_BLOCKS &&
		   head->bucket_bits <= MQ_MAX_BUCKET_BITS;
}

/* What keeps so many bytes from being used as a list, or NULL. */
const char *
mq_list_problem(const MqList *list, uint64 size)
{
	if (size < sizeof(MqList) || list->magic != MQ_LIST_MAGIC)
		return "it is not a list of segments";
	if (list->queues < 1 || list->queues > MQ_MAX_QUEUES ||
		list->segments > size ||
		mq_list_size(list->queues, list->segments) != size)
		return "the list of segments has the wrong size";
	if (list_crc(list) != list->crc)
		return "the list's checksum does not match";
	for (uint64 i = 0; i < list->segments; i++)
		if (!head_is_sound(mq_list_segment(list, i),
						   i > 0 ? mq_list_segment(list, i - 1) : NULL,
						   list->queues))
			return "a segment in the list is invalid";
	return NULL;
}

/* The index of the first segment that ends after an offset, or their count. */
uint64
mq_list_find(const MqList *list, int queue, int64 offset)
{
	uint64 low = 0;
	uint64 high = list->segments;

	while (low < high)
	{
		uint64 middle = (low + high) / 2;

		if (mq_list_segment(list, middle)->ends[queue] <= offset)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static pg_crc32c
block_crc(const MqBlockEntry *block)
{
	return mq_crc(block, offsetof(MqBlockEntry, slots_crc),
				  sizeof(MqBlockEntry));
}

void
mq_block_seal(MqBlockEntry *block)
{
	block->crc = block_crc(block);
}

static void *
fail(const MqSegment *segment, uint64 at, const char *problem,
	 MqDamage *damage)
{
	mq_damage_set(damage, segment->path, at, problem);
	return NULL;
}

static uint64
packed_at(const MqBlockEntry *block)
{
	return block->at + block->count * sizeof(MqSlot);
}

static bool
block_is_sound(const MqSegment *segment, const MqBlockEntry *block)
{
	const MqSegmentHead *head = segment->head;

	return block_crc(block) == block->crc && block->queue >= 0 &&
		   block->queue < segment->queues && block->count > 0 &&
		   block->count <= MQ_MAX_BLOCK_SLOTS && block->at % 8 == 0 &&
		   block->at <= head->directory_at &&
		   packed_at(block) + block->packed_size <= head->directory_at &&
		   block->raw_size <= MQ_MAX_BLOCK_BYTES &&
		   block->packed_size <= block->raw_size && block->first_offset >= 0 &&
		   block->first_offset <= block->last_offset &&
		   block->last_offset < head->ends[block->queue] &&
		   (uint64) block->first_state + block->count <= head->messages &&
		   block->packing < MQ_PACKINGS;
}

/* An entry of the directory, or NULL with damage. */
const MqBlockEntry *
mq_segment_block(const MqSegment *segment, uint32 number, MqDamage *damage)
{
	uint64 at = mq_segment_block_at(segment->head, number);

	if (number < segment->head->blocks &&
		block_is_sound(segment, (const MqBlockEntry *) (segment->base + at)))
		return (const MqBlockEntry *) (segment->base + at);
	return fail(segment, at, "the block's entry is invalid", damage);
}

static bool
is_before(const MqBlockEntry *block, int queue, int64 from, int64 to,
		  TimestampTz time)
{
	if (block->queue != queue)
		return block->queue < queue;
	return block->last_offset < from ||
		   (block->last_offset < to && block->last_at < time);
}

/*
 * Search the directory for the first block that may have a message of a queue
 * at "from" or later, passing also over blocks below "to" that end before
 * "time".  Damaged entries are stepped over, so the result may be one; it may
 * also be of a later queue, or the number of blocks.
 */
uint32
mq_segment_find_time(const MqSegment *segment, int queue, int64 from, int64 to,
					 TimestampTz time)
{
	uint32 low = 0;
	uint32 high = segment->head->blocks;

	while (low < high)
	{
		uint32 middle = (low + high) / 2;
		uint32 probe = middle;
		const MqBlockEntry *block;
		MqDamage ignored;

		while (!(block = mq_segment_block(segment, probe, &ignored)) &&
			   ++probe < high)
			;
		if (block && is_before(block, queue, from, to, time))
			low = probe + 1;
		else
			high = middle;
	}
	return low;
}

/* The same for the block that may hold one offset. */
uint32
mq_segment_find(const MqSegment *segment, int queue, int64 offset)
{
	return mq_segment_find_time(segment, queue, offset, offset, DT_NOBEGIN);
}

/*
 * Narrow down a range of a queue's offsets that has the first from a position
 * on, to one block if the directory is sound.
 */
void
mq_segment_narrow(const MqSegment *segment, int queue, uint64 position,
				  int64 *from, int64 *to)
{
	uint32 low = 0;
	uint32 high = segment->head->blocks;

	while (low < high)
	{
		uint32 middle = (low + high) / 2;
		MqDamage ignored;
		const MqBlockEntry *block = mq_segment_block(segment, middle,
													 &ignored);
		bool is_early;

		if (!block)
			return;
		is_early = block->queue == queue ? block->first_position < position :
										   block->queue < queue;
		if (is_early)
			low = middle + 1;
		else
			high = middle;
		if (block->queue == queue && is_early)
			*from = Min(Max(*from, block->first_offset), *to);
		else if (block->queue == queue)
			*to = Max(Min(*to, block->first_offset), *from);
	}
}

/* In order of offset; or NULL with damage. */
const MqSlot *
mq_segment_slots(const MqSegment *segment, const MqBlockEntry *block,
				 MqDamage *damage)
{
	const MqSlot *slots = (const MqSlot *) (segment->base + block->at);
	bool sound = mq_crc(slots, 0, block->count * sizeof(MqSlot)) ==
					 block->slots_crc &&
				 slots[0].distance == 0 &&
				 slots[block->count - 1].distance ==
					 block->last_offset - block->first_offset;

	for (int i = 1; sound && i < block->count; i++)
		sound = slots[i].distance > slots[i - 1].distance;
	return sound ? slots :
				   fail(segment, block->at, "the block's slots are invalid",
						damage);
}

/* The first slot at or after an offset, which is at most the block's last. */
uint32
mq_block_find(const MqBlockEntry *block, const MqSlot *slots, int64 offset)
{
	int64 distance = Max(offset - block->first_offset, 0);
	uint32 low = 0;
	uint32 high = block->count - 1;

	Assert(offset <= block->last_offset);
	if (distance <= high && slots[distance].distance == distance)
		return distance;
	while (low < high)
	{
		uint32 middle = (low + high) / 2;

		if (slots[middle].distance < distance)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static bool
records_are_sound(const MqSegment *segment, const MqBlockEntry *block,
				  const MqSlot *slots, const char *raw, uint32 *starts)
{
	uint64 at = 0;

	for (int i = 0; i < block->count; i++)
	{
		const MqRecord *record = (const MqRecord *) (raw + at);

		if (at + sizeof(MqRecord) > block->raw_size ||
			at + MQ_ALIGN(record->size) > block->raw_size ||
			record->type != MQ_RECORD_MESSAGE ||
			record->topic != segment->topic || record->queue != block->queue ||
			record->offset != block->first_offset + slots[i].distance ||
			mq_record_shape_problem(record))
			return false;
		starts[i] = at;
		at += MQ_ALIGN(record->size);
	}
	return at == block->raw_size;
}

/*
 * Unpack a block's records into raw_size aligned bytes, and note where each
 * starts.  False with damage.
 */
bool
mq_segment_unpack(const MqSegment *segment, const MqBlockEntry *block,
				  char *raw, uint32 *starts, MqDamage *damage)
{
	const MqSlot *slots = mq_segment_slots(segment, block, damage);
	const char *packed = segment->base + packed_at(block);

	if (!slots)
		return false;
	if (mq_crc(packed, 0, block->packed_size) != block->packed_crc)
		fail(segment, block->at, "the block's checksum does not match",
			 damage);
	else if (!mq_unpack(block->packing, packed, block->packed_size, raw,
						block->raw_size) ||
			 !records_are_sound(segment, block, slots, raw, starts))
		fail(segment, block->at, "the block is malformed", damage);
	else
		return true;
	return false;
}

/* It covers the bounds too, so that zeros do not pass for an empty bucket. */
pg_crc32c
mq_bucket_crc(const MqKey *keys, uint32 start, uint32 end)
{
	uint32 bounds[] = {start, end};
	pg_crc32c crc;

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, bounds, sizeof(bounds));
	COMP_CRC32C(crc, keys + start, (end - start) * sizeof(MqKey));
	FIN_CRC32C(crc);
	return crc;
}

/* A bucket's keys, or NULL with damage.  "check" is for their checksum. */
const MqKey *
mq_segment_bucket(const MqSegment *segment, uint32 bucket, bool check,
				  uint32 *count, MqDamage *damage)
{
	const MqSegmentHead *head = segment->head;
	uint64 at = mq_segment_buckets_at(head) + bucket * sizeof(MqBucket);
	const MqBucket *entry = (const MqBucket *) (segment->base + at);
	const MqKey *keys = (const MqKey *) (segment->base +
										 mq_segment_keys_at(head));
	uint32 start = bucket > 0 ? entry[-1].end : 0;
	bool sound = start <= entry->end && entry->end <= head->keys &&
				 (!check ||
				  mq_bucket_crc(keys, start, entry->end) == entry->crc);

	*count = sound ? entry->end - start : 0;
	return sound ? keys + start :
				   fail(segment, at, "the bucket of keys is invalid", damage);
}
