/*
 * postponed.c
 *	  The DROPs of a script that have been accepted, and not yet carried out.
 *
 * They are carried out in their order, or given up: replaced.c decides.  Until
 * then the session keeps the topics locked, across its transactions, so that
 * nobody sends a message to one that is as good as dropped.  The server
 * releases such locks when a transaction aborts.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "tcop/pquery.h"
#include "tcop/tcopprot.h"
#include "tcop/utility.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/snapmgr.h"

#include "dump/postponed.h"
#include "dump/target.h"

typedef struct Postponed
{
	PlannedStmt *plan;
	char *query;
	Oid user;
	char *search_path;
	ObjectAddress object;
	char *identity;	   /* it is spared if it has been renamed since */
	NameData topic;	   /* empty unless it is one */
	TransactionId xid; /* of its DROP, which may be rolled back */
	bool is_locked;
} Postponed;

static struct
{
	List *drops; /* in drops_context */
	bool is_carrying_out;
	bool is_given_up;
	bool was_interrupted;
	bool is_trying;
	TransactionId carried_out_by;
} postponed;

static MemoryContext drops_context;

static bool
counts(TransactionId xid)
{
	return TransactionIdIsValid(xid) &&
		   (TransactionIdIsCurrentTransactionId(xid) ||
			TransactionIdDidCommit(xid));
}

static bool
is_still_there(const Postponed *drop)
{
	const char *identity = counts(drop->xid) ?
							   getObjectIdentity(&drop->object, true) :
							   NULL;

	return identity && strcmp(identity, drop->identity) == 0;
}

static ObjectAddresses *
lock_objects(void)
{
	ObjectAddresses *objects = new_object_addresses();
	ListCell *cell;

	foreach(cell, postponed.drops)
	{
		const Postponed *drop = lfirst(cell);

		if (!is_still_there(drop))
			continue;
		AcquireDeletionLock(&drop->object, 0);
		if (is_still_there(drop))
			add_exact_object_address(&drop->object, objects);
	}
	return objects;
}

/* Whether nothing else depends on an object, or only what is postponed. */
static bool
can_drop(const ObjectAddress *object, bool with_postponed)
{
	MemoryContext caller = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	ErrorData *volatile error = NULL;

	BeginInternalSubTransaction(NULL);
	postponed.is_trying = true;
	PG_TRY();
	{
		ObjectAddresses *objects = with_postponed ? lock_objects() :
													new_object_addresses();

		add_exact_object_address(object, objects);
		performMultipleDeletions(objects, DROP_RESTRICT,
								 PERFORM_DELETION_QUIETLY);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(caller);
		error = CopyErrorData();
		FlushErrorState();
	}
	PG_END_TRY();
	RollbackAndReleaseCurrentSubTransaction();
	postponed.is_trying = false;
	MemoryContextSwitchTo(caller);
	CurrentResourceOwner = owner;
	if (error && error->sqlerrcode != ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST)
		ReThrowError(error);
	return !error;
}

static LockRelId
lock_of(const Postponed *drop)
{
	return (LockRelId){drop->object.objectId, MyDatabaseId};
}

static void
unlock_one(Postponed *drop)
{
	LockRelId lock = lock_of(drop);

	if (drop->is_locked)
		UnlockRelationIdForSession(&lock, AccessExclusiveLock);
	drop->is_locked = false;
}

/* The server does not release a session's locks with a savepoint. */
static void
unlock_rolled_back(void)
{
	ListCell *cell;

	foreach(cell, postponed.drops)
	{
		Postponed *drop = lfirst(cell);

		if (drop->is_locked && (postponed.is_given_up || !counts(drop->xid)))
			unlock_one(drop);
	}
}

static void
on_transaction(XactEvent event, void *argument)
{
	ListCell *cell;

	(void) argument;

	/* The session would wait for its locks, or never learn its outcome. */
	if (event == XACT_EVENT_PRE_PREPARE &&
		(mq_postponed_waits() ||
		 TransactionIdIsCurrentTransactionId(postponed.carried_out_by)))
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg(
				 "cannot PREPARE a transaction while the DROP of a topic or of a part of one is postponed"),
			 errdetail("The session has the settings of a dump.")));
	if (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE)
		unlock_rolled_back();
	if (event != XACT_EVENT_ABORT)
		return;
	postponed.was_interrupted = true;
	foreach(cell, postponed.drops)
		((Postponed *) lfirst(cell))->is_locked = false;
}

