/*
 * delayed.h
 *	  Reading a topic's delayed messages, each once, while they move.
 */
#ifndef MQ_DELAYED_H
#define MQ_DELAYED_H

#include "log/xact_status.h"
#include "shared/topic.h"

typedef struct MqDelayedScan MqDelayedScan;

extern MqDelayedScan *mq_delayed_begin(MqTopic *topic,
									   MqVisibility *visibility,
									   bool from_end);
extern bool mq_delayed_read(MqDelayedScan *scan, int64 offset,
							MqMessage *message);
extern bool mq_delayed_next(MqDelayedScan *scan, MqMessage *message);

#endif
