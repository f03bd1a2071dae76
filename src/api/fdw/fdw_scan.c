/*
 * fdw_scan.c
 *	  Scanning a topic's table, and explaining how.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "access/xact.h"
#include "commands/explain.h"
#include "executor/executor.h"
#include "lib/qunique.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/ruleutils.h"

#include "api/fdw/fdw_condition.h"
#include "api/fdw/fdw_scan.h"
#include "backend/read/lookup.h"
#include "backend/read/scan.h"
#include "compat.h"
#include "dump/scanned.h"
#include "schema/topics.h"
#include "store/files/readers.h"

typedef struct TopicScan
{
	MqCondition *conditions;
	List *values; /* an ExprState for each */
	int lookup_condition;
	bool is_backward;
	bool by_time;
	MqReadMode mode;
	MqRowSource source;
	MqParallelScan *parallel; /* or NULL */
	MemoryContext context;	  /* reset for each rescan */
	MqTopic *topic;

	/* One of the first two, from the first row on. */
	MqScan *scan;
	MqLookup *lookup;
	MqScanned *scanned; /* if this may be a dump */
	int64 counted;		/* rows without columns that are still to be given */
} TopicScan;

static ExecutorStart_hook_type next_start_hook;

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
			list_nth(plan->fdw_private, MQ_PLAN_CONDITIONS + i));
	scan->values = ExecInitExprList(plan->fdw_exprs, &node->ss.ps);
	scan->lookup_condition = mq_lookup_condition(scan->conditions, count);
	scan->is_backward = boolVal(
		list_nth(plan->fdw_private, MQ_PLAN_IS_BACKWARD));
	scan->by_time = boolVal(list_nth(plan->fdw_private, MQ_PLAN_BY_TIME));
	scan->mode = intVal(list_nth(plan->fdw_private, MQ_PLAN_MODE));
	scan->source =
		(MqRowSource){CStringGetTextDatum(RelationGetRelationName(table)), 1,
					  intVal(list_nth(plan->fdw_private, MQ_PLAN_COLUMNS))};

	/* A ctid needs the message's position, which a mere count does not read. */
	if (plan->fsSystemCol)
		scan->source.columns |= 1U << MQ_COL_LOG_OFFSET;
	scan->context = AllocSetContextCreate(CurrentMemoryContext, "mqstore scan",
										  ALLOCSET_DEFAULT_SIZES);
	node->fdw_state = scan;
}

static int
compare_keys(const void *a, const void *b)
{
	const MqSought *left = a;
	const MqSought *right = b;

	if (left->length != right->length)
		return left->length < right->length ? -1 : 1;
	return memcmp(left->key, right->key, left->length);
}

/* NULL if no lookup will do, since every array contains the empty one. */
static MqSought *
keys_of(const MqCondition *condition, NullableDatum value, int *count)
{
	Datum *values = mq_condition_values(condition, value, count);
	MqSought *keys;

	if (condition->column == MQ_COL_EXTRA_KEYS && *count == 0 && !value.isnull)
		return NULL;
	if (condition->column == MQ_COL_EXTRA_KEYS)
		*count = Min(*count, 1);
	keys = MemoryContextAllocHuge(CurrentMemoryContext,
								  *count * sizeof(MqSought));
	for (int i = 0; i < *count; i++)
	{
		const char *key;

		if (condition->column == MQ_COL_ID)
		{
			key = DatumGetPointer(datumCopy(values[i], false, UUID_LEN));
			keys[i] = mq_sought(MQ_BY_ID, key, UUID_LEN);
			continue;
		}
		key = TextDatumGetCString(values[i]);
		keys[i] = mq_sought(condition->column == MQ_COL_KEY ? MQ_BY_KEY :
															  MQ_BY_ANY_KEY,
							key, strlen(key));
	}
	qsort(keys, *count, sizeof(MqSought), compare_keys);
	*count = qunique(keys, *count, sizeof(MqSought), compare_keys);
	return keys;
}

static bool
shows_everything(const ForeignScanState *node, const TopicScan *scan)
{
	return node->ss.ps.qual == NULL && scan->values == NIL &&
		   !scan->is_backward && !scan->by_time && !scan->parallel &&
		   scan->source.columns == MQ_ALL_COLUMNS;
}

static MqTopic *
topic_of(ForeignScanState *node)
{
	TopicScan *scan = node->fdw_state;

	if (!scan->topic)
		scan->topic = mq_topic_for_reading(
			RelationGetRelid(node->ss.ss_currentRelation));
	return scan->topic;
}

