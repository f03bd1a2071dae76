/*
 * session.c
 *	  Being the topic's owner, and keeping one call's traces from the next.
 *
 * Before PostgreSQL 17 a worker cannot connect as a NOLOGIN role.  So it
 * connects as the bootstrap superuser, and before it runs any user code makes
 * the owner its session user, for good.  That would leave SET SESSION
 * AUTHORIZATION open, so each transaction runs, through its commit, as if
 * inside a SECURITY DEFINER function, where the server refuses any change of
 * role.  A process never serves a second owner: procedural languages and
 * foreign data wrappers keep state that nothing resets.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_db_role_setting.h"
#include "commands/prepare.h"
#include "commands/sequence.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/bgworker.h"
#include "storage/proc.h"
#include "utils/guc.h"
#include "utils/portal.h"
#include "utils/snapmgr.h"

#include "compat.h"
#include "handler/session.h"

/* From cancelling a call that is too slow to ending its process. */
#define GRACE_MS 1000

static struct
{
	MqHandlerSlot *slot;
	volatile MqInstant deadline; /* MQ_NEVER between calls */
	volatile sig_atomic_t has_timed_out;
} call = {.deadline = MQ_NEVER};

/*
 * The launcher signals for as long as a call is overdue.  By the time that a
 * signal arrives the next call may have begun, so look at the clock again.
 */
static void
on_overdue(SIGNAL_ARGS)
{
	int saved_errno = errno;
	MqInstant now = mq_instant();

	(void) postgres_signal_arg;
	if (now >= call.deadline)
	{
		if (!call.has_timed_out)
			QueryCancelPending = true;
		else if (now - call.deadline >= MQ_MS(GRACE_MS))
			ProcDiePending = true;
		call.has_timed_out = InterruptPending = true;
		SetLatch(MyLatch);
	}
	errno = saved_errno;
}

static void
set_deadline(MqInstant deadline)
{
	call.deadline = deadline;
	pg_atomic_write_u64(&call.slot->call_deadline, deadline);
}

/*
 * Connect to the slot's database as the bootstrap superuser, and then undo the
 * settings that ALTER ROLE has given that role.
 */
void
mq_session_connect(MqHandlerSlot *slot)
{
	Size size = EstimateGUCStateSpace();
	char *settings = palloc(size);

	SerializeGUCState(size, settings);
	BackgroundWorkerInitializeConnectionByOid(slot->tenant.database,
											  InvalidOid, 0);
	RestoreGUCState(settings);
	pfree(settings);
	call.slot = slot;
	pqsignal(SIGUSR2, on_overdue);
}

/* Apply the stored settings that a login of the role would get. */
static void
apply_settings(Oid role)
{
	Relation table = table_open(DbRoleSettingRelationId, AccessShareLock);
	Snapshot snapshot = RegisterSnapshot(
		GetCatalogSnapshot(DbRoleSettingRelationId));

	ApplySetting(snapshot, MyDatabaseId, role, table, PGC_S_DATABASE_USER);
	ApplySetting(snapshot, InvalidOid, role, table, PGC_S_USER);
	ApplySetting(snapshot, MyDatabaseId, InvalidOid, table, PGC_S_DATABASE);
	ApplySetting(snapshot, InvalidOid, InvalidOid, table, PGC_S_GLOBAL);
	UnregisterSnapshot(snapshot);
	table_close(table, AccessShareLock);
}

/*
 * Make a topic's owner the session user.  Call it once, in a transaction.
 * After an ERROR the process must exit.
 */
void
mq_session_become(Oid owner)
{
	/*
	 * This source outranks the stored settings, and is what RESET returns to.
	 */
	SetConfigOption("session_authorization", GetUserNameFromId(owner, false),
					PGC_BACKEND, PGC_S_OVERRIDE);
	SetConfigOption("role", "none", PGC_BACKEND, PGC_S_OVERRIDE);
	if (GetSessionUserId() != owner || GetUserId() != owner)
		elog(ERROR, "role %u was renamed concurrently", owner);
	apply_settings(owner);

	/* For pg_stat_activity, and for who may signal the process. */
	MyProc->roleId = owner;
	mq_report_session_user();
	pgstat_report_appname("mqstore");
}

void
mq_session_begin(void)
{
	call.has_timed_out = false;
	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	SetUserIdAndSecContext(GetSessionUserId(), SECURITY_LOCAL_USERID_CHANGE);
}

void
mq_session_commit(void)
{
	ResetSequenceCaches();
	CommitTransactionCommand();
	SetUserIdAndSecContext(GetSessionUserId(), 0);
}

/* Drop what user code can leave behind even in a transaction that aborts. */
static void
drop_lasting_state(void)
{
	DropAllPreparedStatements();
	LockReleaseSession(USER_LOCKMETHOD);
}

void
mq_session_abort(void)
{
	AbortOutOfAnyTransaction();
	ResetSequenceCaches();
}

/* Start the timeout.  Returns the GUC nest level, for mq_call_end(). */
int
mq_call_begin(int64 timeout_us)
{
	call.has_timed_out = false;
	CommandCounterIncrement();
	PushActiveSnapshot(GetTransactionSnapshot());
	set_deadline(mq_instant() + timeout_us);
	return NewGUCNestLevel();
}

/*
 * Undo what the call has changed in the session.  If it has timed out, it
 * fails here even though it caught the cancellation.
 */
void
mq_call_end(int settings_level)
{
	set_deadline(MQ_NEVER);
	if (call.has_timed_out)
		ereport(ERROR,
				(errcode(ERRCODE_QUERY_CANCELED), errmsg(MQ_TIMED_OUT)));
	AtEOXact_GUC(false, settings_level);
	PortalHashTableDeleteAll();
	drop_lasting_state();
	CommandCounterIncrement();
	if (MyXactFlags & XACT_FLAGS_ACCESSEDTEMPNAMESPACE)
		ResetTempTableNamespace();
	PopActiveSnapshot();
}

/* After any ERROR, and the abort that it needs. */
void
mq_call_failed(void)
{
	set_deadline(MQ_NEVER);
	QueryCancelPending = false;
	drop_lasting_state();
}

/* Whether the current or last call has timed out. */
bool
mq_call_timed_out(void)
{
	return call.has_timed_out;
}
