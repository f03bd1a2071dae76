/*
 * search.h
 *	  Finding a topic's messages by id or key, newest first.
 */
#ifndef MQ_SEARCH_H
#define MQ_SEARCH_H

#include "log/read/sought.h"
#include "log/xact_status.h"
#include "shared/topic.h"
#include "store/index.h"

typedef struct MqSearch MqSearch;

extern void mq_present_index_chain(MqIndexChain *present);

extern MqSearch *mq_search_begin(MqTopic *topic, const MqSought *sought,
								 MqVisibility *visibility);
extern MqSearch *mq_search_waiting(MqTopic *topic, const MqSought *sought);
extern bool mq_search_next(MqSearch *search, MqMessage *message);
extern int mq_search_probe(MqTopic *topic, const MqSought *sought,
						   uint64 *stopped_at);

#endif
