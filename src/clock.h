/*
 * clock.h
 *	  A clock that is never set, for timeouts, back-off and time slices.
 */
#ifndef MQ_CLOCK_H
#define MQ_CLOCK_H

#include <time.h>

/* Microseconds, above 0.  The same in all processes, until the machine boots. */
typedef int64 MqInstant;

#define MQ_NEVER PG_INT64_MAX
#define MQ_MS(milliseconds) (INT64CONST(1000) * (milliseconds))

/* Safe in a signal handler. */
static inline MqInstant
mq_instant(void)
{
	struct timespec now;

	(void) clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * INT64CONST(1000000) + now.tv_nsec / 1000;
}

#endif
