/*
 * task.h
 *	  What the parts of retention have in common.
 *
 * Each does a slice of a run when it is called, and keeps its place.  After its
 * reset function the next call begins a new run, and so it does after an ERROR
 * unless the task can leave out what failed.  "asked" says that mq_expire() is
 * waiting, so nothing is put off for being too small.
 */
#ifndef MQ_TASK_H
#define MQ_TASK_H

typedef enum MqTaskResult
{
	MQ_TASK_DONE,
	MQ_TASK_MORE,
	MQ_TASK_WAITING /* call again in a later round */
} MqTaskResult;

#endif
