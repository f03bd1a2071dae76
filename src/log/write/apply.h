/*
 * apply.h
 *	  Giving records their effect, in the worker and in redo alike.
 */
#ifndef MQ_APPLY_H
#define MQ_APPLY_H

#include "access/xlogdefs.h"

/* Set when something has happened that a mark should follow soon. */
extern bool mq_mark_wanted;
extern bool mq_drops_wanted;

/* Set when a queue is running short of allocated entries. */
extern bool mq_room_wanted;

/* Set when a delayed message has been added. */
extern bool mq_timers_wanted;

/* Set when a prepared message has been added. */
extern bool mq_prepared_wanted;

extern void mq_apply(char *data, size_t length, XLogRecPtr lsn);
extern void mq_apply_restart(void);
extern int64 mq_queue_step(int64 offset);

#endif
