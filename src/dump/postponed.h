/*
 * postponed.h
 *	  The DROPs of a script that have been accepted, and not yet carried out.
 */
#ifndef MQ_POSTPONED_H
#define MQ_POSTPONED_H

#include "catalog/objectaddress.h"
#include "nodes/plannodes.h"

extern bool mq_postpone(const PlannedStmt *plan, const char *query,
						const ObjectAddress *object, Oid topic);
extern bool mq_postponed_waits(void);
extern bool mq_postponed_was_interrupted(void);
extern const char *mq_postponed_first_topic(void);
extern Oid mq_postponed_topic(const char *name);
extern void mq_postponed_carry_out(bool is_at_commit);
extern void mq_postponed_commit_each(void);
extern void mq_postponed_give_up(void);
extern void mq_postponed_forget(void);

#endif
