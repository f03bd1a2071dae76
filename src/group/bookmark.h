/*
 * bookmark.h
 *	  Where a subscriber stands in one queue, and what open pulls have of it.
 *
 * Every function needs the subscriber's lock, exclusive unless its MqBookmark
 * is const, but for those on a range alone.
 */
#ifndef MQ_BOOKMARK_H
#define MQ_BOOKMARK_H

#include "port/atomics.h"

#include "group/bitmap.h"

/* In place of an owner: it has committed, and the verdict will pass the range. */
#define MQ_COMMITTED_OWNER (-1)

/* Offsets that an open transaction has taken, and that its commit will pass. */
typedef struct MqRange
{
	MqBlock block;
	MqTreeLinks links;
	int32 owner; /* process number + 1 */
	int32 seek;	 /* of the view in which it was taken */
	int64 from;
	pg_atomic_uint64 to;
	pg_atomic_uint32 is_growing; /* the owner is reading at its end */
} MqRange;

typedef struct MqBookmark
{
	MqBookmarkImage durable;
	int32 claimed_by;		/* process number + 1, or 0 */
	uint32 busy_length;		/* see below */
	TimestampTz claimed_at; /* 0 while the claimant is only looking */
	int64 expired_to;		/* where expiry has last left it */
	MqBitmap bitmap;
	MqTree ranges;

	/*
	 * No offset is free before scan_from, nor in the busy_length before busy_to.  The
	 * latter spares a backlog of parked messages another walk as it drains.
	 */
	int64 scan_from;
	int64 busy_to;
} MqBookmark;

/*
 * A queue as one transaction sees it.  After a seek of its own that has yet to
 * commit, nothing counts but that offset and the ranges that it took since.
 */
typedef struct MqView
{
	int32 owner; /* 0 to take every range for its own */
	int32 seek;	 /* its own number for that seek, or 0 */
	int64 offset;
} MqView;

static inline int64
mq_range_end(const MqRange *range)
{
	return pg_atomic_read_u64(unconstify(pg_atomic_uint64 *, &range->to));
}

/* Over free offsets, by its owner, who has the lock. */
static inline void
mq_range_extend(MqRange *range, int64 to)
{
	pg_atomic_write_u64(&range->to, to);
}

/*
 * The claimant of a queue may grow its range without the lock, up to the end of
 * the free offsets.  It says so before it looks for removals, and a remover
 * enters its removal before it looks at the range, so one sees the other.
 */
static inline void
mq_range_begin_growth(MqRange *range)
{
	(void) pg_atomic_exchange_u32(&range->is_growing, 1); /* a full barrier */
}

static inline void
mq_range_end_growth(MqRange *range, int64 to)
{
	pg_atomic_write_u64(&range->to, to);
	pg_write_barrier();
	pg_atomic_write_u32(&range->is_growing, 0);
}

/* What has committed. */
extern void mq_bookmark_set(MqBookmark *bookmark, MqBookmarkImage durable);
extern void mq_bookmark_pass(MqBookmark *bookmark, int64 from, int64 to,
							 MqNeed need);
extern int64 mq_bookmark_expire(MqBookmark *bookmark, int64 from, int64 to,
								int64 at_most);

/* What a transaction has not read: what is passed or in its own ranges is. */
extern int64 mq_bookmark_next_unread(const MqBookmark *bookmark,
									 const MqView *view, int64 from,
									 int64 *end);
extern int64 mq_bookmark_count_unread(const MqBookmark *bookmark,
									  const MqView *view, int64 from,
									  int64 to);

/* What a pull may take. */
extern int64 mq_bookmark_next_free(const MqBookmark *bookmark,
								   const MqView *view, int64 from, int64 *end);
extern int64 mq_bookmark_first_free(MqBookmark *bookmark, const MqView *view,
									int64 *end);
extern MqRange *mq_bookmark_take(MqBookmark *bookmark, const MqView *view,
								 int64 from, int64 to);
extern void mq_bookmark_give_back(MqBookmark *bookmark, MqRange *range,
								  int64 from);
extern void mq_bookmark_release(MqBookmark *bookmark, MqRange *range);
extern void mq_bookmark_unpark(MqBookmark *bookmark, int64 offset);

extern MqRange *mq_bookmark_range_after(const MqBookmark *bookmark,
										const MqRange *range);
extern bool mq_bookmark_free(MqBookmark *bookmark, int *budget);

#endif
