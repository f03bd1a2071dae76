/*
 * timers.h
 *	  Putting delayed messages into their queues when they are due.
 */
#ifndef MQ_TIMERS_H
#define MQ_TIMERS_H

#include "datatype/timestamp.h"

extern bool mq_fire_timers(bool asked);
extern TimestampTz mq_next_timer(void);
extern void mq_timers_reset(void);

#endif
