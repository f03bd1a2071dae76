/*
 * offset_set.c
 *	  A set of one queue's offsets, in a process's own memory.
 *
 * It is an array of ranges, which may be added in any order and may overlap.
 * They are sorted and joined before a search, so add first and search later:
 * alternating the two is cheap only if the ranges come in order.
 */
#include "postgres.h"

#include "array.h"
#include "offset_set.h"

/* Add the offsets in [from, to).  The context is used for the first range. */
void
mq_offset_set_add(MqOffsetSet *set, MemoryContext context, int64 from,
				  int64 to)
{
	MqOffsetRange *last = set->count > 0 ? &set->ranges[set->count - 1] : NULL;
	bool is_in_order = set->sorted == set->count && (!last || from > last->to);

	if (from >= to)
		return;
	if (last && last->from <= from && from <= last->to)
	{
		last->to = Max(last->to, to);
		return;
	}
	set->ranges = mq_grow_array(context, set->ranges, set->count,
								sizeof(MqOffsetRange));
	set->ranges[set->count++] = (MqOffsetRange){from, to};
	if (is_in_order)
		set->sorted = set->count;

	/* Joining now and then keeps the memory in proportion to the gaps. */
	if (set->count > 2 * set->sorted + MQ_ARRAY_MIN_ITEMS)
		mq_offset_set_sort(set);
}

static int
compare_starts(const void *a, const void *b)
{
	int64 left = ((const MqOffsetRange *) a)->from;
	int64 right = ((const MqOffsetRange *) b)->from;

	return (left > right) - (left < right);
}

/* Put the ranges in order, and join those that touch. */
void
mq_offset_set_sort(MqOffsetSet *set)
{
	MqOffsetRange *last = set->ranges;

	if (set->sorted == set->count)
		return;
	qsort(set->ranges, set->count, sizeof(MqOffsetRange), compare_starts);
	for (size_t i = 1; i < set->count; i++)
	{
		if (set->ranges[i].from > last->to)
			*++last = set->ranges[i];
		else
			last->to = Max(last->to, set->ranges[i].to);
	}
	set->sorted = set->count = last - set->ranges + 1;
}

static int
compare_with_offset(const void *key, const void *item)
{
	int64 offset = *(const int64 *) key;
	const MqOffsetRange *range = item;

	return (offset >= range->to) - (offset < range->from);
}

bool
mq_offset_set_has(MqOffsetSet *set, int64 offset)
{
	mq_offset_set_sort(set);
	return set->count > 0 &&
		   bsearch(&offset, set->ranges, set->count, sizeof(MqOffsetRange),
				   compare_with_offset);
}

/*
 * The offsets of "set" that are not in "others", in the current memory
 * context.  Both must be sorted, and the result is.
 */
MqOffsetSet
mq_offsets_without(const MqOffsetSet *set, const MqOffsetSet *others)
{
	MqOffsetSet result = {0};
	size_t next = 0;

	Assert(set->sorted == set->count && others->sorted == others->count);
	for (size_t i = 0; i < set->count; i++)
	{
		int64 from = set->ranges[i].from;
		int64 to = set->ranges[i].to;

		for (; next < others->count && others->ranges[next].from < to; next++)
		{
			mq_offset_set_add(&result, CurrentMemoryContext, from,
							  others->ranges[next].from);
			from = Max(from, others->ranges[next].to);
			if (from > to)
				break; /* it reaches into the next range too */
		}
		mq_offset_set_add(&result, CurrentMemoryContext, from, to);
	}
	return result;
}

/* Of a sorted set, in the current memory context. */
MqOffsetSet
mq_offset_set_copy(const MqOffsetSet *set)
{
	return mq_offsets_without(set, &(MqOffsetSet){0});
}
