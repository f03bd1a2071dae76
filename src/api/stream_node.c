/*
 * stream_node.c
 *	  A plan node that runs the functions of stream.h in FROM.
 *
 * A Function Scan runs its function to the end before it returns a row.  This
 * node takes its place, and builds only the columns that the query uses.  It
 * scans no relation, so its scan tuple is described by custom_scan_tlist.
 *
 * A rescan starts a reading function again.  A pull would give other rows, so
 * where the plan can rescan it, its rows are kept, and are shown again unless
 * its arguments have changed.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/sysattr.h"
#include "catalog/pg_language.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "executor/instrument.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "nodes/extensible.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/restrictinfo.h"
#include "optimizer/tlist.h"
#include "parser/parsetree.h"
#include "utils/memutils.h"
#include "utils/syscache.h"
#include "utils/tuplestore.h"
#include "utils/typcache.h"

#include "api/fdw/fdw_condition.h"
#include "api/query/paging.h"
#include "api/rescan.h"
#include "api/sql/sql_operator.h"
#include "api/sql/sql_pending.h"
#include "api/sql/sql_pull.h"
#include "api/sql/sql_read.h"
#include "api/stream_node.h"
#include "compat.h"

#define WHOLE_ROW 0

/* For a larger LIMIT it is as good to read them all. */
#define MAX_FIRST_DUE 10000

typedef struct Streamed
{
	CustomScanMethods methods; /* first, for a plan points at these */
	const MqStreamKind *kind;
} Streamed;

typedef struct StreamState
{
	CustomScanState node;
	const MqStreamKind *kind;
	SetExprState *call;
	TupleDesc row_type;
	uint32 columns;		   /* of mq_message */
	MemoryContext context; /* of the stream */
	MqStream *stream;	   /* NULL until the first row is asked for */
	int64 ordinality;

	/* For a pull that can be rescanned. */
	Tuplestorestate *kept;
	TupleTableSlot *kept_slot;
	Bitmapset *params; /* of its arguments */

	/* In the recheck of a locked row: the row of ours that it was joined to. */
	TupleTableSlot *joined;
} StreamState;

static Node *create_state(CustomScan *plan);

static const Streamed streamed[] =
	{{{"mq_messages", create_state}, &mq_messages_stream},
	 {{"mq_find_key", create_state}, &mq_find_key_stream},
	 {{"mq_pull", create_state}, &mq_pull_stream},
	 {{"mq_next", create_state}, &mq_next_stream},
	 {{"mq_peek", create_state}, &mq_peek_stream},
	 {{"mq_pending", create_state}, &mq_pending_stream},
	 {{"mq_dead_letters", create_state}, &mq_dead_letters_stream}};
static set_rel_pathlist_hook_type next_pathlist_hook;

static CustomScan *
plan_of(const StreamState *state)
{
	return (CustomScan *) state->node.ss.ps.plan;
}

/* In the range table. */
static Index
entry_of(const StreamState *state)
{
	return bms_singleton_member(plan_of(state)->custom_relids);
}

static void
begin_scan(CustomScanState *node, EState *estate, int flags)
{
	StreamState *state = (StreamState *) node;
	FuncExpr *call = linitial_node(FuncExpr, plan_of(state)->custom_exprs);
	int leading = state->kind->leading_columns;
	ListCell *cell;

	/* This checks the EXECUTE privilege, too. */
	state->call = ExecInitFunctionResultSet((Expr *) call,
											node->ss.ps.ps_ExprContext,
											&node->ss.ps);
	state->row_type = BlessTupleDesc(state->call->funcResultDesc);
	mq_check_message_columns(state->row_type, leading);
	state->context = AllocSetContextCreate(estate->es_query_cxt,
										   "mqstore stream",
										   ALLOCSET_DEFAULT_SIZES);
	foreach(cell, plan_of(state)->custom_scan_tlist)
	{
		int column =
			castNode(Var, lfirst_node(TargetEntry, cell)->expr)->varattno;

		state->columns |= column == WHOLE_ROW ? MQ_ALL_COLUMNS :
												1U << (column - 1) >> leading;
	}

	if (state->kind->end &&
		((flags & EXEC_FLAG_REWIND) ||
		 !mq_is_scanned_once(estate->es_plannedstmt, node->ss.ps.plan)))
	{
		state->kept = tuplestore_begin_heap(false, false, work_mem);
		state->kept_slot = ExecInitExtraTupleSlot(estate,
												  node->ss.ss_ScanTupleSlot
													  ->tts_tupleDescriptor,
												  &TTSOpsMinimalTuple);
		state->params = mq_params_of(estate->es_plannedstmt, (Node *) call);
	}
}

