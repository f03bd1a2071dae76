/*
 * store_clock.h
 *	  The time that records are stamped with, and the steps back that it took.
 */
#ifndef MQ_STORE_CLOCK_H
#define MQ_STORE_CLOCK_H

#include "shared/shared.h"

/* One look at the clock, with what is needed to tell ages by it. */
typedef struct MqClock
{
	TimestampTz now;
	MqClockSteps steps;
} MqClock;

extern TimestampTz mq_clock_stamp(TimestampTz now, uint64 position);
extern void mq_clock_redo(const MqRecord *record);
extern void mq_clock_note_future(uint64 position);
extern bool mq_watch_clock(bool asked);

extern MqClock mq_clock_read(void);
extern uint64 mq_clock_old_position(const MqClock *clock, TimestampTz cutoff);
extern TimestampTz mq_step_cutoff(const MqClock *clock, int number,
								  TimestampTz cutoff);
extern TimestampTz mq_clock_long_ago(void);

extern void mq_clock_capture(StringInfo buffer);
extern void mq_clock_restore(const MqImage *image);

#endif
