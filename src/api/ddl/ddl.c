/*
 * ddl.c
 *	  Following the DDL that touches topics.
 *
 * mq_create_topic() and a restored dump both come here as CREATE FOREIGN
 * TABLE, and every way of dropping one comes through the object access hook.
 * That hook names the very object, and at the moment of the change.  Before
 * or after the statement, an event trigger may have done anything.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/relation.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_database.h"
#include "catalog/pg_foreign_table.h"
#include "executor/executor.h"
#include "foreign/foreign.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "api/ddl/ddl.h"
#include "api/ddl/ddl_guard.h"
#include "api/ddl/group_writes.h"
#include "api/ddl/handler_renames.h"
#include "backend/commit.h"
#include "backend/consume/move.h"
#include "backend/registry.h"
#include "datum/row.h"
#include "dump/at_commit.h"
#include "dump/keep.h"
#include "dump/load.h"
#include "dump/replaced.h"
#include "dump/staged.h"
#include "dump/template.h"
#include "log/request.h"
#include "log/unconfirmed.h"
#include "schema/checks.h"
#include "schema/topic_options.h"
#include "schema/topics.h"

/* The innermost utility statement that is running. */
typedef struct Running
{
	NodeTag tag;
	Node *statement; /* a procedure that rolls back may free its own */
	bool is_top_level;
	Oid new_topic;
	Oid renamed_topic;
	List *constraints;	   /* that it has added or validated */
	MemoryContext context; /* of that list: the statement's own */
} Running;

static object_access_hook_type next_access_hook;
static ProcessUtility_hook_type next_utility_hook;
static ExecutorStart_hook_type next_start_hook;
static Running running;

static void
refuse_new_topic(const CreateForeignTableStmt *statement)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
		 errmsg("foreign table \"%s\" cannot be a topic",
				statement->base.relation->relname),
		 errdetail(
			 "A topic is in schema \"%s\", on server \"%s\", and has just the columns of mq_message.",
			 MQ_SCHEMA, MQ_SERVER),
		 errhint("Use mq_create_topic().")));
}

static void
check_columns(Oid relation, const CreateForeignTableStmt *statement)
{
	Relation table = try_relation_open(relation, AccessShareLock);
	TupleDesc descriptor;

	/* An event trigger has dropped it again. */
	if (!table)
		return;
	descriptor = RelationGetDescr(table);
	if (!mq_has_message_columns(descriptor, 0) ||
		(descriptor->constr && (descriptor->constr->has_not_null ||
								descriptor->constr->num_defval > 0)))
		refuse_new_topic(statement);
	for (int i = 0; i < MQ_COLUMNS; i++)
		if (strcmp(NameStr(TupleDescAttr(descriptor, i)->attname),
				   mq_column_name(i)) != 0)
			refuse_new_topic(statement);
	relation_close(table, NoLock);
}

static bool
has_topics(void)
{
	Relation catalog = table_open(ForeignTableRelationId, AccessShareLock);
	SysScanDesc scan = systable_beginscan(catalog, InvalidOid, false, NULL, 0,
										  NULL);
	HeapTuple tuple;
	bool found = false;

	while (!found && (tuple = systable_getnext(scan)) != NULL)
		found = mq_is_topic(
			((Form_pg_foreign_table) GETSTRUCT(tuple))->ftrelid);
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return found;
}

/* Tell the store of a new topic, whose table the catalog does not show yet. */
static void
register_topic(Oid relation, const CreateForeignTableStmt *statement)
{
	MqTopicHead head = {.database = MyDatabaseId,
						.relation = relation,
						.queues = mq_queues_option(statement->options),
						.creator = GetCurrentTransactionId()};
	List *settings = mq_setting_ops(statement->options);
	MqTopic *orphan;

	mq_require_library();

	/*
	 * Every dump turns check_function_bodies off, and one of version 1.1 may
	 * have durations without a unit.
	 */
	if (check_function_bodies)
		mq_require_units(statement->options);

	/*
	 * The first topic creates the store.  If there are others, their store is
	 * lost, and a new one would make them look merely empty.
	 */
	if (mq_state() == MQ_ABSENT && !has_topics())
		(void) mq_request(MQ_REQUEST_CREATE, ERROR);
	mq_require_open();

	/* The OID was free, so an earlier table that had it is gone. */
	orphan = mq_topic_pin(MyDatabaseId, relation);
	if (orphan)
		mq_forget_now(list_make1(orphan));
	mq_group_rows_delete(relation, NULL);

	strlcpy(head.name, statement->base.relation->relname, NAMEDATALEN);
	(void) mq_register_topic(&head, GetUserId(), settings, NIL);
	mq_move_note_ddl();
}

