/*
 * stream_node.c
 *	  A plan node that streams mq_messages() and mq_find_key() in FROM.
 *
 * A Function Scan runs its function to the end before it returns a row.  This
 * node takes its place, and builds only the columns that the query uses.  It
 * scans no relation, so its scan tuple is described by custom_scan_tlist.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/sysattr.h"
#include "catalog/pg_language.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "nodes/extensible.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/restrictinfo.h"
#include "optimizer/tlist.h"
#include "parser/parsetree.h"
#include "utils/memutils.h"
#include "utils/syscache.h"
#include "utils/typcache.h"

#include "api/sql_read.h"
#include "api/stream_node.h"

#define WHOLE_ROW 0
#define ORDINALITY (MQ_COLUMNS + 1)

typedef struct StreamState
{
	CustomScanState node;
	SetExprState *call;
	TupleDesc row_type;
	uint32 columns;
	MemoryContext context; /* of the stream */
	MqStream *stream;	   /* NULL until the first row is asked for */
	int64 ordinality;
} StreamState;

static Node *create_state(CustomScan *plan);

static const CustomScanMethods messages_methods = {"mq_messages",
												   create_state};
static const CustomScanMethods find_key_methods = {"mq_find_key",
												   create_state};
static set_rel_pathlist_hook_type next_pathlist_hook;

static CustomScan *
plan_of(const StreamState *state)
{
	return (CustomScan *) state->node.ss.ps.plan;
}

static void
begin_scan(CustomScanState *node, EState *estate, int flags)
{
	StreamState *state = (StreamState *) node;
	FuncExpr *call = linitial_node(FuncExpr, plan_of(state)->custom_exprs);
	ListCell *cell;

	(void) flags;

	/* This checks the EXECUTE privilege, too. */
	state->call = ExecInitFunctionResultSet((Expr *) call,
											node->ss.ps.ps_ExprContext,
											&node->ss.ps);
	state->row_type = state->call->funcResultDesc;
	mq_check_message_columns(state->row_type, 0);
	state->context = AllocSetContextCreate(estate->es_query_cxt,
										   "mqstore stream",
										   ALLOCSET_DEFAULT_SIZES);
	foreach(cell, plan_of(state)->custom_scan_tlist)
	{
		int column =
			castNode(Var, lfirst_node(TargetEntry, cell)->expr)->varattno;

		state->columns |= column == WHOLE_ROW ? MQ_ALL_COLUMNS :
												1U << (column - 1);
	}
}

static void
start_stream(StreamState *state)
{
	FunctionCallInfo fcinfo = state->call->fcinfo;
	ExprContext *expressions = state->node.ss.ps.ps_ExprContext;
	MemoryContext caller;
	ListCell *cell;

	foreach(cell, state->call->args)
	{
		NullableDatum *arg = &fcinfo->args[foreach_current_index(cell)];

		arg->value = ExecEvalExprSwitchContext(lfirst(cell), expressions,
											   &arg->isnull);
	}
	caller = MemoryContextSwitchTo(state->context);
	state->stream = mq_stream_begin(fcinfo, plan_of(state)->methods ==
												&find_key_methods);
	state->stream->source.columns = state->columns;
	MemoryContextSwitchTo(caller);
}

static void
fill_slot(StreamState *state, const MqMessage *message, TupleTableSlot *slot)
{
	Datum values[ORDINALITY + 1];
	bool nulls[ORDINALITY + 1] = {0};
	ListCell *cell;

	mq_row_of(message, &state->stream->source, &values[1], &nulls[1]);
	values[ORDINALITY] = Int64GetDatum(++state->ordinality);
	foreach(cell, plan_of(state)->custom_scan_tlist)
	{
		int column = ((Var *) ((TargetEntry *) lfirst(cell))->expr)->varattno;

		if (column == WHOLE_ROW)
			values[column] = HeapTupleGetDatum(
				heap_form_tuple(state->row_type, &values[1], &nulls[1]));
		slot->tts_values[foreach_current_index(cell)] = values[column];
		slot->tts_isnull[foreach_current_index(cell)] = nulls[column];
	}
	ExecStoreVirtualTuple(slot);
}

/* Not ExecScan(), which in a recheck takes a node like this for a join. */
static TupleTableSlot *
next_tuple(CustomScanState *node)
{
	StreamState *state = (StreamState *) node;
	PlanState *plan = &node->ss.ps;
	TupleTableSlot *slot = node->ss.ss_ScanTupleSlot;

	if (!state->stream)
		start_stream(state);
	for (;;)
	{
		MemoryContext caller;
		MqMessage message;
		bool found;

		ResetExprContext(plan->ps_ExprContext);
		ExecClearTuple(slot);
		caller = MemoryContextSwitchTo(
			plan->ps_ExprContext->ecxt_per_tuple_memory);
		found = mq_stream_next(state->stream, plan->state->es_snapshot,
							   &message);
		if (found)
			fill_slot(state, &message, slot);
		MemoryContextSwitchTo(caller);
		if (!found)
			return NULL;

		plan->ps_ExprContext->ecxt_scantuple = slot;
		if (ExecQual(plan->qual, plan->ps_ExprContext))
			return plan->ps_ProjInfo ? ExecProject(plan->ps_ProjInfo) : slot;
		InstrCountFiltered1(plan, 1);
	}
}

