/*
 * staged.h
 *	  The table mq_dump.staged, where a restore's items wait.
 */
#ifndef MQ_STAGED_H
#define MQ_STAGED_H

#include "dump/state_row.h"

/* Besides those of MqItemKind.  Their rows have no item. */
#define MQ_STAGED_ANY (-1)
#define MQ_STAGED_IGNORED 100 /* the role could not have done what it says */
#define MQ_STAGED_FORCE 101	  /* wait for nothing more */

/* Returns whether to go on. */
typedef bool (*MqItemVisitor)(const MqItem *item, void *argument);

extern Oid mq_dump_table(const char *name);

extern void mq_staged_add(Oid topic, int kind, TimestampTz due_at, int64 line,
						  Datum row);
extern int64 mq_staged_count(Oid topic, int kind, int64 limit);
extern bool mq_staged_visit(Oid topic, int queues, MqItemKind kind,
							MqItemVisitor visitor, void *argument);
extern void mq_staged_delete(Oid topic, int kind);

#endif
