/*
 * lock.h
 *	  The store's heavyweight locks, which pg_locks shows as "userlock".
 */
#ifndef MQ_LOCK_H
#define MQ_LOCK_H

#include "storage/lockdefs.h"
#include "utils/resowner.h"

/* To use a group, to keep or change its settings, to be alone with it. */
#define MQ_USE_GROUP RowShareLock
#define MQ_KEEP_GROUP ShareLock
#define MQ_CONFIGURE_GROUP ShareUpdateExclusiveLock
#define MQ_OWN_GROUP AccessExclusiveLock

extern ResourceOwner mq_lock_for_transaction(void);
extern void mq_lock_group(Oid relation, const char *name, LOCKMODE mode);
extern void mq_lock_all_groups(Oid relation);
extern bool mq_try_lock_group(Oid relation, const char *name, LOCKMODE mode);
extern void mq_unlock_group(Oid relation, const char *name, LOCKMODE mode);
extern void mq_lock_topic_name(const char *name);

#endif
