/*
 * segment_builder.h
 *	  Making the bytes of a segment, a little at a time.
 */
#ifndef MQ_SEGMENT_BUILDER_H
#define MQ_SEGMENT_BUILDER_H

#include "store/segment.h"

/* These bound the cost of a rewrite, a mapping, and the builder's memory. */
#define MQ_SEGMENT_BYTES ((uint64) 1024 * 1024 * 1024)
#define MQ_SEGMENT_FILE_BYTES ((uint64) 256 * 1024 * 1024)
#define MQ_SEGMENT_KEYS ((uint64) 2 * 1024 * 1024)

typedef struct MqBuilder MqBuilder;

extern MqBuilder *mq_builder_begin(uint32 topic, int queues, uint64 number,
								   StringInfo output);
extern void mq_builder_add(MqBuilder *builder, const MqRecord *record,
						   uint32 size);
extern bool mq_builder_is_full(const MqBuilder *builder);
extern bool mq_builder_finish(MqBuilder *builder, const int64 *ends);
extern const MqSegmentHead *mq_builder_head(const MqBuilder *builder);

#endif
