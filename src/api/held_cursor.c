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
#include "utils/tuplestore.h"

#include "api/held_cursor.h"

struct MqCursorGuard
{
	Portal portal;
	bool has_own_pull;	/* in the cursor's very query */
	bool may_pull_many; /* by those */

	uint64 last_message; /* its number among the session's, or 0 */
	bool has_many;
	bool has_unseen; /* one that was pulled only to be held */
};

static bool
is_being_held(const MqCursorGuard *guard)
{
	return guard->portal->holdStore != NULL;
}

/* The store of a scrollable cursor also has the rows that have been fetched. */
static bool
has_rows_to_fetch(Portal portal)
{
	return (uint64) tuplestore_tuple_count(portal->holdStore) >
		   (portal->cursorOptions & CURSOR_OPT_SCROLL ? portal->portalPos : 0);
}

/*
 * One message that has been read is safe.  So is a function whose rows have all
 * been fetched, which may be one that does the work itself and reports on it.
 */
static bool
may_be_held(const MqCursorGuard *guard)
{
	bool has_read_its_one = guard->last_message != 0 && !guard->has_many &&
							!guard->has_unseen;

	if (guard->has_own_pull)
		return has_read_its_one && !guard->may_pull_many;
	return has_read_its_one || !has_rows_to_fetch(guard->portal);
}

static void
check_cursor(Datum argument)
{
	const MqCursorGuard *guard = (const MqCursorGuard *) DatumGetPointer(
		argument);

	if (is_being_held(guard) && !may_be_held(guard))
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
			 guard->has_own_pull ?
				 errhint(
					 "Pull with a lease, pull one message in each transaction, or use mq_consume().") :
				 errhint(
					 "Pull with a lease, or one message in each transaction. A function that handles the messages itself should not return a set.")));
}

/* Find or add one.  NULL unless the portal is a cursor that can be held. */
static MqCursorGuard *
guard_of(Portal portal)
{
	EState *estate = portal->queryDesc->estate;
	MqCursorGuard *guard;
	ListCell *cell;

	if (portal->strategy != PORTAL_ONE_SELECT ||
		!(portal->portalPinned || (portal->cursorOptions & CURSOR_OPT_HOLD)))
		return NULL;
	foreach(cell, estate->es_exprcontexts)
	{
		const ExprContext_CB *callback =
			lfirst_node(ExprContext, cell)->ecxt_callbacks;

		if (callback && callback->function == check_cursor)
			return (MqCursorGuard *) DatumGetPointer(callback->arg);
	}

	/* In a context of its own, since a rescan shuts down a plan node's. */
	guard = MemoryContextAlloc(estate->es_query_cxt, sizeof(MqCursorGuard));
	*guard = (MqCursorGuard){.portal = portal};
	RegisterExprContextCallback(CreateExprContext(estate), check_cursor,
								PointerGetDatum(guard));
	return guard;
}

/*
 * For a pull that begins.  NULL unless it is part of the very query of a cursor
 * that can be held.  For one in a function, see wrapped_pull.c.
 */
MqCursorGuard *
mq_guard_cursor(const EState *estate, int64 max_messages)
{
	Portal portal = ActivePortal;
	MqCursorGuard *guard;

	if (!portal || !portal->queryDesc || portal->queryDesc->estate != estate ||
		!(guard = guard_of(portal)))
		return NULL;
	guard->may_pull_many = guard->has_own_pull || max_messages > 1;
	guard->has_own_pull = true;
	return guard;
}

/* Messages have numbers because several plan nodes may report the same one. */
void
mq_guard_note_row(MqCursorGuard *guard, uint64 message)
{
	guard->has_many |= guard->last_message != 0 &&
					   guard->last_message != message;
	guard->has_unseen |= is_being_held(guard);
	guard->last_message = message;
}

/* A set-returning function in the portal's query has pulled these. */
void
mq_guard_note_wrapped(Portal portal, uint64 first, uint64 last)
{
	MqCursorGuard *guard = guard_of(portal);

	if (!guard)
		return;
	mq_guard_note_row(guard, first);
	mq_guard_note_row(guard, last);
}