/* Each condition is a list of its packed form and its Const. */
static List *
searches_for(List *conditions)
{
	MqScanBounds bounds = MQ_WHOLE_TOPIC;
	ListCell *cell;

	foreach(cell, conditions)
	{
		MqCondition condition = mq_condition_unpack(linitial(lfirst(cell)));
		const Const *value = lsecond(lfirst(cell));

		mq_narrow_bounds(&bounds, &condition,
						 (NullableDatum){value->constvalue,
										 value->constisnull});
	}
	return bounds.filter.searches;
}

static void
start_stream(StreamState *state)
{
	FunctionCallInfo fcinfo = state->call->fcinfo;
	ExprContext *expressions = state->node.ss.ps.ps_ExprContext;
	ReturnSetInfo set = {.type = T_ReturnSetInfo, .econtext = expressions};
	EState *estate = state->node.ss.ps.state;
	MemoryContext caller;
	ListCell *cell;

	if (estate->es_epq_active &&
		estate->es_epq_active->relsubs_rowmark[entry_of(state) - 1])
	{
		caller = MemoryContextSwitchTo(estate->es_query_cxt);
		state->joined = ExecInitExtraTupleSlot(estate, state->row_type,
											   &TTSOpsVirtual);
		MemoryContextSwitchTo(caller);
		return;
	}
	foreach(cell, state->call->args)
	{
		NullableDatum *arg = &fcinfo->args[foreach_current_index(cell)];

		arg->value = ExecEvalExprSwitchContext(lfirst(cell), expressions,
											   &arg->isnull);
	}
	caller = MemoryContextSwitchTo(state->context);
	fcinfo->resultinfo = (Node *) &set;
	state->stream = state->kind->begin(fcinfo);
	fcinfo->resultinfo = NULL;
	state->stream->source.columns = state->columns;
	state->stream->mode = intVal(linitial(plan_of(state)->custom_private));
	state->stream->first_due = intVal(lsecond(plan_of(state)->custom_private));
	state->stream->searches = searches_for(
		lthird(plan_of(state)->custom_private));
	MemoryContextSwitchTo(caller);
}

static bool
next_values(StreamState *state, Datum *values, bool *nulls)
{
	EState *estate = state->node.ss.ps.state;
	int count = state->row_type->natts;

	if (!state->joined)
		return state->kind->next(state->stream, estate->es_snapshot, values,
								 nulls);
	if (state->ordinality > 0 ||
		!EvalPlanQualFetchRowMark(estate->es_epq_active, entry_of(state),
								  state->joined))
		return false;
	memcpy(values, state->joined->tts_values, count * sizeof(Datum));
	memcpy(nulls, state->joined->tts_isnull, count * sizeof(bool));
	return true;
}

/* False at the end.  Column 0 is the whole row, and the last the ordinality. */
static bool
fill_slot(StreamState *state, TupleTableSlot *slot)
{
	Datum values[MQ_MAX_STREAM_COLUMNS + 2];
	bool nulls[MQ_MAX_STREAM_COLUMNS + 2] = {0};
	ListCell *cell;

	if (state->kept && !state->joined && !tuplestore_ateof(state->kept) &&
		tuplestore_gettupleslot(state->kept, true, false, state->kept_slot))
	{
		ExecCopySlot(slot, state->kept_slot);
		return true;
	}
	if (!next_values(state, &values[1], &nulls[1]))
		return false;
	values[state->row_type->natts + 1] = Int64GetDatum(++state->ordinality);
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
	if (state->kept && !state->joined)
		tuplestore_puttupleslot(state->kept, slot);
	return true;
}

