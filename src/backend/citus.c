/*
 * citus.c
 *	  Keeping the store's changes atomic in a transaction that Citus spreads.
 *
 * Citus decides how to commit by the rows that it has written, and cannot see
 * that a function has sent or consumed.  That leaves three gaps.
 *
 * 1. A task that it takes for a read commits on its own, or after the rest of
 *	  the transaction and with only a warning if it fails.  So such a task may
 *	  not change the store, unless Citus has written rows over the same
 *	  connection, which then commits as one that writes.
 * 2. If it has written over one connection only, it commits that one first,
 *	  without preparing it.  So a transaction that has changed this node's
 *	  store asks for two phases.
 * 3. Where it sees no transaction block, as in a pipeline or an AFTER trigger,
 *	  a write to one shard commits at once.  So after a change to the store we
 *	  ask for a block, and after such a write we refuse the change.  A CALL
 *	  that it hands to another node always commits there, so after a change
 *	  we have the procedure run here.
 *
 * Citus exports no call for either request.  But it grants both to an INSERT ...
 * SELECT into a distributed table, before it looks for rows; so we insert none
 * into one of our own, which takes no remote command.
 *
 * Nothing here is installed on a server without Citus.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_class.h"
#include "catalog/pg_namespace.h"
#include "commands/extension.h"
#include "executor/executor.h"
#include "executor/spi.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "nodes/extensible.h"
#include "parser/parse_func.h"
#include "storage/lockdefs.h"
#include "tcop/pquery.h"
#include "tcop/utility.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "backend/citus.h"

/* How Citus itself knows the sessions that run its tasks. */
#define TASK_SESSION "citus_internal gpid="
#define ANY_SESSION "citus_"
#define SCAN_NAME "Citus "
#define HELPER_SCHEMA "mq_citus"
#define HELPER_TABLE "two_phases"
#define EXPLAIN_FUNCTION "worker_save_query_explain_analyze"

typedef enum Task
{
	TASK_NONE, /* a client's statement, a utility, or a delegated function */
	TASK_READ,
	TASK_WRITE,
	TASK_EXPLAIN /* the statement that it measures is yet to start */
} Task;

bool mq_citus_is_loaded;

static ExecutorStart_hook_type next_start_hook;
static ExecutorFinish_hook_type next_finish_hook;
static ProcessUtility_hook_type next_utility_hook;
static object_access_hook_type next_access_hook;

/* What the session's current top-level statement is. */
static Task task;

/* No savepoint undoes these, and Citus does not forget either. */
static struct
{
	bool changed_store;
	bool ran_write_task;
	bool sent_write_task;
	bool copied;
	bool wrote_here; /* since the last write through Citus started */
	bool committed_apart;
	Oid called;		/* by a top-level CALL, until it starts on this node */
	bool is_asking; /* for two phases */
	bool helper_is_distributed;
	bool has_two_phases;
} xact;

static bool
starts_with(const char *text, const char *prefix)
{
	return strncmp(text, prefix, strlen(prefix)) == 0;
}

static int
count_sources(const PlannedStmt *plan, RTEKind kind, LOCKMODE least_lock)
{
	ListCell *cell;
	int count = 0;

	foreach(cell, plan->rtable)
	{
		const RangeTblEntry *source = lfirst_node(RangeTblEntry, cell);

		count += source->rtekind == kind && source->rellockmode >= least_lock;
	}
	return count;
}

/* Citus's own plans do not keep hasModifyingCTE. */
static bool
writes_rows(const PlannedStmt *plan)
{
	return plan->commandType != CMD_SELECT ||
		   count_sources(plan, RTE_RELATION, RowExclusiveLock) > 0;
}

/* The function in FROM, if that is all that the plan scans. */
static Oid
scanned_function(const PlannedStmt *plan)
{
	const Plan *node = plan->planTree;
	const RangeTblFunction *function;

	while (node->lefttree)
		node = node->lefttree;
	if (!IsA(node, FunctionScan) ||
		count_sources(plan, RTE_FUNCTION, NoLock) > 1)
		return InvalidOid;
	function = linitial(((const FunctionScan *) node)->functions);
	return IsA(function->funcexpr, FuncExpr) ?
			   ((const FuncExpr *) function->funcexpr)->funcid :
			   InvalidOid;
}

/*
 * A delegated function comes as SELECT f() or SELECT FROM f().  A read has a
 * shard, one of Citus's functions that stand for rows from elsewhere, or an
 * empty subquery for a table of which no shard can match.
 */
static Task
kind_of_task(const PlannedStmt *plan)
{
	Oid function;

	if (writes_rows(plan))
		return TASK_WRITE;
	if (count_sources(plan, RTE_RELATION, NoLock) > 0)
		return TASK_READ;
	if (count_sources(plan, RTE_FUNCTION, NoLock) == 0)
		return count_sources(plan, RTE_SUBQUERY, NoLock) > 0 ? TASK_READ :
															   TASK_NONE;
	function = scanned_function(plan);
	if (!OidIsValid(function))
		return TASK_READ;
	if (get_func_namespace(function) != PG_CATALOG_NAMESPACE)
		return TASK_NONE;
	return strcmp(get_func_name(function), EXPLAIN_FUNCTION) == 0 ?
			   TASK_EXPLAIN :
			   TASK_READ;
}

