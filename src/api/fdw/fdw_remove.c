/*
 * fdw_remove.c
 *	  DELETE and TRUNCATE on a topic's table.
 *
 * The scan hands over each message's queue, offset and ctid as junk columns, and
 * its whole row if there is a RETURNING.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "nodes/makefuncs.h"
#include "optimizer/appendinfo.h"
#include "storage/predicate.h"
#include "utils/rel.h"

#include "api/fdw/fdw_remove.h"
#include "api/fdw/fdw_scan.h"
#include "backend/read/visibility.h"
#include "backend/remove/remove.h"
#include "backend/send/buffer.h"
#include "datum/row.h"
#include "schema/topics.h"

#define QUEUE_JUNK "mq_queue"
#define OFFSET_JUNK "mq_queue_offset"
#define PLACE_JUNK "mq_place"
#define ROW_JUNK "mq_row"

typedef struct Deletion
{
	MqTopic *topic;
	AttrNumber queue;
	AttrNumber offset;
	AttrNumber place;
	AttrNumber row; /* if the statement returns any */
} Deletion;

static void
add_junk_column(PlannerInfo *root, Index number, MqColumn column,
				const char *name)
{
	add_row_identity_var(root,
						 makeVar(number, column + 1, mq_column_type(column),
								 -1, InvalidOid, 0),
						 number, name);
}

static void
add_targets(PlannerInfo *root, Index number, RangeTblEntry *entry,
			Relation table)
{
	(void) entry;

	/* The executor would refuse too, but could not say what to do instead. */
	if (root->parse->commandType == CMD_UPDATE)
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg("cannot update messages of topic \"%s\"",
					RelationGetRelationName(table)),
			 errhint(
				 "Use mq_pull() or mq_next() to take a message and mark it as done. To change one, delete it and send another.")));
	if (root->parse->commandType != CMD_DELETE)
		return;
	mq_check_message_columns(RelationGetDescr(table), 0);
	add_junk_column(root, number, MQ_COL_QUEUE, QUEUE_JUNK);
	add_junk_column(root, number, MQ_COL_QUEUE_OFFSET, OFFSET_JUNK);
	add_row_identity_var(root,
						 makeVar(number, SelfItemPointerAttributeNumber,
								 TIDOID, -1, InvalidOid, 0),
						 number, PLACE_JUNK);
	if (root->parse->returningList != NIL)
		add_row_identity_var(root,
							 makeVar(number, InvalidAttrNumber, RECORDOID, -1,
									 InvalidOid, 0),
							 number, ROW_JUNK);
}

void
mq_fdw_begin_delete(ModifyTableState *node, ResultRelInfo *target)
{
	List *columns = outerPlanState(node)->plan->targetlist;
	Deletion *deletion;

	deletion = target->ri_FdwState = palloc(sizeof(Deletion));
	*deletion =
		(Deletion){.topic = mq_topic_for_writing(
					   RelationGetRelid(target->ri_RelationDesc)),
				   .queue = ExecFindJunkAttributeInTlist(columns, QUEUE_JUNK),
				   .offset = ExecFindJunkAttributeInTlist(columns,
														  OFFSET_JUNK),
				   .place = ExecFindJunkAttributeInTlist(columns, PLACE_JUNK),
				   .row = ExecFindJunkAttributeInTlist(columns, ROW_JUNK)};
}

static Datum
junk(TupleTableSlot *planned, AttrNumber number)
{
	bool is_null;
	Datum value = ExecGetJunkAttribute(planned, number, &is_null);

	Assert(!is_null);
	return value;
}

/* NULL if another statement, or an earlier row of a join, has removed it. */
static TupleTableSlot *
delete_row(EState *estate, ResultRelInfo *target, TupleTableSlot *slot,
		   TupleTableSlot *planned)
{
	MemoryContext caller = MemoryContextSwitchTo(
		GetPerTupleMemoryContext(estate));
	const Deletion *deletion = target->ri_FdwState;
	MqAddress address = {
		.queue = DatumGetInt32(junk(planned, deletion->queue))};
	ItemPointer tid = (ItemPointer) DatumGetPointer(
		junk(planned, deletion->place));
	bool is_own_send;
	bool removed;

	address.offset = DatumGetInt64(
		ExecGetJunkAttribute(planned, deletion->offset, &is_own_send));
	if (is_own_send)
		removed = mq_buffer_withdraw(mq_place_of(tid), estate->es_output_cid);
	else
		removed = mq_remove_message(deletion->topic, &address,
									estate->es_output_cid);
	if (!removed && !is_own_send)
		mq_require_own_removal(deletion->topic, &address, estate->es_snapshot);
	if (removed && AttributeNumberIsValid(deletion->row))
	{
		ExecStoreHeapTupleDatum(junk(planned, deletion->row), slot);
		slot->tts_tid = *tid;
	}
	MemoryContextSwitchTo(caller);
	return removed ? slot : NULL;
}

/* It is called for an INSERT too. */
static void
end_modify(EState *estate, ResultRelInfo *target)
{
	(void) estate;
	if (target->ri_FdwState)
		mq_removals_finish();
}

/* Offsets are no identity, so RESTART IDENTITY changes nothing. */
static void
truncate_topics(List *tables, DropBehavior behavior, bool restarts)
{
	ListCell *cell;

	(void) behavior;
	(void) restarts;
	foreach(cell, tables)
	{
		Relation table = lfirst(cell);

		CheckTableForSerializableConflictIn(table);
		mq_remove_all(mq_topic_for_writing(RelationGetRelid(table)));
	}
}

void
mq_fdw_add_removing(FdwRoutine *routine)
{
	routine->AddForeignUpdateTargets = add_targets;
	routine->ExecForeignDelete = delete_row;
	routine->EndForeignModify = end_modify;
	routine->ExecForeignTruncate = truncate_topics;
}
