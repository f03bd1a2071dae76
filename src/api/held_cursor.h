/*
 * held_cursor.h
 *	  Refusing to carry a pull without a lease past the end of its transaction.
 */
#ifndef MQ_HELD_CURSOR_H
#define MQ_HELD_CURSOR_H

#include "utils/portal.h"

typedef struct MqCursorGuard MqCursorGuard;

extern MqCursorGuard *mq_guard_cursor(const EState *estate,
									  int64 max_messages);
extern void mq_guard_note_row(MqCursorGuard *guard, uint64 message);
extern void mq_guard_note_wrapped(Portal portal, uint64 first, uint64 last);

#endif
