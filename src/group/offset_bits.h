/*
 * offset_bits.h
 *	  Sets of neighbouring offsets in one word: bit n stands for first + n.
 */
#ifndef MQ_OFFSET_BITS_H
#define MQ_OFFSET_BITS_H

#define MQ_WORD_OFFSETS 64

/* The first offset of the word that has an offset. */
static inline int64
mq_word_start(int64 offset)
{
	return offset - offset % MQ_WORD_OFFSETS;
}

static inline uint64
mq_offset_bit(int64 offset)
{
	return UINT64CONST(1) << (offset % MQ_WORD_OFFSETS);
}

/* Those of a word's offsets that are before an end. */
static inline uint64
mq_bits_before(int64 first, int64 end)
{
	if (end <= first)
		return 0;
	return end - first >= MQ_WORD_OFFSETS ? PG_UINT64_MAX :
											mq_offset_bit(end - first) - 1;
}

/* Those in [from, to). */
static inline uint64
mq_bits_between(int64 first, int64 from, int64 to)
{
	return mq_bits_before(first, to) & ~mq_bits_before(first, from);
}

#endif
