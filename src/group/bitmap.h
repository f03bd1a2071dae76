/*
 * bitmap.h
 *	  Which offsets beyond a bookmark are passed, and which are parked.
 *
 * Every function needs the subscriber's lock, exclusive unless its MqBitmap is
 * const.  "bookmark" is the first offset that is still unread.
 */
#ifndef MQ_BITMAP_H
#define MQ_BITMAP_H

#include "shmem/tree.h"
#include "store/image.h"

typedef struct MqBitmap
{
	MqTree windows;
} MqBitmap;

static inline bool
mq_bitmap_is_empty(const MqBitmap *bitmap)
{
	return !DsaPointerIsValid(bitmap->windows);
}

extern int64 mq_bitmap_next_unread(const MqBitmap *bitmap, int64 offset);
extern int64 mq_bitmap_step(const MqBitmap *bitmap, int64 offset,
							bool with_parked, int64 *end);
extern int64 mq_bitmap_count(const MqBitmap *bitmap, int64 from, int64 to);

extern void mq_bitmap_pass(MqBitmap *bitmap, int64 *bookmark, int64 from,
						   int64 to, MqNeed need);
extern bool mq_bitmap_has_room(void);
extern bool mq_bitmap_park(MqBitmap *bitmap, int64 offset);
extern void mq_bitmap_unpark(MqBitmap *bitmap, int64 bookmark, int64 offset);

extern void mq_bitmap_capture(const MqBitmap *bitmap, int queue,
							  StringInfo buffer);
extern void mq_bitmap_restore(MqBitmap *bitmap, const MqPassedImage *image);
extern bool mq_bitmap_free(MqBitmap *bitmap, int *budget);

#endif