static void
reset_scan(CustomScanState *node)
{
	StreamState *state = (StreamState *) node;

	MemoryContextReset(state->context);
	state->stream = NULL;
	state->ordinality = 0;
}

static Node *
create_state(CustomScan *plan)
{
	static const CustomExecMethods methods = {.CustomName = "mqstore stream",
											  .BeginCustomScan = begin_scan,
											  .ExecCustomScan = next_tuple,
											  .EndCustomScan = reset_scan,
											  .ReScanCustomScan = reset_scan};
	StreamState *state = (StreamState *) newNode(sizeof(StreamState),
												 T_CustomScanState);

	(void) plan;
	state->node.methods = &methods;
	return (Node *) state;
}

/* NULL unless the entry is a plain call of one of our two functions. */
static const CustomScanMethods *
methods_for(const RangeTblEntry *entry, FuncExpr **call)
{
	const CustomScanMethods *methods = NULL;
	Form_pg_proc function;
	HeapTuple tuple;
	FmgrInfo info;

	if (entry->rtekind != RTE_FUNCTION || list_length(entry->functions) != 1)
		return NULL;
	*call = (FuncExpr *) linitial_node(RangeTblFunction, entry->functions)
				->funcexpr;
	if (!IsA(*call, FuncExpr) || !(*call)->funcretset)
		return NULL;

	tuple = SearchSysCache1(PROCOID, ObjectIdGetDatum((*call)->funcid));
	if (!tuple)
		return NULL;
	function = (Form_pg_proc) GETSTRUCT(tuple);
	if (function->prolang == ClanguageId &&
		strncmp(NameStr(function->proname), "mq_", 3) == 0)
	{
		fmgr_info((*call)->funcid, &info);
		methods = info.fn_addr == mq_messages ? &messages_methods :
				  info.fn_addr == mq_find_key ? &find_key_methods :
												NULL;
	}
	ReleaseSysCache(tuple);
	return methods;
}

static Plan *
create_plan_node(PlannerInfo *root, RelOptInfo *relation, CustomPath *path,
				 List *targets, List *clauses, List *children)
{
	CustomScan *plan = makeNode(CustomScan);
	List *quals = extract_actual_clauses(clauses, false);
	List *expressions = list_concat_copy(path->path.pathtarget->exprs, quals);
	FuncExpr *call = NULL;
	ListCell *cell;

	(void) children;
	plan->methods = methods_for(planner_rt_fetch(relation->relid, root),
								&call);
	plan->flags = path->flags;
	plan->custom_exprs = list_make1(call);
	plan->scan.plan.targetlist = targets;
	plan->scan.plan.qual = quals;
	foreach(cell,
			pull_var_clause((Node *) expressions, PVC_RECURSE_PLACEHOLDERS))
		if ((Index) lfirst_node(Var, cell)->varno == relation->relid)
			plan->custom_scan_tlist =
				add_to_flat_tlist(plan->custom_scan_tlist,
								  list_make1(lfirst(cell)));
	return &plan->scan.plan;
}

/* With ORDINALITY, the whole row is of a type that only a Function Scan makes. */
static bool
uses_whole_row(const RelOptInfo *relation)
{
	Bitmapset *columns = NULL;
	ListCell *cell;

	pull_varattnos((Node *) relation->reltarget->exprs, relation->relid,
				   &columns);
	foreach(cell, relation->baserestrictinfo)
		pull_varattnos((Node *) lfirst_node(RestrictInfo, cell)->clause,
					   relation->relid, &columns);
	return bms_is_member(WHOLE_ROW - FirstLowInvalidHeapAttributeNumber,
						 columns);
}

static void
replace_path(PlannerInfo *root, RelOptInfo *relation, Index index,
			 RangeTblEntry *entry)
{
	static const CustomPathMethods methods = {.CustomName = "mqstore stream",
											  .PlanCustomPath =
												  create_plan_node};
	CustomPath *path;
	FuncExpr *call;

	if (next_pathlist_hook)
		next_pathlist_hook(root, relation, index, entry);

	/* Rechecking a locked row needs the Function Scan's copy of ours. */
	if (entry->rtekind != RTE_FUNCTION || root->rowMarks != NIL ||
		list_length(relation->pathlist) != 1 ||
		((Path *) linitial(relation->pathlist))->pathtype != T_FunctionScan ||
		!methods_for(entry, &call) ||
		(entry->funcordinality && uses_whole_row(relation)))
		return;

	path = makeNode(CustomPath);
	path->path = *(Path *) linitial(relation->pathlist);
	path->path.type = T_CustomPath;
	path->path.pathtype = T_CustomScan;
	path->path.parallel_safe = false;
	path->flags = CUSTOMPATH_SUPPORT_PROJECTION;
	path->methods = &methods;
	relation->pathlist = list_make1(path);
}

void
mq_stream_install(void)
{
	RegisterCustomScanMethods(&messages_methods);
	RegisterCustomScanMethods(&find_key_methods);
	next_pathlist_hook = set_rel_pathlist_hook;
	set_rel_pathlist_hook = replace_path;
}