static void
foreign_table_created(Oid relation, const CreateForeignTableStmt *statement)
{
	const ForeignServer *server = GetForeignServerByName(statement->servername,
														 true);

	if (!server || !mq_is_our_wrapper(server->fdwid))
		return;
	if (strcmp(server->servername, MQ_SERVER) != 0 ||
		statement->base.inhRelations != NIL ||
		RangeVarGetCreationNamespace(statement->base.relation) !=
			get_namespace_oid(MQ_SCHEMA, true))
		refuse_new_topic(statement);
	register_topic(relation, statement);
	running.new_topic = relation;
}

/* Tell the store at commit, if it knows the topic. */
static void
topic_changed(Oid relation, MqOpKind kind, const char *name)
{
	MqTopic *topic;

	mq_require_library();
	topic = mq_topic_pin(MyDatabaseId, relation);
	if (topic)
		mq_move_add(topic, &(MqOp){.kind = kind}, name);
	else
		mq_move_note_ddl();
}

/*
 * Tell the store of changed settings.  The catalog still shows the old ones.
 */
static void
options_changed(Oid relation, const AlterTableStmt *statement)
{
	MqTopic *topic = mq_topic_for_writing(relation);
	ListCell *cell;

	foreach(cell, mq_altered_settings(statement))
		mq_move_add(topic, lfirst(cell), "");
}

/*
 * Note a constraint for after_statement(), since the catalog does not show yet
 * which table it is on.  The list cannot be in the transaction's memory:
 * DETACH PARTITION CONCURRENTLY adds a constraint, commits, and goes on.
 */
static void
constraint_changed(Oid constraint)
{
	MemoryContext caller;

	if (running.tag != T_AlterTableStmt &&
		running.tag != T_CreateForeignTableStmt)
		return;
	caller = MemoryContextSwitchTo(running.context);
	running.constraints = lappend_oid(running.constraints, constraint);
	MemoryContextSwitchTo(caller);
}

static void
database_created(Oid database)
{
	/* The OID was free, so an earlier database that had it is gone. */
	if (mq_store_is_open())
		mq_forget_now(mq_store_topics(database));
	if (running.tag == T_CreatedbStmt)
		mq_copy_template((CreatedbStmt *) running.statement, database);
}

static void
database_dropped(Oid database)
{
	ListCell *cell;

	mq_require_library();
	foreach(cell, mq_store_topics(database))
		mq_move_add(lfirst(cell), &(MqOp){.kind = MQ_OP_DROP_TOPIC}, "");
}

static void
on_relation_access(ObjectAccessType access, Oid relation)
{
	if (access == OAT_POST_CREATE && running.tag == T_CreateForeignTableStmt)
		foreign_table_created(relation,
							  (CreateForeignTableStmt *) running.statement);
	else if (access == OAT_POST_ALTER && running.tag == T_RenameStmt &&
			 mq_is_topic(relation))
	{
		topic_changed(relation, MQ_OP_RENAME_TOPIC,
					  ((RenameStmt *) running.statement)->newname);
		running.renamed_topic = relation;
	}
	else if (access == OAT_DROP && mq_is_topic(relation))
	{
		mq_group_rows_delete(relation, NULL);
		mq_staged_clear(relation);
		topic_changed(relation, MQ_OP_DROP_TOPIC, "");
	}
	else if (access == OAT_TRUNCATE)
		mq_table_will_be_truncated(relation);
}

