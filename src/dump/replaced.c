/*
 * replaced.c
 *	  Keeping a restore from replacing a topic with an empty one.
 *
 * Messages are the data of the extension, which --table and --schema leave out.
 * With --clean, such a restore would drop a topic, create it again, and succeed.
 * Up to that DROP, nothing tells it from a whole restore, or from a script of
 * the user's that begins as a dump does.  But every dump has its settings first,
 * then all its DROPs, with the extension's after those of the topics, and then
 * its CREATEs.  So we follow the session's statements:
 *
 * 1. Among a dump's DROPs, those of a topic with messages, of its parts and of
 *	  what these need are postponed (postponed.c).
 * 2. If the script comes to the extension, it has the extension's data as it has
 *	  any table's, and the DROPs are carried out.
 * 3. If it creates such a topic first, they are given up.  That statement fails,
 *	  as does any other that would change the topic, which stays as it was.
 * 4. If it ends without either, it was no restore, and they are carried out.
 *	  After an error it may be a restore that has stopped, so they are given up.
 *
 * Without --clean nothing is destroyed, and the new topic only gets a note.
 *
 * A dump of some topics has the data of all, since it cannot see --table.  Its
 * CREATEs tell which were meant, and any other that is in use is left alone.
 * With --jobs, other sessions load the data.  Nothing tells those from a restore
 * of the data alone, which must load every topic.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/ipc.h"
#include "storage/lmgr.h"
#include "tcop/tcopprot.h"
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "backend/registry.h"
#include "dump/at_commit.h"
#include "dump/notes.h"
#include "dump/postponed.h"
#include "dump/repeats.h"
#include "dump/replaced.h"
#include "dump/staged.h"
#include "dump/target.h"
#include "log/request.h"
#include "schema/extension.h"
#include "schema/groups.h"
#include "schema/topics.h"

/* This note also tells the other sessions of a restore to leave the topic. */
#define KEPT_NOTE \
	"kept the topic as it was: A restore asked to drop it, and did not come to its messages."

typedef enum Stage
{
	NO_SCRIPT,
	DROPPING,
	CREATING
} Stage;

/* The dump that this session is running.  It outlasts transactions. */
static struct
{
	Stage stage;
	bool has_extension;
	bool has_dropped;
	bool creates_topics;
	bool is_past_creates; /* it will create no more topics, if it is a dump */
	List *names; /* of the topics that it is to load; in TopMemoryContext */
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

static bool
is_other_note(const MqItem *note, void *argument)
{
	(void) argument;
	return strcmp(note->reason, KEPT_NOTE) != 0;
}

static bool
is_kept(Oid relation)
{
	return !script.has_extension && mq_extension_is_updated() &&
		   !mq_staged_visit(relation, 0, MQ_STAGED_NOTE, is_other_note, NULL);
}

/* Step 4. */
static void
end_drops(bool is_at_commit)
{
	const char *topic = mq_postponed_first_topic();

	if (!mq_postponed_waits() || XactReadOnly)
		return;
	if (topic && !script.has_extension && mq_postponed_was_interrupted())
	{
		mq_postponed_give_up();
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("topic \"%s\" has not been dropped", topic),
			 errdetail(
				 "An error followed its DROP, in what may be a restore that lacks its messages."),
			 errhint("To give up the messages, call mq_drop_topic().")));
	}
	mq_postponed_carry_out(is_at_commit);
}

static void
before_commit(void)
{
	if (!mq_postponed_waits() ||
		!(script.is_past_creates || check_function_bodies))
		return;
	mq_at_commit_close_portals();
	end_drops(true);
}

/* Call when a utility statement of the client's has run. */
void
mq_script_awaits_commit(void)
{
	if (script.stage != NO_SCRIPT && IsTransactionState() &&
		mq_postponed_waits())
		mq_at_commit(before_commit);
}

