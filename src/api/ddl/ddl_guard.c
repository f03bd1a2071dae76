/*
 * ddl_guard.c
 *	  The DDL that topics and the extension's own objects do not allow.
 *
 * The library finds the extension's objects by name, and a dump is restored
 * into objects as the scripts make them.  So these keep their names and
 * definitions, unless allow_system_table_mods is on, as a catalog does.
 * Nothing is destroyed if they do not: see orphans.c.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/objectaddress.h"
#include "catalog/pg_class.h"
#include "catalog/pg_type.h"
#include "commands/extension.h"
#include "commands/trigger.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "api/ddl/ddl_guard.h"
#include "dump/staged.h"
#include "schema/extension.h"
#include "schema/topic_options.h"
#include "schema/topics.h"

#define GROUP_TRIGGER "mq_group_settings_changed"
#define TOPIC_TRIGGER "mq_dump_find_topic"
#define STATE_TRIGGER "mq_dump_stage"

static Oid
relation_named(const RangeVar *name)
{
	return name ? RangeVarGetRelid(name, NoLock, true) : InvalidOid;
}

static bool
is_guarding(void)
{
	return !allowSystemTableMods &&
		   !(creating_extension &&
			 CurrentExtensionObject == get_extension_oid(MQ_SERVER, true));
}

static void
refuse(const char *description)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
		 errmsg("cannot alter %s in this way", description),
		 errdetail(
			 "The library, and the restore of a dump, need the objects of extension \"%s\" as it made them.",
			 MQ_SERVER),
		 errhint(
			 "To undo an earlier change, a superuser can set allow_system_table_mods.")));
}

/* For an object that is being renamed, moved or redefined. */
void
mq_guard_alteration(Oid catalog, Oid object)
{
	ObjectAddress address = {catalog, object, 0};

	/* The member is a composite type, and not the relation behind it. */
	if (catalog == RelationRelationId &&
		get_rel_relkind(object) == RELKIND_COMPOSITE_TYPE)
		ObjectAddressSet(address, TypeRelationId, get_rel_type_id(object));
	if (mq_extension_has(address.classId, address.objectId) && is_guarding())
		refuse(getObjectDescription(&address, false));
}

static void
guard_topic(const RangeVar *name)
{
	if (mq_is_topic(relation_named(name)))
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg("cannot alter topic \"%s\" in this way", name->relname),
			 errdetail(
				 "A topic's columns, queues and schema are fixed, and it takes no part in inheritance."),
			 errhint(
				 "It can be renamed, or given other settings, check constraints or another owner.")));
}

static void
guard_relation(const RangeVar *name)
{
	guard_topic(name);
	mq_guard_alteration(RelationRelationId, relation_named(name));
}

/* The names of the extension's triggers on a table. */
static List *
own_triggers(Oid table)
{
	if (!OidIsValid(table))
		return NIL;
	if (table == mq_group_table())
		return list_make2(GROUP_TRIGGER, TOPIC_TRIGGER);
	return table == mq_dump_table(MQ_STATE_TABLE) ? list_make1(STATE_TRIGGER) :
													NIL;
}

static bool
is_named_as_ours(const char *trigger)
{
	return strcmp(trigger, GROUP_TRIGGER) == 0 ||
		   strcmp(trigger, TOPIC_TRIGGER) == 0 ||
		   strcmp(trigger, STATE_TRIGGER) == 0;
}

static void
guard_trigger(const RangeVar *table, const char *name)
{
	List *own = is_named_as_ours(name) ? own_triggers(relation_named(table)) :
										 NIL;
	ListCell *cell;

	foreach(cell, own)
		if (strcmp(name, lfirst(cell)) == 0 && is_guarding())
			refuse(psprintf("trigger %s", name));
}

static bool
switches_triggers(AlterTableType type)
{
	return type >= AT_EnableTrig && type <= AT_DisableTrigUser;
}

/* The harmless changes that maintenance tools make to every table. */
static bool
is_tuning(AlterTableType type)
{
	return type == AT_SetRelOptions || type == AT_ResetRelOptions ||
		   type == AT_SetTableSpace || type == AT_SetStatistics ||
		   type == AT_ReplicaIdentity || type == AT_ClusterOn ||
		   type == AT_DropCluster;
}

/* A topic can have no other kind of constraint to drop or validate. */
static bool
changes_checks(const AlterTableCmd *command)
{
	return command->subtype == AT_DropConstraint ||
		   command->subtype == AT_ValidateConstraint ||
		   (command->subtype == AT_AddConstraint &&
			castNode(Constraint, command->def)->contype == CONSTR_CHECK);
}

