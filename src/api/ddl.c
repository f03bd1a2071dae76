/*
 * ddl.c
 *	  Following, and limiting, the DDL that touches topics.
 *
 * mq_create_topic() and a restored dump both come here as CREATE FOREIGN
 * TABLE, and every way of dropping one comes through the object access hook.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/relation.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_database.h"
#include "catalog/pg_foreign_table.h"
#include "foreign/foreign.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "api/ddl.h"
#include "api/row.h"
#include "api/topics.h"
#include "backend/registry.h"
#include "log/request.h"

static object_access_hook_type next_access_hook;
static ProcessUtility_hook_type next_utility_hook;

/* Tells a CREATE from one that IF NOT EXISTS has skipped. */
static bool relation_was_created;

static bool
is_topic(Oid relation)
{
	return get_rel_relkind(relation) == RELKIND_FOREIGN_TABLE &&
		   mq_topic_queues(relation) > 0;
}

/* The topic that a statement names, or InvalidOid. */
static Oid
topic_named(const RangeVar *name)
{
	Oid relation = name ? RangeVarGetRelid(name, NoLock, true) : InvalidOid;

	return OidIsValid(relation) && is_topic(relation) ? relation : InvalidOid;
}

static void
refuse_if_topic(const RangeVar *name)
{
	if (OidIsValid(topic_named(name)))
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg("cannot alter topic \"%s\" in this way", name->relname),
			 errdetail(
				 "A topic's columns, options and schema are fixed, and it takes no part in inheritance."),
			 errhint("It can be renamed, or given another owner.")));
}

static void
check_alter_table(const AlterTableStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->cmds)
	{
		const AlterTableCmd *command = lfirst_node(AlterTableCmd, cell);

		if (command->subtype == AT_AttachPartition)
			refuse_if_topic(castNode(PartitionCmd, command->def)->name);
		if (command->subtype == AT_AddInherit)
			refuse_if_topic(castNode(RangeVar, command->def));
		if (command->subtype != AT_ChangeOwner &&
			!(command->subtype >= AT_EnableTrig &&
			  command->subtype <= AT_DisableTrigUser))
			refuse_if_topic(statement->relation);
	}
}

static void
check_statement(Node *statement)
{
	ListCell *cell;

	switch (nodeTag(statement))
	{
		case T_AlterTableStmt:
			check_alter_table((AlterTableStmt *) statement);
			break;
		case T_AlterObjectSchemaStmt:
			refuse_if_topic(((AlterObjectSchemaStmt *) statement)->relation);
			break;
		case T_RenameStmt:
			if (((RenameStmt *) statement)->renameType == OBJECT_COLUMN)
				refuse_if_topic(((RenameStmt *) statement)->relation);
			break;
		case T_CreateStmt:
		case T_CreateForeignTableStmt:
			foreach(cell, ((CreateStmt *) statement)->inhRelations)
				refuse_if_topic(lfirst(cell));
			break;
		default:
			break;
	}
}

static void
check_new_topic(Oid relation, const CreateForeignTableStmt *statement)
{
	Relation table = relation_open(relation, NoLock);
	TupleDesc descriptor = RelationGetDescr(table);
	bool sound = mq_has_message_columns(descriptor, 0) &&
				 !descriptor->constr && statement->base.inhRelations == NIL &&
				 strcmp(statement->servername, MQ_SERVER) == 0 &&
				 RelationGetNamespace(table) ==
					 get_namespace_oid(MQ_SCHEMA, true);

	for (int i = 0; sound && i < MQ_COLUMNS; i++)
		sound = strcmp(NameStr(TupleDescAttr(descriptor, i)->attname),
					   mq_column_name(i)) == 0;
	if (!sound)
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg("foreign table \"%s\" cannot be a topic",
					RelationGetRelationName(table)),
			 errdetail(
				 "A topic is in schema \"%s\", on server \"%s\", and has just the columns of mq_message.",
				 MQ_SCHEMA, MQ_SERVER),
			 errhint("Use mq_create_topic().")));
	relation_close(table, NoLock);
}

