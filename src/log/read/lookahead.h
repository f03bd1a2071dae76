/*
 * lookahead.h
 *	  Reading a queue's entries several at a time, for a forward scan.
 */
#ifndef MQ_LOOKAHEAD_H
#define MQ_LOOKAHEAD_H

#include "shared/topic.h"

#define MQ_LOOKAHEAD_ENTRIES 48

typedef struct MqLookahead
{
	int readers;	   /* queues that are read side by side, with this one */
	int distance;	   /* to the entry whose record to prefetch; 0 for none */
	MqDecided decided; /* just before the entries were read */
	uint64 punches;	   /* the topic's, likewise */
	int64 from;
	int count;
	int usable; /* the rest are only there to be prefetched */
	MqEntry entries[MQ_LOOKAHEAD_ENTRIES];
} MqLookahead;

extern MqLookahead *mq_lookahead_create(MemoryContext context, int readers);
extern const MqEntry *mq_lookahead_entry(MqLookahead *ahead, MqTopic *topic,
										 int queue, int64 offset, int64 end);
extern void mq_lookahead_prefetch(const MqLookahead *ahead, int64 offset);

#endif
