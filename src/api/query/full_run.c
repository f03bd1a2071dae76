/*
 * full_run.c
 *	  Knowing beforehand that a statement will read all rows of its pull.
 *
 * Such a pull may take many messages at a time, and nobody can tell.  A plan node
 * is not told whether a cursor or a caller's row count will stop it, so we look
 * when the executor is run.  Only the plainest plans count: in any other, each
 * row costs enough to make the group's lock unimportant.
 */
#include "postgres.h"

#include "access/transam.h"
#include "catalog/pg_proc.h"
#include "executor/executor.h"
#include "nodes/extensible.h"
#include "nodes/nodeFuncs.h"
#include "utils/lsyscache.h"

#include "api/query/full_run.h"
#include "compat.h"

static ExecutorRun_hook_type next_run_hook;

/* Of the innermost such statement that is running, or NULL. */
static const EState *full_run;

static bool
is_users(Oid object)
{
	return object >= FirstNormalObjectId;
}

static bool
has_users(const Oid *objects, int count)
{
	for (int i = 0; i < count; i++)
		if (is_users(objects[i]))
			return true;
	return false;
}

/* A user's function need not be volatile to call one that is. */
static bool
function_may_act(Oid function, void *argument)
{
	(void) argument;
	return is_users(function) ||
		   func_volatile(function) == PROVOLATILE_VOLATILE;
}

/* A user's type brings code too, such as its operators or a domain's checks. */
static bool
expression_may_act(Node *node, void *argument)
{
	if (!node || IsA(node, Var))
		return false;
	if (IsA(node, SortGroupClause))
		return is_users(((SortGroupClause *) node)->sortop) ||
			   is_users(((SortGroupClause *) node)->eqop);
	if (!IsA(node, List) && !IsA(node, TargetEntry) && !IsA(node, CaseWhen) &&
		(is_users(exprType(node)) ||
		 check_functions_in_node(node, function_may_act, NULL)))
		return true;
	return expression_tree_walker(node, expression_may_act, argument);
}

/* Whether a node may run code between rows that nacks, seeks or pulls. */
static bool
node_may_act(const Plan *plan)
{
	const Sort *sort = (const Sort *) plan;
	const Agg *agg = (const Agg *) plan;

	return (IsA(plan, Sort) &&
			has_users(sort->sortOperators, sort->numCols)) ||
		   (IsA(plan, Agg) && (agg->chain != NIL ||
							   has_users(agg->grpOperators, agg->numCols))) ||
		   expression_may_act((Node *) plan->targetlist, NULL) ||
		   expression_may_act((Node *) plan->qual, NULL);
}

/* Whether it is a pull, at most sorted or aggregated, and does nothing else. */
static bool
only_reads_a_pull(const PlannedStmt *statement)
{
	const Plan *plan = statement->planTree;

	while (IsA(plan, Agg) || IsA(plan, Sort))
		plan = outerPlan(plan);
	if (!IsA(plan, CustomScan) || statement->subplans != NIL ||
		strcmp(((const CustomScan *) plan)->methods->CustomName, "mq_pull") !=
			0)
		return false;
	for (plan = statement->planTree; plan; plan = outerPlan(plan))
		if (node_may_act(plan))
			return false;
	return true;
}

static void
run_executor(QueryDesc *query, ScanDirection direction,
			 uint64 count MQ_LAST_RUN_PARAMETER)
{
	ExecutorRun_hook_type run = next_run_hook ? next_run_hook :
												standard_ExecutorRun;
	const EState *outer = full_run;

	if (count != 0 || !ScanDirectionIsForward(direction) ||
		!only_reads_a_pull(query->plannedstmt))
	{
		run(query, direction, count MQ_LAST_RUN_ARGUMENT);
		return;
	}
	full_run = query->estate;
	PG_TRY();
	{
		run(query, direction, count MQ_LAST_RUN_ARGUMENT);
	}
	PG_FINALLY();
	{
		full_run = outer;
	}
	PG_END_TRY();
}

bool
mq_is_in_full_run(const EState *estate)
{
	return estate && estate == full_run;
}

void
mq_full_run_install(void)
{
	next_run_hook = ExecutorRun_hook;
	ExecutorRun_hook = run_executor;
}
