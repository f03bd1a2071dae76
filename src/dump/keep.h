/*
 * keep.h
 *	  Keeping a topic's messages from expiring while a dump may need them.
 */
#ifndef MQ_KEEP_H
#define MQ_KEEP_H

#include "nodes/parsenodes.h"

#include "shared/topic.h"

extern void mq_keep_install(void);
extern void mq_keep_if_dump_begins(const VariableSetStmt *statement);
extern void mq_keep_for_dump(MqTopic *topic);
extern void mq_keep_for_restore(void);
extern void mq_stop_keeping(MqTopic *topic);

#endif
