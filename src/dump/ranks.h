/*
 * ranks.h
 *	  Turning the offsets that groups refer to into ranks in a dump.
 */
#ifndef MQ_RANKS_H
#define MQ_RANKS_H

#include "dump/past.h"

/* An offset whose rank is wanted. */
typedef struct MqLandmark
{
	int64 offset;
	int64 rank;						/* MQ_NONE until the dump has got there */
	const MqStoredPending *pending; /* if some group has the message so */
	bool is_retried;				/* and not only as a dead letter */
	bool is_dumped;					/* the message has that rank */
	bool is_left_over;				/* although it had left its queue */
	int64 number; /* among the left-over, if it has no rank; else MQ_NONE */
} MqLandmark;

typedef struct MqQueueRanks
{
	MqLandmark *landmarks; /* by offset */
	size_t count;
	size_t next;		 /* the first without a rank */
	int64 dumped;		 /* messages so far */
	MqOffsetSet expired; /* gone before the dump got there */
} MqQueueRanks;

/* Returns one for each queue. */
extern MqQueueRanks *mq_ranks_begin(MqPast *past);

/* As the dump goes through a queue, by rising offset. */
extern MqLandmark *mq_ranks_pending_before(MqQueueRanks *ranks, int64 offset);
extern void mq_ranks_count(MqQueueRanks *ranks, int64 offset);

extern MqLandmark *mq_landmark_at(const MqQueueRanks *ranks, int64 offset);
extern int64 mq_rank_at(const MqQueueRanks *ranks, int64 offset);

#endif
