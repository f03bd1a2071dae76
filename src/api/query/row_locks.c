/*
 * row_locks.c
 *	  Refusing FOR UPDATE and FOR SHARE of the rows that functions read.
 *
 * The server passes over a function in FROM without a word, so two workers would
 * both take the message that they think they have locked.  Only the parser knows
 * of such a clause, and it tells us of the outermost query's alone.  A topic's
 * table is refused by the planner: see fdw_plan.c.
 */
#include "postgres.h"

#include "catalog/pg_proc.h"
#include "parser/analyze.h"
#include "utils/lsyscache.h"

#include "api/query/row_locks.h"
#include "compat.h"
#include "schema/extension.h"

static post_parse_analyze_hook_type next_analyze_hook;

static void
refuse_if_it_reads(const RangeTblFunction *function)
{
	const FuncExpr *call = (FuncExpr *) function->funcexpr;
	const char *name = IsA(call, FuncExpr) ? get_func_name(call->funcid) :
											 NULL;

	if (name &&
		(strcmp(name, "mq_messages") == 0 ||
		 strcmp(name, "mq_find_key") == 0) &&
		mq_extension_has(ProcedureRelationId, call->funcid))
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("cannot lock the rows of %s()", name),
				 errhint(
					 "Use mq_pull() to give each message to one worker.")));
}

static void
after_analysis(ParseState *parser, Query *query, MQ_JUMBLE_STATE *jumble)
{
	ListCell *entry;
	ListCell *function;

	if (next_analyze_hook)
		next_analyze_hook(parser, query, jumble);

	/* A clause that has found a table to lock is meant for that. */
	if (parser->p_locking_clause == NIL || query->rowMarks != NIL)
		return;
	foreach(entry, query->rtable)
		foreach(function, lfirst_node(RangeTblEntry, entry)->functions)
			refuse_if_it_reads(lfirst(function));
}

void
mq_row_locks_install(void)
{
	next_analyze_hook = post_parse_analyze_hook;
	post_parse_analyze_hook = after_analysis;
}
