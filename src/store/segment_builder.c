/*
 * segment_builder.c
 *	  Making the bytes of a segment, a little at a time.
 *
 * Messages come in order of position, so each queue has a block open.  The
 * segment's bytes are appended to a buffer, which the caller may write out and
 * empty between any two calls.  Everything is allocated in the memory context
 * in which the builder was begun, and goes with it.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "store/hash.h"
#include "store/index.h"
#include "store/pack.h"
#include "store/segment_builder.h"

#define KEYS_PER_BUCKET 16

/* Keys that one call of mq_builder_finish() writes. */
#define KEYS_PER_STEP 32768

typedef struct OpenBlock
{
	uint32 number; /* in the order of opening */
	StringInfoData slots;
	StringInfoData records; /* empty if the queue has no block open */
} OpenBlock;

struct MqBuilder
{
	MqList *trailer;
	MqSegmentHead *head; /* inside the trailer */
	MemoryContext context;
	StringInfo output;
	uint64 size; /* of all the output so far */
	OpenBlock *open;
	StringInfoData blocks;
	StringInfoData keys;

	/* How far finishing has got. */
	int closed_queues;
	MqKey *sorted_keys;
	uint32 written_keys;
};

MqBuilder *
mq_builder_begin(uint32 topic, int queues, uint64 number, StringInfo output)
{
	MqBuilder *builder = palloc0(sizeof(MqBuilder));

	builder->trailer = palloc0(mq_list_size(queues, 1));
	*builder->trailer =
		(MqList){.topic = topic, .queues = queues, .segments = 1};
	builder->head = (MqSegmentHead *) (builder->trailer + 1);
	builder->head->number = number;
	builder->context = CurrentMemoryContext;
	builder->output = output;
	builder->open = palloc0(queues * sizeof(OpenBlock));
	initStringInfo(&builder->blocks);
	initStringInfo(&builder->keys);
	return builder;
}

const MqSegmentHead *
mq_builder_head(const MqBuilder *builder)
{
	return builder->head;
}

bool
mq_builder_is_full(const MqBuilder *builder)
{
	return builder->head->bytes >= MQ_SEGMENT_BYTES ||
		   builder->size >= MQ_SEGMENT_FILE_BYTES ||
		   Max(builder->head->keys, builder->head->messages) >=
			   MQ_SEGMENT_KEYS;
}

static void
put(MqBuilder *builder, const void *bytes, size_t length)
{
	appendBinaryStringInfo(builder->output, bytes, length);
	builder->size += length;
}

static void
fill(MqBuilder *builder, int byte, size_t length)
{
	StringInfo output = builder->output;

	enlargeStringInfo(output, length);
	memset(output->data + output->len, byte, length);
	output->len += length;
	builder->size += length;
}

static void
pad(MqBuilder *builder)
{
	fill(builder, 0, MQ_ALIGN(builder->size) - builder->size);
}

static MqBlockEntry *
block_of(MqBuilder *builder, const OpenBlock *open)
{
	return (MqBlockEntry *) builder->blocks.data + open->number;
}

static void
close_block(MqBuilder *builder, OpenBlock *open)
{
	MqBlockEntry *block = block_of(builder, open);
	StringInfo output = builder->output;
	char *packed;

	block->at = builder->size;
	block->slots_crc = mq_crc(open->slots.data, 0, open->slots.len);
	put(builder, open->slots.data, open->slots.len);

	enlargeStringInfo(output, open->records.len);
	packed = output->data + output->len;
	block->raw_size = open->records.len;
	block->packing = mq_pack(open->records.data, block->raw_size, packed,
							 &block->packed_size);
	block->packed_crc = mq_crc(packed, 0, block->packed_size);
	output->len += block->packed_size;
	builder->size += block->packed_size;
	pad(builder);

	/*
	 * Free the buffers, or each queue would keep room for its largest message.
	 */
	pfree(open->slots.data);
	pfree(open->records.data);
	*open = (OpenBlock){0};
}

