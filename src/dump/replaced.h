/*
 * replaced.h
 *	  Keeping a restore from replacing a topic with an empty one.
 */
#ifndef MQ_REPLACED_H
#define MQ_REPLACED_H

#include "nodes/plannodes.h"

extern bool mq_follow_script(const PlannedStmt *plan, const char *query);
extern void mq_follow_query(CmdType operation, const char *text);
extern void mq_script_awaits_commit(void);
extern void mq_note_if_emptied(Oid relation);
extern void mq_refuse_if_kept(Oid relation);
extern bool mq_script_names(const char *name);
extern bool mq_script_spares(Oid relation, const char *name);

#endif
