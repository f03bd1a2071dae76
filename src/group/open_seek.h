/*
 * open_seek.h
 *	  Seeks that have yet to commit, as expiry sees them.
 *
 * Every function needs the subscriber's lock, exclusive unless the subscriber
 * is const.
 */
#ifndef MQ_OPEN_SEEK_H
#define MQ_OPEN_SEEK_H

#include "group/subscriber.h"

/* Above the number of any seek. */
#define MQ_ANY_SEEK (PG_INT32_MAX - 1)

typedef struct MqOpenSeek
{
	MqBlock block;
	MqTreeLinks links;
	int16 queue;
	bool keeps_unread;
	bool starts;	  /* its commit will make the subscriber exist */
	int32 number;	  /* as in its owner's MqView */
	int64 offset;	  /* expiry moves it up */
	int64 missed;	  /* the bookmark's count, once it commits */
	int64 unreported; /* of those, what the bookmark has not missed too */
} MqOpenSeek;

/* With all that its owner has pulled since. */
static inline MqView
mq_open_seek_view(const MqOpenSeek *seek)
{
	return (MqView){.seek = seek->number, .offset = seek->offset};
}

static inline void
mq_open_seek_miss(MqOpenSeek *seek, int64 messages)
{
	seek->missed += messages;
	seek->unreported += messages;
}

extern MqOpenSeek *mq_open_seek_up_to(const MqSubscriber *subscriber,
									  int queue, int32 number);
extern MqOpenSeek *mq_open_seek_find(const MqSubscriber *subscriber, int queue,
									 int32 number);

/* From the last in a queue to the first. */
#define mq_foreach_open_seek(seek, subscriber, queue) \
	for (MqOpenSeek * (seek) = \
			 mq_open_seek_up_to(subscriber, queue, MQ_ANY_SEEK); \
		 (seek) != NULL; \
		 (seek) = mq_open_seek_up_to(subscriber, queue, (seek)->number - 1))

extern MqOpenSeek *mq_open_seek_add(MqSubscriber *subscriber,
									MqOpenSeek contents);
extern void mq_open_seek_remove(MqSubscriber *subscriber, MqOpenSeek *seek);
extern void mq_open_seek_commit(MqSubscribers *all, MqSubscriber *subscriber,
								const MqOpenSeek *seek);
extern void mq_open_seek_amend(MqSubscribers *all, MqOp *op, const char *name,
							   int64 first_offset);

#endif
