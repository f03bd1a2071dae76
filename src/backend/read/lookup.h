/*
 * lookup.h
 *	  The messages with an id or key that a snapshot sees, newest first.
 */
#ifndef MQ_LOOKUP_H
#define MQ_LOOKUP_H

#include "utils/snapshot.h"

#include "backend/read/locator.h"

typedef struct MqLookup MqLookup;

extern MqLookup *mq_lookup_begin(MqTopic *topic, const MqSought *sought);
extern bool mq_lookup_next(MqLookup *lookup, Snapshot snapshot,
						   MqMessage *message);

#endif
