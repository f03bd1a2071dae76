/*
 * paging.c
 *	  Telling from a query whether it reads a topic page by page.
 *
 * Whoever asks for the messages after an offset, or in the order of their
 * offsets, may go on from the last one.  The answer depends on the query alone,
 * and never on the plan.
 *
 * The planner shows a scan only what it could push down to it, so each scan is
 * marked beforehand with what the queries around it ask.  It is looked at again
 * as it is planned, for what only the planner knows: the SQL functions that have
 * been inlined since, and the order that is left once equal and constant columns
 * are known, as in "WHERE tag = 'a' ORDER BY tag, log_offset".
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "optimizer/paths.h"
#include "parser/parsetree.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/typcache.h"

#include "api/query/origins.h"
#include "api/query/paging.h"
#include "compat.h"
#include "datum/row.h"

/*
 * The marks must survive the planner's copies of an entry, so they borrow a
 * field that only the entries of transition tables use.
 */
#define MARKS_OF(entry) ((int) (entry)->enrtuples)
#define ADD_MARK(entry, mark) ((entry)->enrtuples = MARKS_OF(entry) | (mark))

#define MARK_BOUND 1		/* has a lower bound on an offset */
#define MARK_ORDER 2		/* is ordered by one */
#define MARK_THEN_SENT_AT 4 /* and next by sent_at */

/* What the conditions of a query do with its expressions. */
typedef struct Compared
{
	List *from_below;
	List *for_equality;
} Compared;

/* An operator's estimator says which way it compares, whatever its types. */
static void
add_comparison(Oid opno, Node *left, Node *right, Compared *compared)
{
	switch (get_oprrest(opno))
	{
		case F_SCALARGTSEL:
		case F_SCALARGESEL:
			compared->from_below = lappend(compared->from_below, left);
			break;
		case F_SCALARLTSEL:
		case F_SCALARLESEL:
			compared->from_below = lappend(compared->from_below, right);
			break;
		case F_EQSEL:
			compared->for_equality =
				lappend(lappend(compared->for_equality, left), right);
			break;
		default:
			break;
	}
}

/* Also "$1 IS NULL OR log_offset > $1", and "(queue, queue_offset) > (...)". */
static bool
add_conditions(Node *node, Compared *compared)
{
	if (!node)
		return false;
	if (IsA(node, RestrictInfo))
		return add_conditions((Node *) ((RestrictInfo *) node)->clause,
							  compared);
	if (IsA(node, List) || IsA(node, FromExpr) || IsA(node, JoinExpr) ||
		is_andclause(node))
		return expression_tree_walker(node, add_conditions, compared);
	if (is_orclause(node))
	{
		Compared any = {compared->from_below, NIL};

		expression_tree_walker(node, add_conditions, &any);
		compared->from_below = any.from_below;
	}
	else if (is_notclause(node) && is_opclause(get_notclausearg(node)))
	{
		Node *negated = negate_clause((Node *) get_notclausearg(node));

		if (is_opclause(negated))
			add_conditions(negated, compared);
	}
	else if (is_opclause(node) && list_length(((OpExpr *) node)->args) == 2)
		add_comparison(((OpExpr *) node)->opno, get_leftop(node),
					   get_rightop(node), compared);
	else if (IsA(node, ScalarArrayOpExpr))
		add_comparison(((ScalarArrayOpExpr *) node)->opno,
					   linitial(((ScalarArrayOpExpr *) node)->args), NULL,
					   compared);
	else if (IsA(node, RowCompareExpr))
	{
		const RowCompareExpr *row = (RowCompareExpr *) node;

		for (int i = 0; i < list_length(row->opnos); i++)
			add_comparison(list_nth_oid(row->opnos, i),
						   list_nth(row->largs, i), list_nth(row->rargs, i),
						   compared);
	}
	return false;
}

static bool
is_offset(AttrNumber column)
{
	return column == MQ_COL_LOG_OFFSET + 1 ||
		   column == MQ_COL_QUEUE_OFFSET + 1;
}

static List *
origins_of_all(const MqLevel *level, List *expressions)
{
	List *origins = NIL;
	ListCell *cell;

	foreach(cell, expressions)
		origins = list_concat(origins, mq_origins_of(level, lfirst(cell)));
	return origins;
}

