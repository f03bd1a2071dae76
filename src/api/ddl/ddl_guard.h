/*
 * ddl_guard.h
 *	  The DDL that topics and the extension's own objects do not allow.
 */
#ifndef MQ_DDL_GUARD_H
#define MQ_DDL_GUARD_H

#include "nodes/parsenodes.h"

extern void mq_guard_statement(Node *statement);
extern void mq_guard_alteration(Oid catalog, Oid object);
extern void mq_guard_own_trigger(const AlterTableStmt *statement);

#endif
