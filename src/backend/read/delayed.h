/*
 * delayed.h
 *	  Reading the delayed messages that a snapshot sees, each once.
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
extern bool mq_delayed_has_given(MqDelayedScan *scan,
								 const MqMessage *message);

#endif
