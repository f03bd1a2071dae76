/*
 * judge.h
 *	  Asking how transactions ended, from a process that runs none itself.
 */
#ifndef MQ_JUDGE_H
#define MQ_JUDGE_H

#include "log/fate.h"

extern MqJudge mq_worker_judge(void);

#endif