static void
open_block(MqBuilder *builder, OpenBlock *open, const MqRecord *record)
{
	MemoryContext caller = MemoryContextSwitchTo(builder->context);
	MqBlockEntry block = {.queue = record->queue,
						  .first_offset = record->offset,
						  .first_position = record->position,
						  .first_at = record->stored_at};

	initStringInfo(&open->slots);
	initStringInfo(&open->records);
	appendBinaryStringInfo(&builder->blocks, (const char *) &block,
						   sizeof(block));
	open->number = builder->head->blocks++;
	MemoryContextSwitchTo(caller);
}

/* The block has its own checksum, and the record's would not compress. */
static const MqRecord *
add_record(OpenBlock *open, const MqRecord *record)
{
	MqRecord header = *record;

	header.crc = 0;
	return mq_record_add_again(&open->records, &header,
							   mq_record_route(record), record);
}

static void
add_keys(MqBuilder *builder, const MqRecord *record, uint32 place)
{
	uint32 hashes[MQ_MAX_INDEX_KEYS];
	int count = mq_index_hashes(record, hashes);

	for (int i = 0; i < count; i++)
	{
		MqKey key = {hashes[i], place};

		appendBinaryStringInfo(&builder->keys, (const char *) &key,
							   sizeof(key));
	}
	builder->head->keys += count;
}

static void
count_message(MqSegmentHead *head, const MqRecord *record, uint32 size)
{
	if (head->messages++ == 0)
	{
		head->first_position = record->position;
		head->first_at = head->last_at = record->stored_at;
	}
	head->first_at = Min(head->first_at, record->stored_at);
	head->last_position = Max(head->last_position, record->position);
	head->last_at = Max(head->last_at, record->stored_at);
	head->bytes += size;
}

/* "size" is what the message counts for in its queue's bytes. */
void
mq_builder_add(MqBuilder *builder, const MqRecord *record, uint32 size)
{
	OpenBlock *open = &builder->open[record->queue];
	MqBlockEntry *block;
	MqSlot slot;

	Assert(record->type == MQ_RECORD_MESSAGE && builder->closed_queues == 0);
	Assert(record->queue >= 0 && record->queue < builder->trailer->queues);

	/* Within a block, times never fall. */
	if (open->records.len > 0 &&
		(record->offset - block_of(builder, open)->first_offset >
			 PG_UINT32_MAX ||
		 record->stored_at < block_of(builder, open)->last_at))
		close_block(builder, open);
	if (open->records.len == 0)
		open_block(builder, open, record);

	block = block_of(builder, open);
	Assert(block->count == 0 || record->offset > block->last_offset);
	slot = (MqSlot){record->offset - block->first_offset, size};
	appendBinaryStringInfo(&open->slots, (const char *) &slot, sizeof(slot));
	add_keys(builder, add_record(open, record),
			 open->number << MQ_SLOT_BITS | block->count++);
	block->last_offset = record->offset;
	block->last_at = record->stored_at;
	block->bytes += size;
	count_message(builder->head, record, size);
	if (open->records.len >= MQ_BLOCK_BYTES)
		close_block(builder, open);
}

static int
compare_blocks(const void *a, const void *b)
{
	const MqBlockEntry *left = a;
	const MqBlockEntry *right = b;

	if (left->queue != right->queue)
		return left->queue - right->queue;
	return (left->first_offset > right->first_offset) -
		   (left->first_offset < right->first_offset);
}

