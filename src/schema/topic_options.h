/*
 * topic_options.h
 *	  A topic's settings, as the options of its foreign table.
 */
#ifndef MQ_TOPIC_OPTIONS_H
#define MQ_TOPIC_OPTIONS_H

#include "nodes/parsenodes.h"

#include "store/op.h"

extern int mq_queues_option(List *options);
extern bool mq_dump_option(List *options);
extern bool mq_dump_value(const char *value);
extern MqOp mq_setting_op(const char *name, const char *value);
extern void mq_require_unit(const char *name, const char *value);
extern void mq_require_units(List *options);
extern List *mq_setting_ops(List *options);
extern bool mq_names_queues(List *options);
extern List *mq_altered_settings(const AlterTableStmt *statement);

#endif
