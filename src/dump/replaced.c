/*
 * replaced.c
 *	  Keeping a restore from replacing a topic with an empty one.
 *
 * Messages are the data of the extension, which --table and --schema leave out.
 * With --clean, such a restore would drop a topic, create it again, and succeed.
 * Up to that DROP, nothing tells it from a whole restore.  But every dump has
 * its settings first, then all its DROPs, with the extension's after those of
 * the topics, and then its CREATEs.  So we follow the session's statements:
 *
 * 1. Among a dump's DROPs, that of a topic with messages is postponed.  There
 *	  is a warning, since a script of the user's may begin as a dump does.
 * 2. If the script goes on to drop the extension, it has the extension's data
 *	  as it has any table's, and the topics go first.  Should that statement
 *	  fail, each goes just before it is created again.
 * 3. Otherwise the CREATE fails, and the topic stays.
 *
 * Without --clean nothing is destroyed, and the new topic only gets a note.
 *
 * A dump of some topics has the data of all, since it cannot see --table.  Its
 * CREATEs tell which were meant, and any other that is in use is left alone.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_depend.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "backend/registry.h"
#include "compat.h"
#include "dump/notes.h"
#include "dump/repeats.h"
#include "dump/replaced.h"
#include "dump/staged.h"
#include "log/request.h"
#include "schema/extension.h"
#include "schema/groups.h"
#include "schema/topics.h"

typedef enum Stage
{
	NO_SCRIPT,
	DROPPING,
	CREATING
} Stage;

typedef struct Postponed
{
	Oid relation;
	NameData name;
	TransactionId xid; /* of its DROP, which may be rolled back */
} Postponed;

/* The dump that this session is running.  It outlasts transactions. */
static struct
{
	Stage stage;
	bool has_extension;

	/* In TopMemoryContext. */
	List *postponed;
	List *names; /* of the topics that it is to load, if it creates any */
} script;

/* Every dump's settings end with this one. */
static bool
begins_script(const Node *statement)
{
	const VariableSetStmt *set = (const VariableSetStmt *) statement;

	return IsA(statement, VariableSetStmt) && set->kind == VAR_SET_VALUE &&
		   strcmp(set->name, "row_security") == 0 && !check_function_bodies &&
		   client_min_messages == WARNING;
}

/* A dump replaces a view in order to drop its rule. */
static bool
ends_drops(Node *statement)
{
	if (IsA(statement, ViewStmt))
		return !((ViewStmt *) statement)->replace;
	return IsA(statement, CopyStmt) ||
		   strncmp(CreateCommandName(statement), "CREATE ", 7) == 0;
}

/* Whether the postponed DROP has not been rolled back. */
static bool
counts(const Postponed *topic)
{
	return TransactionIdIsCurrentTransactionId(topic->xid) ||
		   TransactionIdDidCommit(topic->xid);
}

/* NULL unless the script has dropped a topic of that name, for all it knows. */
static const Postponed *
find_postponed(const char *name)
{
	ListCell *cell;

	foreach(cell, script.postponed)
	{
		const Postponed *topic = lfirst(cell);

		if (strcmp(NameStr(topic->name), name) == 0 && counts(topic))
			return topic;
	}
	return NULL;
}

/* Whether a postponed topic has yet to be dropped.  If so, it is now locked. */
static bool
is_still_there(const Postponed *topic)
{
	if (!counts(topic) || !mq_is_topic(topic->relation))
		return false;
	LockRelationOid(topic->relation, AccessExclusiveLock);
	return mq_is_topic(topic->relation) &&
		   strcmp(get_rel_name(topic->relation), NameStr(topic->name)) == 0;
}

/*
 * Whether dropping a topic may lose messages.  With the store closed, it may.
 */
static bool
may_have_messages(Oid relation)
{
	MqTopic *topic;

	if (!mq_store_is_open())
		return true;
	topic = mq_topic_pin(MyDatabaseId, relation);
	if (!topic)
		return false;
	mq_wait_for_topic(topic);
	return mq_topic_has_messages(topic) ||
		   mq_queue(topic, MQ_PENDING_QUEUE)->messages > 0 ||
		   mq_queue(topic, MQ_PREPARED_QUEUE)->messages > 0;
}

/* For a topic whose earlier notes no longer hold. */
static void
replace_notes(Oid relation, const char *reason)
{
	if (!mq_extension_is_updated())
		return;
	mq_staged_delete(relation, MQ_STAGED_NOTE);
	mq_staged_add_note(relation, get_rel_name(relation), reason);
}

