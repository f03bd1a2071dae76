/*
 * yield.h
 *	  Keeping the worker's long jobs from holding up its urgent ones.
 *
 * A loop over topics, queues, entries or files does one of two things.  It
 * asks mq_yield_is_due() and returns, to be resumed in the next round.  Or it
 * calls mq_yield(), which runs the urgent jobs (see worker.c) then and there.
 *
 * Across mq_yield(), records are applied and appended: queues grow, delayed
 * and prepared entries become tombstones, and topics come and go, though none
 * is freed.  No pointer to or into a file survives it.  No mark is made, and
 * no first offset raised.  It raises no ERROR.
 *
 * In any other process, and under an LWLock, a yield is never due.
 */
#ifndef MQ_YIELD_H
#define MQ_YIELD_H

#include "miscadmin.h"

/* For a stretch that the urgent jobs must not enter.  An ERROR ends it too. */
#define MQ_FORBID_YIELDS() HOLD_INTERRUPTS()
#define MQ_ALLOW_YIELDS() RESUME_INTERRUPTS()

extern void mq_yield_to(void (*urgent)(void));
extern void mq_begin_slice(void);
extern bool mq_yield_is_due(void);
extern void mq_yield(void);

/* For a loop whose steps cost little more than reading the clock. */
static inline void
mq_yield_at_step(uint64 step)
{
	if (unlikely(step % 256 == 255))
		mq_yield();
}

#endif
