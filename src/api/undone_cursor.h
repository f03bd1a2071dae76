/*
 * undone_cursor.h
 *	  Keeping a cursor from giving rows whose pull has been rolled back.
 */
#ifndef MQ_UNDONE_CURSOR_H
#define MQ_UNDONE_CURSOR_H

#include "utils/portal.h"

typedef struct MqPullingCursor MqPullingCursor;

extern MqPullingCursor *mq_cursor_begins_pull(const ExprContext *context,
											  bool is_leased);
extern void mq_cursor_has_pulled(MqPullingCursor *cursor);
extern void mq_cursor_note_wrapped(Portal portal, bool is_leased);
extern void mq_undone_cursor_install(void);

#endif
