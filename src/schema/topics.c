/*
 * topics.c
 *	  Finding, locking and checking the topic and group that a call names.
 *
 * What the catalog says of them is cached.  Whoever changes a group sends an
 * invalidation for its topic's table, and any such empties the whole cache.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_class.h"
#include "catalog/pg_foreign_table.h"
#include "foreign/foreign.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "storage/lmgr.h"
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

#include "backend/lock.h"
#include "backend/registry.h"
#include "backend/xact.h"
#include "compat.h"
#include "datum/args.h"
#include "log/request.h"
#include "schema/topic_options.h"
#include "schema/topics.h"

typedef struct Cached
{
	Oid relation;
	int queues; /* 0 if it is no topic, -1 if not known yet */
	List *groups;
} Cached;

/*
 * The topic that was last opened for one kind of access.  Sends and acks come
 * by the thousand, and finding, checking, locking and pinning it for each would
 * cost more than the rest of the call.
 */
typedef struct LastOpened
{
	/* Found and checked: true until the catalog or the user changes. */
	MqTopicRef topic;
	Oid user;
	uint64 catalog_changes;

	/* Locked and pinned: true while mq_xact_epoch stays the same. */
	bool is_locked;
	uint64 epoch;
	const MqGroup *group; /* NULL unless mq_open_member() has locked one too */
	MqMember *member;
} LastOpened;

static const struct
{
	const char *command; /* if it cannot be done read-only */
	const char *needs;
	AclMode privileges;
	LOCKMODE lock;
} rules[] = {
	[MQ_ACCESS_READ] = {NULL, "SELECT", ACL_SELECT, AccessShareLock},
	[MQ_ACCESS_SEND] = {"mq_send()", "INSERT", ACL_INSERT, RowExclusiveLock},
	[MQ_ACCESS_WAIT] = {NULL, "SELECT and UPDATE", ACL_SELECT | ACL_UPDATE,
						RowShareLock},
	[MQ_ACCESS_CONSUME] = {"a call that consumes messages",
						   "SELECT and UPDATE", ACL_SELECT | ACL_UPDATE,
						   RowShareLock},
	[MQ_ACCESS_REMOVE] = {"a call that removes messages", "DELETE", ACL_DELETE,
						  RowExclusiveLock},
	[MQ_ACCESS_OWN] = {"a call that changes a group", NULL, 0, RowShareLock},
};

/* Grows whenever a name or a privilege may have come to mean something else. */
uint64 mq_catalog_changes;

static struct
{
	MemoryContext context;
	HTAB *topics; /* of Cached */
	bool is_stale;
} cache;

static LastOpened last_opened[lengthof(rules)];

static void
invalidate_relation(Datum argument, Oid relation)
{
	(void) argument;
	if (cache.topics &&
		(!OidIsValid(relation) ||
		 hash_search(cache.topics, &relation, HASH_FIND, NULL)))
	{
		cache.is_stale = true;
		mq_catalog_changes++;
	}
}

static void
invalidate_privileges(Datum argument, int cache_id, uint32 hash)
{
	(void) argument;
	(void) cache_id;
	(void) hash;
	mq_catalog_changes++;
}

