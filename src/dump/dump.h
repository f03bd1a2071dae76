/*
 * dump.h
 *	  Telling what a dump needs besides the messages that it has read.
 */
#ifndef MQ_DUMP_H
#define MQ_DUMP_H

#include "utils/snapshot.h"

#include "dump/item.h"
#include "dump/shown.h"

typedef struct MqDumpTopic
{
	const MqShown *shown;
	List *groups; /* an MqGroup for each that the snapshot sees */
	int64 items;  /* emitted so far */
} MqDumpTopic;

typedef struct MqDumpRequest
{
	List *topics; /* of MqDumpTopic */
	Snapshot snapshot;
	void (*emit)(const MqDumpTopic *topic, const MqItem *item, void *argument);
	void *argument;
} MqDumpRequest;

extern void mq_dump_topics(const MqDumpRequest *request);

#endif
