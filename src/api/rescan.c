/*
 * rescan.c
 *	  What a plan node can know of its rescans beforehand.
 *
 * EXEC_FLAG_REWIND does not tell: the inner side of a nested loop with
 * parameters, or a correlated subquery, is scanned again without it.
 */
#include "postgres.h"

#include "nodes/nodeFuncs.h"

#include "api/rescan.h"

/* Whether one run of a plan reaches a node in it, and only once. */
static bool
runs_once(const Plan *plan, const Plan *node)
{
	ListCell *cell;

	if (!plan || plan == node)
		return plan != NULL;
	if (IsA(plan, SubqueryScan))
		return runs_once(((const SubqueryScan *) plan)->subplan, node);
	if (IsA(plan, Append))
		foreach(cell, ((const Append *) plan)->appendplans)
			if (runs_once(lfirst(cell), node))
				return true;
	return runs_once(plan->lefttree, node) ||
		   (!IsA(plan, NestLoop) && !IsA(plan, RecursiveUnion) &&
			runs_once(plan->righttree, node));
}

/* False if in doubt.  The caller looks at EXEC_FLAG_REWIND for itself. */
bool
mq_is_scanned_once(const PlannedStmt *statement, const Plan *node)
{
	ListCell *cell;

	/* These are the CTEs and the uncorrelated subqueries. */
	foreach(cell, statement->subplans)
	{
		const Plan *plan = lfirst(cell);

		if (plan && bms_is_empty(plan->extParam) &&
			!bms_is_member(foreach_current_index(cell) + 1,
						   statement->rewindPlanIDs) &&
			runs_once(plan, node))
			return true;
	}
	return runs_once(statement->planTree, node);
}

typedef struct ParamSearch
{
	const PlannedStmt *statement;
	Bitmapset *params;
} ParamSearch;

static bool
find_params(Node *node, void *argument)
{
	ParamSearch *search = argument;

	if (!node)
		return false;
	if (IsA(node, Param) && ((Param *) node)->paramkind == PARAM_EXEC)
		search->params = bms_add_member(search->params,
										((Param *) node)->paramid);
	else if (IsA(node, SubPlan))
		search->params =
			bms_add_members(search->params,
							exec_subplan_get_plan(search->statement,
												  (SubPlan *) node)
								->extParam);
	return expression_tree_walker(node, find_params, search);
}

/* The executor's parameters that an expression depends on. */
Bitmapset *
mq_params_of(const PlannedStmt *statement, Node *expression)
{
	ParamSearch search = {statement, NULL};

	(void) find_params(expression, &search);
	return search.params;
}
