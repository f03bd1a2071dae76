/*
 * staged.h
 *	  The table mq_dump.staged, where a restore's items wait.
 */
#ifndef MQ_STAGED_H
#define MQ_STAGED_H

#include "dump/restore.h"

/* Kinds of row besides those of MqItemKind. */
#define MQ_STAGED_ANY (-1)	/* all that come before the notes */
#define MQ_STAGED_FORCE 101 /* wait for nothing more */
#define MQ_STAGED_NOTE 200	/* for mq_restores; outlasts the restore */

/* Returns whether to go on. */
typedef bool (*MqItemVisitor)(const MqItem *item, void *argument);

extern Oid mq_dump_table(const char *name);

extern void mq_staged_add(Oid topic, int64 line, const MqItem *item);
extern void mq_staged_add_places(Oid topic, const MqRestore *restore);
extern void mq_staged_add_note(Oid topic, const char *name,
							   const char *reason);
extern void mq_staged_mark(Oid topic, int kind);
extern bool mq_staged_has(Oid topic, int kind);
extern int64 mq_staged_count(Oid topic);
extern bool mq_staged_visit(Oid topic, int queues, int kind,
							MqItemVisitor visitor, void *argument);
extern void mq_staged_delete(Oid topic, int kind);
extern bool mq_staged_delete_notes(const char *name);
extern void mq_staged_clear(Oid topic);

#endif
