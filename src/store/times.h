/*
 * times.h
 *	  What the small state keeps about time, since stamps can fall.
 */
#ifndef MQ_STORE_TIMES_H
#define MQ_STORE_TIMES_H

#include "datatype/timestamp.h"

#define MQ_MAX_CLOCK_STEPS 16
#define MQ_MAX_TIME_RUNS 8
#define MQ_RUNNING_DAYS 14

/* The furthest from the year 2000 that a stamp may be, in microseconds. */
#define MQ_MAX_TIME (INT64CONST(1) << 60)

/* The clock was set back: see store_clock.c. */
typedef struct MqClockStep
{
	uint64 position;	   /* of the first record after it */
	TimestampTz high;	   /* the time before it */
	int64 amount;		   /* by how much, in microseconds */
	int64 age;			   /* microseconds that the worker has run since */
	TimestampTz passed_at; /* when the clock was found past "high", or 0 */
} MqClockStep;

typedef struct MqClockSteps
{
	int count;
	MqClockStep items[MQ_MAX_CLOCK_STEPS]; /* oldest first */
} MqClockSteps;

/* The worker's running time, over restarts: see store_clock.c. */
typedef struct MqRunningDays
{
	int64 today; /* microseconds since the last whole day ended */
	TimestampTz ended_at[MQ_RUNNING_DAYS + 1]; /* oldest first; 0 for none */
} MqRunningDays;

/*
 * A stretch of the commitlog in which a topic's stamps rise: see time_runs.c.
 */
typedef struct MqTimeRun
{
	uint64 from; /* it ends where the next begins */
	TimestampTz low;
	TimestampTz high;
	int64 slack; /* by how much a stamp may be below an earlier one */
} MqTimeRun;

typedef struct MqTimeRuns
{
	int count;
	MqTimeRun items[MQ_MAX_TIME_RUNS];
} MqTimeRuns;

/* A delay of expiry, after a restore or an upgrade: see grace.c. */
typedef struct MqGrace
{
	uint64 position;   /* at which it was earned, or 0 for none */
	TimestampTz since; /* 0 until the worker has found that it is needed */
} MqGrace;

static inline bool
mq_time_is_sound(int64 time)
{
	return time >= -MQ_MAX_TIME && time <= MQ_MAX_TIME;
}

#endif
