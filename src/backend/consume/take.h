/*
 * take.h
 *	  Taking one queue's unread messages.
 */
#ifndef MQ_TAKE_H
#define MQ_TAKE_H

#include "backend/consume/group.h"
#include "backend/consume/pulled.h"
#include "backend/read/cursor.h"

/* The most messages that are taken under one hold of the group's lock. */
#define MQ_MAX_TAKEN_BATCH 64

/* Copies of messages that have been taken, and that the pull has yet to return. */
typedef struct MqTakenBatch
{
	MemoryContext context; /* NULL until the first */
	MqMessage *messages[MQ_MAX_TAKEN_BATCH];
	int count;
	int next;
} MqTakenBatch;

/* One pull, at one queue. */
typedef struct MqTaker
{
	/* Set by the pull. */
	MqMember *member;
	MqFlow flow;
	const MqGroup *group;
	MqVisibility *visibility;
	MqOutcome outcome;
	bool is_leased;
	bool is_first;	   /* it has delivered nothing yet, and so has room */
	uint64 bytes_left; /* of the pull's room, once it has delivered */
	int64 promised;	   /* so many more rows will surely be read, or 0 */

	int queue;
	int64 end; /* of the queue, when the pull came to it */
	MqView view;
	MqCursor cursor; /* in a stretch of free offsets, and ending with it */
	bool needs_lock; /* for each message of the stretch */
	MqRange *range;	 /* that grows without the lock, once there is one */
	bool takes_batches;
	MqTakenBatch batch;
} MqTaker;

typedef enum MqTaken
{
	MQ_TAKEN,
	MQ_QUEUE_STOPS,
	MQ_PULL_IS_FULL,
	MQ_LOOK_AGAIN, /* something has changed; the pull tries again */
	MQ_PARKED	   /* never leaves take.c */
} MqTaken;

extern void mq_taker_open(MqTaker *taker, int queue);
extern void mq_taker_look_again(MqTaker *taker);
extern MqTaken mq_take_next(MqTaker *taker, MqMessage *message,
							MqChange **change);
extern bool mq_take_offsets(MqMember *member, int queue, int64 from, int64 to);

/* These come before anything else: they are consumed already. */
static inline bool
mq_taker_owes_rows(const MqTaker *taker)
{
	return taker->batch.next < taker->batch.count;
}

static inline void
mq_taker_next_owed(MqTaker *taker, MqMessage *message)
{
	*message = *taker->batch.messages[taker->batch.next++];
}

static inline bool
mq_taker_has_room(const MqTaker *taker, const MqMessage *message)
{
	return taker->is_first ||
		   mq_content_bytes(&message->head) <= taker->bytes_left;
}

#endif
