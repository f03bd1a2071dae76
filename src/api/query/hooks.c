/*
 * hooks.c
 *	  Looking at each query after it is parsed, and before it is planned.
 */
#include "postgres.h"

#include "optimizer/planner.h"
#include "parser/analyze.h"

#include "api/query/hooks.h"
#include "api/query/levels.h"
#include "api/query/paging.h"
#include "api/query/row_locks.h"
#include "api/query/select_list.h"
#include "compat.h"

static post_parse_analyze_hook_type next_analyze_hook;
static planner_hook_type next_planner_hook;

static void
after_analysis(ParseState *parser, Query *query, MQ_JUMBLE_STATE *jumble)
{
	if (next_analyze_hook)
		next_analyze_hook(parser, query, jumble);
	mq_check_locking_clauses(parser, query);
}

static void
prepare_level(const MqLevel *level, void *argument)
{
	(void) argument;
	mq_check_row_marks(level->query);
	mq_pass_paging_down(level);
	mq_move_pull_to_from(level);
}

static PlannedStmt *
plan(Query *query, MQ_PLANNER_PARAMETERS)
{
	mq_visit_levels(query, prepare_level, NULL);
	return next_planner_hook ? next_planner_hook(query, MQ_PLANNER_ARGUMENTS) :
							   standard_planner(query, MQ_PLANNER_ARGUMENTS);
}

void
mq_query_hooks_install(void)
{
	next_analyze_hook = post_parse_analyze_hook;
	post_parse_analyze_hook = after_analysis;
	next_planner_hook = planner_hook;
	planner_hook = plan;
}
