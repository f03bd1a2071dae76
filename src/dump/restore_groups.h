/*
 * restore_groups.h
 *	  Giving a restored topic's groups their places and pending messages.
 */
#ifndef MQ_RESTORE_GROUPS_H
#define MQ_RESTORE_GROUPS_H

#include "backend/consume/group.h"
#include "dump/restore.h"

typedef struct MqGroupRestore MqGroupRestore;

/* In this order.  The caller is alone with the topic, but for readers. */
extern MqGroupRestore *mq_group_restore_begin(MqRestore *restore,
											  Snapshot snapshot);
extern bool mq_group_restore_add(MqGroupRestore *groups, const MqGroup *group);
extern void mq_group_restore_item(MqGroupRestore *groups, const MqItem *item);
extern void mq_group_restore_end(MqGroupRestore *groups);

extern void mq_group_restore_settle(bool committed);

#endif
