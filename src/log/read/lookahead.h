/*
 * lookahead.h
 *	  Reading a queue's entries several at a time, for a forward scan.
 */
#ifndef MQ_LOOKAHEAD_H
#define MQ_LOOKAHEAD_H

#include "shared/topic.h"
#include "store/commitlog.h"

#define MQ_LOOKAHEAD_ENTRIES 48

typedef struct MqLookahead
{
	int readers;	   /* queues that are read side by side, with this one */
	bool skips_bodies; /* nobody uses them, so they may go unchecked */
	int distance;	   /* to the entry whose record to prefetch; 0 for none */
	MqDecided decided; /* just before the entries were read */
	uint64 tombstone_version; /* the topic's, likewise */
	uint64 announced;		  /* the position last given to the read-ahead */
	int64 from;
	int count;
	int usable;		  /* the rest are only there to be prefetched */
	bool is_archived; /* then none is usable: they serve only as hints */
	MqEntry entries[MQ_LOOKAHEAD_ENTRIES];
} MqLookahead;

/* A test of a message's parts.  Whoever reads in any other way zeroes the view. */
typedef struct MqSieve
{
	bool (*passes)(const void *argument, const MqMessage *message);
	const void *argument;
	MqLogView view;
} MqSieve;

extern MqLookahead *mq_lookahead_create(MemoryContext context, int readers,
										bool skips_bodies);
extern const MqEntry *mq_lookahead_entry(MqLookahead *ahead, MqTopic *topic,
										 int queue, int64 offset, int64 end);
extern bool mq_lookahead_read(MqLookahead *ahead, MqTopic *topic, int queue,
							  int64 offset, int64 end, MqMessage *message);
extern bool mq_lookahead_fails(MqLookahead *ahead, MqTopic *topic, int queue,
							   int64 offset, MqSieve *sieve);

/* An entry that is at hand, or NULL.  It may have become a tombstone since. */
static inline const MqEntry *
mq_lookahead_hint(const MqLookahead *ahead, int64 offset)
{
	return (uint64) (offset - ahead->from) < (uint64) ahead->count ?
			   &ahead->entries[offset - ahead->from] :
			   NULL;
}

#endif