static void
guard_alter_table(const AlterTableStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->cmds)
	{
		const AlterTableCmd *command = lfirst_node(AlterTableCmd, cell);

		if (command->subtype == AT_AttachPartition)
			guard_relation(castNode(PartitionCmd, command->def)->name);
		if (command->subtype == AT_AddInherit)
			guard_relation(castNode(RangeVar, command->def));
		if (command->subtype == AT_GenericOptions &&
			!mq_names_queues(castNode(List, command->def)))
		{
			if (mq_is_topic(relation_named(statement->relation)))
				(void) mq_altered_settings(statement);
		}
		else if (changes_checks(command))
			mq_guard_alteration(RelationRelationId,
								relation_named(statement->relation));
		else if (is_tuning(command->subtype))
			guard_topic(statement->relation);
		else if (command->subtype != AT_ChangeOwner &&
				 !switches_triggers(command->subtype))
			guard_relation(statement->relation);
	}
}

static void
guard_rename(const RenameStmt *statement)
{
	if (statement->renameType == OBJECT_COLUMN ||
		statement->renameType == OBJECT_ATTRIBUTE)
		guard_relation(statement->relation);
	else if (statement->renameType == OBJECT_TRIGGER)
		guard_trigger(statement->relation, statement->subname);
}

static void
guard_drop(const DropStmt *statement)
{
	const char *trigger;
	List *name;

	if (statement->removeType != OBJECT_TRIGGER)
		return;
	name = list_copy(linitial(statement->objects));
	trigger = strVal(llast(name));
	if (is_named_as_ours(trigger))
		guard_trigger(makeRangeVarFromNameList(list_delete_last(name)),
					  trigger);
}

/* Before a utility statement runs, refuse it if it would do harm. */
void
mq_guard_statement(Node *statement)
{
	ListCell *cell;

	switch (nodeTag(statement))
	{
		case T_AlterTableStmt:
			guard_alter_table((AlterTableStmt *) statement);
			break;
		case T_AlterObjectSchemaStmt:
			guard_topic(((AlterObjectSchemaStmt *) statement)->relation);
			break;
		case T_RenameStmt:
			guard_rename((RenameStmt *) statement);
			break;
		case T_DropStmt:
			guard_drop((DropStmt *) statement);
			break;
		case T_CreateStmt:
		case T_CreateForeignTableStmt:
			foreach(cell, ((CreateStmt *) statement)->inhRelations)
				guard_relation(lfirst(cell));
			break;
		case T_CreateTrigStmt:
			guard_trigger(((CreateTrigStmt *) statement)->relation,
						  ((CreateTrigStmt *) statement)->trigname);
			break;

		/* Rows are stored as in a catalog, which has plain indexes only. */
		case T_IndexStmt:
			mq_guard_alteration(RelationRelationId,
								relation_named(
									((IndexStmt *) statement)->relation));
			break;
		case T_AlterExtensionContentsStmt:
			if (strcmp(((AlterExtensionContentsStmt *) statement)->extname,
					   MQ_SERVER) == 0 &&
				is_guarding())
				refuse("extension " MQ_SERVER);
			break;
		default:
			break;
	}
}

static bool
may_disable_a_trigger(const AlterTableStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->cmds)
	{
		AlterTableType type = lfirst_node(AlterTableCmd, cell)->subtype;

		if (switches_triggers(type) && type != AT_EnableAlwaysTrig)
			return true;
	}
	return false;
}

/*
 * After ALTER TABLE, enable the extension's triggers again.  Data-only
 * restores and test fixtures disable the triggers of every table, so that
 * cannot be refused.
 */
void
mq_guard_own_trigger(const AlterTableStmt *statement)
{
	Oid table = may_disable_a_trigger(statement) ?
					relation_named(statement->relation) :
					InvalidOid;
	ListCell *cell;

	foreach(cell, own_triggers(table))
	{
		const char *trigger = lfirst(cell);
		char *sql;

		if (!is_guarding() ||
			!OidIsValid(get_trigger_oid(table, trigger, true)))
			continue;
		sql =
			psprintf("ALTER TABLE %s ENABLE ALWAYS TRIGGER %s",
					 quote_qualified_identifier(get_namespace_name(
													get_rel_namespace(table)),
												get_rel_name(table)),
					 trigger);
		SPI_connect();
		if (SPI_execute(sql, false, 0) != SPI_OK_UTILITY)
			elog(ERROR, "could not execute \"%s\"", sql);
		SPI_finish();
	}
}
