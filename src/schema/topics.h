/*
 * topics.h
 *	  Topics and groups in the catalog, and who may do what with them.
 */
#ifndef MQ_TOPICS_H
#define MQ_TOPICS_H

#include "storage/lockdefs.h"

#include "schema/groups.h"
#include "schema/names.h"
#include "shared/topic.h"

typedef enum MqAccess
{
	MQ_ACCESS_READ,
	MQ_ACCESS_SEND,
	MQ_ACCESS_WAIT,
	MQ_ACCESS_CONSUME,
	MQ_ACCESS_REMOVE,
	MQ_ACCESS_OWN
} MqAccess;

typedef struct MqTopicRef
{
	NameData name;
	Oid relation;
	int queues;
	bool has_checks; /* CHECK constraints */
	MqTopic *store;	 /* for reading, NULL if the store has never heard of it */
} MqTopicRef;

extern uint64 mq_catalog_changes;
extern bool mq_is_our_wrapper(Oid wrapper);
extern bool mq_is_topic(Oid relation);
extern Oid mq_topic_owner(Oid topic);
extern int mq_topic_queues(Oid relation);
extern bool mq_may_read(Oid relation);
extern bool mq_may_monitor(Oid relation);
extern MqTopic *mq_topic_for_writing(Oid relation);
extern MqTopic *mq_topic_for_reading(Oid relation);
extern void mq_open_topic(NullableDatum name, MqAccess access,
						  MqTopicRef *topic);
extern bool mq_try_open_topic(NullableDatum name, MqAccess access,
							  MqTopicRef *topic);
extern void mq_unlock_topic(const MqTopicRef *topic, MqAccess access);
extern const MqGroupRow *mq_cached_group(Oid relation, const char *name);
extern const MqGroup *mq_open_group(const MqTopicRef *topic,
									NullableDatum name, MqAccess access,
									LOCKMODE mode);
extern MqMember *mq_open_member(NullableDatum topic_name,
								NullableDatum group_name, MqAccess access,
								const MqGroup **group);
extern MqGroupRow *mq_open_group_row(const MqTopicRef *topic,
									 NullableDatum name);

#endif
