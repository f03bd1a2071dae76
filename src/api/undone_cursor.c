/*
 * undone_cursor.c
 *	  Keeping a cursor from giving rows whose pull has been rolled back.
 *
 * A sort, a hash or a Function Scan runs a pull to its end in the first FETCH,
 * and keeps the rows for the next ones.  If a savepoint undoes that FETCH and
 * the cursor outlives it, those messages are unread again, and fetching them
 * would deliver them twice.  They are beyond the pull's reach, so the cursor's
 * top node is made to fail.
 *
 * ROLLBACK in a loop does the like to a leased pull, whose rows the server has
 * just put aside for the loop.  Those are dropped, so the loop ends.
 */
#include "postgres.h"

#include "access/xact.h"
#include "executor/executor.h"
#include "lib/ilist.h"
#include "tcop/pquery.h"
#include "utils/memutils.h"

#include "api/undone_cursor.h"

/* A cursor that may hold such rows.  It is in the memory of its query. */
typedef struct Ahead
{
	dlist_node link;
	MemoryContextCallback at_end;
	Portal portal;
	SubTransactionId pulled_in;
	uint64 rows;
} Ahead;

static dlist_head cursors = DLIST_STATIC_INIT(cursors);

/* The names of the portals of loops that have pulled in this transaction. */
static List *loops;

/* NULL unless the query is a portal's very own. */
static Portal
portal_of(const EState *estate)
{
	Portal portal = ActivePortal;

	return portal && portal->queryDesc && portal->queryDesc->estate == estate ?
			   portal :
			   NULL;
}

static void
forget(void *argument)
{
	dlist_delete(&((Ahead *) argument)->link);
}

static Ahead *
ahead_of(Portal portal, MemoryContext context)
{
	dlist_iter iter;
	Ahead *ahead;

	dlist_foreach(iter, &cursors)
	{
		ahead = dlist_container(Ahead, link, iter.cur);
		if (ahead->portal == portal)
			return ahead;
	}
	ahead = MemoryContextAlloc(context, sizeof(Ahead));
	*ahead = (Ahead){.at_end = {.func = forget, .arg = ahead},
					 .portal = portal};
	MemoryContextRegisterResetCallback(context, &ahead->at_end);
	dlist_push_head(&cursors, &ahead->link);
	return ahead;
}

/* When a pull has given its query the last of so many rows. */
void
mq_cursor_has_pulled_all(EState *estate, uint64 rows)
{
	Portal portal = portal_of(estate);
	Ahead *ahead;

	if (!portal || portal->createSubid == GetCurrentSubTransactionId())
		return;
	ahead = ahead_of(portal, estate->es_query_cxt);
	ahead->pulled_in = GetCurrentSubTransactionId();
	ahead->rows += rows;
}

/* When a query begins a pull with a lease. */
void
mq_cursor_leases(EState *estate)
{
	Portal portal = portal_of(estate);
	MemoryContext caller;
	ListCell *cell;

	if (!portal || !portal->portalPinned)
		return;
	foreach(cell, loops)
		if (!GetPortalByName(lfirst(cell)) ||
			strcmp(lfirst(cell), portal->name) == 0)
		{
			pfree(lfirst(cell));
			loops = foreach_delete_current(loops, cell);
		}
	caller = MemoryContextSwitchTo(TopTransactionContext);
	loops = lappend(loops, pstrdup(portal->name));
	MemoryContextSwitchTo(caller);
}

static void
on_transaction(XactEvent event, void *argument)
{
	ListCell *cell;

	(void) argument;
	if (event == XACT_EVENT_ABORT)
		foreach(cell, loops)
		{
			Portal portal = GetPortalByName(lfirst(cell));

			if (portal && portal->autoHeld && portal->holdStore)
				tuplestore_clear(portal->holdStore);
		}
	if (event == XACT_EVENT_ABORT || event == XACT_EVENT_COMMIT ||
		event == XACT_EVENT_PREPARE)
		loops = NIL;
}

static TupleTableSlot *
refuse_fetch(PlanState *node)
{
	(void) node;
	ereport(
		ERROR,
		(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		 errmsg("cannot fetch rows whose pull has been rolled back"),
		 errdetail(
			 "The cursor read them ahead, under a savepoint that was rolled back. They will be delivered again."),
		 errhint(
			 "Fetch outside the savepoint, or leave ORDER BY out of the query.")));
	return NULL;
}

static void
on_subtransaction(SubXactEvent event, SubTransactionId id,
				  SubTransactionId parent, void *argument)
{
	dlist_iter iter;

	(void) parent;
	(void) argument;
	if (event != SUBXACT_EVENT_ABORT_SUB)
		return;
	dlist_foreach(iter, &cursors)
	{
		Ahead *ahead = dlist_container(Ahead, link, iter.cur);
		Portal portal = ahead->portal;

		/* Higher ids are of its children. */
		if (ahead->pulled_in < id)
			continue;
		ahead->pulled_in = InvalidSubTransactionId;
		if (portal->status == PORTAL_READY && portal->queryDesc &&
			!portal->atEnd && portal->portalPos < ahead->rows)
			ExecSetExecProcNode(portal->queryDesc->planstate, refuse_fetch);
	}
}

void
mq_undone_cursor_install(void)
{
	RegisterXactCallback(on_transaction, NULL);
	RegisterSubXactCallback(on_subtransaction, NULL);
}
