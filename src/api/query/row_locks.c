/*
 * row_locks.c
 *	  Refusing FOR UPDATE and FOR SHARE of the rows that functions read.
 *
 * The server passes over a function in FROM without a word, so two workers would
 * both take the message that they think they have locked.  A clause that finds a
 * table to lock is taken to be meant for that.  A topic's table is refused by
 * the planner: see fdw_plan.c.
 */
#include "postgres.h"

#include "catalog/pg_proc.h"
#include "miscadmin.h"
#include "parser/parsetree.h"
#include "tcop/utility.h"
#include "utils/lsyscache.h"

#include "api/query/levels.h"
#include "api/query/locking_text.h"
#include "api/query/row_locks.h"
#include "schema/extension.h"

/* What a locking clause applies to. */
typedef struct Locked
{
	bool has_table;
	List *reads; /* FuncExprs that have the name of one of ours */
} Locked;

static void
refuse(void)
{
	ereport(ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg("cannot lock the rows of mq_messages() or mq_find_key()"),
			 errhint("Use mq_pull() to give each message to one worker.")));
}

static void
refuse_if_ours(const FuncExpr *call)
{
	if (mq_extension_has(ProcedureRelationId, call->funcid))
		refuse();
}

static List *
reads_of(const RangeTblEntry *entry)
{
	List *reads = NIL;
	ListCell *cell;

	foreach(cell, entry->functions)
	{
		Node *call = lfirst_node(RangeTblFunction, cell)->funcexpr;
		const char *name = IsA(call, FuncExpr) ?
							   get_func_name(((FuncExpr *) call)->funcid) :
							   NULL;

		if (name && mq_is_name_of_read(name))
			reads = lappend(reads, call);
	}
	return reads;
}

/* A clause reaches through subqueries and views, but not through WITH. */
static void
add_locked(const RangeTblEntry *entry, Locked *locked)
{
	ListCell *cell;

	check_stack_depth();
	locked->has_table |= entry->rtekind == RTE_RELATION;
	locked->reads = list_concat(locked->reads, reads_of(entry));
	if (entry->subquery)
		foreach(cell, entry->subquery->rtable)
			if (lfirst_node(RangeTblEntry, cell)->inFromCl)
				add_locked(lfirst(cell), locked);
}

static Locked
locked_by(const Query *query)
{
	Locked locked = {0};
	ListCell *cell;

	foreach(cell, query->rowMarks)
		add_locked(rt_fetch(lfirst_node(RowMarkClause, cell)->rti,
							query->rtable),
				   &locked);
	return locked;
}

/* For each level of a rewritten query: functions in subqueries and views. */
void
mq_check_row_marks(const Query *query)
{
	Locked locked = locked_by(query);
	ListCell *cell;

	if (!locked.has_table)
		foreach(cell, locked.reads)
			refuse_if_ours(lfirst(cell));
}

static void
collect_reads(const MqLevel *level, void *argument)
{
	List **reads = argument;
	ListCell *cell;

	if (!locked_by(level->query).has_table)
		foreach(cell, level->query->rtable)
			*reads = list_concat(*reads, reads_of(lfirst(cell)));
}

/* Statements that store queries, which no hook sees before the clause is lost. */
static bool
stores_queries(const Node *statement)
{
	return IsA(statement, RuleStmt) ||
		   (IsA(statement, CreateFunctionStmt) &&
			((CreateFunctionStmt *) statement)->sql_body);
}

/* For a statement just parsed: functions right under the clause. */
void
mq_check_locking_clauses(const ParseState *parser, Query *query)
{
	Query *read = query->utilityStmt ?
					  UtilityContainsQuery(query->utilityStmt) :
					  query;
	List *reads = NIL;
	List *locked;
	ListCell *cell;

	if (read)
		mq_visit_levels(read, collect_reads, &reads);
	if (read ? reads == NIL : !stores_queries(query->utilityStmt))
		return;

	locked = mq_locked_calls(parser->p_sourcetext, query->stmt_location,
							 query->stmt_len);
	if (!read && locked != NIL && OidIsValid(mq_extension_schema()))
		refuse();
	foreach(cell, reads)
		if (list_member_int(locked, lfirst_node(FuncExpr, cell)->location))
			refuse_if_ours(lfirst(cell));
}
