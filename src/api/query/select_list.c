/*
 * select_list.c
 *	  Moving a pull from a subquery's select list into its FROM.
 *
 * A plan may run a subquery many times, as on the inner side of a join.  In the
 * select list a pull cannot tell that from a new call, and would consume other
 * messages each time.  In FROM it shows the same rows again.
 */
#include "postgres.h"

#include "catalog/pg_type_d.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "parser/parse_relation.h"
#include "rewrite/rewriteManip.h"

#include "api/query/select_list.h"
#include "api/stream_node.h"

static bool
collect_sets(Node *node, List **calls)
{
	if (!node)
		return false;
	if ((IsA(node, FuncExpr) && ((FuncExpr *) node)->funcretset) ||
		(IsA(node, OpExpr) && ((OpExpr *) node)->opretset))
		*calls = list_append_unique(*calls, node);
	return expression_tree_walker(node, collect_sets, calls);
}

static Node *
replace_call(Node *node, Var *row)
{
	if (node && IsA(node, FuncExpr) && ((FuncExpr *) node)->funcretset)
		return (Node *) makeVar(row->varno, row->varattno, row->vartype, -1,
								InvalidOid, 0);
	return expression_tree_mutator(node, replace_call, row);
}

/*
 * WHERE comes before a select list, but after FROM, where it would reject rows
 * that are consumed already.  As "WHERE (SELECT condition) OFFSET 0" it is tested
 * before the scan even if it is volatile, and never becomes a join's condition.
 */
static void
test_condition_first(Query *query)
{
	Query *condition = makeNode(Query);
	SubLink *link = makeNode(SubLink);

	IncrementVarSublevelsUp(query->jointree->quals, 1, 0);
	condition->commandType = CMD_SELECT;
	condition->jointree = makeFromExpr(NIL, NULL);
	condition->hasSubLinks = query->hasSubLinks;
	condition->targetList = list_make1(
		makeTargetEntry((Expr *) query->jointree->quals, 1, NULL, false));
	link->subLinkType = EXPR_SUBLINK;
	link->subselect = (Node *) condition;
	link->location = -1;
	query->jointree->quals = (Node *) link;
	query->hasSubLinks = true;
	if (!query->limitOffset)
		query->limitOffset = (Node *) makeConst(INT8OID, -1, InvalidOid,
												sizeof(int64),
												Int64GetDatum(0), false,
												FLOAT8PASSBYVAL);
}

/* Only where that means the same: for the one call of a query without FROM. */
void
mq_move_pull_to_from(const MqLevel *level)
{
	Query *query = level->query;
	List *calls = NIL;
	ParseNamespaceItem *item;
	ParseState *parser;
	RangeTblRef *from;

	if (!level->outer || !query->hasTargetSRFs ||
		query->commandType != CMD_SELECT || query->jointree->fromlist != NIL ||
		query->hasAggs || query->hasWindowFuncs || query->groupClause != NIL ||
		query->groupingSets != NIL || query->havingQual)
		return;
	collect_sets((Node *) query->targetList, &calls);
	if (list_length(calls) != 1 || !mq_is_pull(linitial(calls)))
		return;

	parser = make_parsestate(NULL);
	parser->p_rtable = query->rtable;
	item = addRangeTableEntryForFunction(parser, list_make1(pstrdup("pull")),
										 calls, list_make1(NIL),
										 makeNode(RangeFunction), false, true);
	from = makeNode(RangeTblRef);
	from->rtindex = item->p_rtindex;
	query->rtable = parser->p_rtable;
	query->jointree->fromlist = list_make1(from);
	query->targetList = (List *)
		replace_call((Node *) query->targetList,
					 makeWholeRowVar(item->p_rte, item->p_rtindex, 0, false));
	query->hasTargetSRFs = false;
	if (query->jointree->quals)
		test_condition_first(query);
	free_parsestate(parser);
}
