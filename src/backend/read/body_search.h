/*
 * body_search.h
 *	  Ruling a message out by the text that its body lacks, before any copy.
 */
#ifndef MQ_BODY_SEARCH_H
#define MQ_BODY_SEARCH_H

#include "nodes/pg_list.h"
#include "utils/jsonb.h"

#include "store/message.h"

typedef struct MqBodySearch MqBodySearch;

/* Each gives NULL if a search cannot help, and copies what it needs. */
extern MqBodySearch *mq_search_for_like(const text *pattern, bool is_of_key);
extern MqBodySearch *mq_search_for_json_text(const text *value);
extern MqBodySearch *mq_search_for_json_part(Jsonb *part);

extern bool mq_body_search_is_exact(const MqBodySearch *search);
extern bool mq_searches_use_body(const List *searches);
extern bool mq_searches_may_match(const void *searches,
								  const MqMessage *message);

#endif