static void
on_object_access(ObjectAccessType access, Oid catalog, Oid object, int part,
				 void *argument)
{
	if (next_access_hook)
		next_access_hook(access, catalog, object, part, argument);
	if (part != 0)
		return;

	if (access == OAT_POST_ALTER &&
		(running.tag == T_RenameStmt || running.tag == T_AlterFdwStmt ||
		 running.tag == T_AlterObjectSchemaStmt))
		mq_guard_alteration(catalog, object);
	if (access == OAT_POST_ALTER && (running.tag == T_RenameStmt ||
									 running.tag == T_AlterObjectSchemaStmt))
		mq_follow_rename(catalog, object);
	if (catalog == RelationRelationId)
		on_relation_access(access, object);
	else if (catalog == ForeignTableRelationId && access == OAT_POST_ALTER &&
			 running.tag == T_AlterTableStmt && mq_is_topic(object))
		options_changed(object, (AlterTableStmt *) running.statement);
	else if (catalog == ConstraintRelationId &&
			 (access == OAT_POST_CREATE || access == OAT_POST_ALTER))
		constraint_changed(object);
	else if (catalog == DatabaseRelationId && access == OAT_DROP)
		database_dropped(object);
	else if (catalog == DatabaseRelationId && access == OAT_POST_CREATE)
		database_created(object);
}

static bool
is_commit_prepared(const Node *statement)
{
	return IsA(statement, TransactionStmt) &&
		   ((const TransactionStmt *) statement)->kind ==
			   TRANS_STMT_COMMIT_PREPARED;
}

static void
after_statement(void)
{
	ListCell *cell;

	if (running.constraints != NIL || OidIsValid(running.renamed_topic))
		mq_load_flush();
	foreach(cell, running.constraints)
	{
		CommandCounterIncrement();
		mq_check_new_constraint(lfirst_oid(cell));
	}
	if (OidIsValid(running.renamed_topic))
	{
		CommandCounterIncrement();
		mq_check_renamed_topic(running.renamed_topic);
	}

	if (OidIsValid(running.new_topic))
	{
		CommandCounterIncrement();
		check_columns(running.new_topic,
					  (CreateForeignTableStmt *) running.statement);
		if (running.is_top_level)
			mq_note_if_emptied(running.new_topic);
	}
	else if (running.tag == T_AlterTableStmt)
		mq_guard_own_trigger((AlterTableStmt *) running.statement);
	else if (running.tag == T_VariableSetStmt)
		mq_keep_if_dump_begins((VariableSetStmt *) running.statement);
	else if (running.tag == T_CopyStmt)
		mq_load_after_copy((CopyStmt *) running.statement);

	/* So that the session's next send comes after the prepared ones. */
	else if (running.tag == T_TransactionStmt &&
			 is_commit_prepared(running.statement) &&
			 mq_shared->has_prepared && mq_state() == MQ_OPEN)
	{
		mq_request_briefly(MQ_REQUEST_PREPARED);
		mq_wait_for_confirmation();
	}
}

static void
on_utility(PlannedStmt *plan, const char *query, bool read_only_tree,
		   ProcessUtilityContext context, ParamListInfo parameters,
		   QueryEnvironment *environment, DestReceiver *destination,
		   QueryCompletion *completion)
{
	ProcessUtility_hook_type run = next_utility_hook ? next_utility_hook :
													   standard_ProcessUtility;
	Running outer = running;
	bool is_top_level = context == PROCESS_UTILITY_TOPLEVEL;

	if (is_top_level && !mq_follow_script(plan, query))
		return;
	mq_guard_statement(plan->utilityStmt);
	if (is_commit_prepared(plan->utilityStmt))
		mq_commit_prepared_begins();
	running = (Running){.tag = nodeTag(plan->utilityStmt),
						.statement = plan->utilityStmt,
						.is_top_level = is_top_level,
						.context = CurrentMemoryContext};
	mq_at_commit_protect(running.tag);
	PG_TRY();
	{
		run(plan, query, read_only_tree, context, parameters, environment,
			destination, completion);
		after_statement();
	}
	PG_FINALLY();
	{
		running = outer;
		mq_at_commit_protect(running.tag);
	}
	PG_END_TRY();
	if (is_top_level)
		mq_script_awaits_commit();
}

static void
on_executor_start(QueryDesc *query, int flags)
{
	if (!running.statement)
		mq_follow_query(query->operation, query->sourceText);
	if (next_start_hook)
		next_start_hook(query, flags);
	else
		standard_ExecutorStart(query, flags);
}

void
mq_ddl_install(void)
{
	next_access_hook = object_access_hook;
	object_access_hook = on_object_access;
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = on_utility;
	next_start_hook = ExecutorStart_hook;
	ExecutorStart_hook = on_executor_start;
}
