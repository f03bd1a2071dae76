/*
 * dump.h
 *	  Dumping topics as one stream of items.
 */
#ifndef MQ_DUMP_H
#define MQ_DUMP_H

#include "utils/snapshot.h"

#include "dump/item.h"
#include "dump/scanned.h"

typedef struct MqDumpTopic
{
	NameData name;
	int queues;
	int64 checks;			  /* see mq_checks_digest() */
	MqTopic *store;			  /* NULL if it was dropped after the snapshot */
	const MqScanned *scanned; /* if the dump has the rows of its table */
	List *groups;			  /* an MqGroup for each that the snapshot sees */
} MqDumpTopic;

typedef struct MqDump MqDump;

extern MqDump *mq_dump_begin(List *topics, Snapshot snapshot, MqItemSink sink);
extern bool mq_dump_step(MqDump *dump);

#endif