static void
start_scan(ForeignScanState *node, TopicScan *scan)
{
	MemoryContext caller = MemoryContextSwitchTo(scan->context);
	Oid relation = RelationGetRelid(node->ss.ss_currentRelation);
	Snapshot snapshot = node->ss.ps.state->es_snapshot;
	MqTopic *topic = topic_of(node);
	MqScanBounds bounds = MQ_WHOLE_TOPIC;
	MqSought *keys = NULL;
	int count = 0;
	ListCell *cell;

	bounds.mode = scan->mode;
	bounds.is_for_count = scan->source.columns == 0;
	bounds.skips_bodies = !(scan->source.columns & MQ_BODY_COLUMNS);
	bounds.by_time = scan->by_time;

	/* Such a DELETE would pass over them, so it need not fail for their bytes. */
	bounds.skips_removed =
		!IsolationUsesXactSnapshot() &&
		ExecRelationIsTargetRelation(node->ss.ps.state,
									 ((Scan *) node->ss.ps.plan)->scanrelid);
	foreach(cell, scan->values)
	{
		const MqCondition *condition =
			&scan->conditions[foreach_current_index(cell)];
		NullableDatum value;

		value.value = ExecEvalExprSwitchContext(lfirst(cell),
												node->ss.ps.ps_ExprContext,
												&value.isnull);
		if (foreach_current_index(cell) == scan->lookup_condition)
			keys = keys_of(condition, value, &count);
		else
			mq_narrow_bounds(&bounds, condition, value);
	}
	scan->scanned = shows_everything(node, scan) ? mq_scanned_begin(topic) :
												   NULL;
	if (keys)
		scan->lookup = mq_lookup_begin(relation, topic, &bounds, snapshot,
									   keys, count);
	else
		scan->scan = mq_scan_begin(relation, topic, &bounds, snapshot,
								   scan->is_backward, scan->parallel);
	MemoryContextSwitchTo(caller);
}

static TupleTableSlot *
next_tuple(ForeignScanState *node)
{
	TopicScan *scan = node->fdw_state;
	TupleTableSlot *slot = node->ss.ss_ScanTupleSlot;
	Snapshot snapshot = node->ss.ps.state->es_snapshot;
	MqMessage message;

	/* The slot still has the last of these rows. */
	if (scan->counted > 0 && !TTS_EMPTY(slot))
	{
		scan->counted--;
		return slot;
	}
	ExecClearTuple(slot);
	if (!scan->scan && !scan->lookup)
		start_scan(node, scan);
	if (scan->source.columns == 0 && scan->scan && scan->counted == 0)
		scan->counted = mq_scan_count(scan->scan, snapshot);
	if (scan->counted > 0)
	{
		scan->counted--;
		memset(slot->tts_isnull, true, MQ_COLUMNS * sizeof(bool));
		return ExecStoreVirtualTuple(slot);
	}
	mq_begin_reading();
	if (scan->scan ? mq_scan_next(scan->scan, snapshot, &message) :
					 mq_lookup_next(scan->lookup, snapshot, &message))
	{
		mq_row_of(&message, &scan->source, slot->tts_values, slot->tts_isnull);
		ExecStoreVirtualTuple(slot);
		mq_set_tid(&slot->tts_tid, message.address.position,
				   message.is_own_send);
		if (scan->scanned && !message.is_own_send)
			mq_scanned_add(scan->scanned, &message);
	}
	else if (scan->scanned)
	{
		mq_scanned_end(scan->scanned);
		scan->scanned = NULL;
	}
	mq_end_reading();
	return slot;
}

static bool
uses_ctid(const Scan *plan)
{
	Bitmapset *columns = NULL;

	pull_varattnos((Node *) list_make2(plan->plan.targetlist, plan->plan.qual),
				   plan->scanrelid, &columns);
	return bms_is_member(SelfItemPointerAttributeNumber -
							 FirstLowInvalidHeapAttributeNumber,
						 columns);
}

/*
 * When a table's row has been changed meanwhile, it is joined again to a copy of
 * ours, which lacks the system columns.  An own send's ctid is in no other column.
 */
static bool
recheck(ForeignScanState *node, TupleTableSlot *slot)
{
	bool is_own_send;
	Datum position = slot_getattr(slot, MQ_COL_LOG_OFFSET + 1, &is_own_send);

	slot->tts_tableOid = RelationGetRelid(node->ss.ss_currentRelation);
	if (!is_own_send)
		mq_set_tid(&slot->tts_tid, DatumGetInt64(position), false);
	else if (uses_ctid((const Scan *) node->ss.ps.plan))
		ereport(
			ERROR,
			(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			 errmsg("could not serialize access due to concurrent update"),
			 errdetail(
				 "Computing the changed row again needs the ctid of a message that this transaction has sent."),
			 errhint("Retry the transaction, or use the message's id.")));
	return true;
}