static void
on_subtransaction(SubXactEvent event, SubTransactionId id,
				  SubTransactionId parent, void *argument)
{
	(void) id;
	(void) parent;
	(void) argument;
	if (event == SUBXACT_EVENT_ABORT_SUB && !postponed.is_trying)
		postponed.was_interrupted = true;
}

/* Without its neighbours in the query, of which there may be thousands. */
static void
copy_statement(Postponed *drop, const PlannedStmt *plan, const char *query)
{
	const char *start = query + Max(plan->stmt_location, 0);

	drop->query = plan->stmt_len > 0 ? pnstrdup(start, plan->stmt_len) :
									   pstrdup(start);
	drop->plan = copyObjectImpl(plan);
	drop->plan->stmt_location = 0;
}

static void
add(const PlannedStmt *plan, const char *query, const ObjectAddress *object,
	bool is_topic)
{
	const char *identity = getObjectIdentity(object, false);
	Postponed drop = {.user = GetUserId(),
					  .object = *object,
					  .xid = GetCurrentTransactionId()};
	LockRelId lock = lock_of(&drop);
	MemoryContext caller;

	if (!drops_context)
	{
		drops_context = AllocSetContextCreate(TopMemoryContext,
											  "mqstore postponed drops",
											  ALLOCSET_SMALL_SIZES);
		RegisterXactCallback(on_transaction, NULL);
		RegisterSubXactCallback(on_subtransaction, NULL);
	}
	if (!mq_postponed_waits())
		postponed.was_interrupted = false;
	if (is_topic)
	{
		namestrcpy(&drop.topic, get_rel_name(object->objectId));
		LockRelationIdForSession(&lock, AccessExclusiveLock);
		drop.is_locked = true;
	}
	caller = MemoryContextSwitchTo(drops_context);
	copy_statement(&drop, plan, query);
	drop.search_path = pstrdup(namespace_search_path);
	drop.identity = pstrdup(identity);
	postponed.drops = lappend(postponed.drops, memcpy(palloc(sizeof(drop)),
													  &drop, sizeof(drop)));
	MemoryContextSwitchTo(caller);
}

/*
 * The object is locked, and is that topic or a part of it.  Without a topic, it
 * waits only if it has to.  False if its DROP is to run as usual, or to fail so.
 */
bool
mq_postpone(const PlannedStmt *plan, const char *query,
			const ObjectAddress *object, Oid topic)
{
	if (can_drop(object, false) ? !OidIsValid(topic) : !can_drop(object, true))
		return false;
	add(plan, query, object,
		object->classId == RelationRelationId && object->objectId == topic);
	return true;
}

bool
mq_postponed_waits(void)
{
	ListCell *cell;

	if (postponed.is_carrying_out || postponed.is_given_up ||
		counts(postponed.carried_out_by))
		return false;
	foreach(cell, postponed.drops)
		if (counts(((Postponed *) lfirst(cell))->xid))
			return true;
	return false;
}

/* Whether there has been an error or a rollback since the first. */
bool
mq_postponed_was_interrupted(void)
{
	return postponed.was_interrupted;
}

/* Of any name, for NULL. */
static const Postponed *
find_topic(const char *name)
{
	ListCell *cell;

	foreach(cell, postponed.drops)
	{
		const Postponed *drop = lfirst(cell);
		const char *topic = NameStr(drop->topic);

		if ((name ? strcmp(topic, name) == 0 : topic[0] != '\0') &&
			counts(drop->xid))
			return drop;
	}
	return NULL;
}

/* NULL if there are only parts of topics. */
const char *
mq_postponed_first_topic(void)
{
	const Postponed *drop = find_topic(NULL);

	return drop ? NameStr(drop->topic) : NULL;
}

/* The topic of that name that the script has dropped, for all it knows. */
Oid
mq_postponed_topic(const char *name)
{
	const Postponed *drop = find_topic(name);

	return drop ? drop->object.objectId : InvalidOid;
}

