/*
 * crc.c
 *	  CRC32C, in the fastest form that the processor has.
 *
 * Every read checks its record.  The server's code waits for one instruction
 * after another, which took longer than all the rest of a scan.  It remains
 * the portable form, and the one for short inputs.
 *
 * A CRC is the remainder of a polynomial, so a part of the input can be reduced
 * apart, and then moved to its place by multiplying with a power of x.
 */
#include "postgres.h"

#include "store/crc.h"

#if defined(__x86_64__) && (__GNUC__ >= 8 || __clang_major__ >= 8)
#define HAS_VECTOR_FORMS
#include <immintrin.h>
#endif

#define MIN_VECTOR_BYTES 64

typedef pg_crc32c (*CrcForm)(const char *data, size_t length);

static pg_crc32c choose_form(const char *data, size_t length);

static CrcForm chosen_form = choose_form;

static pg_crc32c
crc_portable(const char *data, size_t length)
{
	pg_crc32c crc;

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, data, length);
	FIN_CRC32C(crc);
	return crc;
}

#ifdef HAS_VECTOR_FORMS

#define POLYNOMIAL 0x82F63B78 /* with its bits reversed, as all values here */
#define STREAM_BYTES ((Size) 80)
#define LANE_BITS 128
#define LANES 4

/*
 * What follows a record is most often read next, and memory is idle meanwhile.
 */
#define PREFETCH_DISTANCE 6144

/* Factors that move a CRC on by one stream, and by two. */
static uint64 stream_factors[2];

/* For both halves of each lane: one vector on, two, and to the last lane. */
static uint64 vector_factors[2 * LANES];
static uint64 pair_factors[2 * LANES];
static uint64 lane_factors[2 * LANES];

/* The multiplication and the CRC instruction together add 33 more. */
static uint64
factor_for(int bits)
{
	uint32 power = 0x80000000;

	for (int i = 0; i < bits - 33; i++)
		power = power >> 1 ^ (power & 1 ? POLYNOMIAL : 0);
	return power;
}

static void
compute_factors(void)
{
	for (int i = 0; i < 2; i++)
		stream_factors[i] = factor_for((i + 1) * STREAM_BYTES * 8);
	for (int i = 0; i < 2 * LANES; i++)
	{
		int half = i % 2 == 0 ? 64 : 0;
		int lanes_left = LANES - 1 - i / 2;

		vector_factors[i] = factor_for(LANES * LANE_BITS + half);
		pair_factors[i] = factor_for(2 * LANES * LANE_BITS + half);
		if (lanes_left > 0)
			lane_factors[i] = factor_for(lanes_left * LANE_BITS + half);
	}
}

static inline uint64
word_at(const char *data)
{
	uint64 word;

	memcpy(&word, data, sizeof(word));
	return word;
}

__attribute__((target("sse4.2,pclmul"))) static inline uint64
move_on(uint64 crc, uint64 factor)
{
	__m128i product = _mm_clmulepi64_si128(_mm_cvtsi64_si128(crc),
										   _mm_cvtsi64_si128(factor), 0);

	return _mm_crc32_u64(0, _mm_cvtsi128_si64(product));
}

/* The processor can work on three CRC instructions at a time. */
__attribute__((target("sse4.2,pclmul"))) static pg_crc32c
crc_in_streams(const char *data, size_t length)
{
	uint64 crc = 0xFFFFFFFF;

	for (; length >= 3 * STREAM_BYTES;
		 length -= 3 * STREAM_BYTES, data += 3 * STREAM_BYTES)
	{
		uint64 second = 0;
		uint64 third = 0;

		for (Size at = 0; at < STREAM_BYTES; at += 8)
		{
			crc = _mm_crc32_u64(crc, word_at(data + at));
			second = _mm_crc32_u64(second, word_at(data + STREAM_BYTES + at));
			third = _mm_crc32_u64(third,
								  word_at(data + 2 * STREAM_BYTES + at));
		}
		crc = move_on(crc, stream_factors[1]) ^
			  move_on(second, stream_factors[0]) ^ third;
	}
	for (; length >= 8; length -= 8, data += 8)
		crc = _mm_crc32_u64(crc, word_at(data));
	for (; length > 0; length--, data++)
		crc = _mm_crc32_u8(crc, *data);
	return ~crc;
}

