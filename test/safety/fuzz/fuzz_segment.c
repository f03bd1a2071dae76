/*
 * fuzz_segment.c
 *	  Whatever the archive's decoders accept can be read to its end.
 *
 * The input is a segment of a topic with two queues.  It is tried as it is,
 * and again with its checksums made right.
 */
#include "postgres.h"

#include "fuzz.h"
#include "store/hash.h"
#include "store/segment.h"

#define QUEUES 2

static void
read_records(const MqBlockEntry *block, const char *raw, const uint32 *starts)
{
	for (int i = 0; i < block->count; i++)
	{
		const MqRecord *record = (const MqRecord *) (raw + starts[i]);
		MqMessage message;

		mq_record_message(record, &message);
		touch(message.key, message.head.key_length);
		touch(message.tag, message.head.tag_length);
		touch(message.headers, message.head.headers_length);
		touch(message.body, message.head.body_length);
		mq_foreach_extra_key(key, &message)
			touch(key, 1);
		REQUIRE(message.address.offset >= block->first_offset &&
				message.address.offset <= block->last_offset);
	}
}

static void
read_block(const MqSegment *segment, const MqBlockEntry *block)
{
	uint32 starts[MQ_MAX_BLOCK_SLOTS];
	MqDamage damage;
	const MqSlot *slots = mq_segment_slots(segment, block, &damage);
	char *raw = malloc(block->raw_size);

	touch(segment->base + mq_segment_states_at(segment->head) +
			  block->first_state,
		  block->count);
	REQUIRE(mq_segment_find(segment, block->queue, block->last_offset) <=
			segment->head->blocks);
	for (int i = 0; slots && i < block->count; i++)
		REQUIRE(mq_block_find(block, slots,
							  block->first_offset + slots[i].distance) ==
				(uint32) i);
	if (mq_segment_unpack(segment, block, raw, starts, &damage))
		read_records(block, raw, starts);
	free(raw);
}

static void
read_segment(const MqSegment *segment)
{
	MqDamage damage;
	uint32 count;

	for (uint32 i = 0; i < segment->head->blocks; i++)
	{
		const MqBlockEntry *block = mq_segment_block(segment, i, &damage);

		if (block)
			read_block(segment, block);
	}
	for (uint32 i = 0; i < 1U << segment->head->bucket_bits; i++)
	{
		const MqKey *keys = mq_segment_bucket(segment, i, i % 2, &count,
											  &damage);

		for (uint32 k = 0; k < count; k++)
			(void) mq_segment_block(segment, keys[k].place >> MQ_SLOT_BITS,
									&damage);
	}
}

static void
seal_blocks(char *base, const MqSegmentHead *head)
{
	for (uint32 i = 0; i < head->blocks; i++)
	{
		MqBlockEntry *block = (MqBlockEntry *) (base +
												mq_segment_block_at(head, i));
		uint64 slots = block->count * sizeof(MqSlot);

		if (block->at <= head->directory_at &&
			block->at + slots + block->packed_size <= head->directory_at)
		{
			block->slots_crc = mq_crc(base + block->at, 0, slots);
			block->packed_crc = mq_crc(base + block->at, slots,
									   slots + block->packed_size);
		}
		mq_block_seal(block);
	}
}

/* Its own copy of the trailer stands for the topic's list. */
static void
try_segment(char *base, size_t size, const MqList *list)
{
	MqSegment segment = {mq_list_segment(list, 0), base, "segment",
						 list->topic, QUEUES};

	REQUIRE(mq_list_find(list, 0, segment.head->ends[0]) == 1);
	if (mq_segment_size(segment.head, QUEUES) > size)
		return;
	read_segment(&segment);
	seal_blocks(base, segment.head);
	read_segment(&segment);
}

int
LLVMFuzzerTestOneInput(const uint8 *data, size_t size)
{
	size_t list_size = mq_list_size(QUEUES, 1);
	char *base = exact_copy(data, size);
	MqList *list;

	(void) mq_list_problem((const MqList *) base, size);
	if (size >= list_size)
	{
		list = exact_copy(data + size - list_size, list_size);
		list->queues = QUEUES;
		list->segments = 1;
		mq_list_seal(list);
		if (!mq_list_problem(list, list_size))
			try_segment(base, size, list);
		free(list);
	}
	free(base);
	return 0;
}
