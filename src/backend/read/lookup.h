/*
 * lookup.h
 *	  The messages with an id or key that a snapshot sees, newest first.
 */
#ifndef MQ_LOOKUP_H
#define MQ_LOOKUP_H

#include "utils/snapshot.h"

#include "log/read/search.h"

typedef struct MqLookup MqLookup;

extern MqLookup *mq_lookup_begin(MqTopic *topic, MqSearchKind kind,
								 const char *key, size_t length,
								 TimestampTz since, TimestampTz until);
extern bool mq_lookup_next(MqLookup *lookup, Snapshot snapshot,
						   MqMessage *message);

#endif