/* Not ExecScan(), which in a recheck takes a node like this for a join. */
static TupleTableSlot *
next_tuple(CustomScanState *node)
{
	StreamState *state = (StreamState *) node;
	PlanState *plan = &node->ss.ps;
	TupleTableSlot *slot = node->ss.ss_ScanTupleSlot;

	if (!state->stream && !state->joined)
		start_stream(state);
	for (;;)
	{
		MemoryContext caller;
		bool found;

		ResetExprContext(plan->ps_ExprContext);
		ExecClearTuple(slot);
		caller = MemoryContextSwitchTo(
			plan->ps_ExprContext->ecxt_per_tuple_memory);
		found = fill_slot(state, slot);
		MemoryContextSwitchTo(caller);
		if (!found)
			return NULL;

		plan->ps_ExprContext->ecxt_scantuple = slot;
		if (ExecQual(plan->qual, plan->ps_ExprContext))
			break;
		InstrCountFiltered1(plan, 1);
	}
	if (state->stream)
		state->stream->accepted++;
	return plan->ps_ProjInfo ? ExecProject(plan->ps_ProjInfo) : slot;
}

static void
end_stream(StreamState *state)
{
	if (state->stream && state->kind->end)
		state->kind->end(state->stream);
	MemoryContextReset(state->context);
	state->stream = NULL;
	state->ordinality = 0;
}

static void
rescan(CustomScanState *node)
{
	StreamState *state = (StreamState *) node;

	if (!state->stream)
	{
		state->ordinality = 0;
		return;
	}
	if (state->kind->end && !state->kept)
		elog(ERROR, "unexpected rescan of a pull");
	if (state->kept && !bms_overlap(node->ss.ps.chgParam, state->params))
	{
		tuplestore_rescan(state->kept);
		return;
	}
	if (state->kept)
		tuplestore_clear(state->kept);
	end_stream(state);
}

static void
end_scan(CustomScanState *node)
{
	StreamState *state = (StreamState *) node;

	end_stream(state);
	if (state->kept)
		tuplestore_end(state->kept);
}

static Node *
create_state(CustomScan *plan)
{
	static const CustomExecMethods methods = {.CustomName = "mqstore stream",
											  .BeginCustomScan = begin_scan,
											  .ExecCustomScan = next_tuple,
											  .EndCustomScan = end_scan,
											  .ReScanCustomScan = rescan};
	StreamState *state = (StreamState *) newNode(sizeof(StreamState),
												 T_CustomScanState);

	state->kind = ((const Streamed *) plan->methods)->kind;
	state->node.methods = &methods;
	return (Node *) state;
}

/* NULL unless the expression is a call of one of those functions. */
static const Streamed *
streamed_by(const Node *expression)
{
	const FuncExpr *call = (const FuncExpr *) expression;
	const Streamed *found = NULL;
	Form_pg_proc function;
	HeapTuple tuple;
	FmgrInfo info;

	if (!IsA(call, FuncExpr) || !call->funcretset)
		return NULL;
	tuple = SearchSysCache1(PROCOID, ObjectIdGetDatum(call->funcid));
	if (!tuple)
		return NULL;
	function = (Form_pg_proc) GETSTRUCT(tuple);
	if (function->prolang == ClanguageId &&
		strncmp(NameStr(function->proname), "mq_", 3) == 0)
	{
		fmgr_info(call->funcid, &info);
		for (size_t i = 0; i < lengthof(streamed); i++)
			if (info.fn_addr == streamed[i].kind->function)
				found = &streamed[i];
	}
	ReleaseSysCache(tuple);
	return found;
}

bool
mq_is_pull(const Node *expression)
{
	const Streamed *found = streamed_by(expression);

	return found && found->kind->end;
}

static FuncExpr *
first_call(const RangeTblEntry *entry)
{
	return (FuncExpr *) linitial_node(RangeTblFunction, entry->functions)
		->funcexpr;
}

/* Those of mq_messages' conditions that its scan can try first. */
static List *
body_conditions(List *quals, Index relid)
{
	List *conditions = NIL;
	MqCondition condition;
	ListCell *cell;

	foreach(cell, quals)
		if (mq_condition_of(lfirst(cell), relid, &condition) &&
			condition.column == MQ_COL_BODY && IsA(condition.value, Const))
			conditions = lappend(conditions,
								 list_make2(mq_condition_pack(&condition),
											condition.value));
	return conditions;
}