static void
reset_cache(void)
{
	HASHCTL control = {.keysize = sizeof(Oid), .entrysize = sizeof(Cached)};

	if (!cache.context)
	{
		cache.context = AllocSetContextCreate(TopMemoryContext,
											  "mqstore catalog",
											  ALLOCSET_SMALL_SIZES);
		CacheRegisterRelcacheCallback(invalidate_relation, 0);
		CacheRegisterSyscacheCallback(AUTHMEMROLEMEM, invalidate_privileges,
									  0);
		CacheRegisterSyscacheCallback(AUTHOID, invalidate_privileges, 0);
		CacheRegisterSyscacheCallback(DATABASEOID, invalidate_privileges, 0);
		CacheRegisterSyscacheCallback(NAMESPACEOID, invalidate_privileges, 0);
	}
	cache.topics = NULL;
	MemoryContextReset(cache.context);
	control.hcxt = cache.context;
	cache.topics = hash_create("mqstore topics", 32, &control,
							   HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	cache.is_stale = false;
	mq_catalog_changes++;
}

/* A relation's cache entry, made if need be.  Good until the next call. */
static Cached *
cached(Oid relation)
{
	Cached *entry;
	bool found;

	if (!cache.topics || cache.is_stale)
		reset_cache();
	entry = hash_search(cache.topics, &relation, HASH_ENTER, &found);
	if (!found)
		*entry = (Cached){relation, -1, NIL};
	return entry;
}

bool
mq_is_our_wrapper(Oid wrapper)
{
	return strcmp(GetForeignDataWrapper(wrapper)->fdwname, MQ_SERVER) == 0;
}

static int
read_queues(Oid relation)
{
	ForeignTable *table;

	if (!SearchSysCacheExists1(FOREIGNTABLEREL, ObjectIdGetDatum(relation)))
		return 0;
	table = GetForeignTable(relation);
	if (!mq_is_our_wrapper(GetForeignServer(table->serverid)->fdwid))
		return 0;
	return mq_queues_option(table->options);
}

/* 0 if the relation is not a topic. */
int
mq_topic_queues(Oid relation)
{
	Cached *entry = cached(relation);

	if (entry->queues < 0)
		entry->queues = read_queues(relation);
	return entry->queues;
}

/* For any relation: only foreign tables enter the cache. */
bool
mq_is_topic(Oid relation)
{
	return get_rel_relkind(relation) == RELKIND_FOREIGN_TABLE &&
		   mq_topic_queues(relation) > 0;
}

/* NULL if there is none.  Good until the next call into this file. */
const MqGroupRow *
mq_cached_group(Oid relation, const char *name)
{
	Cached *entry = cached(relation);
	MemoryContext caller;
	ListCell *cell;
	List *rows;

	foreach(cell, entry->groups)
		if (strcmp(((MqGroupRow *) lfirst(cell))->group.name, name) == 0)
			return lfirst(cell);

	/* Read twice, so that asking for a missing group leaks nothing. */
	if (mq_group_rows(relation, name) == NIL)
		return NULL;
	caller = MemoryContextSwitchTo(cache.context);
	rows = mq_group_rows(relation, name);
	entry->groups = list_concat(entry->groups, rows);
	MemoryContextSwitchTo(caller);
	return rows ? linitial(rows) : NULL;
}

/* InvalidOid if the relation has gone. */
Oid
mq_topic_owner(Oid topic)
{
	HeapTuple tuple = SearchSysCache1(RELOID, ObjectIdGetDatum(topic));
	Oid owner;

	if (!tuple)
		return InvalidOid;
	owner = ((Form_pg_class) GETSTRUCT(tuple))->relowner;
	ReleaseSysCache(tuple);
	return owner;
}

static MqTopic *
pin_topic(Oid relation)
{
	MqTopic *topic = mq_topic_pin(MyDatabaseId, relation);

	mq_notice_file_changes();
	if (topic && topic->head.queues != mq_topic_queues(relation))
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg(
				 "topic \"%s\" has %d queues in the catalog, but %d in the message store",
				 get_rel_name(relation), mq_topic_queues(relation),
				 topic->head.queues),
			 errhint(
				 "It was altered without the library, or the store is another cluster's.")));
	return topic;
}

MqTopic *
mq_topic_for_reading(Oid relation)
{
	mq_require_readable();
	return pin_topic(relation);
}

/*
 * Pin a topic, and register it if the store does not know it.  That happens in
 * a database that version 1.1 copied from a template.
 */
MqTopic *
mq_topic_for_writing(Oid relation)
{
	MqTopicHead head = {.database = MyDatabaseId, .relation = relation};
	MqTopic *topic;

	mq_require_open();
	topic = pin_topic(relation);
	if (likely(topic != NULL))
	{
		mq_topic_note_owner(topic, mq_topic_owner(relation));
		return topic;
	}
	head.queues = mq_topic_queues(relation);
	if (head.queues == 0)
		ereport(ERROR, (errcode(ERRCODE_WRONG_OBJECT_TYPE),
						errmsg("foreign table \"%s\" is not a topic",
							   get_rel_name(relation)),
						errhint("Use mq_create_topic().")));
	strlcpy(head.name, get_rel_name(relation), NAMEDATALEN);
	return mq_register_topic(&head, mq_topic_owner(relation),
							 mq_setting_ops(
								 GetForeignTable(relation)->options),
							 mq_group_rows(relation, NULL));
}

/* False for a table that has just gone. */
bool
mq_may_read(Oid relation)
{
	bool is_missing = false;

	return pg_class_aclcheck_ext(relation, GetUserId(), ACL_SELECT,
								 &is_missing) == ACLCHECK_OK;
}

/* Whether the views show the topic. */
bool
mq_may_monitor(Oid relation)
{
	return has_privs_of_role(GetUserId(), ROLE_PG_READ_ALL_STATS) ||
		   mq_may_read(relation);
}

/* True also for a table that has just gone: the lookup will be repeated. */
static bool
has_privileges(Oid relation, AclMode needed)
{
	for (AclMode rest = needed; rest != 0; rest &= rest - 1)
	{
		bool is_missing = false;

		if (pg_class_aclcheck_ext(relation, GetUserId(), rest & -rest,
								  &is_missing) != ACLCHECK_OK &&
			!is_missing)
			return false;
	}
	return true;
}

