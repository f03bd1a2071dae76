/*
 * spans.h
 *	  Sets of offsets, as ranges in a backend's own memory.
 */
#ifndef MQ_SPANS_H
#define MQ_SPANS_H

typedef struct MqSpan
{
	int64 from;
	int64 to;
	uint64 version; /* of the operation that passed them, where that matters */
} MqSpan;

/* Begins as zeros. */
typedef struct MqSpans
{
	MqSpan *items;
	size_t count;
} MqSpans;

extern void mq_spans_add(MqSpans *spans, int64 from, int64 to, uint64 version);
extern void mq_spans_sort(MqSpans *spans);

/* For spans that were added in order, or have been sorted. */
extern bool mq_spans_have(const MqSpans *spans, int64 offset);
extern MqSpans mq_spans_without(const MqSpans *spans, const MqSpans *others);

#endif
