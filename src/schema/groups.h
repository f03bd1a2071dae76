/*
 * groups.h
 *	  The table mq_group_settings.
 */
#ifndef MQ_GROUPS_H
#define MQ_GROUPS_H

#include "access/htup.h"
#include "access/tupdesc.h"

#include "backend/consume/group.h"

/* A role, known by its OID.  The name is for a restore, which looks it up. */
typedef struct MqRoleRef
{
	NameData name; /* when it was set; empty for none */
	Oid id;		   /* InvalidOid if there was no such role */
} MqRoleRef;

typedef struct MqHandlerSettings
{
	const char *name; /* with its schema, quoted; NULL for none */
	int32 workers;
	int32 batch;
	Interval timeout;
	/* The topic's owner and the function's, when it was set. */
	MqRoleRef runs_as;
	MqRoleRef owned_by;
} MqHandlerSettings;

/* A row of mq_group_settings. */
typedef struct MqGroupRow
{
	MqGroup group; /* first, so that a row can stand for it */
	Oid topic;
	ArrayType *tags;
	Datum filter;
	ArrayType *retry_delays;
	MqRoleRef role;
	MqHandlerSettings handler;
	bool is_from_old_dump;
} MqGroupRow;

extern MqRoleRef mq_role_ref(Oid role);
extern void mq_use_handlers_order(MqGroup *group);
extern Oid mq_group_table(void);
extern MqGroupRow *mq_group_row_of(HeapTuple tuple, TupleDesc descriptor);
extern List *mq_group_rows(Oid topic, const char *name);
extern void mq_group_row_store(const MqGroupRow *row);
extern void mq_group_rows_delete(Oid topic, const char *name);

extern const char *mq_dumped_group_topic(HeapTuple tuple,
										 TupleDesc descriptor);
extern HeapTuple mq_dumped_group_with(HeapTuple tuple, TupleDesc descriptor,
									  Oid topic);

#endif