/* Returns each block's place in the directory, by its order of opening. */
static uint32 *
write_directory(MqBuilder *builder)
{
	MqBlockEntry *blocks = (MqBlockEntry *) builder->blocks.data;
	uint32 count = builder->head->blocks;
	uint32 *places = palloc(count * sizeof(uint32));
	uint32 states = 0;

	/* Borrow first_state to carry each block's old number through the sort. */
	for (uint32 i = 0; i < count; i++)
		blocks[i].first_state = i;
	qsort(blocks, count, sizeof(MqBlockEntry), compare_blocks);
	for (uint32 i = 0; i < count; i++)
	{
		places[blocks[i].first_state] = i;
		blocks[i].first_state = states;
		states += blocks[i].count;
		mq_block_seal(&blocks[i]);
	}
	builder->head->directory_at = builder->size;
	put(builder, blocks, count * sizeof(MqBlockEntry));
	return places;
}

/* A counting sort, which leaves each bucket in order of position. */
static void
sort_keys(MqBuilder *builder, const uint32 *places, MqBucket *buckets)
{
	const MqKey *keys = (const MqKey *) builder->keys.data;
	uint32 count = builder->head->keys;
	uint32 bits = builder->head->bucket_bits;
	uint32 start = 0;

	for (uint32 i = 0; i < count; i++)
		buckets[mq_bucket_of(keys[i].hash, bits)].end++;
	for (uint32 b = 0; b < 1U << bits; b++)
	{
		uint32 size = buckets[b].end;

		buckets[b].end = start;
		start += size;
	}
	for (uint32 i = 0; i < count; i++)
		builder->sorted_keys[buckets[mq_bucket_of(keys[i].hash, bits)].end++] =
			(MqKey){keys[i].hash,
					places[keys[i].place >> MQ_SLOT_BITS] << MQ_SLOT_BITS |
						keys[i].place % MQ_MAX_BLOCK_SLOTS};
}

static void
write_directory_and_buckets(MqBuilder *builder)
{
	MqSegmentHead *head = builder->head;
	uint32 *places = write_directory(builder);
	MqBucket *buckets;

	while (head->keys >> head->bucket_bits > KEYS_PER_BUCKET)
		head->bucket_bits++;
	buckets = palloc0(sizeof(MqBucket) << head->bucket_bits);
	builder->sorted_keys = MemoryContextAlloc(builder->context,
											  head->keys * sizeof(MqKey));
	sort_keys(builder, places, buckets);
	for (uint32 b = 0; b < 1U << head->bucket_bits; b++)
		buckets[b].crc = mq_bucket_crc(builder->sorted_keys,
									   b > 0 ? buckets[b - 1].end : 0,
									   buckets[b].end);
	put(builder, buckets, sizeof(MqBucket) << head->bucket_bits);
	pfree(builder->keys.data);
	pfree(buckets);
	pfree(places);
}

static void
write_states_and_trailer(MqBuilder *builder, const int64 *ends)
{
	int queues = builder->trailer->queues;

	fill(builder, MQ_STATE_LIVE, builder->head->messages + 1);
	pad(builder);
	memcpy(builder->head->ends, ends, queues * sizeof(int64));
	mq_list_seal(builder->trailer);
	put(builder, builder->trailer, mq_list_size(queues, 1));
	Assert(builder->size == mq_segment_size(builder->head, queues));
}

/*
 * One short step of ending the segment; true when that was the last.  "ends"
 * has, for each queue, an offset beyond all that were added.
 */
bool
mq_builder_finish(MqBuilder *builder, const int64 *ends)
{
	uint32 keys = Min(builder->head->keys - builder->written_keys,
					  KEYS_PER_STEP);

	if (builder->closed_queues < builder->trailer->queues)
	{
		OpenBlock *open = &builder->open[builder->closed_queues++];

		if (open->records.len > 0)
			close_block(builder, open);
	}
	else if (!builder->sorted_keys)
		write_directory_and_buckets(builder);
	else if (keys > 0)
	{
		put(builder, builder->sorted_keys + builder->written_keys,
			keys * sizeof(MqKey));
		builder->written_keys += keys;
	}
	else
	{
		write_states_and_trailer(builder, ends);
		return true;
	}
	return false;
}
