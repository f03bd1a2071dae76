/*
 * cursor.h
 *	  Reading one queue in order, as a snapshot sees it.
 */
#ifndef MQ_CURSOR_H
#define MQ_CURSOR_H

#include "backend/read/filter.h"
#include "log/read/lookahead.h"
#include "log/read/reader.h"
#include "log/xact_status.h"

typedef struct MqCursor
{
	MqTopic *topic;
	int queue;
	int64 offset;
	int64 end; /* the first offset, in its direction, that it does not read */
	bool is_backward;
	const MqFilter *filter; /* or NULL */
	MqVisibility *visibility;
	bool is_for_pull;	/* a message that is being removed blocks it */
	MqLookahead *ahead; /* or NULL; only for going forward */

	MqEntry entry;	/* after mq_cursor_peek(), the one at offset */
	bool blocked;	/* by a running transaction, at offset */
	uint64 remover; /* who is removing the message last read, or 0 */
} MqCursor;

extern void mq_meet_loss(MqTopic *topic, bool is_pull);

extern void mq_cursor_open(MqCursor *cursor, MqTopic *topic, int queue,
						   int64 offset, const MqFilter *filter,
						   MqVisibility *visibility);
extern bool mq_cursor_seek_entry(MqCursor *cursor);
extern bool mq_cursor_read(MqCursor *cursor, MqMessage *message);
extern int64 mq_cursor_count(MqCursor *cursor, int64 end, uint64 before);
extern bool mq_cursor_find(MqCursor *cursor, MqMessage *message);

extern uint64 mq_readable_position(MqTopic *topic);
extern int64 mq_readable_end(MqTopic *topic, int queue,
							 MqVisibility *visibility);
extern int64 mq_offset_of_latest(MqTopic *topic, int queue);

/* Go on from the message at the cursor, even one that has blocked it. */
static inline void
mq_cursor_step(MqCursor *cursor)
{
	cursor->offset += cursor->is_backward ? -1 : 1;
	cursor->blocked = false;
}

/* The quick half of mq_cursor_peek(), which uses no file. */
static inline bool
mq_cursor_peek_at_hand(MqCursor *cursor)
{
	const MqEntry *entry = NULL;

	if (cursor->ahead && !cursor->blocked && cursor->offset < cursor->end &&
		!cursor->filter->tags)
		entry = mq_lookahead_hint(cursor->ahead, cursor->offset);
	if (!entry || entry->size == 0)
		return false;
	cursor->entry = *entry;
	return true;
}

/* Move to the next entry whose message has to be read, if there is one. */
static inline bool
mq_cursor_peek(MqCursor *cursor)
{
	return mq_cursor_peek_at_hand(cursor) || mq_cursor_seek_entry(cursor);
}

#endif