/* Those of an item of ORDER BY, if it is ascending. */
static List *
origins_of_order(const MqLevel *level, int item)
{
	const Query *query = level->query;
	SortGroupClause *order;

	if (item >= list_length(query->sortClause))
		return NIL;
	order = list_nth(query->sortClause, item);
	return get_oprrest(order->sortop) == F_SCALARLTSEL ?
			   mq_origins_of(level,
							 get_sortgroupclause_expr(order,
													  query->targetList)) :
			   NIL;
}

static bool
has_origin(List *origins, const RangeTblEntry *entry, MqColumn column)
{
	ListCell *cell;

	foreach(cell, origins)
	{
		const MqOrigin *origin = lfirst(cell);

		if (origin->entry == entry && origin->column == (int) column + 1)
			return true;
	}
	return false;
}

/* Whether a level reads a foreign table or a function, or may do so further down. */
static bool
may_read_topic(const Query *query)
{
	ListCell *cell;

	foreach(cell, query->rtable)
	{
		const RangeTblEntry *entry = lfirst(cell);

		if (entry->relkind == RELKIND_FOREIGN_TABLE || entry->functions ||
			entry->subquery || entry->rtekind == RTE_CTE)
			return true;
	}
	return false;
}

/*
 * Mark the scans on which one level of a query sets a bound or an order.  To put
 * in order what a subquery has picked with ORDER BY and LIMIT, such as the
 * newest ten, is not to page.
 */
void
mq_pass_paging_down(const MqLevel *level)
{
	Compared compared = {0};
	ListCell *cell;

	if (!may_read_topic(level->query))
		return;
	add_conditions((Node *) level->query->jointree, &compared);
	add_conditions(level->query->havingQual, &compared);
	foreach(cell, origins_of_all(level, compared.from_below))
	{
		const MqOrigin *origin = lfirst(cell);

		if (is_offset(origin->column))
			ADD_MARK(origin->entry, MARK_BOUND);
	}

	/* The offset comes first, or after the queue. */
	for (int item = 0; item <= 1; item++)
		foreach(cell, origins_of_order(level, item))
		{
			const MqOrigin *origin = lfirst(cell);
			RangeTblEntry *entry = origin->entry;
			List *equal;

			if (!is_offset(origin->column) || origin->is_cut ||
				(item == 1 &&
				 !has_origin(origins_of_order(level, 0), entry, MQ_COL_QUEUE)))
				continue;
			equal = origins_of_all(level, compared.for_equality);
			if (has_origin(equal, entry, MQ_COL_KEY) ||
				has_origin(equal, entry, MQ_COL_ID))
				continue;
			ADD_MARK(entry, MARK_ORDER);
			if (has_origin(origins_of_order(level, item + 1), entry,
						   MQ_COL_SENT_AT))
				ADD_MARK(entry, MARK_THEN_SENT_AT);
		}
}

/* On log_offset or queue_offset. */
bool
mq_has_lower_bound(List *clauses, Index relid)
{
	Compared compared = {0};
	ListCell *cell;

	add_conditions((Node *) clauses, &compared);
	foreach(cell, compared.from_below)
	{
		const Var *var = (Var *) strip_implicit_coercions(lfirst(cell));

		if (var && IsA(var, Var) && (Index) var->varno == relid &&
			var->varlevelsup == 0 && is_offset(var->varattno))
			return true;
	}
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
	int marks = MARKS_OF(planner_rt_fetch(relation->relid, root));

	if (mq_has_lower_bound(relation->baserestrictinfo, relation->relid) ||
		mq_has_lower_bound(relation->joininfo, relation->relid))
		marks |= MARK_BOUND;
	if (root->sort_pathkeys != NIL && !is_for_min(root))
	{
		int item = ascends_by(root, relation, 0, MQ_COL_QUEUE) ? 1 : 0;

		if (ascends_by(root, relation, item, MQ_COL_LOG_OFFSET) ||
			ascends_by(root, relation, item, MQ_COL_QUEUE_OFFSET))
			marks |= ascends_by(root, relation, item + 1, MQ_COL_SENT_AT) ?
						 MARK_ORDER | MARK_THEN_SENT_AT :
						 MARK_ORDER;
	}

	if (marks & MARK_BOUND)
		return MQ_READ_PAGE;
	if (is_by_key || !(marks & MARK_ORDER))
		return MQ_READ_ALL;

	/* Only own sends can be equal in their offsets, so this asks for them. */
	return marks & MARK_THEN_SENT_AT ? MQ_READ_PAGE_AND_OWN : MQ_READ_PAGE;
}
