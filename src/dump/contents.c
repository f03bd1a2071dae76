/*
 * contents.c
 *	  Which topics and groups a dump of this database has.
 *
 * The catalog is read as the dump's snapshot sees it, and not through the
 * caches, since the names must be those in the rest of the dump.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/reloptions.h"
#include "access/table.h"
#include "catalog/pg_class.h"
#include "catalog/pg_foreign_table.h"
#include "foreign/foreign.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/hsearch.h"
#include "utils/rel.h"

#include "backend/lock.h"
#include "dump/contents.h"
#include "dump/dump.h"
#include "log/request.h"
#include "schema/checks.h"
#include "schema/topic_options.h"
#include "schema/topics.h"

typedef struct Entry
{
	Oid relation;
	MqDumpTopic topic;
} Entry;

static void
read_name(Oid relation, Snapshot snapshot, NameData *name)
{
	Relation catalog = table_open(RelationRelationId, AccessShareLock);
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&key, Anum_pg_class_oid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(relation));
	scan = systable_beginscan(catalog, ClassOidIndexId, true, snapshot, 1,
							  &key);
	tuple = systable_getnext(scan);
	if (!tuple)
		elog(ERROR, "could not find relation %u", relation);
	*name = ((Form_pg_class) GETSTRUCT(tuple))->relname;
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
}

static void
require_select(Oid relation, const char *name)
{
	if (!mq_may_read(relation) && mq_is_topic(relation))
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg("permission denied for topic \"%s\"", name),
			 errdetail("Dumping it needs SELECT on %s.",
					   quote_qualified_identifier(MQ_SCHEMA, name)),
			 errhint(
				 "The topic's setting \"dump\" leaves it out, and --exclude-table-data='mq_dump.*' all messages.")));
}

/* False if the dump is to say nothing of it. */
static bool
open_topic(Oid relation, List *options, Snapshot snapshot, MqDumpTopic *topic)
{
	const MqScanned *scanned = mq_scanned_of(relation);
	ResourceOwner caller;

	/* Rows that were asked for by name need their state all the same. */
	if (!scanned && !mq_dump_option(options))
		return false;
	*topic = (MqDumpTopic){.queues = mq_queues_option(options)};
	read_name(relation, snapshot, &topic->name);
	require_select(relation, NameStr(topic->name));
	mq_require_library();

	caller = mq_lock_for_transaction();
	LockRelationOid(relation, AccessShareLock);
	CurrentResourceOwner = caller;
	if (!mq_is_topic(relation))
		return true;
	topic->store = mq_topic_for_reading(relation);
	topic->checks = mq_checks_digest(relation, snapshot);
	topic->scanned = scanned ? mq_scanned_copy(scanned) : NULL;
	return topic->store != NULL;
}

static void
add_groups(HTAB *entries, Snapshot snapshot)
{
	Relation table = table_open(mq_group_table(), AccessShareLock);
	SysScanDesc scan = systable_beginscan(table, InvalidOid, false, snapshot,
										  0, NULL);
	HeapTuple tuple;

	while ((tuple = systable_getnext(scan)))
	{
		MqGroupRow *row = mq_group_row_of(tuple, RelationGetDescr(table));
		Entry *entry = hash_search(entries, &row->topic, HASH_FIND, NULL);

		if (entry)
			entry->topic.groups = lappend(entry->topic.groups, &row->group);
	}
	systable_endscan(scan);
	table_close(table, NoLock);
}

static int
compare_names(const ListCell *a, const ListCell *b)
{
	return strcmp(NameStr(((const MqDumpTopic *) lfirst(a))->name),
				  NameStr(((const MqDumpTopic *) lfirst(b))->name));
}

/* An MqDumpTopic for each, locked; an error unless the role may read them all. */
List *
mq_dump_contents(Snapshot snapshot)
{
	HASHCTL control = {.keysize = sizeof(Oid),
					   .entrysize = sizeof(Entry),
					   .hcxt = CurrentMemoryContext};
	HTAB *entries = hash_create("mqstore contents", 16, &control,
								HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	Oid server = get_foreign_server_oid(MQ_SERVER, false);
	Relation catalog = table_open(ForeignTableRelationId, AccessShareLock);
	SysScanDesc scan = systable_beginscan(catalog, InvalidOid, false, snapshot,
										  0, NULL);
	List *topics = NIL;
	HeapTuple tuple;

	while ((tuple = systable_getnext(scan)))
	{
		Form_pg_foreign_table table = (Form_pg_foreign_table) GETSTRUCT(tuple);
		bool is_null;
		Datum options = heap_getattr(tuple, Anum_pg_foreign_table_ftoptions,
									 RelationGetDescr(catalog), &is_null);
		MqDumpTopic topic;
		Entry *entry;

		if (table->ftserver != server ||
			!open_topic(table->ftrelid,
						is_null ? NIL : untransformRelOptions(options),
						snapshot, &topic))
			continue;
		entry = hash_search(entries, &table->ftrelid, HASH_ENTER, NULL);
		entry->topic = topic;
		topics = lappend(topics, &entry->topic);
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	add_groups(entries, snapshot);
	list_sort(topics, compare_names);
	return topics;
}
