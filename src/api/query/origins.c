/*
 * origins.c
 *	  Following a column of a query back to the scans that it comes from.
 *
 * It is followed through joins, views, subqueries, WITH and set operations, as
 * long as its value is passed on unchanged.
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "parser/parsetree.h"

#include "api/query/origins.h"
#include "compat.h"

typedef struct Search
{
	List *origins;
	List *seen; /* TargetEntries of WITH queries, which many paths may reach */
} Search;

static void follow(Search *search, const MqLevel *level, Node *expression,
				   bool is_cut);

static const MqLevel *
level_above(const MqLevel *level, Index count)
{
	while (count-- > 0)
		level = level->outer;
	return level;
}

static void
enter(Search *search, const MqLevel *outer, Query *query, AttrNumber column,
	  bool is_cut)
{
	const TargetEntry *target = get_tle_by_resno(query->targetList, column);

	if (query->commandType == CMD_SELECT && target)
		follow(search, &(MqLevel){query, outer}, (Node *) target->expr,
			   is_cut || (query->sortClause && query->limitCount));
}

static void
enter_with(Search *search, const MqLevel *level, const RangeTblEntry *entry,
		   AttrNumber column, bool is_cut)
{
	const MqLevel *owner = level_above(level, entry->ctelevelsup);
	ListCell *cell;

	foreach(cell, owner->query->cteList)
	{
		const CommonTableExpr *with = lfirst(cell);
		Query *query = castNode(Query, with->ctequery);
		TargetEntry *target = get_tle_by_resno(query->targetList, column);

		if (strcmp(with->ctename, entry->ctename) == 0 &&
			!list_member_ptr(search->seen, target))
		{
			search->seen = lappend(search->seen, target);
			enter(search, owner, query, column, is_cut);
		}
	}
}

static void
follow(Search *search, const MqLevel *level, Node *expression, bool is_cut)
{
	/* Through casts, such as the one to compare it with a numeric. */
	const Var *var = (Var *) strip_implicit_coercions(expression);
	RangeTblEntry *entry;
	ListCell *cell;

	check_stack_depth();
	if (!var || !IsA(var, Var) || var->varattno <= 0)
		return;
	level = level_above(level, var->varlevelsup);
	entry = rt_fetch(var->varno, level->query->rtable);

	/* The columns of a set operation name its first member alone. */
	if (level->query->setOperations)
	{
		foreach(cell, level->query->rtable)
			if (lfirst_node(RangeTblEntry, cell)->subquery)
				enter(search, level,
					  ((RangeTblEntry *) lfirst(cell))->subquery,
					  var->varattno, is_cut);
	}
	else if (entry->rtekind == RTE_SUBQUERY)
		enter(search, level, entry->subquery, var->varattno, is_cut);
	else if (entry->rtekind == RTE_CTE)
		enter_with(search, level, entry, var->varattno, is_cut);
	else if (var->varattno <= list_length(mq_aliased_columns(entry)))
		follow(search, level,
			   list_nth(mq_aliased_columns(entry), var->varattno - 1), is_cut);
	else if (entry->rtekind == RTE_FUNCTION ||
			 entry->relkind == RELKIND_FOREIGN_TABLE)
	{
		MqOrigin *origin = palloc(sizeof(MqOrigin));

		*origin = (MqOrigin){entry, var->varattno, is_cut};
		search->origins = lappend(search->origins, origin);
	}
}

/* A list of MqOrigin, which is empty unless the expression is a column. */
List *
mq_origins_of(const MqLevel *level, Node *expression)
{
	Search search = {0};

	follow(&search, level, expression, false);
	return search.origins;
}