/* Step 1.  False if the statement is to run as usual, or to fail so. */
static bool
postpone(const DropStmt *statement)
{
	List *name = linitial(statement->objects);
	MemoryContext caller;
	Postponed *topic;
	Oid relation;

	/* A dump names one table, with its schema, once, and never cascades. */
	if (list_length(statement->objects) != 1 || list_length(name) != 2 ||
		statement->behavior == DROP_CASCADE || XactReadOnly ||
		find_postponed(strVal(llast(name))))
		return false;
	relation = RangeVarGetRelid(makeRangeVarFromNameList(name), NoLock, true);
	if (!mq_is_topic(relation) || !mq_owns_relation(relation, GetUserId()))
		return false;
	LockRelationOid(relation, AccessExclusiveLock);
	if (!mq_is_topic(relation) || !may_have_messages(relation))
		return false;

	ereport(
		WARNING,
		(errmsg("topic \"%s\" has messages, and is not dropped yet",
				get_rel_name(relation)),
		 errdetail(
			 "The session has the settings of a dump. A whole restore goes on to drop extension \"%s\", and the topic with it.",
			 MQ_SERVER),
		 errhint("If this is not a restore, call mq_drop_topic().")));
	replace_notes(
		relation,
		"kept the topic as it was: A restore asked to drop it, and did not come to its messages.");
	caller = MemoryContextSwitchTo(TopMemoryContext);
	topic = palloc(sizeof(Postponed));
	topic->relation = relation;
	namestrcpy(&topic->name, strVal(llast(name)));
	topic->xid = GetCurrentTransactionId();
	script.postponed = lappend(script.postponed, topic);
	MemoryContextSwitchTo(caller);
	return true;
}

static void
drop_object(Oid catalog, Oid object)
{
	performDeletion(&(ObjectAddress){catalog, object, 0}, DROP_RESTRICT, 0);
	CommandCounterIncrement();
}

/* Whether a constraint needs a function or a type that can be dropped. */
static bool
needs_other_object(Oid constraint)
{
	Relation catalog = table_open(DependRelationId, AccessShareLock);
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple tuple;
	bool needs = false;

	ScanKeyInit(&keys[0], Anum_pg_depend_classid, BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(ConstraintRelationId));
	ScanKeyInit(&keys[1], Anum_pg_depend_objid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(constraint));
	scan = systable_beginscan(catalog, DependDependerIndexId, true, NULL, 2,
							  keys);
	while (!needs && (tuple = systable_getnext(scan)))
		needs = ((Form_pg_depend) GETSTRUCT(tuple))->refclassid !=
				RelationRelationId;
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return needs;
}

/* Should the topic stay after all, its owner must learn what it has lost. */
static void
drop_check(Oid relation, Oid constraint)
{
	const char *definition = TextDatumGetCString(
		DirectFunctionCall1(pg_get_constraintdef,
							ObjectIdGetDatum(constraint)));

	if (mq_extension_is_updated())
		mq_staged_add_note(relation, get_rel_name(relation),
						   psprintf("dropped constraint \"%s\": It was %s.",
									get_constraint_name(constraint),
									definition));
	drop_object(ConstraintRelationId, constraint);
}

/*
 * Drop the topic's CHECK constraints that use functions or types.  The script
 * takes the topic to have gone, and may drop those next.
 */
static void
drop_dependent_checks(Oid relation)
{
	Relation catalog = table_open(ConstraintRelationId, AccessShareLock);
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&key, Anum_pg_constraint_conrelid, BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(relation));
	scan = systable_beginscan(catalog, ConstraintRelidTypidNameIndexId, true,
							  NULL, 1, &key);
	while ((tuple = systable_getnext(scan)))
	{
		Oid constraint = ((Form_pg_constraint) GETSTRUCT(tuple))->oid;

		if (needs_other_object(constraint))
			drop_check(relation, constraint);
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
}

/* Step 2, and whatever else is dropped while topics wait for that. */
static void
make_way_for(const DropStmt *statement)
{
	ObjectType type = statement->removeType;
	bool is_ours = type == OBJECT_EXTENSION &&
				   strcmp(strVal(linitial(statement->objects)), MQ_SERVER) ==
					   0;
	ListCell *cell;

	script.has_extension |= is_ours;
	if (type == OBJECT_TABLE || type == OBJECT_VIEW ||
		type == OBJECT_MATVIEW || type == OBJECT_SEQUENCE || XactReadOnly)
		return;
	foreach(cell, script.postponed)
	{
		const Postponed *topic = lfirst(cell);

		if (!is_still_there(topic))
			continue;
		if (is_ours)
			drop_object(RelationRelationId, topic->relation);
		else
			drop_dependent_checks(topic->relation);
	}
}

