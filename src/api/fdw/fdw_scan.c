/*
 * fdw_scan.c
 *	  Scanning a topic's table, and explaining how.
 */
#include "postgres.h"

#include "commands/explain.h"
#include "executor/executor.h"
#include "lib/qunique.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "api/fdw/fdw_condition.h"
#include "api/fdw/fdw_scan.h"
#include "backend/read/lookup.h"
#include "backend/serializable.h"
#include "compat.h"
#include "dump/shown.h"
#include "schema/topics.h"
#include "store/files/readers.h"

typedef struct Key
{
	const char *bytes;
	size_t length;
} Key;

typedef struct TopicScan
{
	MqCondition *conditions;
	List *values; /* an ExprState for each */
	int lookup_condition;
	bool is_backward;
	MqRowSource source;
	MemoryContext context;		  /* reset for each rescan */
	MemoryContext lookup_context; /* and this for each key */

	bool started;
	Oid relation;
	MqTopic *topic;
	MqScanBounds bounds;
	MqScan *scan;
	MqShown *shown; /* if this may be a dump */
	MqLookup *lookup;
	Key *keys;
	size_t keys_left;
} TopicScan;

static void
begin_scan(ForeignScanState *node, int flags)
{
	const ForeignScan *plan = (ForeignScan *) node->ss.ps.plan;
	Relation table = node->ss.ss_currentRelation;
	TopicScan *scan = palloc0(sizeof(TopicScan));
	int count = list_length(plan->fdw_exprs);

	(void) flags;
	mq_check_message_columns(RelationGetDescr(table), 0);
	scan->conditions = palloc(count * sizeof(MqCondition));
	for (int i = 0; i < count; i++)
		scan->conditions[i] = mq_condition_unpack(
			list_nth(plan->fdw_private, i + 2));
	scan->values = ExecInitExprList(plan->fdw_exprs, &node->ss.ps);
	scan->lookup_condition = mq_lookup_condition(scan->conditions, count);
	scan->is_backward = boolVal(lsecond(plan->fdw_private));
	scan->source = (MqRowSource){CStringGetTextDatum(
									 RelationGetRelationName(table)),
								 1, intVal(linitial(plan->fdw_private))};
	scan->context = AllocSetContextCreate(CurrentMemoryContext, "mqstore scan",
										  ALLOCSET_DEFAULT_SIZES);
	scan->lookup_context = AllocSetContextCreate(CurrentMemoryContext,
												 "mqstore lookup",
												 ALLOCSET_SMALL_SIZES);
	node->fdw_state = scan;
}

static int
compare_keys(const void *a, const void *b)
{
	const Key *left = a;
	const Key *right = b;

	if (left->length != right->length)
		return left->length < right->length ? -1 : 1;
	return memcmp(left->bytes, right->bytes, left->length);
}

static void
set_keys(TopicScan *scan, const MqCondition *condition, NullableDatum value)
{
	int count;
	Datum *values = mq_condition_values(condition, value, &count);

	scan->keys = palloc(count * sizeof(Key));
	for (int i = 0; i < count; i++)
	{
		if (condition->column == MQ_COL_ID)
			scan->keys[i] = (Key){DatumGetPointer(
									  datumCopy(values[i], false, UUID_LEN)),
								  UUID_LEN};
		else
		{
			const char *key = TextDatumGetCString(values[i]);

			scan->keys[i] = (Key){key, strlen(key)};
		}
	}
	qsort(scan->keys, count, sizeof(Key), compare_keys);
	scan->keys_left = qunique(scan->keys, count, sizeof(Key), compare_keys);
}

static MqScan *
open_queues(ForeignScanState *node, TopicScan *scan)
{
	EState *estate = node->ss.ps.state;

	mq_serializable_will_scan(scan->relation, scan->topic,
							  estate->es_snapshot);
	if (scan->is_backward)
		return mq_scan_begin_backward(scan->topic, &scan->bounds,
									  estate->es_snapshot);
	scan->bounds.passes_running =
		ExecRelationIsTargetRelation(estate,
									 ((Scan *) node->ss.ps.plan)->scanrelid);
	return mq_scan_begin(scan->topic, &scan->bounds);
}

static bool
shows_everything(const ForeignScanState *node, const TopicScan *scan)
{
	return node->ss.ps.qual == NULL && scan->values == NIL &&
		   !scan->is_backward && scan->source.columns == MQ_ALL_COLUMNS;
}

