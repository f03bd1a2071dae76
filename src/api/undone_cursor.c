/*
 * undone_cursor.c
 *	  Keeping a cursor from giving rows whose pull has been rolled back.
 *
 * A sort, a join or a Function Scan keeps rows that one FETCH has pulled for the
 * next ones.  If a savepoint undoes that FETCH and the cursor outlives it, those
 * messages are unread again, and fetching them would deliver them twice.  They
 * are beyond the pull's reach, so the cursor's top node is made to fail if it
 * has any more rows.
 *
 * ROLLBACK in a loop does the like to a leased pull, whose rows the server has
 * just put aside for the loop.  Those are dropped, so the loop ends.
 */
#include "postgres.h"

#include "access/xact.h"
#include "executor/executor.h"
#include "lib/ilist.h"
#include "tcop/pquery.h"
#include "utils/tuplestore.h"

#include "api/undone_cursor.h"

/* It is in the memory of its portal. */
struct MqPullingCursor
{
	dlist_node link;
	MemoryContextCallback at_end;
	Portal portal;
	ExecProcNodeMtd next_row;	/* the top node's own function */
	SubTransactionId pulled_in; /* the last to pull a row that may be kept */
	bool is_leasing_loop;		/* in this transaction */
};

static dlist_head cursors = DLIST_STATIC_INIT(cursors);

static void
forget(void *argument)
{
	dlist_delete(&((MqPullingCursor *) argument)->link);
}

/* Find or add one. */
static MqPullingCursor *
cursor_of(Portal portal)
{
	MqPullingCursor *cursor;
	dlist_iter iter;

	dlist_foreach(iter, &cursors)
	{
		cursor = dlist_container(MqPullingCursor, link, iter.cur);
		if (cursor->portal == portal)
			return cursor;
	}
	cursor = MemoryContextAlloc(portal->portalContext, sizeof(*cursor));
	*cursor = (MqPullingCursor){.at_end = {.func = forget, .arg = cursor},
								.portal = portal,
								.next_row = portal->queryDesc->planstate
												->ExecProcNodeReal};
	MemoryContextRegisterResetCallback(portal->portalContext, &cursor->at_end);
	dlist_push_head(&cursors, &cursor->link);
	return cursor;
}

/*
 * Whether a node surely gives each row of a pull at once, or never.  The pull is
 * known by the context in which it is called.
 */
static bool
passes_rows_on(const PlanState *node, const ExprContext *pull)
{
	const AppendState *append = (const AppendState *) node;

	if (!node)
		return false;
	if (node->ps_ExprContext == pull)
		return !IsA(node, FunctionScanState);
	switch (nodeTag(node))
	{
		case T_LimitState:
		case T_LockRowsState:
		case T_ResultState:
			return passes_rows_on(outerPlanState(node), pull);
		case T_NestLoopState:
			return ((const JoinState *) node)->single_match &&
				   passes_rows_on(outerPlanState(node), pull);
		case T_SubqueryScanState:
			return passes_rows_on(((const SubqueryScanState *) node)->subplan,
								  pull);
		case T_AppendState:
			for (int i = 0; i < append->as_nplans; i++)
				if (passes_rows_on(append->appendplans[i], pull))
					return true;
			return false;
		default:
			return false;
	}
}

/*
 * When a query begins a pull.  Unless this returns NULL, the query is a portal's
 * very own and may keep rows, and the pull must report each that it gives.
 */
MqPullingCursor *
mq_cursor_begins_pull(const ExprContext *context, bool is_leased)
{
	Portal portal = ActivePortal;

	if (!portal || !portal->queryDesc ||
		portal->queryDesc->estate != context->ecxt_estate ||
		!portal->queryDesc->planstate)
		return NULL;
	if (is_leased && portal->portalPinned)
		cursor_of(portal)->is_leasing_loop = true;
	return passes_rows_on(portal->queryDesc->planstate, context) ?
			   NULL :
			   cursor_of(portal);
}

void
mq_cursor_has_pulled(MqPullingCursor *cursor)
{
	cursor->pulled_in = GetCurrentSubTransactionId();
}

/* A set-returning function in the portal's query has pulled, and may keep rows. */
void
mq_cursor_note_wrapped(Portal portal, bool is_leased)
{
	MqPullingCursor *cursor = cursor_of(portal);

	cursor->is_leasing_loop |= is_leased && portal->portalPinned;
	mq_cursor_has_pulled(cursor);
}

static void
on_transaction(XactEvent event, void *argument)
{
	dlist_iter iter;

	(void) argument;
	if (event != XACT_EVENT_ABORT && event != XACT_EVENT_COMMIT &&
		event != XACT_EVENT_PREPARE)
		return;
	dlist_foreach(iter, &cursors)
	{
		MqPullingCursor *cursor = dlist_container(MqPullingCursor, link,
												  iter.cur);
		Portal portal = cursor->portal;

		if (event == XACT_EVENT_ABORT && cursor->is_leasing_loop &&
			portal->autoHeld && portal->holdStore)
			tuplestore_clear(portal->holdStore);
		cursor->is_leasing_loop = false;
	}
}

static TupleTableSlot *
refuse_fetch(PlanState *node)
{
	TupleTableSlot *row = cursor_of(ActivePortal)->next_row(node);

	if (!TupIsNull(row))
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("cannot fetch rows whose pull has been rolled back"),
			 errdetail(
				 "The cursor may have read them ahead, under a savepoint that was rolled back. They will be delivered again."),
			 errhint(
				 "Fetch outside the savepoint, or use the pull itself as the query, without ORDER BY, joins or a function around it.")));
	return row;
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
		MqPullingCursor *cursor = dlist_container(MqPullingCursor, link,
												  iter.cur);
		Portal portal = cursor->portal;

		/* Higher ids are of its children. */
		if (cursor->pulled_in >= id && portal->status == PORTAL_READY &&
			portal->queryDesc)
			ExecSetExecProcNode(portal->queryDesc->planstate, refuse_fetch);
	}
}

void
mq_undone_cursor_install(void)
{
	RegisterXactCallback(on_transaction, NULL);
	RegisterSubXactCallback(on_subtransaction, NULL);
}
