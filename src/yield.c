/*
 * yield.c
 *	  Keeping the worker's long jobs from holding up its urgent ones.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "clock.h"
#include "yield.h"

#define SLICE_MS 10

static void (*run_urgent)(void);
static MqInstant slice_began;

/* Set the function that mq_yield() calls in this process; NULL for none. */
void
mq_yield_to(void (*urgent)(void))
{
	run_urgent = urgent;
}

void
mq_begin_slice(void)
{
	slice_began = mq_instant();
}

/* Whether the current job has used up its time slice, and may yield now. */
bool
mq_yield_is_due(void)
{
	/* InterruptHoldoffCount also tells whether any LWLock is held. */
	if (!run_urgent || InterruptHoldoffCount > 0 || CritSectionCount > 0)
		return false;
	return mq_ms_since(slice_began) >= SLICE_MS;
}

void
mq_yield(void)
{
	if (!mq_yield_is_due())
		return;
	run_urgent();
	mq_begin_slice();
}
