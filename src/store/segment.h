/*
 * segment.h
 *	  The archive's two kinds of file: their bytes, and how to check them.
 *
 * A segment holds one topic's messages from a stretch of the commitlog:
 *
 *	 blocks, directory, buckets, keys, states, trailer
 *
 * A list names a topic's segments, oldest first.  A segment's trailer is a
 * list of just itself.  Nothing here reads a file or allocates memory.
 */
#ifndef MQ_SEGMENT_H
#define MQ_SEGMENT_H

#include "store/record.h"

#define MQ_LIST_MAGIC 0x4C41514D /* "MQAL" on a little-endian machine */

/*
 * A block is closed by the record that takes it to this size.  Larger ones are
 * smaller on the disk and faster to scan, but a lookup unpacks a whole one.
 */
#define MQ_BLOCK_BYTES 32768
#define MQ_MAX_BLOCK_BYTES (MQ_BLOCK_BYTES + MQ_MAX_RECORD_BYTES)
#define MQ_SLOT_BITS 10
#define MQ_MAX_BLOCK_SLOTS (1 << MQ_SLOT_BITS)
#define MQ_MAX_BLOCKS (1 << (32 - MQ_SLOT_BITS))
#define MQ_MAX_BUCKET_BITS 24

/* A message's state: the only bytes of a segment that ever change. */
#define MQ_STATE_LIVE 0x5A
#define MQ_STATE_TOMBSTONE 0xA5

/* Followed by an MqSegmentHead for each segment. */
typedef struct MqList
{
	uint32 magic;
	pg_crc32c crc; /* of all that follows */
	uint32 topic;
	int32 queues;
	uint64 segments;
} MqList;

typedef struct MqSegmentHead
{
	uint64 number; /* its file's name */
	uint64 first_position;
	uint64 last_position;
	TimestampTz first_at; /* the lowest and the highest stored_at */
	TimestampTz last_at;
	uint64 bytes; /* of its records, as they were in the commitlog */
	uint64 directory_at;
	uint32 blocks;
	uint32 messages;
	uint32 keys;
	uint32 bucket_bits;

	/* For each queue, the offset at which the next segment takes over. */
	int64 ends[FLEXIBLE_ARRAY_MEMBER];
} MqSegmentHead;

/* An entry of the directory, which is in order of queue and offset. */
typedef struct MqBlockEntry
{
	pg_crc32c crc; /* of the rest of this entry */
	pg_crc32c slots_crc;
	pg_crc32c packed_crc;
	int16 queue;
	uint16 count;
	uint64 at; /* of its slots, which the packed records follow */
	uint32 packed_size;
	uint32 raw_size;
	int64 first_offset;
	int64 last_offset;
	uint64 first_position;
	TimestampTz first_at;
	TimestampTz last_at;
	uint32 first_state;
	uint32 packing;
	uint64 bytes; /* the sum of its slots' sizes */
} MqBlockEntry;

/* What can be known of a message without unpacking its block. */
typedef struct MqSlot
{
	uint32 distance; /* from the block's first offset */
	uint32 size;
} MqSlot;

/* The keys whose hashes begin with some bits, in order of position. */
typedef struct MqBucket
{
	uint32 end;
	pg_crc32c crc;
} MqBucket;

typedef struct MqKey
{
	uint32 hash;
	uint32 place; /* the block's number, above the slot's */
} MqKey;

/* A segment in memory: mq_segment_size() bytes, and a head that is sound. */
typedef struct MqSegment
{
	const MqSegmentHead *head;
	const char *base;
	const char *path;
	uint32 topic;
	int queues;
} MqSegment;

static inline uint64
mq_segment_head_size(int queues)
{
	return offsetof(MqSegmentHead, ends) + queues * sizeof(int64);
}

static inline uint64
mq_list_size(int queues, uint64 segments)
{
	return sizeof(MqList) + segments * mq_segment_head_size(queues);
}

static inline const MqSegmentHead *
mq_list_segment(const MqList *list, uint64 index)
{
	return (const MqSegmentHead *) ((const char *) list +
									mq_list_size(list->queues, index));
}

static inline uint64
mq_segment_block_at(const MqSegmentHead *head, uint32 number)
{
	return head->directory_at + (uint64) number * sizeof(MqBlockEntry);
}

static inline uint64
mq_segment_buckets_at(const MqSegmentHead *head)
{
	return mq_segment_block_at(head, head->blocks);
}

static inline uint64
mq_segment_keys_at(const MqSegmentHead *head)
{
	return mq_segment_buckets_at(head) +
		   (sizeof(MqBucket) << head->bucket_bits);
}

static inline uint64
mq_segment_states_at(const MqSegmentHead *head)
{
	return mq_segment_keys_at(head) + (uint64) head->keys * sizeof(MqKey);
}

/* One more state follows the messages': a tombstone, if any of them is. */
static inline uint64
mq_segment_summary_at(const MqSegmentHead *head)
{
	return mq_segment_states_at(head) + head->messages;
}

static inline uint64
mq_segment_trailer_at(const MqSegmentHead *head)
{
	return MQ_ALIGN(mq_segment_summary_at(head) + 1);
}

static inline uint64
mq_segment_size(const MqSegmentHead *head, int queues)
{
	return mq_segment_trailer_at(head) + mq_list_size(queues, 1);
}

static inline uint32
mq_bucket_of(uint32 hash, uint32 bucket_bits)
{
	return (uint64) hash >> (32 - bucket_bits);
}

extern void mq_list_seal(MqList *list);
extern const char *mq_list_problem(const MqList *list, uint64 size);
extern uint64 mq_list_find(const MqList *list, int queue, int64 offset);

extern void mq_block_seal(MqBlockEntry *block);
extern pg_crc32c mq_bucket_crc(const MqKey *keys, uint32 start, uint32 end);

extern const MqBlockEntry *mq_segment_block(const MqSegment *segment,
											uint32 number, MqDamage *damage);
extern uint32 mq_segment_find(const MqSegment *segment, int queue,
							  int64 offset);
extern uint32 mq_segment_find_time(const MqSegment *segment, int queue,
								   int64 from, int64 to, TimestampTz time);
extern void mq_segment_narrow(const MqSegment *segment, int queue,
							  uint64 position, int64 *from, int64 *to);
extern const MqSlot *mq_segment_slots(const MqSegment *segment,
									  const MqBlockEntry *block,
									  MqDamage *damage);
extern uint32 mq_block_find(const MqBlockEntry *block, const MqSlot *slots,
							int64 offset);
extern bool mq_segment_unpack(const MqSegment *segment,
							  const MqBlockEntry *block, char *raw,
							  uint32 *starts, MqDamage *damage);
extern const MqKey *mq_segment_bucket(const MqSegment *segment, uint32 bucket,
									  bool check, uint32 *count,
									  MqDamage *damage);

#endif
