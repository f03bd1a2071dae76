/*
 * target.c
 *	  What a statement of a dump is aimed at.
 *
 * A dump names one object in a statement, with its schema, and never cascades.
 * Any other form is somebody's own, and is aimed at nothing here.
 */
#include "postgres.h"

#include "access/relation.h"
#include "catalog/namespace.h"
#include "catalog/pg_namespace.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "compat.h"
#include "dump/target.h"
#include "schema/names.h"
#include "schema/topics.h"

static Oid
topic_named(const char *schema, const char *name)
{
	Oid relation = schema && strcmp(schema, MQ_SCHEMA) == 0 ?
					   get_relname_relid(name,
										 get_namespace_oid(MQ_SCHEMA, true)) :
					   InvalidOid;

	return mq_is_topic(relation) ? relation : InvalidOid;
}

static Oid
topic_of_relation(const RangeVar *name)
{
	return topic_named(name->schemaname, name->relname);
}

static Oid
topic_of_object(ObjectType type, const Node *object)
{
	const List *name = (const List *) object;
	bool is_part = type == OBJECT_COLUMN || type == OBJECT_TABCONSTRAINT ||
				   type == OBJECT_TRIGGER;

	if ((!is_part && type != OBJECT_FOREIGN_TABLE) ||
		list_length(name) != (is_part ? 3 : 2))
		return InvalidOid;
	return topic_named(strVal(linitial(name)), strVal(lsecond(name)));
}

/* The topic that it creates, changes or drops, or a part of which it does. */
Oid
mq_target_topic(const Node *statement)
{
	const GrantStmt *grant = (const GrantStmt *) statement;
	const DropStmt *drop = (const DropStmt *) statement;

	switch (nodeTag(statement))
	{
		case T_CreateForeignTableStmt:
			return topic_of_relation(((CreateStmt *) statement)->relation);
		case T_AlterTableStmt:
			return topic_of_relation(((AlterTableStmt *) statement)->relation);
		case T_CreateTrigStmt:
			return topic_of_relation(((CreateTrigStmt *) statement)->relation);
		case T_CommentStmt:
			return topic_of_object(((CommentStmt *) statement)->objtype,
								   ((CommentStmt *) statement)->object);
		case T_SecLabelStmt:
			return topic_of_object(((SecLabelStmt *) statement)->objtype,
								   ((SecLabelStmt *) statement)->object);
		case T_DropStmt:
			return topic_of_object(drop->removeType, linitial(drop->objects));
		case T_GrantStmt:
			return grant->targtype == ACL_TARGET_OBJECT &&
						   grant->objtype == OBJECT_TABLE ?
					   topic_of_relation(linitial(grant->objects)) :
					   InvalidOid;
		default:
			return InvalidOid;
	}
}

static const AlterTableCmd *
only_command(const Node *statement)
{
	const AlterTableStmt *alter = (const AlterTableStmt *) statement;

	return IsA(statement, AlterTableStmt) && list_length(alter->cmds) == 1 ?
			   linitial(alter->cmds) :
			   NULL;
}

/* Whether it drops something, as --clean would. */
bool
mq_is_dump_drop(const Node *statement)
{
	const DropStmt *drop = (const DropStmt *) statement;
	const AlterTableCmd *command = only_command(statement);

	if (IsA(statement, DropStmt))
		return list_length(drop->objects) == 1 && !drop->concurrent &&
			   drop->behavior == DROP_RESTRICT;
	return command && command->subtype == AT_DropConstraint &&
		   command->behavior == DROP_RESTRICT &&
		   OidIsValid(mq_target_topic(statement));
}

/* Its owner may drop whatever is in it. */
static bool
owns_schema(Oid schema)
{
	return OidIsValid(schema) && mq_owns_schema(schema, GetUserId());
}

bool
mq_may_drop_topic(Oid topic)
{
	return mq_owns_relation(topic, GetUserId()) ||
		   owns_schema(get_rel_namespace(topic));
}

/* For such a statement.  False if there is no object; an error for a stranger. */
bool
mq_lock_dropped(const Node *statement, ObjectAddress *object)
{
	const AlterTableCmd *command = only_command(statement);
	ObjectType type = OBJECT_TABCONSTRAINT;
	Relation table = NULL;
	Node *name;

	if (command)
		name = (Node *) list_make3(makeString(MQ_SCHEMA),
								   makeString(((AlterTableStmt *) statement)
												  ->relation->relname),
								   makeString(command->name));
	else
	{
		type = ((DropStmt *) statement)->removeType;
		name = linitial(((DropStmt *) statement)->objects);
	}
	*object = get_object_address(type, name, &table, AccessShareLock, true);
	if (OidIsValid(object->objectId) &&
		!owns_schema(get_object_namespace(object)))
		check_object_ownership(GetUserId(), type, *object, name, table);
	if (table)
		relation_close(table, NoLock);
	return OidIsValid(object->objectId);
}
