/*
 * session.h
 *	  Being the topic's owner, and keeping one call's traces from the next.
 */
#ifndef MQ_SESSION_H
#define MQ_SESSION_H

#include "handler/tasks.h"

extern void mq_session_connect(MqHandlerSlot *slot);
extern void mq_session_become(Oid owner);

extern void mq_session_begin(void);
extern void mq_session_commit(void);
extern void mq_session_abort(void);

/* Around whatever runs user code.  After an ERROR, the abort does the rest. */
extern int mq_call_begin(int64 timeout_us);
extern void mq_call_end(int settings_level);
extern void mq_call_failed(void);
extern bool mq_call_timed_out(void);

#define MQ_TIMED_OUT "the call took longer than handler_timeout"

#endif
