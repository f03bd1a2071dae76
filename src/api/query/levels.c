/*
 * levels.c
 *	  Visiting a query and all its subqueries.
 *
 * Every statement of the server comes through here, so expressions are walked
 * only where they hold a subquery.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/nodeFuncs.h"

#include "api/query/levels.h"

typedef struct Walk
{
	MqLevelVisitor visit;
	void *argument;
	const MqLevel *outer;
} Walk;

static bool
walk_node(Node *node, Walk *walk)
{
	MqLevel level = {(Query *) node, walk->outer};
	Walk inner = {walk->visit, walk->argument, &level};
	ListCell *cell;

	if (!node)
		return false;
	if (!IsA(node, Query))
		return expression_tree_walker(node, walk_node, walk);

	check_stack_depth();
	walk->visit(&level, walk->argument);
	if (level.query->hasSubLinks)
		return query_tree_walker(level.query, walk_node, &inner,
								 QTW_IGNORE_JOINALIASES);
	foreach(cell, level.query->cteList)
		walk_node(lfirst_node(CommonTableExpr, cell)->ctequery, &inner);
	foreach(cell, level.query->rtable)
		walk_node((Node *) lfirst_node(RangeTblEntry, cell)->subquery, &inner);
	return false;
}

/* Outermost first. */
void
mq_visit_levels(Query *query, MqLevelVisitor visit, void *argument)
{
	walk_node((Node *) query, &(Walk){visit, argument, NULL});
}
