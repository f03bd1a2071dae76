/*
 * group_options.h
 *	  A group's settings as callers give them: their defaults and valid values.
 */
#ifndef MQ_GROUP_OPTIONS_H
#define MQ_GROUP_OPTIONS_H

#include "fmgr.h"

#include "schema/groups.h"

extern MqGroupRow mq_new_group_row(Oid topic, const char *name);
extern void mq_set_subscription(FunctionCallInfo fcinfo, MqGroupRow *row);
extern void mq_set_group_option(const char *name, const char *value,
								MqGroupRow *row);
extern bool mq_change_waits_for_pulls(const MqGroup *a, const MqGroup *b);
extern void mq_check_group_options(const MqGroupRow *row);
extern void mq_check_written_row(const MqGroupRow *row);

#endif
