/*
 * packed_append.c
 *	  Commitlog records as a compressed WAL record.
 *
 * Compressing is too slow for the append lock, but only that lock gives a
 * record its position, store time and offset.  So the records are compressed
 * first, with whatever those fields hold, and the true values go beside them.
 * Unpacking puts the two together, and gives the bytes of a plain APPEND.
 */
#include "postgres.h"

#include "store/packed_append.h"

#define HEAD_BYTES offsetof(MqPackedAppend, offsets)

/*
 * Compression must save an eighth of the bytes to be worth its cost in redo.
 */
#define LEAST_SAVING 8

StaticAssertDecl(HEAD_BYTES == 32, "MqPackedAppend is part of the format");

/*
 * Compress a chunk of records that have no positions yet.  "append" has room
 * for "length" bytes.  False if that saves too little.  Raises no ERROR.
 */
bool
mq_packed_append_begin(MqPackedAppend *append, MqPacking packing, char *data,
					   size_t length)
{
	uint64 limit = length - length / LEAST_SAVING;

	Assert(length >= sizeof(MqRecord) && length <= MQ_MAX_CHUNK_BYTES);
	*append = (MqPackedAppend){.packing = packing, .raw_size = length};
	mq_foreach_record(record, data, length)
		append->records++;
	Assert(mq_packed_append_size(append) < limit);
	append->packed_size =
		mq_pack_within(packing, data, length,
					   (char *) &append->offsets[append->records],
					   limit - mq_packed_append_size(append));
	return append->packed_size > 0;
}

/* Note the positions, time and offsets that the records have got since. */
void
mq_packed_append_complete(MqPackedAppend *append, char *data)
{
	int64 *offset = append->offsets;

	append->position = ((const MqRecord *) data)->position;
	append->stored_at = ((const MqRecord *) data)->stored_at;
	mq_foreach_record(record, data, append->raw_size)
	{
		Assert(record->position ==
			   append->position + ((char *) record - data));
		Assert(record->stored_at == append->stored_at);
		*offset++ = record->offset;
	}
}

/*
 * Whether its sizes can be used.  Its packing may still be of a later version.
 */
bool
mq_packed_append_is_sound(const MqPackedAppend *append, size_t size)
{
	return size >= HEAD_BYTES && size == mq_packed_append_size(append) &&
		   append->raw_size >= sizeof(MqRecord) &&
		   append->raw_size <= MQ_MAX_CHUNK_BYTES;
}

/*
 * Unpack a sound one into raw_size bytes.  True if that gives whole records,
 * whose contents are still unchecked.  A missing library is an ERROR.
 */
bool
mq_packed_append_unpack(const MqPackedAppend *append, char *data)
{
	uint64 at = 0;

	Assert(append->packing < MQ_PACKINGS);
	if (!mq_unpack(append->packing,
				   (const char *) &append->offsets[append->records],
				   append->packed_size, data, append->raw_size))
		return false;
	for (uint32 i = 0; i < append->records; i++)
	{
		MqRecord *record;

		if (at + sizeof(MqRecord) > append->raw_size)
			return false;
		record = (MqRecord *) (data + at);
		if (record->size < sizeof(MqRecord))
			return false;
		record->position = append->position + at;
		record->stored_at = append->stored_at;
		record->offset = append->offsets[i];
		at += MQ_ALIGN((uint64) record->size);
	}
	return at == append->raw_size;
}
