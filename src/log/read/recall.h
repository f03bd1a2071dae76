/*
 * recall.h
 *	  Reading the removed messages whose removers a snapshot does not see.
 */
#ifndef MQ_RECALL_H
#define MQ_RECALL_H

#include "group/offset_bits.h"
#include "log/xact_status.h"
#include "offset_set.h"
#include "shared/removal_history.h"

/* What one read has learnt of its topic's history.  Only recall.c looks inside. */
typedef struct MqRecall
{
	MqTopic *topic;
	uint64 version; /* of the topic's removers, for all that follows */
	uint64 xmin;	/* the snapshot's */
	uint64 xmax;
	bool may_miss; /* the snapshot, any of them */
	bool may_miss_forgotten;

	/* The word that was last asked for, if first is not negative. */
	int queue;
	int64 first;
	uint64 bits;
	uint64 *removers; /* for each of the bits */
	MemoryContext context;
} MqRecall;

/* A walk over the delayed messages that have been taken back. */
typedef struct MqCancelled
{
	MqRemovalWalk walk; /* without a topic at its end */
	int64 first;		/* a truncation has taken the offsets before it */
} MqCancelled;

extern void mq_recall_begin(MqVisibility *visibility, MqRecall *recall,
							MqTopic *topic);
extern bool mq_recall_is_needed(MqVisibility *visibility);
extern uint64 mq_unseen_remover(MqVisibility *visibility, int queue,
								int64 offset);
extern int64 mq_next_recalled(MqVisibility *visibility, int queue, int64 from,
							  int64 to);
extern MqFound mq_recall_record(MqVisibility *visibility, int queue,
								int64 offset, const MqRecord **record);
extern bool mq_require_recallable(MqVisibility *visibility);

extern MqCancelled mq_recall_cancelled(MqVisibility *visibility,
									   int64 truncated_to);
extern bool mq_next_cancelled(MqVisibility *visibility, MqCancelled *cancelled,
							  MqOffsetSet *known, MqMessage *message);

#endif
