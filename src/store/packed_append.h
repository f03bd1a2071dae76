/*
 * packed_append.h
 *	  Commitlog records as a compressed WAL record.
 */
#ifndef MQ_PACKED_APPEND_H
#define MQ_PACKED_APPEND_H

#include "store/pack.h"
#include "store/record.h"

/* A chunk ends with the record that reaches this size. */
#define MQ_CHUNK_BYTES ((size_t) 256 * 1024)
#define MQ_MAX_CHUNK_BYTES (MQ_CHUNK_BYTES + MQ_MAX_RECORD_BYTES)

/* The compressed records follow the offsets. */
typedef struct MqPackedAppend
{
	uint64 position; /* of the first record */
	TimestampTz stored_at;
	uint32 packing;
	uint32 packed_size;
	uint32 raw_size;
	uint32 records;
	int64 offsets[FLEXIBLE_ARRAY_MEMBER];
} MqPackedAppend;

static inline uint64
mq_packed_append_size(const MqPackedAppend *append)
{
	return offsetof(MqPackedAppend, offsets) +
		   (uint64) append->records * sizeof(int64) + append->packed_size;
}

extern bool mq_packed_append_begin(MqPackedAppend *append, MqPacking packing,
								   char *data, size_t length);
extern void mq_packed_append_complete(MqPackedAppend *append, char *data);
extern bool mq_packed_append_is_sound(const MqPackedAppend *append,
									  size_t size);
extern bool mq_packed_append_unpack(const MqPackedAppend *append, char *data);

#endif