static void
unlock(void)
{
	ListCell *cell;

	foreach(cell, postponed.drops)
		unlock_one(lfirst(cell));
}

static void
run_as_current_query(const Postponed *drop)
{
	const char *outer = debug_query_string;

	debug_query_string = drop->query;
	PG_TRY();
	{
		ProcessUtility(drop->plan, drop->query, true, PROCESS_UTILITY_QUERY,
					   NULL, NULL, None_Receiver, NULL);
	}
	PG_FINALLY();
	{
		debug_query_string = outer;
	}
	PG_END_TRY();
}

/* As the statement that it was, which event triggers and other hooks must see. */
static void
run_statement(const Postponed *drop)
{
	int settings_level = NewGUCNestLevel();
	ObjectAddress named;
	Oid user;
	int context;

	set_config_option("search_path", drop->search_path, PGC_USERSET,
					  PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
	GetUserIdAndSecContext(&user, &context);
	SetUserIdAndSecContext(drop->user, context | SECURITY_LOCAL_USERID_CHANGE);
	PushActiveSnapshot(GetTransactionSnapshot());
	if (mq_lock_dropped(drop->plan->utilityStmt, &named) &&
		named.objectId == drop->object.objectId)
		run_as_current_query(drop);
	PopActiveSnapshot();
	SetUserIdAndSecContext(user, context);
	AtEOXact_GUC(true, settings_level);
	CommandCounterIncrement();
}

/*
 * Its error is a warning, since it is not the client's present statement's.  It
 * has the transaction to itself, so any deferred triggers are its own.
 */
static void
try_statement(const Postponed *drop)
{
	MemoryContext caller = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	ErrorData *volatile error = NULL;

	BeginInternalSubTransaction(NULL);
	PG_TRY();
	{
		run_statement(drop);
		AfterTriggerFireDeferred();
		ReleaseCurrentSubTransaction();
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(caller);
		error = CopyErrorData();
		FlushErrorState();
		RollbackAndReleaseCurrentSubTransaction();
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
	CurrentResourceOwner = owner;
	if (!error)
		return;
	if (error->sqlerrcode != ERRCODE_QUERY_CANCELED)
		error->elevel = WARNING;
	error->context = psprintf("postponed statement \"%s\"", drop->query);
	ThrowErrorData(error);
}

/* The commit is in the middle of the client's statement, as a procedure's is. */
static void
commit_statement(const Postponed *drop)
{
	MemoryContext caller = CurrentMemoryContext;

	try_statement(drop);
	ForgetPortalSnapshots();
	CommitTransactionCommand();
	StartTransactionCommand();
	EnsurePortalSnapshotExists();
	MemoryContextSwitchTo(caller);
}

static void
carry_out_with(void (*run)(const Postponed *drop))
{
	postponed.is_carrying_out = true;
	PG_TRY();
	{
		ListCell *cell;

		foreach(cell, postponed.drops)
		{
			if (is_still_there(lfirst(cell)))
				run(lfirst(cell));
			unlock_one(lfirst(cell));
		}
	}
	PG_FINALLY();
	{
		postponed.is_carrying_out = false;
	}
	PG_END_TRY();
}

/*
 * They wait again after a rollback, unless it is this call that fails.  So their
 * deferred triggers fire here, where none can be the client's: one that objects
 * would otherwise fail every commit of the session's.
 */
void
mq_postponed_carry_out(bool is_at_commit)
{
	postponed.is_given_up = true;
	carry_out_with(run_statement);
	if (is_at_commit || !IsInTransactionBlock(true))
		AfterTriggerFireDeferred();
	postponed.carried_out_by = GetCurrentTransactionId();
	postponed.is_given_up = false;
}

/*
 * Outside a transaction block, each commits or fails alone, as it would have.
 * If this call is cancelled, the rest go on waiting.
 */
void
mq_postponed_commit_each(void)
{
	carry_out_with(commit_statement);
	mq_postponed_give_up();
}

void
mq_postponed_give_up(void)
{
	postponed.is_given_up = true;
	unlock();
}

void
mq_postponed_forget(void)
{
	unlock();
	if (drops_context)
		MemoryContextReset(drops_context);
	memset(&postponed, 0, sizeof(postponed));
}