/*
 * Citus renames a session that it puts to another use.  One that a function
 * has renamed goes on getting tasks.
 */
static bool
runs_tasks(void)
{
	const char *name = application_name;

	if (!starts_with(name, ANY_SESSION))
		name = GetConfigOptionResetString("application_name");
	return starts_with(name, TASK_SESSION);
}

static void
begin_task(Task kind)
{
	task = runs_tasks() ? kind : TASK_NONE;
	xact.ran_write_task |= task == TASK_WRITE;
}

/* Citus uses the unnamed portal, and whatever is nested has another or none. */
static bool
is_top_level(const PlannedStmt *plan)
{
	return ActivePortal && ActivePortal->name[0] == '\0' &&
		   list_member_ptr(ActivePortal->stmts, plan);
}

/* A plan without a table is that of a delegated function. */
static bool
sends_write_task(const PlannedStmt *plan)
{
	const CustomScan *scan = (const CustomScan *) plan->planTree;

	return IsA(scan, CustomScan) &&
		   starts_with(scan->methods->CustomName, SCAN_NAME) &&
		   (writes_rows(plan) ||
			count_sources(plan, RTE_RELATION, NoLock) == 0);
}

/* InvalidOid unless the extension mqstore_citus has the table. */
static Oid
helper_owner(void)
{
	Oid table = get_relname_relid(HELPER_TABLE,
								  get_namespace_oid(HELPER_SCHEMA, true));
	Oid extension = get_extension_oid("mqstore_citus", true);
	HeapTuple tuple = SearchSysCache1(RELOID, ObjectIdGetDatum(table));
	Oid owner;

	if (!tuple)
		return InvalidOid;
	owner = ((Form_pg_class) GETSTRUCT(tuple))->relowner;
	ReleaseSysCache(tuple);
	return OidIsValid(extension) && getExtensionOfObject(RelationRelationId,
														 table) == extension ?
			   owner :
			   InvalidOid;
}

/* As its owner, so that nobody needs a grant.  An abort restores the user. */
static void
insert_no_rows(Oid owner)
{
	Oid user;
	int context;

	GetUserIdAndSecContext(&user, &context);
	SetUserIdAndSecContext(owner, context | SECURITY_LOCAL_USERID_CHANGE |
									  SECURITY_RESTRICTED_OPERATION);
	PushActiveSnapshot(GetTransactionSnapshot());
	SPI_connect();
	xact.is_asking = true;
	PG_TRY();
	{
		(void) SPI_execute("INSERT INTO " HELPER_SCHEMA "." HELPER_TABLE
						   " SELECT 0 WHERE false",
						   false, 0);
	}
	PG_FINALLY();
	{
		xact.is_asking = false;
	}
	PG_END_TRY();
	SPI_finish();
	PopActiveSnapshot();
	SetUserIdAndSecContext(user, context);
}

/* Has Citus open a block on each node that it uses, and commit in two phases. */
static void
require_two_phases(void)
{
	Oid owner;

	if (xact.has_two_phases)
		return;
	owner = helper_owner();
	if (OidIsValid(owner))
		insert_no_rows(owner);
	xact.has_two_phases = xact.helper_is_distributed;
	if (!xact.has_two_phases)
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg(
				 "cannot commit messages together with a write through Citus"),
			 errdetail("That needs the distributed table %s.%s.",
					   HELPER_SCHEMA, HELPER_TABLE),
			 errhint(
				 "On the coordinator, create or update the extension mqstore_citus, and call mq_cluster_sync().")));
}

/* If not, Citus has committed each write as it went. */
static bool
is_coordinated(void)
{
	Oid function;
	bool is_null;

	if (IsTransactionBlock() || xact.has_two_phases)
		return true;
	function =
		LookupFuncName(list_make2(makeString("pg_catalog"),
								  makeString("get_current_transaction_id")),
					   0, NULL, false);
	return DatumGetInt64(GetAttributeByName(DatumGetHeapTupleHeader(
												OidFunctionCall0(function)),
											"transaction_number", &is_null)) !=
		   0;
}

static void
on_executor_start(QueryDesc *query, int flags)
{
	const PlannedStmt *plan = query->plannedstmt;

	if (is_top_level(plan) ||
		(task == TASK_EXPLAIN && query->instrument_options != 0))
		begin_task(kind_of_task(plan));
	(next_start_hook ? next_start_hook : standard_ExecutorStart)(query, flags);
	if (flags & EXEC_FLAG_EXPLAIN_ONLY)
		return;

	/* It is a plan of Citus only if the table has been distributed. */
	if (xact.is_asking)
	{
		xact.helper_is_distributed |= sends_write_task(plan);
		return;
	}
	if (!sends_write_task(plan))
	{
		xact.wrote_here |= writes_rows(plan);
		return;
	}
	xact.sent_write_task = true;
	xact.wrote_here = false;

	/*
	 * Starting has evaluated the functions in VALUES.  In autocommit, a task
	 * for one shard would now go out without a BEGIN.
	 */
	if (xact.changed_store)
		require_two_phases();
}

