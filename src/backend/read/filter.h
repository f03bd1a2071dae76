/*
 * filter.h
 *	  Choosing messages by tag, by a jsonpath over their headers, and by body.
 */
#ifndef MQ_FILTER_H
#define MQ_FILTER_H

#include "nodes/pg_list.h"
#include "utils/array.h"
#include "utils/jsonb.h"

#include "store/message.h"

typedef struct MqTag
{
	int32 hash;
	int length;
	const char *text;
} MqTag;

typedef struct MqFilter
{
	MqTag *tags; /* NULL for any */
	int tag_count;
	Datum predicate; /* a jsonpath, or 0 */
	List *searches;	 /* of MqBodySearch */
} MqFilter;

extern int32 mq_hash_of_tag(const char *tag, int length);
extern void mq_filter_set_tags(MqFilter *filter, ArrayType *tags);
extern bool mq_filter_has_hash(const MqFilter *filter, int64 tag_hash);
extern Jsonb *mq_message_headers(const MqMessage *message);
extern bool mq_filter_matches(const MqFilter *filter,
							  const MqMessage *message);

#endif
