/*
 * compact.h
 *	  Keeping only the latest message of each key.
 */
#ifndef MQ_COMPACT_H
#define MQ_COMPACT_H

#include "worker/retention/task.h"

extern MqTaskResult mq_compact(bool asked);
extern void mq_compact_reset(void);

#endif
