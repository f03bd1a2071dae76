/*
 * held_cursor.c
 *	  Refusing to carry a pull without a lease past the end of its transaction.
 *
 * COMMIT runs a cursor WITH HOLD to its end and keeps the rows, and COMMIT and
 * ROLLBACK do the same to the cursor of a loop that they stand in.  The commit
 * would then consume messages that nobody has seen yet, and after the rollback
 * they would be handled twice.
 *
 * A sort or a Function Scan may have run the pull to its end long before, so the
 * check is not made by the pull, but when the cursor's executor shuts down.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "tcop/pquery.h"

#include "api/held_cursor.h"

struct MqCursorGuard
{
	Portal portal;
	bool may_be_held; /* once its one row has been read */
	bool has_read_row;
};

static bool
is_being_held(const MqCursorGuard *guard)
{
	return guard->portal->holdStore != NULL;
}

static void
check_cursor(Datum argument)
{
	const MqCursorGuard *guard = (const MqCursorGuard *) DatumGetPointer(
		argument);

	if (is_being_held(guard) && !(guard->may_be_held && guard->has_read_row))
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 guard->portal->portalPinned ?
				 errmsg(
					 "cannot end the transaction in a loop over a pull without a lease") :
				 errmsg(
					 "cannot hold a cursor over a pull without a lease past its transaction"),
			 errdetail(
				 "All of its messages would be consumed, or none, whichever of them have been handled."),
			 errhint(
				 "Pull with a lease, pull one message in each transaction, or use mq_consume().")));
}

/*
 * For a pull that begins.  NULL unless it is part of the very query of a cursor
 * that can be held: one in a function which that query calls is over by then.
 */
MqCursorGuard *
mq_guard_cursor(FunctionCallInfo fcinfo, int64 max_messages)
{
	EState *estate =
		((ReturnSetInfo *) fcinfo->resultinfo)->econtext->ecxt_estate;
	Portal portal = ActivePortal;
	MqCursorGuard *guard;
	ListCell *cell;

	if (!portal || !portal->queryDesc || portal->queryDesc->estate != estate ||
		portal->strategy != PORTAL_ONE_SELECT ||
		!(portal->portalPinned || (portal->cursorOptions & CURSOR_OPT_HOLD)))
		return NULL;

	/* The query has pulled before. */
	foreach(cell, estate->es_exprcontexts)
	{
		const ExprContext_CB *callback =
			lfirst_node(ExprContext, cell)->ecxt_callbacks;

		if (!callback || callback->function != check_cursor)
			continue;
		guard = (MqCursorGuard *) DatumGetPointer(callback->arg);
		guard->may_be_held = false;
		return guard;
	}

	/* In a context of its own, since a rescan shuts down a plan node's. */
	guard = MemoryContextAlloc(estate->es_query_cxt, sizeof(MqCursorGuard));
	*guard = (MqCursorGuard){.portal = portal,
							 .may_be_held = max_messages == 1};
	RegisterExprContextCallback(CreateExprContext(estate), check_cursor,
								PointerGetDatum(guard));
	return guard;
}

void
mq_guard_note_row(MqCursorGuard *guard)
{
	guard->has_read_row = !is_being_held(guard);
}
