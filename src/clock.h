/*
 * clock.h
 *	  A clock that is never set, for timeouts, back-off and time slices.
 */
#ifndef MQ_CLOCK_H
#define MQ_CLOCK_H

#include <time.h>

#include "utils/timestamp.h"

/* Microseconds; 0 is long ago.  The same in all processes, until a reboot. */
typedef int64 MqInstant;

#define MQ_NEVER PG_INT64_MAX
#define MQ_MS(milliseconds) (INT64CONST(1000) * (milliseconds))

/* Safe in a signal handler. */
static inline MqInstant
mq_instant(void)
{
	struct timespec now;

	/* It counts from the machine's start, which is too close to 0. */
	(void) clock_gettime(CLOCK_MONOTONIC, &now);
	return ((int64) now.tv_sec + PG_INT32_MAX) * 1000000 + now.tv_nsec / 1000;
}

/* The same clock, for rates, whose intervals can be under a microsecond. */
static inline int64
mq_nanoseconds(void)
{
	return mq_instant() * 1000;
}

/* When the system's clock will show that time, if nobody sets it. */
static inline MqInstant
mq_instant_at(TimestampTz time)
{
	TimestampTz now = GetCurrentTimestamp();

	return time == DT_NOEND ? MQ_NEVER : mq_instant() + (Max(time, now) - now);
}

static inline int64
mq_ms_since(MqInstant then)
{
	return (mq_instant() - then) / 1000;
}

#endif
