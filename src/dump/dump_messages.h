/*
 * dump_messages.h
 *	  Dumping a topic's messages, wherever each is by now.
 */
#ifndef MQ_DUMP_MESSAGES_H
#define MQ_DUMP_MESSAGES_H

#include "dump/history.h"
#include "dump/item.h"
#include "dump/ranks.h"

typedef struct MqMessageDump MqMessageDump;

extern MqMessageDump *mq_message_dump_begin(MqHistory *history, MqPast *past,
											MqQueueRanks *ranks,
											const MqItemSink *sink);
extern bool mq_message_dump_step(MqMessageDump *dump);

#endif
