/*
 * relist.h
 *	  Restoring a topic's list of segments from the segments themselves.
 */
#ifndef MQ_RELIST_H
#define MQ_RELIST_H

#include "shared/topic.h"
#include "worker/retention/task.h"

extern void mq_restore_lost_list(MqTopic *topic);
extern MqTaskResult mq_restore_lost_lists(bool asked);
extern void mq_restore_lists(void);

#endif
