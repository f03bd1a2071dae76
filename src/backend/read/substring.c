/*
 * substring.c
 *	  Finding bytes among bytes.
 *
 * memmem() prepares a table for each call, which a body of a kilobyte does not
 * repay.  It remains the portable form, and the one for long parts, since its
 * time is linear whatever they are.
 */
#include "postgres.h"

#include "backend/read/substring.h"

#if defined(__x86_64__) && defined(__GNUC__)
#define HAS_VECTOR_FORM
#include <immintrin.h>

#define WIDTH ((size_t) 32)
#define MAX_PART_BYTES 256

__attribute__((target("avx2"))) static inline __m256i
equals(const char *text, __m256i byte)
{
	return _mm256_cmpeq_epi8(_mm256_loadu_si256((const __m256i *) text), byte);
}

/*
 * Tries WIDTH places at once, by three of the part's bytes.  There must be at
 * least so many places: the last vector overlaps the one before it.
 */
__attribute__((target("avx2"))) static const char *
find_with_vectors(const char *text, size_t length, const char *part,
				  size_t part_length)
{
	const char *last = text + (length - part_length + 1 - WIDTH);
	size_t middle = part_length / 2;
	size_t end = part_length - 1;
	__m256i first_byte = _mm256_set1_epi8(part[0]);
	__m256i middle_byte = _mm256_set1_epi8(part[middle]);
	__m256i end_byte = _mm256_set1_epi8(part[end]);

	for (;; text = Min(text + WIDTH, last))
	{
		uint32 places = _mm256_movemask_epi8(
			equals(text, first_byte) & equals(text + middle, middle_byte) &
			equals(text + end, end_byte));

		for (; unlikely(places != 0); places &= places - 1)
			if (memcmp(text + __builtin_ctz(places), part, part_length) == 0)
				return text + __builtin_ctz(places);
		if (text == last)
			return NULL;
	}
}

/* The same with twice the width. */
__attribute__((target("avx512bw"))) static const char *
find_with_wide_vectors(const char *text, size_t length, const char *part,
					   size_t part_length)
{
	size_t middle = part_length / 2;
	size_t end = part_length - 1;
	__m512i first_byte = _mm512_set1_epi8(part[0]);
	__m512i middle_byte = _mm512_set1_epi8(part[middle]);
	__m512i end_byte = _mm512_set1_epi8(part[end]);
	const char *last = text + (length - part_length + 1 - 2 * WIDTH);

	for (;; text = Min(text + 2 * WIDTH, last))
	{
		__m512i differences = (_mm512_loadu_si512(text) ^ first_byte) |
							  (_mm512_loadu_si512(text + middle) ^
							   middle_byte) |
							  (_mm512_loadu_si512(text + end) ^ end_byte);
		uint64 places = _mm512_testn_epi8_mask(differences, differences);

		for (; unlikely(places != 0); places &= places - 1)
			if (memcmp(text + __builtin_ctzll(places), part, part_length) == 0)
				return text + __builtin_ctzll(places);
		if (text == last)
			return NULL;
	}
}

/* A zero for each place that has the byte, or three of the part's. */
__attribute__((target("avx512bw"))) static inline __m512i
misses(const char *text, const char *part, size_t part_length, char byte)
{
	size_t middle = part_length / 2;
	size_t end = part_length - 1;
	__m512i bytes = _mm512_loadu_si512(text);

	return _mm512_min_epu8(bytes ^ _mm512_set1_epi8(byte),
						   (bytes ^ _mm512_set1_epi8(part[0])) |
							   (_mm512_loadu_si512(text + middle) ^
								_mm512_set1_epi8(part[middle])) |
							   (_mm512_loadu_si512(text + end) ^
								_mm512_set1_epi8(part[end])));
}

/*
 * One pass, with no branch on what it finds.  The part must fit a vector, since
 * one more is all that looks for the byte beyond the last place.
 */
__attribute__((target("avx512bw"))) static bool
may_have_either(const char *text, size_t length, const char *part,
				size_t part_length, char byte)
{
	const char *last = text + (length - part_length + 1 - 2 * WIDTH);
	__m512i least = _mm512_min_epu8(misses(last, part, part_length, byte),
									_mm512_loadu_si512(last + part_length -
													   1) ^
										_mm512_set1_epi8(byte));

	for (; text < last; text += 2 * WIDTH)
		least = _mm512_min_epu8(least, misses(text, part, part_length, byte));
	return _mm512_testn_epi8_mask(least, least) != 0;
}
#endif

const char *
mq_find_substring(const char *text, size_t length, const char *part,
				  size_t part_length)
{
	Assert(part_length > 0);
#ifdef HAS_VECTOR_FORM
	if (part_length <= MAX_PART_BYTES &&
		length >= part_length - 1 + 2 * WIDTH &&
		__builtin_cpu_supports("avx512bw"))
		return find_with_wide_vectors(text, length, part, part_length);
	if (part_length <= MAX_PART_BYTES && length >= part_length - 1 + WIDTH &&
		__builtin_cpu_supports("avx2"))
		return find_with_vectors(text, length, part, part_length);
#endif
	return memmem(text, length, part, part_length);
}

/* The portable form rules nothing out, since two passes would gain nothing. */
bool
mq_may_have_substring_or_byte(const char *text, size_t length,
							  const char *part, size_t part_length, char byte)
{
#ifdef HAS_VECTOR_FORM
	if (part_length <= 2 * WIDTH && length >= part_length - 1 + 2 * WIDTH &&
		__builtin_cpu_supports("avx512bw"))
		return may_have_either(text, length, part, part_length, byte);
#else
	(void) text, (void) length, (void) part, (void) part_length, (void) byte;
#endif
	return true;
}
