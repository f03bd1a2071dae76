/*
 * offset_set.h
 *	  A set of one queue's offsets, in a process's own memory.
 */
#ifndef MQ_OFFSET_SET_H
#define MQ_OFFSET_SET_H

typedef struct MqOffsetRange
{
	int64 from;
	int64 to; /* the first offset after it */
} MqOffsetRange;

/* Empty when zeroed.  Call mq_offset_set_sort() before reading the ranges. */
typedef struct MqOffsetSet
{
	MqOffsetRange *ranges;
	size_t count;
	size_t sorted; /* leading ranges that are sorted and disjoint */
} MqOffsetSet;

extern void mq_offset_set_add(MqOffsetSet *set, MemoryContext context,
							  int64 from, int64 to);
extern MqOffsetSet mq_offset_set_copy(const MqOffsetSet *set);
extern void mq_offset_set_sort(MqOffsetSet *set);
extern bool mq_offset_set_has(MqOffsetSet *set, int64 offset);
extern MqOffsetSet mq_offsets_without(const MqOffsetSet *set,
									  const MqOffsetSet *others);

#endif
