/*
 * pack.c
 *	  Compressing the archive's blocks, with what the server was built with.
 */
#include "postgres.h"

#ifdef USE_LZ4
#include <lz4.h>
#endif
#ifdef USE_ZSTD
#include <zstd.h>
#endif

#include "store/pack.h"

#ifdef USE_ZSTD

#define BEST_PACKING MQ_PACKED_ZSTD
#define ZSTD_LEVEL 1

static void *
require_context(void *context)
{
	if (!context)
		ereport(ERROR,
				(errcode(ERRCODE_OUT_OF_MEMORY), errmsg("out of memory"),
				 errdetail("Could not create a zstd context.")));
	return context;
}

/* The size of the result, or 0 if it would be no smaller. */
static uint32
compress(const char *raw, uint32 raw_size, char *packed)
{
	static ZSTD_CCtx *context;
	size_t size;

	if (!context)
		context = require_context(ZSTD_createCCtx());
	size = ZSTD_compressCCtx(context, packed, raw_size - 1, raw, raw_size,
							 ZSTD_LEVEL);
	return ZSTD_isError(size) ? 0 : size;
}

static bool
unpack_zstd(const char *packed, uint32 packed_size, char *raw, uint32 raw_size)
{
	static ZSTD_DCtx *context;

	if (!context)
		context = require_context(ZSTD_createDCtx());
	return ZSTD_decompressDCtx(context, raw, raw_size, packed, packed_size) ==
		   raw_size;
}

#elif defined(USE_LZ4)

#define BEST_PACKING MQ_PACKED_LZ4
#define compress(raw, raw_size, packed) \
	LZ4_compress_default(raw, packed, raw_size, (raw_size) -1)

#else

#define BEST_PACKING MQ_PACKED_NOT
#define compress(raw, raw_size, packed) 0

#endif

/* "packed" has room for raw_size bytes. */
MqPacking
mq_pack(const char *raw, uint32 raw_size, char *packed, uint32 *packed_size)
{
	*packed_size = compress(raw, raw_size, packed);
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
