/*
 * old_dumps.h
 *	  Restoring dumps whose messages are rows of the topics' own tables.
 */
#ifndef MQ_OLD_DUMPS_H
#define MQ_OLD_DUMPS_H

#include "nodes/parsenodes.h"

#include "dump/restore.h"

/* What a transaction has loaded of a topic's table. */
typedef struct MqLoadedRows
{
	pg_uuid_t last_id;
	bool is_by_insert; /* so more statements may follow */
} MqLoadedRows;

extern bool mq_may_be_old_dump(MqTopic *topic);
extern bool mq_ends_dump_of_1_0(const CopyStmt *statement);
extern int mq_guess_key_encoding(const MqTopic *topic,
								 const MqMessage *message);
extern void mq_stage_old_item(const MqItem *item);
extern bool mq_convert_old_state(MqTopic *topic, const MqLoadedRows *only_rows,
								 bool is_forced);

#endif
