/*
 * yield.c
 *	  Keeping the worker's long jobs from holding up its urgent ones.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "portability/instr_time.h"

#include "yield.h"

#define SLICE_MS 10

static void (*run_urgent)(void);
static instr_time slice_began;

/* Have this process yield to a function from now on, or to none. */
void
mq_yield_to(void (*urgent)(void))
{
	run_urgent = urgent;
}

void
mq_begin_slice(void)
{
	INSTR_TIME_SET_CURRENT(slice_began);
}

bool
mq_yield_is_due(void)
{
	instr_time elapsed;

	/* Each LWLock holds off interrupts. */
	if (!run_urgent || InterruptHoldoffCount > 0 || CritSectionCount > 0)
		return false;
	INSTR_TIME_SET_CURRENT(elapsed);
	INSTR_TIME_SUBTRACT(elapsed, slice_began);
	return INSTR_TIME_GET_MILLISEC(elapsed) >= SLICE_MS;
}

void
mq_yield(void)
{
	if (!mq_yield_is_due())
		return;
	run_urgent();
	mq_begin_slice();
}
