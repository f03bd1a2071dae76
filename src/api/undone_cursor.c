/*
 * undone_cursor.c
 *	  Refusing to fetch rows whose pull has been rolled back.
 *
 * A sort, a hash or a Function Scan runs a pull to its end in the first FETCH,
 * and keeps the rows for the next ones.  If a savepoint undoes that FETCH and
 * the cursor outlives it, those messages are unread again, and fetching them
 * would deliver them twice.  They are beyond the pull's reach, so the cursor's
 * top node is made to fail.
 */
#include "postgres.h"

#include "access/xact.h"
#include "executor/executor.h"
#include "lib/ilist.h"
#include "tcop/pquery.h"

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
	Portal portal = ActivePortal;
	Ahead *ahead;

	if (!portal || !portal->queryDesc || portal->queryDesc->estate != estate ||
		portal->createSubid == GetCurrentSubTransactionId())
		return;
	ahead = ahead_of(portal, estate->es_query_cxt);
	ahead->pulled_in = GetCurrentSubTransactionId();
	ahead->rows += rows;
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
	RegisterSubXactCallback(on_subtransaction, NULL);
}