static bool
has_other_topics(Oid relation)
{
	Relation catalog = table_open(ForeignTableRelationId, AccessShareLock);
	SysScanDesc scan = systable_beginscan(catalog, InvalidOid, false, NULL, 0,
										  NULL);
	HeapTuple tuple;
	bool found = false;

	while (!found && (tuple = systable_getnext(scan)) != NULL)
	{
		Oid other = ((Form_pg_foreign_table) GETSTRUCT(tuple))->ftrelid;

		found = other != relation && is_topic(other);
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return found;
}

static void
topic_created(Oid relation, const CreateForeignTableStmt *statement)
{
	MqTopic *orphan;

	check_new_topic(relation, statement);
	mq_require_library();

	/* A new store would make topics whose store is lost look merely empty. */
	if (mq_state() == MQ_ABSENT && !has_other_topics(relation))
		(void) mq_request(MQ_REQUEST_CREATE, ERROR);
	mq_require_open();

	/* An earlier table with this OID may have been dropped unnoticed. */
	orphan = mq_topic_pin(MyDatabaseId, relation);
	if (orphan)
		mq_forget_now(list_make1(orphan));
	mq_group_rows_delete(relation, NULL);
	CommandCounterIncrement();
	(void) mq_topic_for_writing(relation, true);
	mq_move_note_ddl();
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

static void
database_dropped(Oid database)
{
	ListCell *cell;

	mq_require_library();
	foreach(cell, mq_store_topics(database))
		mq_move_add(lfirst(cell), &(MqOp){.kind = MQ_OP_DROP_TOPIC}, "");
}

static void
on_object_access(ObjectAccessType access, Oid catalog, Oid object, int part,
				 void *argument)
{
	if (next_access_hook)
		next_access_hook(access, catalog, object, part, argument);
	if (part != 0)
		return;

	if (catalog == RelationRelationId && access == OAT_POST_CREATE)
		relation_was_created = true;
	else if (catalog == RelationRelationId && access == OAT_DROP &&
			 is_topic(object))
	{
		mq_group_rows_delete(object, NULL);
		topic_changed(object, MQ_OP_DROP_TOPIC, "");
	}
	else if (catalog == DatabaseRelationId && access == OAT_DROP)
		database_dropped(object);
	else if (catalog == DatabaseRelationId && access == OAT_POST_CREATE &&
			 mq_store_is_open())
		mq_forget_now(mq_store_topics(object));
}

static void
after_statement(Node *statement, Oid renamed)
{
	if (OidIsValid(renamed))
		topic_changed(renamed, MQ_OP_RENAME_TOPIC,
					  ((RenameStmt *) statement)->newname);
	else if (IsA(statement, CreateForeignTableStmt) && relation_was_created)
	{
		CreateForeignTableStmt *create = (CreateForeignTableStmt *) statement;
		Oid relation;

		CommandCounterIncrement();
		relation = get_relname_relid(create->base.relation->relname,
									 RangeVarGetCreationNamespace(
										 create->base.relation));
		if (is_topic(relation))
			topic_created(relation, create);
	}

	/* So that the session's next send comes after the prepared ones. */
	else if (IsA(statement, TransactionStmt) &&
			 ((TransactionStmt *) statement)->kind ==
				 TRANS_STMT_COMMIT_PREPARED &&
			 mq_shared->has_prepared && mq_state() == MQ_OPEN)
		mq_request_briefly(MQ_REQUEST_PREPARED);
}

static void
on_utility(PlannedStmt *plan, const char *query, bool read_only_tree,
		   ProcessUtilityContext context, ParamListInfo parameters,
		   QueryEnvironment *environment, DestReceiver *destination,
		   QueryCompletion *completion)
{
	Node *statement = plan->utilityStmt;
	NodeTag tag = nodeTag(statement);
	Oid renamed = InvalidOid;

	check_statement(statement);
	if (tag == T_CreateForeignTableStmt)
		relation_was_created = false;
	if (tag == T_RenameStmt &&
		(((RenameStmt *) statement)->renameType == OBJECT_FOREIGN_TABLE ||
		 ((RenameStmt *) statement)->renameType == OBJECT_TABLE))
		renamed = topic_named(((RenameStmt *) statement)->relation);

	(next_utility_hook ? next_utility_hook :
						 standard_ProcessUtility)(plan, query, read_only_tree,
												  context, parameters,
												  environment, destination,
												  completion);

	/* A procedure that rolls back may have freed any other statement. */
	if (tag == T_RenameStmt || tag == T_CreateForeignTableStmt ||
		tag == T_TransactionStmt)
		after_statement(statement, renamed);
}

/* Drop the topics of databases that are gone, and those gone from this one. */
void
mq_sweep_orphans(void)
{
	List *orphans = NIL;
	ListCell *cell;

	foreach(cell, mq_store_topics(InvalidOid))
	{
		MqTopic *topic = lfirst(cell);
		Oid database = topic->head.database;

		/* Once the creator is known to have committed, we can see its work. */
		if (TransactionIdIsValid(topic->head.creator))
			continue;
		AcceptInvalidationMessages();
		InvalidateCatalogSnapshot();
		if (database == MyDatabaseId ?
				!is_topic(topic->head.relation) &&
					!mq_is_being_dropped(topic) :
				!SearchSysCacheExists1(DATABASEOID,
									   ObjectIdGetDatum(database)))
			orphans = lappend(orphans, topic);
	}
	mq_forget_now(orphans);
}

void
mq_ddl_install(void)
{
	next_access_hook = object_access_hook;
	object_access_hook = on_object_access;
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = on_utility;
}
