/*
 * wrapped_pull.c
 *	  Noticing that a cursor's rows come from a pull inside a function.
 *
 * Such a pull belongs to another query, at any depth, and knows nothing of the
 * cursor.  So the cursor's plan nodes that call set-returning functions are made
 * to compare the session's count of pulled rows before and after each call, and
 * to tell held_cursor.c and undone_cursor.c.
 *
 * What a function does with its messages cannot be seen.  One that returns a set
 * is taken to hand them on, and any other to have finished with them.
 */
#include "postgres.h"

#include "access/transam.h"
#include "executor/executor.h"
#include "lib/ilist.h"
#include "nodes/nodeFuncs.h"
#include "tcop/pquery.h"

#include "api/held_cursor.h"
#include "api/sql/sql_pull.h"
#include "api/stream_node.h"
#include "api/undone_cursor.h"
#include "api/wrapped_pull.h"
#include "compat.h"

/* It is in the memory of its query. */
typedef struct Watched
{
	dlist_node link;
	MemoryContextCallback at_end;
	Portal portal;
	PlanState *node;
	ExecProcNodeMtd next_row; /* the node's own function */
} Watched;

static ExecutorRun_hook_type next_run_hook;

/* The last to be used comes first. */
static dlist_head watched_nodes = DLIST_STATIC_INIT(watched_nodes);

static Watched *
find_watched(const PlanState *node)
{
	dlist_iter iter;

	dlist_foreach(iter, &watched_nodes)
	{
		Watched *watched = dlist_container(Watched, link, iter.cur);

		if (watched->node != node)
			continue;
		dlist_move_head(&watched_nodes, &watched->link);
		return watched;
	}
	return NULL;
}

static void
forget(void *argument)
{
	dlist_delete(&((Watched *) argument)->link);
}

static TupleTableSlot *
run_watched(PlanState *node)
{
	const Watched *watched = find_watched(node);
	MqPullCounts before = mq_pull_counts;
	TupleTableSlot *row = watched->next_row(node);
	bool has_consumed = mq_pull_counts.consumed != before.consumed;
	bool has_leased = mq_pull_counts.leased != before.leased;

	if (has_consumed)
		mq_guard_note_wrapped(watched->portal, before.consumed + 1,
							  mq_pull_counts.consumed);
	if (has_consumed || has_leased)
		mq_cursor_note_wrapped(watched->portal, has_leased);
	return row;
}

static TupleTableSlot *
next_bare_row(ScanState *scan)
{
	ExprState *condition = scan->ps.qual;
	ProjectionInfo *projection = scan->ps.ps_ProjInfo;
	TupleTableSlot *row;

	scan->ps.qual = NULL;
	scan->ps.ps_ProjInfo = NULL;
	row = run_watched(&scan->ps);
	scan->ps.qual = condition;
	scan->ps.ps_ProjInfo = projection;
	return row;
}

/*
 * A scan also computes WHERE and the select list, whose pulls must not count, as
 * in "SELECT work(t) FROM tenants() t".  A recheck has plan nodes of its own.
 */
static TupleTableSlot *
run_watched_scan(PlanState *node)
{
	return ExecScan((ScanState *) node, next_bare_row, NULL);
}

static bool
is_users_function(Oid function, void *argument)
{
	(void) argument;
	return function >= FirstNormalObjectId;
}

static bool
calls_users_function(Node *node, void *argument)
{
	return node &&
		   (check_functions_in_node(node, is_users_function, NULL) ||
			expression_tree_walker(node, calls_users_function, argument));
}

/* Arguments count, as in unnest(next_batch()).  A pull reports for itself. */
static bool
may_wrap_pull(Node *call)
{
	return expression_returns_set(call) && calls_users_function(call, NULL) &&
		   !mq_is_pull(call);
}

static bool
needs_watching(const Plan *plan)
{
	ListCell *cell;

	if (IsA(plan, FunctionScan))
		foreach(cell, ((const FunctionScan *) plan)->functions)
			if (may_wrap_pull(lfirst_node(RangeTblFunction, cell)->funcexpr))
				return true;
	if (IsA(plan, ProjectSet))
		foreach(cell, plan->targetlist)
			if (may_wrap_pull((Node *) lfirst_node(TargetEntry, cell)->expr))
				return true;
	return IsA(plan, TableFuncScan);
}

static bool
watch_nodes(PlanState *node, void *portal)
{
	if (needs_watching(node->plan) && !find_watched(node))
	{
		MemoryContext context = node->state->es_query_cxt;
		Watched *watched = MemoryContextAlloc(context, sizeof(Watched));

		*watched = (Watched){.at_end = {.func = forget, .arg = watched},
							 .portal = portal,
							 .node = node,
							 .next_row = node->ExecProcNodeReal};
		MemoryContextRegisterResetCallback(context, &watched->at_end);
		dlist_push_head(&watched_nodes, &watched->link);
		ExecSetExecProcNode(node, IsA(node, ProjectSetState) ?
									  run_watched :
									  run_watched_scan);
	}
	return planstate_tree_walker(node, watch_nodes, portal);
}

/* Only a portal that can give rows after its first run is watched. */
static void
run_executor(QueryDesc *query, ScanDirection direction,
			 uint64 count MQ_LAST_RUN_PARAMETER)
{
	ExecutorRun_hook_type run = next_run_hook ? next_run_hook :
												standard_ExecutorRun;
	Portal portal = ActivePortal;

	if (portal && portal->queryDesc == query && !query->already_executed &&
		(count != 0 || portal->portalPinned ||
		 (portal->cursorOptions & (CURSOR_OPT_HOLD | CURSOR_OPT_SCROLL))))
		(void) watch_nodes(query->planstate, portal);
	run(query, direction, count MQ_LAST_RUN_ARGUMENT);
}

void
mq_wrapped_pull_install(void)
{
	next_run_hook = ExecutorRun_hook;
	ExecutorRun_hook = run_executor;
}
