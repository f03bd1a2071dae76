/*
 * lookup.h
 *	  The messages with some ids or keys that a snapshot sees.
 */
#ifndef MQ_LOOKUP_H
#define MQ_LOOKUP_H

#include "utils/snapshot.h"

#include "backend/read/bounds.h"
#include "log/read/sought.h"

typedef struct MqLookup MqLookup;

extern MqLookup *mq_lookup_begin(Oid relation, MqTopic *topic,
								 const MqScanBounds *bounds, Snapshot snapshot,
								 const MqSought *sought, int count);
extern bool mq_lookup_next(MqLookup *lookup, Snapshot snapshot,
						   MqMessage *message);
extern double mq_lookup_estimate(MqTopic *topic, const MqSought *sought);

#endif
