/*
 * array.h
 *	  Growing an array in a process's own memory.
 */
#ifndef MQ_ARRAY_H
#define MQ_ARRAY_H

#include "port/pg_bitutils.h"

#define MQ_ARRAY_MIN_ITEMS 16 /* a power of two */

/*
 * Make room for one more item in an array that has "count" of them.  A NULL
 * array is begun in the context.  No capacity is kept: the array doubles
 * whenever its count is a power of two, so call this before adding each item.
 */
static inline void *
mq_grow_array(MemoryContext context, void *array, size_t count,
			  size_t item_size)
{
	if (!array)
		return MemoryContextAlloc(context, MQ_ARRAY_MIN_ITEMS * item_size);
	if (count < MQ_ARRAY_MIN_ITEMS || (count & (count - 1)) != 0)
		return array;
	return repalloc_huge(array, 2 * count * item_size);
}

/* Give back the room that an array no longer needs for its count. */
static inline void *
mq_shrink_array(void *array, size_t count, size_t item_size)
{
	return repalloc_huge(array,
						 pg_nextpower2_size_t(Max(count, MQ_ARRAY_MIN_ITEMS)) *
							 item_size);
}

#endif
