/*
 * load.h
 *	  Following what a session loads of a dump.
 */
#ifndef MQ_LOAD_H
#define MQ_LOAD_H

#include "nodes/parsenodes.h"

#include "dump/item.h"
#include "shared/topic.h"

extern void mq_load_install(void);

extern Oid mq_find_or_skip(const char *name);
extern void mq_require_skipping(const char *name);

extern void mq_load_item(const MqItem *item);
extern void mq_load_other_part(Oid relation);
extern void mq_load_flush(void);
extern void mq_load_after_copy(const CopyStmt *statement);

/* For the rows of a topic's own table. */
extern bool mq_rows_are_restored(MqTopic *topic);
extern void mq_load_row(MqTopic *topic, const MqMessage *message,
						bool is_by_insert);

#endif
