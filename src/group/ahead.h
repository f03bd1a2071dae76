/*
 * ahead.h
 *	  What a subscriber has done in one queue, ahead of its bookmark.
 *
 * Every function needs the subscriber's lock, exclusive unless its MqAhead is
 * const.  "bookmark" is the first offset that is still unread.
 */
#ifndef MQ_AHEAD_H
#define MQ_AHEAD_H

#include "shmem/tree.h"
#include "store/image.h"

typedef struct MqAhead
{
	MqTree windows;
	int64 scan_from; /* no offset before it is free */

	/* Nor is any in this range, so a backlog that drains is not walked again. */
	int64 busy_from;
	int64 busy_to;
} MqAhead;

static inline bool
mq_ahead_is_empty(const MqAhead *ahead)
{
	return !DsaPointerIsValid(ahead->windows);
}

/* What has committed. */
extern void mq_ahead_pass(MqAhead *ahead, int64 *bookmark, int64 from,
						  int64 to);
extern void mq_ahead_reset(MqAhead *ahead);
extern int64 mq_ahead_count(const MqAhead *ahead, int64 from, int64 to);
extern int64 mq_ahead_next_unread(const MqAhead *ahead, int64 from);

/* What open pulls have taken, and what waits behind its key. */
extern int64 mq_ahead_next_free(const MqAhead *ahead, int64 from, int64 *end);
extern bool mq_ahead_is_free(const MqAhead *ahead, int64 offset);
extern int64 mq_ahead_take(MqAhead *ahead, int64 from, int64 to);
extern void mq_ahead_give_back(MqAhead *ahead, int64 bookmark, int64 from,
							   int64 to);
extern void mq_ahead_park(MqAhead *ahead, int64 offset);
extern void mq_ahead_unpark(MqAhead *ahead, int64 bookmark, int64 offset);
extern void mq_ahead_unpark_all(MqAhead *ahead);

extern void mq_ahead_capture(const MqAhead *ahead, int queue,
							 StringInfo buffer);
extern void mq_ahead_restore(MqAhead *ahead, const MqPassedImage *image);
extern bool mq_ahead_free(MqAhead *ahead, int *budget);

#endif
