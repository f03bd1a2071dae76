/*
 * held_cursor.h
 *	  Refusing to carry a pull without a lease past the end of its transaction.
 */
#ifndef MQ_HELD_CURSOR_H
#define MQ_HELD_CURSOR_H

#include "fmgr.h"

typedef struct MqCursorGuard MqCursorGuard;

extern MqCursorGuard *mq_guard_cursor(FunctionCallInfo fcinfo,
									  int64 max_messages);
extern void mq_guard_note_row(MqCursorGuard *guard);

#endif
