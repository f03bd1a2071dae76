/*
 * tidy.h
 *	  Choosing the segments to drop, to write again, and to merge.
 */
#ifndef MQ_TIDY_H
#define MQ_TIDY_H

#include "worker/retention/task.h"

extern MqTaskResult mq_tidy(bool asked);
extern void mq_tidy_reset(void);
extern void mq_tidy_begin_purge(void);
extern bool mq_tidy_is_purging(void);
extern bool mq_tidy_left_garbage(void);
extern void mq_tidy_begin_repair(void);
extern bool mq_tidy_is_repairing(void);

#endif
