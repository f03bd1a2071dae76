/*
 * lock.c
 *	  The store's heavyweight locks, which pg_locks shows as "userlock".
 *
 * Names are hashed.  A collision makes two groups of one topic wait for each
 * other, or take turns at a queue, and does no other harm.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"
#include "storage/lock.h"
#include "storage/proc.h"
#include "utils/inval.h"

#include "backend/member.h"
#include "compat.h"

/* The last field is a queue number, MQ_NEW_CONSUMER, or one of these. */
#define GROUP_FIELD (MQ_NEW_CONSUMER + 1)
#define TOPIC_NAME_FIELD (MQ_NEW_CONSUMER + 2)
#define HOLDER_FIELD (MQ_NEW_CONSUMER + 3)

/* This backend as the holder or claimant of something; never 0. */
int32
mq_me(void)
{
	return MQ_MY_PROC_NUMBER + 1;
}

static LOCKTAG
make_tag(Oid relation, uint32 key, uint16 field)
{
	return (LOCKTAG){MyDatabaseId, relation,		 key,
					 field,		   LOCKTAG_USERLOCK, DEFAULT_LOCKMETHOD};
}

static LOCKTAG
name_tag(Oid relation, const char *name, uint16 field)
{
	return make_tag(relation,
					hash_bytes((const unsigned char *) name, strlen(name)),
					field);
}

/* Whoever had the lock may have changed the catalog. */
static void
lock_and_look(LOCKTAG tag, LOCKMODE mode)
{
	(void) LockAcquire(&tag, mode, false, false);
	AcceptInvalidationMessages();
}

void
mq_lock_group(Oid relation, const char *name, LOCKMODE mode)
{
	lock_and_look(name_tag(relation, name, GROUP_FIELD), mode);
}

bool
mq_try_lock_group(Oid relation, const char *name, LOCKMODE mode)
{
	LOCKTAG tag = name_tag(relation, name, GROUP_FIELD);

	if (LockAcquire(&tag, mode, false, true) == LOCKACQUIRE_NOT_AVAIL)
		return false;
	AcceptInvalidationMessages();
	return true;
}

void
mq_unlock_group(Oid relation, const char *name, LOCKMODE mode)
{
	LOCKTAG tag = name_tag(relation, name, GROUP_FIELD);

	(void) LockRelease(&tag, mode, false);
}

void
mq_lock_topic_name(const char *name)
{
	lock_and_look(name_tag(InvalidOid, name, TOPIC_NAME_FIELD), ExclusiveLock);
}

/*
 * A backend that holds pending messages has one lock for them all, the way a
 * transaction has one for all its rows.  Take ours, or wait for another's.
 */
void
mq_lock_holder(int32 holder, bool wait_for_it)
{
	LOCKTAG tag = make_tag(InvalidOid, holder, HOLDER_FIELD);

	(void) LockAcquire(&tag, wait_for_it ? ShareLock : ExclusiveLock, false,
					   false);
	if (wait_for_it)
		(void) LockRelease(&tag, ShareLock, false);
}

/* A prepared transaction must not inherit a lock that stands for a process. */
void
mq_unlock_holder(int32 holder)
{
	LOCKTAG tag = make_tag(InvalidOid, holder, HOLDER_FIELD);

	while (mq_lock_is_mine(&tag, ExclusiveLock) &&
		   LockRelease(&tag, ExclusiveLock, false))
		;
}

/* Claim a queue until the transaction ends, unless somebody else has. */
bool
mq_claim(MqMember *member, int queue)
{
	LOCKTAG tag = make_tag(member->topic->head.relation, member->lock_key,
						   queue);

	return LockAcquire(&tag, ExclusiveLock, false, true) !=
		   LOCKACQUIRE_NOT_AVAIL;
}

/* Undo the last mq_claim(). */
void
mq_unclaim(MqMember *member, int queue)
{
	LOCKTAG tag = make_tag(member->topic->head.relation, member->lock_key,
						   queue);

	(void) LockRelease(&tag, ExclusiveLock, false);
}