/*
 * Check privileges before the lock is taken, so that a role without them
 * cannot queue for it.
 */
static void
check_access(const RangeVar *name, Oid relation, Oid old_relation,
			 void *argument)
{
	MqAccess access = *(MqAccess *) argument;

	(void) old_relation;
	if (!OidIsValid(relation) || mq_topic_queues(relation) == 0)
		return;
	if (access == MQ_ACCESS_OWN && !mq_owns_relation(relation, GetUserId()))
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("must be owner of topic \"%s\"", name->relname)));
	if (access != MQ_ACCESS_OWN &&
		!has_privileges(relation, rules[access].privileges))
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("permission denied for topic \"%s\"", name->relname),
				 errhint("This needs %s on %s.", rules[access].needs,
						 quote_qualified_identifier(MQ_SCHEMA,
													name->relname))));
}

/* Finds, checks and locks it, leaving the store's side to the caller. */
static void
resolve(MqTopicRef *topic, MqAccess access)
{
	RangeVar table = {.type = T_RangeVar,
					  .schemaname = MQ_SCHEMA,
					  .relname = NameStr(topic->name),
					  .relpersistence = RELPERSISTENCE_PERMANENT,
					  .location = -1};
	HeapTuple table_row;

	topic->relation = RangeVarGetRelidExtended(&table, rules[access].lock,
											   RVR_MISSING_OK, check_access,
											   &access);
	topic->queues = OidIsValid(topic->relation) ?
						mq_topic_queues(topic->relation) :
						0;
	if (topic->queues == 0)
		ereport(
			ERROR,
			(errcode(ERRCODE_UNDEFINED_OBJECT),
			 errmsg("topic \"%s\" does not exist", NameStr(topic->name)),
			 errhint(
				 "Create it with mq_create_topic(). Names are exact and have no schema; mq_topics lists them.")));
	table_row = SearchSysCache1(RELOID, ObjectIdGetDatum(topic->relation));
	topic->has_checks = ((Form_pg_class) GETSTRUCT(table_row))->relchecks > 0;
	ReleaseSysCache(table_row);
}

/*
 * Whether a text argument is that name.  A toasted value never is, since it
 * may be too large to unpack.
 */
static inline bool
is_named(NullableDatum arg, const char *name)
{
	const text *value = (text *) DatumGetPointer(arg.value);
	size_t length;

	if (arg.isnull || VARATT_IS_EXTERNAL(value) || VARATT_IS_COMPRESSED(value))
		return false;
	length = VARSIZE_ANY_EXHDR(value);
	return length < NAMEDATALEN && name[length] == '\0' &&
		   memcmp(VARDATA_ANY(value), name, length) == 0;
}

/*
 * The slow path of mq_open_topic(), which fills in last_opened.  It is not
 * inlined, to keep the fast path short.
 */
static pg_noinline void
lock_and_pin(NullableDatum name, MqAccess access, bool is_known)
{
	LastOpened *last = &last_opened[access];
	uint64 changes = mq_catalog_changes;
	MqTopicRef topic = last->topic;
	ResourceOwner caller;

	mq_require_library();
	mq_name_arg(name, "topic", &topic.name);
	if (rules[access].command)
		PreventCommandIfReadOnly(rules[access].command);
	if (access == MQ_ACCESS_WAIT)
		PreventCommandDuringRecovery("mq_wait()");

	/*
	 * An earlier transaction may have found it.  Taking the lock reads the
	 * invalidations, so only afterwards do we know that the answer stands.
	 */
	caller = mq_lock_for_transaction();
	if (is_known)
	{
		LockRelationOid(topic.relation, rules[access].lock);
		is_known = changes == mq_catalog_changes;
		if (!is_known)
			UnlockRelationOid(topic.relation, rules[access].lock);
	}
	if (!is_known)
	{
		changes = mq_catalog_changes;
		resolve(&topic, access);
	}
	CurrentResourceOwner = caller;
	topic.store = access == MQ_ACCESS_READ ?
					  mq_topic_for_reading(topic.relation) :
					  mq_topic_for_writing(topic.relation);
	*last = (LastOpened){.topic = topic,
						 .user = GetUserId(),
						 .catalog_changes = changes,
						 .is_locked = topic.store != NULL,
						 .epoch = mq_xact_epoch};
}

