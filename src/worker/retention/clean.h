/*
 * clean.h
 *	  Letting the oldest commitlog files go.
 */
#ifndef MQ_CLEAN_H
#define MQ_CLEAN_H

#include "worker/retention/task.h"

extern MqTaskResult mq_clean(bool asked);
extern void mq_clean_reset(void);
extern bool mq_clean_is_behind(void);
extern bool mq_clean_is_writing_back(void);

#endif