/* Citus writes to a shard of this node by a plan nested in its own. */
static void
on_executor_finish(QueryDesc *query)
{
	if (!xact.is_asking && sends_write_task(query->plannedstmt))
	{
		xact.committed_apart |= query->estate->es_processed > 0 &&
								!xact.wrote_here && !is_coordinated();

		/* If this was nested, the outer write is on this node. */
		xact.wrote_here = true;
	}
	(next_finish_hook ? next_finish_hook : standard_ExecutorFinish)(query);
}

/* Citus also passes intermediate results by COPY, in a format of its own. */
static bool
copies_into_table(const Node *statement)
{
	const CopyStmt *copy = (const CopyStmt *) statement;
	ListCell *cell;

	if (!IsA(statement, CopyStmt) || !copy->is_from)
		return false;
	foreach(cell, copy->options)
	{
		Node *value = lfirst_node(DefElem, cell)->arg;

		if (strcmp(lfirst_node(DefElem, cell)->defname, "format") == 0 &&
			value && IsA(value, String) &&
			strcmp(strVal(value), "result") == 0)
			return false;
	}
	return true;
}

static void
on_utility(PlannedStmt *plan, const char *query, bool read_only_tree,
		   ProcessUtilityContext context, ParamListInfo parameters,
		   QueryEnvironment *environment, DestReceiver *destination,
		   QueryCompletion *completion)
{
	ProcessUtility_hook_type run = next_utility_hook ? next_utility_hook :
													   standard_ProcessUtility;
	bool copies = copies_into_table(plan->utilityStmt);
	bool calls = context == PROCESS_UTILITY_TOPLEVEL &&
				 IsA(plan->utilityStmt, CallStmt);

	if (context == PROCESS_UTILITY_TOPLEVEL)
		begin_task(copies ? TASK_WRITE : TASK_NONE);
	xact.copied |= copies;

	/* Citus hands on only a top-level CALL.  The procedure may still commit. */
	if (calls && xact.changed_store)
		context = PROCESS_UTILITY_QUERY_NONATOMIC;
	if (calls)
		xact.called = ((CallStmt *) plan->utilityStmt)->funcexpr->funcid;
	run(plan, query, read_only_tree, context, parameters, environment,
		destination, completion);
	xact.committed_apart |= calls && OidIsValid(xact.called);
}

static void
on_object_access(ObjectAccessType access, Oid class_id, Oid object, int sub_id,
				 void *argument)
{
	if (access == OAT_FUNCTION_EXECUTE && object == xact.called)
		xact.called = InvalidOid;
	if (next_access_hook)
		next_access_hook(access, class_id, object, sub_id, argument);
}

/* Raises an error if the change would not commit with its transaction. */
void
mq_citus_will_change(void)
{
	if ((task == TASK_READ || task == TASK_EXPLAIN) && !xact.ran_write_task)
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg(
				 "cannot send, consume or remove messages in a query that Citus runs on a shard as a read"),
			 errdetail(
				 "The change would not commit or roll back with the rest of the transaction."),
			 errhint(
				 "Use INSERT INTO mq.<topic> (key, body) SELECT ..., a trigger on the table, or a distributed function.")));
	if (xact.committed_apart)
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg(
				 "cannot send, consume or remove messages after Citus has committed a write of this transaction"),
			 errdetail(
				 "Outside a transaction block, a write to one shard on another node commits at once."),
			 errhint("Use BEGIN and COMMIT, or send before the write.")));
	xact.changed_store = true;
}

/*
 * For a transaction that has changed the store.  Citus was loaded first, so
 * its own callback comes after ours.  Returns whether other nodes may depend
 * on this commit.
 */
bool
mq_citus_before_commit(void)
{
	if (xact.sent_write_task)
		require_two_phases();
	return xact.sent_write_task || xact.copied;
}

static void
on_transaction(XactEvent event, void *argument)
{
	(void) argument;
	if (event == XACT_EVENT_COMMIT || event == XACT_EVENT_ABORT ||
		event == XACT_EVENT_PREPARE)
		memset(&xact, 0, sizeof(xact));
}

/* Citus refuses to be loaded after a library that has hooks, as ours does. */
void
mq_citus_install(void)
{
	mq_citus_is_loaded = GetConfigOption("citus.version", true, false) != NULL;
	if (!mq_citus_is_loaded)
		return;
	next_finish_hook = ExecutorFinish_hook;
	ExecutorFinish_hook = on_executor_finish;
	next_start_hook = ExecutorStart_hook;
	ExecutorStart_hook = on_executor_start;
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = on_utility;
	next_access_hook = object_access_hook;
	object_access_hook = on_object_access;
	RegisterXactCallback(on_transaction, NULL);
}
