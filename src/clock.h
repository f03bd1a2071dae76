/*
 * clock.h
 *	  A clock that is never set, for timeouts, back-off and time slices.
 */
#ifndef MQ_CLOCK_H
#define MQ_CLOCK_H

#include <time.h>

#include "utils/timestamp.h"

/*
 * A reading of the monotonic clock, in microseconds.  All processes agree on
 * it until the machine restarts.  0 is always far in the past.
 */
typedef int64 MqInstant;

#define MQ_NEVER PG_INT64_MAX
#define MQ_MS(milliseconds) (INT64CONST(1000) * (milliseconds))

/* Safe in a signal handler. */
static inline MqInstant
mq_instant(void)
{
	struct timespec now;

	/*
	 * Add 68 years, so that 0 is long ago even just after the machine starts.
	 */
	(void) clock_gettime(CLOCK_MONOTONIC, &now);
	return ((int64) now.tv_sec + PG_INT32_MAX) * 1000000 + now.tv_nsec / 1000;
}

/*
 * The same clock in nanoseconds, though no more precise.  Rates compute in
 * that unit, since their messages can be less than a microsecond apart.
 */
static inline int64
mq_nanoseconds(void)
{
	return mq_instant() * 1000;
}

/*
 * The instant at which the wall clock will show a time, unless it is set
 * meanwhile.  A time in the past gives the present instant.
 */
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