/*
 * A client that was killed or cut off may have been a restore.  The server does
 * not release the session's locks if it exits between transactions.
 */
static void
at_exit(int code, Datum argument)
{
	(void) argument;
	AbortOutOfAnyTransaction();
	if (code == 0 && pgStatSessionEndCause == DISCONNECT_NORMAL &&
		!mq_postponed_was_interrupted() && mq_postponed_waits())
	{
		StartTransactionCommand();
		end_drops(true);
		CommitTransactionCommand();
	}
	mq_postponed_give_up();
}

/* The last callback to be added runs first, and this one needs the others. */
static void
watch_for_end(void)
{
	static bool is_watching;

	if (is_watching)
		return;
	before_shmem_exit(at_exit, 0);
	is_watching = true;
}

/* Step 1.  False if the statement is to run as usual, or to fail so. */
static bool
postpone(const PlannedStmt *plan, const char *query, Oid topic)
{
	ObjectAddress object;

	if (OidIsValid(topic))
	{
		if (!mq_may_drop_topic(topic) ||
			mq_postponed_topic(get_rel_name(topic)) == topic)
			return false;
		LockRelationOid(topic, AccessExclusiveLock);
		if (!mq_is_topic(topic) || !may_have_messages(topic))
			topic = InvalidOid;
	}
	if ((!OidIsValid(topic) && !mq_postponed_waits()) ||
		!mq_lock_dropped(plan->utilityStmt, &object) ||
		!mq_postpone(plan, query, &object, topic))
		return false;
	watch_for_end();
	if (object.classId != RelationRelationId || object.objectId != topic)
		return true;
	ereport(
		WARNING,
		(errmsg("topic \"%s\" has messages, and is not dropped yet",
				get_rel_name(topic)),
		 errdetail(
			 "The session has the settings of a dump. The topic stays locked, and goes with extension \"%s\" or when the script ends without an error.",
			 MQ_SERVER),
		 errhint("To drop it at once, call mq_drop_topic().")));
	replace_notes(topic, KEPT_NOTE);
	return true;
}

/* Step 3. */
static void
refuse(Oid topic)
{
	mq_postponed_give_up();
	ereport(
		ERROR,
		(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		 errmsg("cannot replace topic \"%s\", which has messages",
				get_rel_name(topic)),
		 errdetail(
			 "The restore lacks extension \"%s\", whose data are the messages and groups. The topic has not been dropped.",
			 MQ_SERVER),
		 errhint(
			 "Restore without --table and --schema, from a dump that has the extension. To give up the messages, call mq_drop_topic() first; to keep them, mq_finish_restore().")));
}

static void
add_name(const char *name)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	script.names = lappend(script.names, pstrdup(name));
	MemoryContextSwitchTo(caller);
}

static void
before_create(const RangeVar *name, Oid existing)
{
	if (!name->schemaname || strcmp(name->schemaname, MQ_SCHEMA) != 0)
		return;
	script.creates_topics = true;
	if (OidIsValid(existing) && !script.has_extension &&
		existing == mq_postponed_topic(name->relname))
		refuse(existing);
	add_name(name->relname);
}

static bool
names_extension(const Node *statement)
{
	const DropStmt *drop = (const DropStmt *) statement;

	if (IsA(statement, CreateExtensionStmt))
		return strcmp(((CreateExtensionStmt *) statement)->extname,
					  MQ_SERVER) == 0;
	return IsA(statement, DropStmt) && drop->removeType == OBJECT_EXTENSION &&
		   strcmp(strVal(linitial(drop->objects)), MQ_SERVER) == 0;
}

static void
reset_script(void)
{
	mq_postponed_forget();
	list_free_deep(script.names);
	memset(&script, 0, sizeof(script));
	script.stage = check_function_bodies ? NO_SCRIPT : DROPPING;
}

/* The next script must be followed even if the last one's end fails. */
static void
change_script(void)
{
	PG_TRY();
	{
		end_drops(false);
	}
	PG_CATCH();
	{
		reset_script();
		PG_RE_THROW();
	}
	PG_END_TRY();
	reset_script();
}