static void
refuse(const Postponed *topic)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		 errmsg("cannot replace topic \"%s\", which has messages",
				NameStr(topic->name)),
		 errdetail(
			 "The restore lacks extension \"%s\", whose data are the messages and groups. The topic has not been dropped.",
			 MQ_SERVER),
		 errhint(
			 "Restore without --table and --schema, from a dump that has the extension. To give up the messages, call mq_drop_topic() first.")));
}

static void
add_name(const char *name)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	script.names = lappend(script.names, pstrdup(name));
	MemoryContextSwitchTo(caller);
}

/* Step 3, or the end of step 2. */
static void
before_create(const RangeVar *name)
{
	const Postponed *topic = find_postponed(name->relname);

	if (!name->schemaname || strcmp(name->schemaname, MQ_SCHEMA) != 0 ||
		XactReadOnly)
		return;
	add_name(name->relname);
	if (!topic || !is_still_there(topic))
		return;
	if (!script.has_extension)
		refuse(topic);
	drop_object(RelationRelationId, topic->relation);
}

/* Call before each utility statement of the client's.  False to skip it. */
bool
mq_follow_script(Node *statement)
{
	if (begins_script(statement) ||
		(script.stage != NO_SCRIPT && check_function_bodies))
	{
		list_free_deep(script.postponed);
		list_free_deep(script.names);
		script.postponed = script.names = NIL;
		script.has_extension = false;
		script.stage = check_function_bodies ? NO_SCRIPT : DROPPING;
	}
	if (script.stage == NO_SCRIPT)
		return true;
	if (ends_drops(statement))
		script.stage = CREATING;

	if (IsA(statement, DropStmt) && script.stage == DROPPING)
	{
		if (((DropStmt *) statement)->removeType == OBJECT_FOREIGN_TABLE)
			return !postpone((DropStmt *) statement);
		make_way_for((DropStmt *) statement);
	}
	else if (IsA(statement, CreateExtensionStmt))
		script.has_extension |=
			strcmp(((CreateExtensionStmt *) statement)->extname, MQ_SERVER) ==
			0;
	else if (IsA(statement, CreateForeignTableStmt))
		before_create(((CreateStmt *) statement)->relation);
	return true;
}

/* Call when a statement of the client's has changed rows. */
void
mq_script_has_written(void)
{
	if (script.stage == DROPPING)
		script.stage = CREATING;
}

/*
 * Call once the catalog shows a topic that a statement of the client's has
 * created.  The topic's data, should they come, take the note away (load.c).
 */
void
mq_note_if_emptied(Oid relation)
{
	const char *name = get_rel_name(relation);

	if (script.stage == NO_SCRIPT || !name || !mq_extension_is_updated())
		return;
	if (!script.has_extension)
		mq_note_restore(
			relation, name, "the restore lacks the messages and groups",
			"They are data of the extension. pg_dump --table and --schema need --extension=mqstore for them, and pg_restore --table and --schema leave them out.");
	else if (find_postponed(name))
		replace_notes(
			relation,
			"dropped the topic's messages, and restored none: They are the data of mq_dump.state, which --schema-only leaves out.");
}

/* A script that goes on after step 3 must not add to the topic that stayed. */
void
mq_refuse_if_kept(Oid relation)
{
	ListCell *cell;

	foreach(cell, script.postponed)
	{
		const Postponed *topic = lfirst(cell);

		if (topic->relation == relation && !script.has_extension &&
			!check_function_bodies && counts(topic))
			refuse(topic);
	}
}

/* Whether the script has tried to create a topic, or found it unused. */
bool
mq_script_names(const char *name)
{
	ListCell *cell;

	foreach(cell, script.names)
		if (strcmp(lfirst(cell), name) == 0)
			return !check_function_bodies;
	return false;
}

/* Whether the script creates other topics only, and this one is in use. */
bool
mq_script_spares(Oid relation, const char *name)
{
	if (script.names == NIL || check_function_bodies ||
		mq_script_names(name) || !mq_is_topic(relation))
		return false;
	if (may_have_messages(relation) || mq_group_rows(relation, NULL) != NIL)
		return true;
	add_name(name);
	return false;
}
