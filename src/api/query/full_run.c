/*
 * full_run.c
 *	  Knowing beforehand that a statement will read all rows of its pull.
 *
 * Such a pull may take many messages at a time, and nobody can tell.  A plan node
 * is not told whether a cursor or a caller's row count will stop it, so we look
 * when the executor is run.  Only the plainest plans count: in any other, each
 * row costs enough to make the group's lock unimportant.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "nodes/extensible.h"
#include "optimizer/optimizer.h"

#include "api/query/full_run.h"
#include "compat.h"

static ExecutorRun_hook_type next_run_hook;

/* Of the innermost such statement that is running, or NULL. */
static const EState *full_run;

/* Whether it is a pull, at most sorted or aggregated, and calls nothing volatile. */
static bool
only_reads_a_pull(const PlannedStmt *statement)
{
	const Plan *plan = statement->planTree;

	while (IsA(plan, Agg) || IsA(plan, Sort))
		plan = outerPlan(plan);
	if (!IsA(plan, CustomScan) || statement->subplans != NIL ||
		strcmp(((const CustomScan *) plan)->methods->CustomName, "mq_pull") !=
			0)
		return false;
	for (plan = statement->planTree; plan; plan = outerPlan(plan))
		if (contain_volatile_functions((Node *) plan->targetlist) ||
			contain_volatile_functions((Node *) plan->qual))
			return false;
	return true;
}

static void
run_executor(QueryDesc *query, ScanDirection direction,
			 uint64 count MQ_LAST_RUN_PARAMETER)
{
	ExecutorRun_hook_type run = next_run_hook ? next_run_hook :
												standard_ExecutorRun;
	const EState *outer = full_run;

	if (count != 0 || !ScanDirectionIsForward(direction) ||
		!only_reads_a_pull(query->plannedstmt))
	{
		run(query, direction, count MQ_LAST_RUN_ARGUMENT);
		return;
	}
	full_run = query->estate;
	PG_TRY();
	{
		run(query, direction, count MQ_LAST_RUN_ARGUMENT);
	}
	PG_FINALLY();
	{
		full_run = outer;
	}
	PG_END_TRY();
}

bool
mq_is_in_full_run(const EState *estate)
{
	return estate && estate == full_run;
}

void
mq_full_run_install(void)
{
	next_run_hook = ExecutorRun_hook;
	ExecutorRun_hook = run_executor;
}