/*
 * With --jobs, triggers and grants come in later sessions, which drop nothing.
 */
static bool
must_leave(Oid topic)
{
	return OidIsValid(topic) &&
		   (mq_postponed_topic(get_rel_name(topic)) == topic ||
			(strcmp(application_name, "psql") != 0 && !script.has_dropped)) &&
		   is_kept(topic);
}

/* Call before each utility statement of the client's.  False to skip it. */
bool
mq_follow_script(const PlannedStmt *plan, const char *query)
{
	Node *statement = plan->utilityStmt;
	Oid topic;

	/* The transaction may have failed, and can read no catalog then. */
	if (IsA(statement, TransactionStmt))
		return true;
	if (begins_script(statement) ||
		(script.stage != NO_SCRIPT && check_function_bodies))
		change_script();
	if (script.stage == NO_SCRIPT || IsA(statement, VariableSetStmt))
		return true;
	topic = mq_target_topic(statement);
	if (ends_drops(statement) ||
		(OidIsValid(topic) && !mq_is_dump_drop(statement)))
		script.stage = CREATING;
	if (XactReadOnly)
		return true;
	script.is_past_creates |= IsA(statement, CopyStmt);
	script.has_extension |= names_extension(statement);

	/*
	 * Step 2, again if a statement fails.  A script that has dropped parts only,
	 * as one of --section=post-data does, replaces no topic either.
	 */
	if (mq_postponed_waits() &&
		(script.has_extension ||
		 (!mq_is_dump_drop(statement) && script.stage == CREATING &&
		  !mq_postponed_first_topic())))
	{
		/* A commit would release the locks that parsing took for any other. */
		if (names_extension(statement) && !IsInTransactionBlock(true))
			mq_postponed_commit_each();
		else
			mq_postponed_carry_out(false);
		topic = mq_target_topic(statement);
	}

	if (IsA(statement, CreateForeignTableStmt))
		before_create(((CreateStmt *) statement)->relation, topic);
	else if (mq_is_dump_drop(statement))
	{
		script.has_dropped = true;
		return script.stage != DROPPING || script.has_extension ||
			   !postpone(plan, query, topic);
	}
	else if (!IsA(statement, DropStmt) && must_leave(topic))
		refuse(topic);
	return true;
}

/* Not a trigger's or another extension's, which may run at any commit. */
static bool
is_clients_query(const char *text)
{
	return text && debug_query_string &&
		   (text == debug_query_string ||
			strcmp(text, debug_query_string) == 0);
}

/*
 * Call as a query starts.  Until its topics are created, a dump only calls
 * functions of the server's, by their full names.
 */
void
mq_follow_query(CmdType operation, const char *text)
{
	if (script.stage == NO_SCRIPT || !is_clients_query(text))
		return;
	if (operation != CMD_SELECT ||
		(mq_postponed_waits() && !strstr(text, "pg_catalog.")))
	{
		script.stage = CREATING;
		script.is_past_creates = true;
	}
	mq_script_awaits_commit();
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
	else if (OidIsValid(mq_postponed_topic(name)))
		replace_notes(
			relation,
			"dropped the topic's messages, and restored none: They are the data of mq_dump.state, which --schema-only leaves out.");
}

/* A script that goes on after step 3 must not add to the topic that stayed. */
void
mq_refuse_if_kept(Oid relation)
{
	if (!script.has_extension && !check_function_bodies &&
		mq_postponed_topic(get_rel_name(relation)) == relation)
		refuse(relation);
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
	if (!script.creates_topics || check_function_bodies ||
		mq_script_names(name) || !mq_is_topic(relation))
		return false;
	if (may_have_messages(relation) || mq_group_rows(relation, NULL) != NIL)
		return true;
	add_name(name);
	return false;
}
