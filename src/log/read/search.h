/*
 * search.h
 *	  Finding a topic's messages by id or key, newest first.
 */
#ifndef MQ_SEARCH_H
#define MQ_SEARCH_H

#include "shared/topic.h"

typedef enum MqSearchKind
{
	MQ_BY_ID,
	MQ_BY_KEY,
	MQ_BY_ANY_KEY /* or extra key, or the id as text */
} MqSearchKind;

typedef struct MqSearch MqSearch;

extern MqSearch *mq_search_begin(MqTopic *topic, MqSearchKind kind,
								 const char *key, size_t length,
								 TimestampTz since, TimestampTz until);
extern MqSearch *mq_search_waiting(MqTopic *topic, MqSearchKind kind,
								   const char *key, size_t length);
extern bool mq_search_next(MqSearch *search, MqMessage *message);
extern bool mq_search_matches(const MqSearch *search,
							  const MqMessage *message);

#endif
