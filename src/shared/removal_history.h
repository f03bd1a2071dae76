/*
 * removal_history.h
 *	  Who removed the messages that have lately become tombstones.
 */
#ifndef MQ_REMOVAL_HISTORY_H
#define MQ_REMOVAL_HISTORY_H

#include "utils/snapshot.h"

#include "shared/topic.h"

/* What a transaction has removed of one word of a queue: see offset_bits.h. */
typedef struct MqPastRemoval
{
	uint64 xid;
	int64 first;
	uint64 bits;
	uint32 topic;
	int32 queue;
} MqPastRemoval;

/* A walk over a topic's removals, from the newest. */
typedef struct MqRemovalWalk
{
	uint32 topic;
	uint64 xmax;   /* it ends where a snapshot with this one sees all */
	uint64 before; /* the number of the last removal that it has passed */
} MqRemovalWalk;

/* See mq_shedding_begins(). */
typedef struct MqShedding
{
	uint64 count;  /* odd during one */
	uint64 before; /* removals from this number on have come since */
} MqShedding;

extern Size mq_removal_history_size(void);
extern void mq_removal_history_start(int tranche);

extern void mq_removal_history_bounds(MqTopic *topic, MqEnded *all,
									  MqEnded *forgotten);
extern uint64 mq_removal_history_of_word(uint32 topic, int queue, int64 first,
										 Snapshot snapshot, uint64 xmin,
										 uint64 removers[]);
extern bool mq_removal_history_next(MqRemovalWalk *walk,
									MqPastRemoval *removal);
extern MqShedding mq_last_shedding(void);

/* For the writer. */
extern void mq_removal_history_add(MqTopic *topic, int queue, int64 from,
								   int64 to);
extern void mq_shedding_begins(void);
extern void mq_shedding_ends(void);

#endif