static void
reset_scan(ForeignScanState *node)
{
	TopicScan *scan = node->fdw_state;

	MemoryContextReset(scan->context);
	scan->scan = NULL;
	scan->lookup = NULL;
	scan->counted = 0;
}

static Size
estimate_shared(ForeignScanState *node, ParallelContext *context)
{
	(void) context;
	return mq_parallel_scan_size(
		mq_topic_queues(RelationGetRelid(node->ss.ss_currentRelation)));
}

static void
attach_shared(ForeignScanState *node, shm_toc *toc, void *shared)
{
	(void) toc;
	((TopicScan *) node->fdw_state)->parallel = shared;
}

static void
initialize_shared(ForeignScanState *node, ParallelContext *context,
				  void *shared)
{
	mq_parallel_scan_init(shared, topic_of(node));
	attach_shared(node, context->toc, shared);
}

static bool
needs_leader(PlanState *node, void *argument)
{
	const ForeignScanState *scan = (ForeignScanState *) node;

	if (IsA(node, ForeignScanState) && node->plan->parallel_safe &&
		scan->fdwroutine->BeginForeignScan == begin_scan &&
		mq_may_have_changed(scan->ss.ss_currentRelation))
		return true;
	return planstate_tree_walker(node, needs_leader, argument);
}

/*
 * A cached plan may be older than this transaction's changes to a topic, and
 * give its scan to workers.  It then runs without any, as it does in a cursor.
 */
static void
start_executor(QueryDesc *query, int flags)
{
	if (next_start_hook)
		next_start_hook(query, flags);
	else
		standard_ExecutorStart(query, flags);
	if (query->plannedstmt->parallelModeNeeded &&
		needs_leader(query->planstate, NULL))
	{
		PlannedStmt *serial = MemoryContextAlloc(GetMemoryChunkContext(query),
												 sizeof(PlannedStmt));

		*serial = *query->plannedstmt;
		serial->parallelModeNeeded = false;
		query->plannedstmt = serial;
	}
}

/* A parameter could only be named with the plan's ancestors, which we lack. */
static char *
describe_value(Node *value)
{
	return IsA(value, Const) ? deparse_expression(value, NIL, false, false) :
							   "(computed)";
}

static void
explain_scan(ForeignScanState *node, ExplainState *explain)
{
	const TopicScan *scan = node->fdw_state;
	ForeignScan *plan = (ForeignScan *) node->ss.ps.plan;
	List *columns = NIL;
	List *searched = NIL;
	List *key_patterns = NIL;
	const char *access = "full scan";

	for (int i = 0; i < list_length(scan->values); i++)
	{
		MqColumn column = scan->conditions[i].column;

		if (column == MQ_COL_BODY)
			searched = lappend(searched,
							   describe_value(list_nth(plan->fdw_exprs, i)));
		else if (mq_condition_is_search(&scan->conditions[i]))
			key_patterns = lappend(key_patterns,
								   describe_value(
									   list_nth(plan->fdw_exprs, i)));
		else if (scan->lookup_condition < 0 || i == scan->lookup_condition ||
				 column == MQ_COL_STORED_AT || column == MQ_COL_LOG_OFFSET)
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
	if (key_patterns != NIL)
		ExplainPropertyList("Key Search", key_patterns, explain);
	if (searched != NIL)
		ExplainPropertyList("Body Search", searched, explain);
	if (explain->verbose)
		ExplainPropertyBool("Paging", scan->mode != MQ_READ_ALL, explain);
}

void
mq_fdw_install_scanning(void)
{
	next_start_hook = ExecutorStart_hook;
	ExecutorStart_hook = start_executor;
}

void
mq_fdw_add_scanning(FdwRoutine *routine)
{
	routine->BeginForeignScan = begin_scan;
	routine->IterateForeignScan = next_tuple;
	routine->RecheckForeignScan = recheck;
	routine->ReScanForeignScan = reset_scan;
	routine->EndForeignScan = reset_scan;
	routine->EstimateDSMForeignScan = estimate_shared;
	routine->InitializeDSMForeignScan = initialize_shared;
	routine->ReInitializeDSMForeignScan = initialize_shared;
	routine->InitializeWorkerForeignScan = attach_shared;
	routine->ExplainForeignScan = explain_scan;
}
