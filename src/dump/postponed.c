/*
 * postponed.c
 *	  The DROPs of a script that have been accepted, and not yet carried out.
 *
 * They are carried out all together, or given up: replaced.c decides.  Until
 * then the session keeps the topics locked, across its transactions, so that
 * nobody sends a message to one that is as good as dropped.  The server
 * releases such locks when a transaction aborts.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/pg_class.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/snapmgr.h"

#include "dump/postponed.h"

typedef struct Postponed
{
	ObjectAddress object;
	char *identity;	   /* it is spared if it has been renamed since */
	NameData topic;	   /* empty unless it is one */
	TransactionId xid; /* of its DROP, which may be rolled back */
	bool is_locked;
} Postponed;

static struct
{
	List *drops; /* in TopMemoryContext */
	bool is_given_up;
	bool was_interrupted;
	bool is_trying;
	TransactionId carried_out_by;
} postponed;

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

static void
add(const ObjectAddress *object, bool is_topic)
{
	static bool is_registered;
	const char *identity = getObjectIdentity(object, false);
	Postponed drop = {.object = *object, .xid = GetCurrentTransactionId()};
	LockRelId lock = lock_of(&drop);
	MemoryContext caller;

	if (!is_registered)
	{
		RegisterXactCallback(on_transaction, NULL);
		RegisterSubXactCallback(on_subtransaction, NULL);
	}
	is_registered = true;
	if (!mq_postponed_waits())
		postponed.was_interrupted = false;
	if (is_topic)
	{
		namestrcpy(&drop.topic, get_rel_name(object->objectId));
		LockRelationIdForSession(&lock, AccessExclusiveLock);
		drop.is_locked = true;
	}
	caller = MemoryContextSwitchTo(TopMemoryContext);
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
mq_postpone(const ObjectAddress *object, Oid topic)
{
	if (can_drop(object, false) ? !OidIsValid(topic) : !can_drop(object, true))
		return false;
	add(object,
		object->classId == RelationRelationId && object->objectId == topic);
	return true;
}

bool
mq_postponed_waits(void)
{
	ListCell *cell;

	if (postponed.is_given_up || counts(postponed.carried_out_by))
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

/* They wait again after a rollback, unless it is this call that fails. */
void
mq_postponed_carry_out(void)
{
	postponed.is_given_up = true;
	PushActiveSnapshot(GetTransactionSnapshot());
	performMultipleDeletions(lock_objects(), DROP_RESTRICT, 0);
	PopActiveSnapshot();
	CommandCounterIncrement();
	unlock();
	postponed.carried_out_by = GetCurrentTransactionId();
	postponed.is_given_up = false;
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
	ListCell *cell;

	unlock();
	foreach(cell, postponed.drops)
		pfree(((Postponed *) lfirst(cell))->identity);
	list_free_deep(postponed.drops);
	memset(&postponed, 0, sizeof(postponed));
}