#define WIDE __attribute__((target("avx512f,avx512bw,vpclmulqdq,sse4.2")))

WIDE static inline __m512i
fold(__m512i sum, __m512i factors, __m512i next)
{
	return _mm512_clmulepi64_epi128(sum, factors, 0x00) ^
		   _mm512_clmulepi64_epi128(sum, factors, 0x11) ^ next;
}

/*
 * Folds 64 bytes at a time into a sum with the same remainder.  Leading zeros
 * change no remainder, so the odd bytes go first, at the end of a vector.  The
 * CRC's initial value inverts the first four bytes, wherever that puts them.
 * Two sums take turns, since each fold has to wait for the last of its sum.
 */
WIDE static pg_crc32c
crc_by_folding(const char *data, size_t length)
{
	static const uint8 initial[192] = {[64] = 0xFF, 0xFF, 0xFF, 0xFF};
	__m512i factors = _mm512_loadu_si512(vector_factors);
	size_t odd = length % 64;
	__m512i sum = _mm512_maskz_loadu_epi8(~(PG_UINT64_MAX >> odd),
										  (void *) ((uintptr_t) data + odd -
													64));
	__m512i second = _mm512_loadu_si512(data + odd) ^
					 _mm512_loadu_si512(initial + odd + 64);
	__m512i two_on = _mm512_loadu_si512(pair_factors);
	const char *end = data + length;
	__m128i lane;

	sum ^= _mm512_loadu_si512(initial + odd);
	for (data += odd + 64; end - data >= 128; data += 128)
	{
		__builtin_prefetch(data + PREFETCH_DISTANCE);
		__builtin_prefetch(data + PREFETCH_DISTANCE + 64);
		sum = fold(sum, two_on, _mm512_loadu_si512(data));
		second = fold(second, two_on, _mm512_loadu_si512(data + 64));
	}
	__builtin_prefetch(data + PREFETCH_DISTANCE);
	__builtin_prefetch(data + PREFETCH_DISTANCE + 64);
	sum = fold(sum, factors, second);
	if (data < end)
		sum = fold(sum, factors, _mm512_loadu_si512(data));

	sum = fold(sum, _mm512_loadu_si512(lane_factors),
			   _mm512_maskz_mov_epi64(0xC0, sum));
	lane = _mm512_castsi512_si128(sum) ^ _mm512_extracti32x4_epi32(sum, 1) ^
		   _mm512_extracti32x4_epi32(sum, 2) ^
		   _mm512_extracti32x4_epi32(sum, 3);
	return ~_mm_crc32_u64(_mm_crc32_u64(0, _mm_cvtsi128_si64(lane)),
						  _mm_extract_epi64(lane, 1));
}

static bool
can_use_streams(void)
{
	return __builtin_cpu_supports("sse4.2") &&
		   __builtin_cpu_supports("pclmul");
}

static bool
can_fold(void)
{
	return __builtin_cpu_supports("avx512bw") &&
		   __builtin_cpu_supports("vpclmulqdq");
}

#endif /* HAS_VECTOR_FORMS */

static pg_crc32c
choose_form(const char *data, size_t length)
{
	chosen_form = crc_portable;
#ifdef HAS_VECTOR_FORMS
	compute_factors();
	if (can_use_streams())
		chosen_form = can_fold() ? crc_by_folding : crc_in_streams;
#endif
	return chosen_form(data, length);
}

pg_crc32c
mq_crc(const void *start, size_t from, size_t to)
{
	const char *data = (const char *) start + from;

	return to - from < MIN_VECTOR_BYTES ? crc_portable(data, to - from) :
										  chosen_form(data, to - from);
}
