/*
 * memoize.c
 *	  Keeping a plan from caching the rows of a pull.
 *
 * A LATERAL pull runs once for each outer row.  Under a Memoize node, outer rows
 * with equal arguments would all get the messages that the first one pulled.
 * The planner does without that node if a relation's columns or conditions are
 * volatile, but looks neither at a function in FROM nor into a subquery.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/paths.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "api/query/memoize.h"

static set_rel_pathlist_hook_type next_pathlist_hook;

/* By name, since a namesake in another schema only loses a cache. */
static bool
is_message_type(Oid type)
{
	HeapTuple tuple = SearchSysCache1(TYPEOID, ObjectIdGetDatum(type));
	bool matches;

	if (!tuple)
		elog(ERROR, "cache lookup failed for type %u", type);
	matches = strcmp(NameStr(((Form_pg_type) GETSTRUCT(tuple))->typname),
					 "mq_message") == 0;
	ReleaseSysCache(tuple);
	return matches;
}

/* Any volatile function that returns messages counts, for it may wrap a pull. */
static bool
may_pull(Node *node, PlannerInfo *root)
{
	if (!node)
		return false;
	if (IsA(node, Query))
		return query_tree_walker((Query *) node, may_pull, root, 0);
	if (IsA(node, SubPlan))
	{
		PlannerInfo *inner = list_nth(root->glob->subroots,
									  ((SubPlan *) node)->plan_id - 1);

		if (may_pull((Node *) inner->parse, root))
			return true;
	}
	if (IsA(node, FuncExpr) && is_message_type(exprType(node)) &&
		func_volatile(((FuncExpr *) node)->funcid) == PROVOLATILE_VOLATILE)
		return true;
	return expression_tree_walker(node, may_pull, root);
}

static void
mark_volatile(PlannerInfo *root, RelOptInfo *relation, Index index,
			  RangeTblEntry *entry)
{
	if (next_pathlist_hook)
		next_pathlist_hook(root, relation, index, entry);
	if (entry->lateral && (may_pull((Node *) entry->functions, root) ||
						   may_pull((Node *) entry->subquery, root)))
		relation->reltarget->has_volatile_expr = VOLATILITY_VOLATILE;
}

void
mq_memoize_install(void)
{
	next_pathlist_hook = set_rel_pathlist_hook;
	set_rel_pathlist_hook = mark_volatile;
}
