/*
 * restore_xid.c
 *	  The transaction id under which a restore appends.
 *
 * That is the subtransaction's, so that a rollback to a savepoint voids its
 * records.  But verdicts can leave only so many ids open, and then stop for the
 * whole cluster, while psql's ON_ERROR_ROLLBACK makes a savepoint for each
 * statement.  So a transaction uses only a few, and after those its own id.
 * What a savepoint has appended under that cannot be taken back, so if it is
 * rolled back, the transaction may no longer commit.
 */
#include "postgres.h"

#include "access/xact.h"

#include "dump/restore_xid.h"

#define MAX_SUBXIDS 4

static struct
{
	TransactionId subxids[MAX_SUBXIDS];
	SubTransactionId borrower; /* the last to use the transaction's own id */
	bool is_spoilt;
} xact;

/* An id that was rolled back is soon closed, so its place is free again. */
static bool
may_use_own_id(void)
{
	TransactionId own = GetCurrentTransactionIdIfAny();

	for (int i = 0; i < MAX_SUBXIDS; i++)
		if (TransactionIdIsValid(own) && xact.subxids[i] == own)
			return true;
	for (int i = 0; i < MAX_SUBXIDS; i++)
		if (!TransactionIdIsCurrentTransactionId(xact.subxids[i]))
		{
			xact.subxids[i] = GetCurrentTransactionId();
			return true;
		}
	return false;
}

/* For a record that is about to be added. */
uint64
mq_restore_xid(void)
{
	if (!IsSubTransaction() || may_use_own_id())
		return U64FromFullTransactionId(GetCurrentFullTransactionId());
	xact.borrower = Max(xact.borrower, GetCurrentSubTransactionId());
	return U64FromFullTransactionId(GetTopFullTransactionId());
}

static void
on_transaction(XactEvent event, void *argument)
{
	(void) argument;
	if (event != XACT_EVENT_PRE_COMMIT && event != XACT_EVENT_PRE_PREPARE)
		memset(&xact, 0, sizeof(xact));
	else if (xact.is_spoilt)
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_TRANSACTION_STATE),
			 errmsg("cannot commit a restore that was partly rolled back"),
			 errdetail(
				 "Only the first %d savepoints in which a transaction restores messages can be rolled back.",
				 MAX_SUBXIDS),
			 errhint("Restore again, from the beginning.")));
}

/* One that is still open, and began no later than the borrower, contains it. */
static void
on_subtransaction(SubXactEvent event, SubTransactionId id,
				  SubTransactionId parent, void *argument)
{
	(void) parent;
	(void) argument;
	if (event == SUBXACT_EVENT_ABORT_SUB && xact.borrower >= id)
		xact.is_spoilt = true;
}

/* Call after mq_load_install(), so that this runs before topics are finished. */
void
mq_restore_xid_install(void)
{
	RegisterXactCallback(on_transaction, NULL);
	RegisterSubXactCallback(on_subtransaction, NULL);
}
