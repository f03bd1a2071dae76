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

/*
 * Whether one run of a plan reaches a node in it, and only once.  That can be
 * through a CTE or an InitPlan, but no SubPlan: even one that is hashed runs
 * again for each copy of its expression, as in each partition's scan.
 */
static bool
runs_once(const PlannedStmt *statement, const Plan *plan, const Plan *node)
{
	ListCell *cell;

	if (!plan || plan == node)
		return plan != NULL;
	foreach(cell, plan->initPlan)
	{
		const Plan *first = exec_subplan_get_plan(statement,
												  lfirst_node(SubPlan, cell));

		if (first && bms_is_empty(first->extParam) &&
			runs_once(statement, first, node))
			return true;
	}
	if (IsA(plan, SubqueryScan))
		return runs_once(statement, ((const SubqueryScan *) plan)->subplan,
						 node);
	if (IsA(plan, Append))
		foreach(cell, ((const Append *) plan)->appendplans)
			if (runs_once(statement, lfirst(cell), node))
				return true;
	return runs_once(statement, plan->lefttree, node) ||
		   (!IsA(plan, NestLoop) && !IsA(plan, RecursiveUnion) &&
			runs_once(statement, plan->righttree, node));
}

/* False if in doubt.  The caller looks at EXEC_FLAG_REWIND for itself. */
bool
mq_is_scanned_once(const PlannedStmt *statement, const Plan *node)
{
	return runs_once(statement, statement->planTree, node);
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
