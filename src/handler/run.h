/*
 * run.h
 *	  The transactions that one process runs in a row for one task.
 */
#ifndef MQ_RUN_H
#define MQ_RUN_H

#include "handler/batch.h"
#include "schema/handler_function.h"

typedef struct MqRun
{
	MqHandlerBatch batch; /* first, so that the callbacks can find the run */
	MqHandlerSlot *slot;
	MqTask *task; /* stays while the slot has it */
	MqTask seen;  /* a copy, from the start of the batch */
	MqInstant began_at;
	MqInstant wanted_at; /* for the task, if the run ended now */
	bool is_over;

	/* Of the current transaction. */
	MqHandlerFunction function;
	bool is_broken;	   /* the function cannot be called */
	bool has_conflict; /* with another transaction, which has ended this one */
	bool is_drained;   /* nothing is left to do, now or later */
	int timeouts;
} MqRun;

/* These take the task list's lock themselves. */
extern void mq_run_task(MqRun *run);
extern void mq_run_abandon(MqRun *run, const char *error);

#endif
