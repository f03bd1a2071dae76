/*
 * pack.c
 *	  Compressing blocks and WAL records, with what the server was built with.
 */
#include "postgres.h"

#ifdef USE_LZ4
#include <lz4.h>
#endif
#ifdef USE_ZSTD
#include <zstd.h>
#endif

#include "store/pack.h"

#if defined(USE_ZSTD)
#define BEST_PACKING MQ_PACKED_ZSTD
#elif defined(USE_LZ4)
#define BEST_PACKING MQ_PACKED_LZ4
#else
#define BEST_PACKING MQ_PACKED_NOT
#endif

/*
 * An archive block is kept for long, while a commit waits for its WAL record.
 */
#define ZSTD_BLOCK_LEVEL 1
#define ZSTD_WAL_LEVEL (-4)

#ifdef USE_ZSTD

static uint32
pack_zstd(const char *raw, uint32 raw_size, char *packed, uint32 room,
		  int level)
{
	static ZSTD_CCtx *context;
	size_t size;

	if (!context)
		context = ZSTD_createCCtx();
	if (!context)
		return 0;
	size = ZSTD_compressCCtx(context, packed, room, raw, raw_size, level);
	return ZSTD_isError(size) ? 0 : size;
}

static bool
unpack_zstd(const char *packed, uint32 packed_size, char *raw, uint32 raw_size)
{
	static ZSTD_DCtx *context;

	if (!context)
		context = ZSTD_createDCtx();
	if (!context)
		ereport(ERROR,
				(errcode(ERRCODE_OUT_OF_MEMORY), errmsg("out of memory"),
				 errdetail("Could not create a zstd context.")));
	return ZSTD_decompressDCtx(context, raw, raw_size, packed, packed_size) ==
		   raw_size;
}

#endif

/* The size of the result; 0 for want of room, of memory or of the library. */
static uint32
compress(MqPacking packing, const char *raw, uint32 raw_size, char *packed,
		 uint32 room, int zstd_level)
{
	switch (packing)
	{
#ifdef USE_LZ4
		case MQ_PACKED_LZ4:
			return LZ4_compress_default(raw, packed, raw_size, room);
#endif
#ifdef USE_ZSTD
		case MQ_PACKED_ZSTD:
			return pack_zstd(raw, raw_size, packed, room, zstd_level);
#endif
		default:
			return 0;
	}
}

bool
mq_can_unpack(MqPacking packing)
{
#ifdef USE_LZ4
	if (packing == MQ_PACKED_LZ4)
		return true;
#endif
	return packing == MQ_PACKED_NOT || packing == BEST_PACKING;
}

/*
 * Compress for the WAL.  Returns the size of the result, or 0 if it does not
 * fit into "room" or cannot be made.  Raises no ERROR.
 */
uint32
mq_pack_within(MqPacking packing, const char *raw, uint32 raw_size,
			   char *packed, uint32 room)
{
	return compress(packing, raw, raw_size, packed, room, ZSTD_WAL_LEVEL);
}

/*
 * Compress an archive block, or copy it if that saves nothing.  "packed" has
 * room for raw_size bytes.
 */
MqPacking
mq_pack(const char *raw, uint32 raw_size, char *packed, uint32 *packed_size)
{
	*packed_size = compress(BEST_PACKING, raw, raw_size, packed, raw_size - 1,
							ZSTD_BLOCK_LEVEL);
	if (*packed_size > 0)
		return BEST_PACKING;
	memcpy(packed, raw, raw_size);
	*packed_size = raw_size;
	return MQ_PACKED_NOT;
}

/*
 * False unless the bytes give exactly raw_size.  A missing library is an
 * ERROR, not damage: nobody may step over such a block.
 */
bool
mq_unpack(MqPacking packing, const char *packed, uint32 packed_size, char *raw,
		  uint32 raw_size)
{
	switch (packing)
	{
		case MQ_PACKED_NOT:
			memcpy(raw, packed, Min(packed_size, raw_size));
			return packed_size == raw_size;
#ifdef USE_LZ4
		case MQ_PACKED_LZ4:
			return LZ4_decompress_safe(packed, raw, packed_size, raw_size) ==
				   (int) raw_size;
#endif
#ifdef USE_ZSTD
		case MQ_PACKED_ZSTD:
			return unpack_zstd(packed, packed_size, raw, raw_size);
#endif
		default:
			ereport(
				ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("cannot read messages that were compressed with %s",
						packing == MQ_PACKED_LZ4 ? "lz4" : "zstd"),
				 errhint("Use a server that was built with that library.")));
	}
}