static void
start_scan(ForeignScanState *node, TopicScan *scan)
{
	MemoryContext caller = MemoryContextSwitchTo(scan->context);
	ListCell *cell;

	scan->relation = RelationGetRelid(node->ss.ss_currentRelation);
	if (!scan->topic)
		scan->topic = mq_topic_for_reading(scan->relation);
	scan->bounds = MQ_WHOLE_TOPIC;
	foreach(cell, scan->values)
	{
		const MqCondition *condition =
			&scan->conditions[foreach_current_index(cell)];
		NullableDatum value;

		value.value = ExecEvalExprSwitchContext(lfirst(cell),
												node->ss.ps.ps_ExprContext,
												&value.isnull);
		if (foreach_current_index(cell) == scan->lookup_condition)
			set_keys(scan, condition, value);
		else
			mq_narrow_bounds(&scan->bounds, condition, value);
	}
	scan->shown = shows_everything(node, scan) ? mq_shown_begin(scan->topic) :
												 NULL;
	scan->scan = scan->lookup_condition < 0 ? open_queues(node, scan) : NULL;
	scan->lookup = NULL;
	scan->started = true;
	MemoryContextSwitchTo(caller);
}

static bool
next_looked_up(TopicScan *scan, Snapshot snapshot, MqMessage *message)
{
	bool by_id = scan->conditions[scan->lookup_condition].column == MQ_COL_ID;
	MqSearchKind kind = by_id ? MQ_BY_ID : MQ_BY_KEY;

	for (;;)
	{
		MemoryContext caller;
		const Key *key;
		MqSought sought;

		if (scan->lookup && mq_lookup_next(scan->lookup, snapshot, message))
			return true;
		if (scan->keys_left == 0)
			return false;
		key = &scan->keys[--scan->keys_left];
		MemoryContextReset(scan->lookup_context);
		caller = MemoryContextSwitchTo(scan->lookup_context);
		sought = mq_sought(kind, key->bytes, key->length);
		sought.since = scan->bounds.since;
		sought.until = scan->bounds.until;
		mq_serializable_will_look_up(scan->relation, scan->topic, snapshot,
									 &sought);
		scan->lookup = mq_lookup_begin(scan->topic, &sought);
		MemoryContextSwitchTo(caller);
	}
}

static TupleTableSlot *
next_tuple(ForeignScanState *node)
{
	TopicScan *scan = node->fdw_state;
	TupleTableSlot *slot = ExecClearTuple(node->ss.ss_ScanTupleSlot);
	Snapshot snapshot = node->ss.ps.state->es_snapshot;
	MqMessage message;

	if (!scan->started)
		start_scan(node, scan);
	mq_begin_reading();
	if (scan->scan ? mq_scan_next(scan->scan, snapshot, &message) :
					 next_looked_up(scan, snapshot, &message))
	{
		mq_row_of(&message, &scan->source, slot->tts_values, slot->tts_isnull);
		ExecStoreVirtualTuple(slot);
		if (scan->shown)
			mq_shown_add(scan->shown, &message);
	}
	else if (scan->shown)
	{
		mq_shown_end(scan->shown);
		scan->shown = NULL;
	}
	mq_end_reading();
	return slot;
}

static void
reset_scan(ForeignScanState *node)
{
	TopicScan *scan = node->fdw_state;

	MemoryContextReset(scan->context);
	scan->started = false;
}

static void
explain_scan(ForeignScanState *node, ExplainState *explain)
{
	const TopicScan *scan = node->fdw_state;
	List *columns = NIL;
	const char *access = "full scan";

	for (int i = 0; i < list_length(scan->values); i++)
	{
		MqColumn column = scan->conditions[i].column;

		if (scan->lookup_condition < 0 || i == scan->lookup_condition ||
			column == MQ_COL_STORED_AT)
			columns = list_append_unique_ptr(columns,
											 (void *) mq_column_name(column));
	}
	if (scan->lookup_condition >= 0)
		access = "hash index";
	else if (columns != NIL)
		access = "consumequeue";
	ExplainPropertyText("Access Path", access, explain);
	if (scan->is_backward)
		ExplainPropertyText("Scan Direction", "Backward", explain);
	if (columns != NIL)
		ExplainPropertyList("Access Columns", columns, explain);
}

void
mq_fdw_add_scanning(FdwRoutine *routine)
{
	routine->BeginForeignScan = begin_scan;
	routine->IterateForeignScan = next_tuple;
	routine->ReScanForeignScan = reset_scan;
	routine->EndForeignScan = reset_scan;
	routine->ExplainForeignScan = explain_scan;
}
