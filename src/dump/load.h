/*
 * load.h
 *	  Following a restore, and finishing each topic once all its parts are in.
 */
#ifndef MQ_LOAD_H
#define MQ_LOAD_H

#include "nodes/parsenodes.h"

#include "shared/topic.h"

typedef struct MqLoading MqLoading;

extern void mq_load_install(void);

extern bool mq_may_restore(Oid relation);
extern MqLoading *mq_load_begin_messages(MqTopic *topic);
extern void mq_load_message(MqLoading *loading, const pg_uuid_t *id);
extern void mq_load_other_part(Oid relation);
extern void mq_load_after_copy(const CopyStmt *statement);
extern bool mq_load_has_groups(Oid relation, int queues);

#endif
