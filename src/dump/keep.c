/*
 * keep.c
 *	  Keeping a topic's messages from expiring while a dump may need them.
 *
 * A job that is unread at the dump's snapshot may be done, and expire, before
 * the dump gets to its topic.  The restored database would then have neither
 * the job nor its effects.  So a dump holds up expiry as it holds up vacuum,
 * and keeps the commitlog files that history.c reads.  The worker overrules
 * both while space is short: see worker/retention/policy.c.  holders.c, beside
 * it, limits the time for the files, which are the whole cluster's.
 *
 * Like a table's reader, a role holds up only its own database.  So it keeps the
 * files only if no other database has topics, or if it may read all data.
 *
 * Other long snapshots must not do that, and pg_dump may touch nothing of ours
 * for hours.  It is known by its settings, when it sets up its transaction.  Any
 * other reader of the stream keeps topics from its start only.  None of this is
 * needed for a right dump: one that has lost something fails (dump.c).
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/reloptions.h"
#include "access/tableam.h"
#include "catalog/namespace.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_foreign_table.h"
#include "miscadmin.h"
#include "storage/proc.h"
#include "utils/acl.h"
#include "utils/backend_status.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

#include "backend/registry.h"
#include "clock.h"
#include "compat.h"
#include "dump/keep.h"
#include "log/request.h"
#include "schema/topic_options.h"
#include "schema/topics.h"

/* The topics in whose "dumps" this transaction counts; they are pinned. */
static HTAB *kept;

/* This transaction has appended for a restore. */
static bool is_restoring;

static MqProcess *
my_process(void)
{
	return &mq_processes[MQ_MY_PROC_NUMBER];
}

/* Call before a restore appends.  The files that it writes to stay until it ends. */
void
mq_keep_for_restore(void)
{
	if (is_restoring)
		return;
	is_restoring = true;
	my_process()->activity = MyBEEntry;
	mq_publish(&my_process()->restores_from, mq_get(&mq_shared->reserved) + 1);
}

static bool
may_keep_files(void)
{
	ListCell *cell;

	if (has_privs_of_role(GetUserId(), ROLE_PG_READ_ALL_DATA))
		return true;
	foreach(cell, mq_store_topics(InvalidOid))
		if (((MqTopic *) lfirst(cell))->head.database != MyDatabaseId)
			return false;
	return true;
}

void
mq_keep_for_dump(MqTopic *topic)
{
	bool is_kept;

	if (!kept)
	{
		HASHCTL control = {.keysize = sizeof(MqTopic *),
						   .entrysize = sizeof(MqTopic *),
						   .hcxt = TopTransactionContext};

		kept = hash_create("mqstore kept topics", 16, &control,
						   HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	}
	if (hash_get_num_entries(kept) == 0 && may_keep_files())
		mq_publish(&my_process()->dumps_since, mq_instant());
	(void) hash_search(kept, &topic, HASH_ENTER, &is_kept);
	if (!is_kept)
		pg_atomic_fetch_add_u32(&topic->dumps, 1);
}

/* Once the dump has all of the topic. */
void
mq_stop_keeping(MqTopic *topic)
{
	if (kept && hash_search(kept, &topic, HASH_REMOVE, NULL))
		pg_atomic_fetch_sub_u32(&topic->dumps, 1);
	if (kept && hash_get_num_entries(kept) == 0)
		mq_publish(&my_process()->dumps_since, 0);
}

/* We have no lock, so the table may have gone. */
static bool
is_dumped(Oid relation)
{
	HeapTuple tuple = SearchSysCache1(FOREIGNTABLEREL,
									  ObjectIdGetDatum(relation));
	bool is_null;
	Datum options;
	bool result;

	if (!tuple)
		return false;
	options = SysCacheGetAttr(FOREIGNTABLEREL, tuple,
							  Anum_pg_foreign_table_ftoptions, &is_null);
	result = is_null || mq_dump_option(untransformRelOptions(options));
	ReleaseSysCache(tuple);
	return result;
}

/* Call after the statement has run.  The snapshot is yet to be taken. */
void
mq_keep_if_dump_begins(const VariableSetStmt *statement)
{
	ListCell *cell;

	if (statement->kind != VAR_SET_MULTI ||
		strcmp(statement->name, "TRANSACTION") != 0 || !XactReadOnly ||
		!IsolationUsesXactSnapshot() || synchronize_seqscans ||
		namespace_search_path[0] != '\0' || !mq_store_is_open())
		return;
	foreach(cell, mq_store_topics(MyDatabaseId))
	{
		Oid relation = ((MqTopic *) lfirst(cell))->head.relation;

		if (mq_may_read(relation) && is_dumped(relation))
			mq_keep_for_dump(lfirst(cell));
	}
}

static void
on_transaction(XactEvent event, void *argument)
{
	HASH_SEQ_STATUS scan;
	MqTopic **topic;

	(void) argument;
	if (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE)
		return;
	if (is_restoring)
		mq_publish(&my_process()->restores_from, 0);
	is_restoring = false;
	if (!kept)
		return;
	mq_publish(&my_process()->dumps_since, 0);
	hash_seq_init(&scan, kept);
	while ((topic = hash_seq_search(&scan)))
		pg_atomic_fetch_sub_u32(&(*topic)->dumps, 1);
	kept = NULL;
}

/* Call after mq_commit_install(), so that this runs before the pins go. */
void
mq_keep_install(void)
{
	RegisterXactCallback(on_transaction, NULL);
}
