/*
 * spans.c
 *	  Sets of offsets, as ranges in a backend's own memory.
 */
#include "postgres.h"

#include "array.h"
#include "dump/spans.h"
#include "shmem/tree.h"

void
mq_spans_add(MqSpans *spans, int64 from, int64 to, uint64 version)
{
	MqSpan *last = spans->count > 0 ? &spans->items[spans->count - 1] : NULL;

	if (from >= to)
		return;
	if (last && last->version == version && last->from <= from &&
		from <= last->to)
	{
		last->to = Max(last->to, to);
		return;
	}
	spans->items = mq_grow_array(CurrentMemoryContext, spans->items,
								 spans->count, sizeof(MqSpan));
	spans->items[spans->count++] = (MqSpan){from, to, version};
}

static int
compare_starts(const void *a, const void *b)
{
	return MQ_COMPARE(((const MqSpan *) a)->from, ((const MqSpan *) b)->from);
}

/* Joins those that touch, whatever their versions. */
void
mq_spans_sort(MqSpans *spans)
{
	size_t last = 0;

	if (spans->count == 0)
		return;
	qsort(spans->items, spans->count, sizeof(MqSpan), compare_starts);
	for (size_t i = 1; i < spans->count; i++)
	{
		if (spans->items[i].from > spans->items[last].to)
			spans->items[++last] = spans->items[i];
		else
			spans->items[last].to = Max(spans->items[last].to,
										spans->items[i].to);
	}
	spans->count = last + 1;
}

static int
compare_with_offset(const void *offset, const void *item)
{
	const MqSpan *span = item;

	return (*(const int64 *) offset >= span->to) -
		   (*(const int64 *) offset < span->from);
}

bool
mq_spans_have(const MqSpans *spans, int64 offset)
{
	return spans->count > 0 && bsearch(&offset, spans->items, spans->count,
									   sizeof(MqSpan), compare_with_offset);
}

MqSpans
mq_spans_without(const MqSpans *spans, const MqSpans *others)
{
	MqSpans result = {0};
	size_t next = 0;

	for (size_t i = 0; i < spans->count; i++)
	{
		int64 from = spans->items[i].from;
		int64 to = spans->items[i].to;

		for (; next < others->count && others->items[next].from < to; next++)
		{
			mq_spans_add(&result, from, others->items[next].from, 0);
			from = Max(from, others->items[next].to);
			if (from > to)
				break;
		}
		mq_spans_add(&result, from, to, 0);
	}
	return result;
}
