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
#include "utils/timeout.h"
#include "utils/timestamp.h"

#include "compat.h"
#include "handler/session.h"

/* From cancelling a call that is too slow to ending its process. */
#define GRACE_MS 1000

static TimeoutId call_timer;
static volatile sig_atomic_t has_timed_out;

/* In a signal handler. */
static void
on_timeout(void)
{
	if (has_timed_out)
		ProcDiePending = true;
	has_timed_out = true;
	QueryCancelPending = true;
	InterruptPending = true;
	SetLatch(MyLatch);
}

/* Without the settings that ALTER ROLE has given the superuser. */
void
mq_session_connect(Oid database)
{
	Size size = EstimateGUCStateSpace();
	char *settings = palloc(size);

	SerializeGUCState(size, settings);
	BackgroundWorkerInitializeConnectionByOid(database, InvalidOid, 0);
	RestoreGUCState(settings);
	pfree(settings);
	call_timer = RegisterTimeout(USER_TIMEOUT, on_timeout);
}

/* Those that a login of the role would have. */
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

/* Once, in a transaction.  After an ERROR the process must exit. */
void
mq_session_become(Oid owner)
{
	/* This source outranks the stored settings, and is what RESET returns to. */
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
	has_timed_out = false;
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

/* What a rollback leaves. */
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

/* Returns what mq_call_end() takes. */
int
mq_call_begin(int64 timeout_us)
{
	has_timed_out = false;
	CommandCounterIncrement();
	PushActiveSnapshot(GetTransactionSnapshot());
	enable_timeout_every(call_timer, GetCurrentTimestamp() + timeout_us,
						 GRACE_MS);
	return NewGUCNestLevel();
}

/* A call that has caught its cancellation has failed all the same. */
void
mq_call_end(int settings_level)
{
	disable_timeout(call_timer, false);
	if (has_timed_out)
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
	disable_timeout(call_timer, false);
	QueryCancelPending = false;
	drop_lasting_state();
}

/* The last call, whether it has ended or not. */
bool
mq_call_timed_out(void)
{
	return has_timed_out;
}
