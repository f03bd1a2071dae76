/*
 * array.h
 *	  Growing an array in a process's own memory.
 */
#ifndef MQ_ARRAY_H
#define MQ_ARRAY_H

/*
 * Make room for one more item.  No capacity is kept: the array doubles whenever
 * its count is a power of two.  NULL begins one in the current context.
 */
static inline void *
mq_grow_array(void *array, size_t count, size_t item_size)
{
	if (!array)
		return palloc(item_size);
	if (count == 0 || (count & (count - 1)) != 0)
		return array;
	return repalloc_huge(array, 2 * count * item_size);
}

#endif
