/*
 * paging.c
 *	  Telling from a query whether it reads a topic page by page.
 *
 * Whoever asks for the messages after an offset, or in the order of their
 * offsets, may go on from the last one.  The answer depends on the query alone,
 * and never on the plan.
 */
#include "postgres.h"

#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/paths.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/typcache.h"

#include "api/query/paging.h"
#include "compat.h"
#include "datum/row.h"

/* Through casts, such as the one to compare it with a numeric. */
static bool
is_offset(Node *expression, Index relid)
{
	const Var *var = (Var *) strip_implicit_coercions(expression);

	return IsA(var, Var) && (Index) var->varno == relid &&
		   var->varlevelsup == 0 &&
		   (var->varattno == MQ_COL_LOG_OFFSET + 1 ||
			var->varattno == MQ_COL_QUEUE_OFFSET + 1);
}

/* An operator's estimator says which way it compares, whatever its types. */
static bool
compares_from_below(Oid opno, Node *left, Node *right, Index relid)
{
	switch (get_oprrest(opno))
	{
		case F_SCALARGTSEL:
		case F_SCALARGESEL:
			return is_offset(left, relid);
		case F_SCALARLTSEL:
		case F_SCALARLESEL:
			return is_offset(right, relid);
		default:
			return false;
	}
}

/* Also "$1 IS NULL OR log_offset > $1", and "(queue, queue_offset) > (...)". */
static bool
is_lower_bound(Node *clause, Index relid)
{
	if (IsA(clause, RestrictInfo))
		return is_lower_bound((Node *) ((RestrictInfo *) clause)->clause,
							  relid);
	if (is_andclause(clause) || is_orclause(clause))
		return mq_has_lower_bound(((BoolExpr *) clause)->args, relid);
	if (is_opclause(clause) && list_length(((OpExpr *) clause)->args) == 2)
		return compares_from_below(((OpExpr *) clause)->opno,
								   get_leftop(clause), get_rightop(clause),
								   relid);
	if (IsA(clause, RowCompareExpr))
	{
		const RowCompareExpr *row = (RowCompareExpr *) clause;

		for (int i = 0; i < list_length(row->opnos); i++)
			if (compares_from_below(list_nth_oid(row->opnos, i),
									list_nth(row->largs, i),
									list_nth(row->rargs, i), relid))
				return true;
	}
	return false;
}

/* On log_offset or queue_offset. */
bool
mq_has_lower_bound(List *clauses, Index relid)
{
	ListCell *cell;

	foreach(cell, clauses)
		if (is_lower_bound(lfirst(cell), relid))
			return true;
	return false;
}

/* Whether an item of ORDER BY is a column, ascending. */
static bool
ascends_by(PlannerInfo *root, RelOptInfo *relation, int item, MqColumn column)
{
	Oid type = mq_column_type(column);
	const PathKey *wanted;
	List *keys;

	if (item >= list_length(root->sort_pathkeys))
		return false;
	wanted = list_nth(root->sort_pathkeys, item);
	keys = mq_column_order(root,
						   (Expr *) makeVar(relation->relid, column + 1, type,
											-1, InvalidOid, 0),
						   lookup_type_cache(type, TYPECACHE_LT_OPR)->lt_opr,
						   relation->relids);
	return keys != NIL &&
		   linitial_node(PathKey, keys)->pk_eclass == wanted->pk_eclass &&
		   mq_pathkey_ascends(wanted);
}

/* The planner turns min() into ORDER BY and LIMIT, which the user never wrote. */
static bool
is_for_min(const PlannerInfo *root)
{
	const TargetEntry *target = root->parse->targetList != NIL ?
									linitial(root->parse->targetList) :
									NULL;

	return root->parent_root && target && target->resname &&
		   strcmp(target->resname, "agg_target") == 0;
}

/* For a topic's table, or a function that returns its rows. */
MqReadMode
mq_read_mode(PlannerInfo *root, RelOptInfo *relation, bool is_by_key)
{
	int item;

	if (mq_has_lower_bound(relation->baserestrictinfo, relation->relid) ||
		mq_has_lower_bound(relation->joininfo, relation->relid))
		return MQ_READ_PAGE;
	if (is_by_key || root->sort_pathkeys == NIL || is_for_min(root))
		return MQ_READ_ALL;
	item = ascends_by(root, relation, 0, MQ_COL_QUEUE) ? 1 : 0;
	if (!ascends_by(root, relation, item, MQ_COL_LOG_OFFSET) &&
		!ascends_by(root, relation, item, MQ_COL_QUEUE_OFFSET))
		return MQ_READ_ALL;

	/* Only own sends can be equal in their offsets, so this asks for them. */
	return ascends_by(root, relation, item + 1, MQ_COL_SENT_AT) ?
			   MQ_READ_PAGE_AND_OWN :
			   MQ_READ_PAGE;
}
