/*
 * at_commit.c
 *	  Work for the end of a transaction that may run user code.
 *
 * A transaction's callbacks come too late for an event trigger or a constraint's
 * function.  It may open a cursor, queue a trigger or reach a foreign server,
 * and the commit has dealt with those by then.  But closing a portal is expected
 * to run user code.  So the tasks are the cleanup of an empty one.
 */
#include "postgres.h"

#include "access/xact.h"
#include "commands/trigger.h"
#include "utils/portal.h"

#include "dump/at_commit.h"

#define MAX_TASKS 2

static struct
{
	Portal portal;
	MqCommitTask tasks[MAX_TASKS];
	int count;
} due;

static void
run_tasks(Portal portal)
{
	MqCommitTask tasks[MAX_TASKS];
	int count = due.count;

	/* An abort calls this too, and would again after a task's error. */
	portal->cleanup = NULL;
	memcpy(tasks, due.tasks, sizeof(tasks));
	memset(&due, 0, sizeof(due));

	/* A task's CLOSE ALL would drop it a second time. */
	portal->status = PORTAL_ACTIVE;
	PG_TRY();
	{
		for (int i = 0; i < count && IsTransactionState(); i++)
			tasks[i]();
	}
	PG_FINALLY();
	{
		portal->status = PORTAL_DONE;
	}
	PG_END_TRY();
}

/* It belongs to the transaction, whichever savepoint is current. */
static Portal
make_portal(void)
{
	Portal portal = CreateNewPortal();

	portal->visible = false;
	portal->cleanup = run_tasks;
	portal->createSubid = portal->activeSubid = TopSubTransactionId;
	portal->createLevel = 1;
	ResourceOwnerNewParent(portal->resowner, TopTransactionResourceOwner);
	return portal;
}

/* Run a task once, before this transaction commits or is prepared. */
void
mq_at_commit(MqCommitTask task)
{
	for (int i = 0; i < due.count; i++)
		if (due.tasks[i] == task)
			return;
	if (!due.portal)
		due.portal = make_portal();
	Assert(due.count < MAX_TASKS);
	due.tasks[due.count++] = task;
}

/*
 * For a task that needs the client's queries ended, as a DROP does: the commit
 * takes portals in any order.
 */
void
mq_at_commit_close_portals(void)
{
	do
		AfterTriggerFireDeferred();
	while (PreCommit_Portals(false));
}

/*
 * Call with the utility statement that is now running.  Those that drop all
 * portals leave an active one alone.
 */
void
mq_at_commit_protect(NodeTag statement)
{
	bool drops_portals = statement == T_ClosePortalStmt ||
						 statement == T_DiscardStmt;

	if (due.portal)
		due.portal->status = drops_portals ? PORTAL_ACTIVE : PORTAL_NEW;
}