/* Find the topic, check the privileges on it, lock it and pin it. */
void
mq_open_topic(NullableDatum name, MqAccess access, MqTopicRef *topic)
{
	const LastOpened *last = &last_opened[access];
	bool is_known = last->user == GetUserId() &&
					last->catalog_changes == mq_catalog_changes &&
					is_named(name, NameStr(last->topic.name));

	if (rules[access].command)
		mq_prevent_parallel_change();
	if (!is_known || !last->is_locked || last->epoch != mq_xact_epoch ||
		(XactReadOnly && rules[access].command))
		lock_and_pin(name, access, is_known);

	/* A send only fills a buffer; its commit looks at the store. */
	else if (access != MQ_ACCESS_SEND)
	{
		if (access == MQ_ACCESS_READ)
			mq_require_readable();
		else
			mq_require_open();
		mq_notice_file_changes();
	}
	*topic = last->topic;
}

/* The same, or false where that would have to wait for the table's lock. */
bool
mq_try_open_topic(NullableDatum name, MqAccess access, MqTopicRef *topic)
{
	Oid relation;

	mq_name_arg(name, "topic", &topic->name);
	relation = get_relname_relid(NameStr(topic->name),
								 get_namespace_oid(MQ_SCHEMA, true));
	if (OidIsValid(relation) &&
		!ConditionalLockRelationOid(relation, rules[access].lock))
		return false;
	mq_open_topic(name, access, topic);
	if (OidIsValid(relation))
		UnlockRelationOid(relation, rules[access].lock);
	return true;
}

void
mq_unlock_topic(const MqTopicRef *topic, MqAccess access)
{
	ResourceOwner caller = mq_lock_for_transaction();

	last_opened[access].is_locked = false;
	UnlockRelationOid(topic->relation, rules[access].lock);
	CurrentResourceOwner = caller;
}

static void
check_role(const MqGroupRow *row)
{
	const char *role;

	if (NameStr(row->role.name)[0] == '\0' ||
		is_member_of_role(GetUserId(), row->role.id))
		return;
	role = GetUserNameFromId(row->role.id, true);
	if (!role && mq_owns_relation(row->topic, GetUserId()))
		return;
	ereport(
		ERROR,
		(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
		 errmsg("permission denied for group \"%s\"", row->group.name),
		 role ?
			 errdetail("Only members of role \"%s\" may consume for it.",
					   role) :
			 errdetail(
				 "Its role, once \"%s\", is gone, so only the topic's owner may consume for it.",
				 NameStr(row->role.name)),
		 role ? 0 : errhint("Set another with mq_alter_group().")));
}

static void
refuse_missing_group(const MqTopicRef *topic, const char *name)
{
	ereport(ERROR, (errcode(ERRCODE_UNDEFINED_OBJECT),
					errmsg("group \"%s\" of topic \"%s\" does not exist", name,
						   NameStr(topic->name)),
					errhint("Create it with mq_subscribe().")));
}

/*
 * Lock a group in that mode, find it, and check its role.  The result is good
 * until the next call into this file.
 */
const MqGroup *
mq_open_group(const MqTopicRef *topic, NullableDatum name, MqAccess access,
			  LOCKMODE mode)
{
	const MqGroupRow *row;
	NameData group;

	mq_name_arg(name, "consumer_group", &group);
	if (mode != NoLock)
		mq_lock_group(topic->relation, NameStr(group), mode);
	row = mq_cached_group(topic->relation, NameStr(group));
	if (!row)
		refuse_missing_group(topic, NameStr(group));
	if (access == MQ_ACCESS_WAIT || access == MQ_ACCESS_CONSUME)
		check_role(row);
	return &row->group;
}

/*
 * Open a group for a call on one of its pending messages.  *group is good until
 * the next call into this file.
 */
MqMember *
mq_open_member(NullableDatum topic_name, NullableDatum group_name,
			   MqAccess access, const MqGroup **group)
{
	LastOpened *last = &last_opened[access];
	MqTopicRef topic;

	/* Neither a REVOKE nor a change of settings waits for our locks. */
	if (last->group && last->epoch == mq_xact_epoch)
		AcceptInvalidationMessages();
	mq_open_topic(topic_name, access, &topic);
	if (last->group && is_named(group_name, last->group->name))
		*group = last->group;
	else
	{
		*group = mq_open_group(&topic, group_name, access, MQ_USE_GROUP);
		last->member = mq_group_member(topic.store, *group, "");
		last->group = *group;
	}
	return last->member;
}

/*
 * A copy of a group's row, to change and store.  It is not from the cache,
 * which hears of a direct write to the table only when that statement ends.
 */
MqGroupRow *
mq_open_group_row(const MqTopicRef *topic, NullableDatum name)
{
	NameData group;
	List *rows;

	mq_name_arg(name, "consumer_group", &group);
	mq_lock_group(topic->relation, NameStr(group), MQ_CONFIGURE_GROUP);
	rows = mq_group_rows(topic->relation, NameStr(group));
	if (rows == NIL)
		refuse_missing_group(topic, NameStr(group));
	return linitial(rows);
}
