/*
 * lock.c
 *	  The store's heavyweight locks, which pg_locks shows as "userlock".
 *
 * Names are hashed.  A collision makes two groups of one topic wait for each
 * other, and does no other harm.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"
#include "storage/lock.h"
#include "utils/inval.h"

#include "backend/lock.h"

/* The last field of a tag. */
#define GROUP_FIELD 1025
#define TOPIC_NAME_FIELD 1026
#define ALL_GROUPS_FIELD 1030

/*
 * Have the locks that are taken from now on belong to the (sub)transaction,
 * like the changes that they protect: a portal that fails inside a savepoint
 * gives up even those that it took before.  Returns the owner to go back to.
 */
ResourceOwner
mq_lock_for_transaction(void)
{
	ResourceOwner caller = CurrentResourceOwner;

	CurrentResourceOwner = CurTransactionResourceOwner;
	return caller;
}

static LOCKTAG
name_tag(Oid relation, const char *name, uint16 field)
{
	return (LOCKTAG){MyDatabaseId,
					 relation,
					 hash_bytes((const unsigned char *) name, strlen(name)),
					 field,
					 LOCKTAG_USERLOCK,
					 DEFAULT_LOCKMETHOD};
}

/* Whoever had the lock may have changed the catalog. */
static bool
lock_and_look(LOCKTAG tag, LOCKMODE mode, bool may_wait)
{
	ResourceOwner caller = mq_lock_for_transaction();
	bool locked = LockAcquire(&tag, mode, false, !may_wait) !=
				  LOCKACQUIRE_NOT_AVAIL;

	CurrentResourceOwner = caller;
	if (locked)
		AcceptInvalidationMessages();
	return locked;
}

/* Stands in for MQ_USE_GROUP on each of a topic's groups, in one lock. */
void
mq_lock_all_groups(Oid relation)
{
	(void) lock_and_look(name_tag(relation, "", ALL_GROUPS_FIELD), ShareLock,
						 true);
}

/* Whoever is to be alone with a group must keep out those who have them all. */
static bool
lock_group(Oid relation, const char *name, LOCKMODE mode, bool may_wait)
{
	return (mode != MQ_OWN_GROUP ||
			lock_and_look(name_tag(relation, "", ALL_GROUPS_FIELD),
						  RowExclusiveLock, may_wait)) &&
		   lock_and_look(name_tag(relation, name, GROUP_FIELD), mode,
						 may_wait);
}

void
mq_lock_group(Oid relation, const char *name, LOCKMODE mode)
{
	(void) lock_group(relation, name, mode, true);
}

bool
mq_try_lock_group(Oid relation, const char *name, LOCKMODE mode)
{
	return lock_group(relation, name, mode, false);
}

void
mq_unlock_group(Oid relation, const char *name, LOCKMODE mode)
{
	LOCKTAG tag = name_tag(relation, name, GROUP_FIELD);
	ResourceOwner caller = mq_lock_for_transaction();

	(void) LockRelease(&tag, mode, false);
	CurrentResourceOwner = caller;
}

void
mq_lock_topic_name(const char *name)
{
	(void) lock_and_look(name_tag(InvalidOid, name, TOPIC_NAME_FIELD),
						 ExclusiveLock, true);
}