static Plan *
create_plan_node(PlannerInfo *root, RelOptInfo *relation, CustomPath *path,
				 List *targets, List *clauses, List *children)
{
	CustomScan *plan = makeNode(CustomScan);
	List *quals = extract_actual_clauses(clauses, false);
	List *expressions = list_concat_copy(path->path.pathtarget->exprs, quals);
	const RangeTblEntry *entry = planner_rt_fetch(relation->relid, root);
	FuncExpr *call = first_call(entry);
	const Streamed *found = streamed_by((Node *) call);
	bool is_scan = found->kind == &mq_messages_stream;
	ListCell *cell;

	(void) children;
	plan->methods = &found->methods;
	plan->flags = path->flags;
	plan->custom_exprs = list_make1(call);

	/* Citus takes the first item of any custom scan's list for a node. */
	plan->custom_private =
		list_make3(makeInteger(mq_read_mode(root, relation, !is_scan)),
				   linitial(path->custom_private),
				   is_scan && !entry->funcordinality ?
					   body_conditions(quals, relation->relid) :
					   NIL);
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

/* The joins are planned after this, so it is not too late. */
static void
set_size(PlannerInfo *root, RelOptInfo *relation, double rows, Path *path)
{
	if (rows < 0)
		return;
	relation->tuples = clamp_row_est(rows);
	set_baserel_size_estimates(root, relation);
	if (path->param_info)
		path->param_info->ppi_rows =
			get_parameterized_baserel_size(root, relation,
										   path->param_info->ppi_clauses);
	cost_functionscan(path, root, relation, path->param_info);
}

static bool
is_absent_or_constant(const Node *expression)
{
	return !expression || IsA(expression, Const);
}

/* How many of mq_pending's rows the query keeps, if the first by due_at; or 0. */
static int
first_due(PlannerInfo *root, RelOptInfo *relation)
{
	const Query *query = root->parse;
	List *keys;

	/* With these, limit_tuples is no estimate, and counts this scan's rows. */
	if (root->limit_tuples < 1 || root->limit_tuples > MAX_FIRST_DUE ||
		!is_absent_or_constant(query->limitCount) ||
		!is_absent_or_constant(query->limitOffset) ||
		query->limitOption == LIMIT_OPTION_WITH_TIES ||
		!bms_equal(root->all_baserels, relation->relids) ||
		root->sort_pathkeys == NIL)
		return 0;
	keys = mq_column_order(root,
						   (Expr *) makeVar(relation->relid, MQ_DUE_AT_COLUMN,
											TIMESTAMPTZOID, -1, InvalidOid, 0),
						   lookup_type_cache(TIMESTAMPTZOID, TYPECACHE_LT_OPR)
							   ->lt_opr,
						   relation->relids);
	return compare_pathkeys(keys, root->sort_pathkeys) == PATHKEYS_EQUAL ?
			   (int) root->limit_tuples :
			   0;
}

static void
replace_path(PlannerInfo *root, RelOptInfo *relation, Index index,
			 RangeTblEntry *entry)
{
	static const CustomPathMethods methods = {.CustomName = "mqstore stream",
											  .PlanCustomPath =
												  create_plan_node};
	const Streamed *found;
	CustomPath *path;

	if (next_pathlist_hook)
		next_pathlist_hook(root, relation, index, entry);

	if (list_length(entry->functions) != 1 ||
		list_length(relation->pathlist) != 1 ||
		((Path *) linitial(relation->pathlist))->pathtype != T_FunctionScan ||
		!(found = streamed_by((Node *) first_call(entry))))
		return;
	if (found->kind == &mq_messages_stream)
		set_size(root, relation, mq_messages_estimate(root, first_call(entry)),
				 linitial(relation->pathlist));

	/* A statement that changes rows may change the messages that it reads. */
	if ((root->rowMarks != NIL && root->parse->commandType != CMD_SELECT) ||
		(entry->funcordinality && uses_whole_row(relation)))
		return;

	path = makeNode(CustomPath);
	path->path = *(Path *) linitial(relation->pathlist);
	path->path.type = T_CustomPath;
	path->path.pathtype = T_CustomScan;
	path->path.parallel_safe = false;
	path->flags = CUSTOMPATH_SUPPORT_PROJECTION;
	path->methods = &methods;
	path->custom_private = list_make1(makeInteger(
		found->kind == &mq_pending_stream && !entry->funcordinality ?
			first_due(root, relation) :
			0));
	relation->pathlist = list_make1(path);
}

void
mq_stream_install(void)
{
	for (size_t i = 0; i < lengthof(streamed); i++)
		RegisterCustomScanMethods(&streamed[i].methods);
	next_pathlist_hook = set_rel_pathlist_hook;
	set_rel_pathlist_hook = replace_path;
}
