/*
 * fuzz_append.c
 *	  A compressed APPEND gives its records back, and damage is harmless.
 *
 * The input is tried as such a WAL record.  Then the records at its start are
 * packed in each way, and tried whole and with one byte changed.
 */
#include "postgres.h"

#include "fuzz.h"
#include "store/packed_append.h"

/* The fuzzer's inputs are small, and so is what they can truly unpack to. */
#define MAX_RAW_BYTES 65536

static const MqPacking packings[] = {
#ifdef USE_LZ4
	MQ_PACKED_LZ4,
#endif
#ifdef USE_ZSTD
	MQ_PACKED_ZSTD,
#endif
	MQ_PACKED_NOT};

static bool
is_built_in(uint32 packing)
{
	for (size_t i = 0; i < lengthof(packings); i++)
		if (packings[i] == packing)
			return true;
	return false;
}

/* Whether it unpacks, and then to the expected bytes if there are any. */
static bool
try_unpack(const void *bytes, size_t size, const char *expected)
{
	MqPackedAppend *append = exact_copy(bytes, size);
	char *raw = NULL;
	bool unpacked;

	if (mq_packed_append_is_sound(append, size) &&
		is_built_in(append->packing) && append->raw_size <= MAX_RAW_BYTES)
		raw = malloc(append->raw_size);
	unpacked = raw && mq_packed_append_unpack(append, raw);
	if (unpacked)
	{
		mq_foreach_record(record, raw, append->raw_size)
			touch(record, MQ_ALIGN(record->size));
		REQUIRE(!expected || memcmp(raw, expected, append->raw_size) == 0);
	}
	free(raw);
	free(append);
	return unpacked;
}

static size_t
whole_records(const char *data, size_t size)
{
	size_t length = 0;

	while (length + sizeof(MqRecord) <= size)
	{
		uint64 more = ((const MqRecord *) (data + length))->size;

		if (more < sizeof(MqRecord) || length + MQ_ALIGN(more) > size)
			break;
		length += MQ_ALIGN(more);
	}
	return length;
}

static void
try_packing(MqPacking packing, char *data, size_t length)
{
	MqPackedAppend *append = malloc(length);
	MqRecord first = *(MqRecord *) data;
	size_t size;

	if (mq_packed_append_begin(append, packing, data, length))
	{
		mq_foreach_record(record, data, length)
		{
			record->position = first.xid + ((char *) record - data);
			record->stored_at = first.topic;
			record->offset = ~record->offset;
		}
		mq_packed_append_complete(append, data);
		size = mq_packed_append_size(append);
		REQUIRE(size < length && try_unpack(append, size, data));
		((char *) append)[first.crc % size] ^= 1 << first.topic % 8;
		(void) try_unpack(append, size, NULL);
	}
	free(append);
}

int
LLVMFuzzerTestOneInput(const uint8 *data, size_t size)
{
	char *copy = exact_copy(data, size);
	size_t length = whole_records(copy, size);

	(void) try_unpack(data, size, NULL);
	for (size_t i = 0; length > 0 && i < lengthof(packings); i++)
		try_packing(packings[i], copy, length);
	free(copy);
	return 0;
}
