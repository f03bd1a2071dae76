/*
 * registry.h
 *	  Keeping the store's topics in step with the catalog, which is the truth.
 */
#ifndef MQ_REGISTRY_H
#define MQ_REGISTRY_H

#include "nodes/pg_list.h"

#include "shared/topic.h"

extern MqTopic *mq_register_topic(const MqTopicHead *head, Oid owner,
								  List *settings, List *groups);
extern List *mq_store_topics(Oid database);
extern void mq_apply_now(const StringInfoData *ops);
extern void mq_forget_now(List *topics);

#endif
