/*
 * staged.c
 *	  The table mq_dump.staged, where a restore's items wait.
 *
 * Like mq_group_settings, it is used as a system catalog is.  It may have
 * messages, so no role is granted anything on it.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/indexing.h"
#include "catalog/namespace.h"
#include "catalog/pg_type.h"
#include "executor/tuptable.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"
#include "utils/typcache.h"

#include "datum/args.h"
#include "dump/staged.h"
#include "dump/state_row.h"
#include "schema/extension.h"
#include "schema/names.h"

/* All but the last are the primary key. */
enum
{
	COL_TOPIC,
	COL_KIND,
	COL_DUE_AT, /* of a note, when it was made */
	COL_LINE,
	COL_ITEM,
	COLUMNS
};

typedef struct Reading
{
	Relation table; /* NULL if there is none */
	SysScanDesc scan;
} Reading;

/* InvalidOid unless it is the extension's own. */
Oid
mq_dump_table(const char *name)
{
	static Oid known;
	Oid table = get_relname_relid(name,
								  get_namespace_oid(MQ_DUMP_SCHEMA, true));

	if (!OidIsValid(table) || table == known)
		return table;
	if (!mq_extension_has(RelationRelationId, table))
		return InvalidOid;
	return known = table;
}

static bool
is_as_made(Relation table)
{
	static const Oid types[] = {OIDOID, INT2OID, TIMESTAMPTZOID, INT8OID};
	TupleDesc descriptor = RelationGetDescr(table);

	list_free(RelationGetIndexList(table));
	if (descriptor->natts != COLUMNS || !OidIsValid(table->rd_pkindex))
		return false;
	for (int i = 0; i < COL_ITEM; i++)
		if (TupleDescAttr(descriptor, i)->atttypid != types[i])
			return false;
	return type_is_rowtype(TupleDescAttr(descriptor, COL_ITEM)->atttypid);
}

static Relation
open_table(LOCKMODE mode)
{
	Oid relation = mq_dump_table(MQ_STAGED_TABLE);
	Relation table = OidIsValid(relation) ? try_table_open(relation, mode) :
											NULL;

	if (table && !is_as_made(table))
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("table \"%s\" has been changed",
							   MQ_DUMP_SCHEMA "." MQ_STAGED_TABLE)));
	return table;
}

static void
insert(Oid topic, int kind, TimestampTz due_at, int64 line, const MqItem *item)
{
	Relation table = open_table(RowExclusiveLock);
	Datum values[COLUMNS] = {ObjectIdGetDatum(topic), Int16GetDatum(kind),
							 TimestampTzGetDatum(due_at), Int64GetDatum(line)};
	bool nulls[COLUMNS] = {[COL_ITEM] = item == NULL};
	HeapTuple tuple;

	if (!table)
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_TABLE),
						errmsg("table \"%s\" does not exist",
							   MQ_DUMP_SCHEMA "." MQ_STAGED_TABLE)));
	if (item)
	{
		TupleDesc columns = lookup_rowtype_tupdesc(
			TupleDescAttr(RelationGetDescr(table), COL_ITEM)->atttypid, -1);

		values[COL_ITEM] = HeapTupleGetDatum(mq_tuple_of_item(item, columns));
		ReleaseTupleDesc(columns);
	}
	tuple = heap_form_tuple(RelationGetDescr(table), values, nulls);
	CatalogTupleInsert(table, tuple);
	table_close(table, NoLock);
}

/* The line orders the items of a kind. */
void
mq_staged_add(Oid topic, int64 line, const MqItem *item)
{
	insert(topic, item->kind, 0, line, item);
}

/* A row that has no item: it is there or not. */
void
mq_staged_mark(Oid topic, int kind)
{
	insert(topic, kind, 0, 0, NULL);
}

typedef struct Adding
{
	Oid topic;
	int64 line;
} Adding;

static void
add_next(const MqItem *item, void *argument)
{
	Adding *adding = argument;

	mq_staged_add(adding->topic, ++adding->line, item);
}

/* Where a restore has put the messages. */
void
mq_staged_add_places(Oid topic, const MqRestore *restore)
{
	mq_restore_describe(restore, &(MqItemSink){add_next, &(Adding){topic, 0}});
}

/* The topic is InvalidOid if there is none of that name. */
void
mq_staged_add_note(Oid topic, const char *name, const char *reason)
{
	static uint32 serial;
	MqItem item = mq_new_item(MQ_ITEM_NOTE, MQ_NONE);

	item.topic = name;
	item.reason = reason;
	insert(topic, MQ_STAGED_NOTE, GetCurrentTimestamp(),
		   (int64) MyProcPid << 32 | ++serial, &item);
}

/* In the order of the key; as last committed. */
static Reading
begin_scan(Oid topic, int kind, LOCKMODE mode)
{
	Reading scan = {.table = open_table(mode)};
	ScanKeyData keys[2];

	ScanKeyInit(&keys[0], COL_TOPIC + 1, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(topic));
	if (kind == MQ_STAGED_ANY)
		ScanKeyInit(&keys[1], COL_KIND + 1, BTLessStrategyNumber, F_INT2LT,
					Int16GetDatum(MQ_STAGED_NOTE));
	else
		ScanKeyInit(&keys[1], COL_KIND + 1, BTEqualStrategyNumber, F_INT2EQ,
					Int16GetDatum(kind));
	if (scan.table)
		scan.scan = systable_beginscan(scan.table, scan.table->rd_pkindex,
									   true, NULL, 2, keys);
	return scan;
}

static HeapTuple
next_tuple(const Reading *scan)
{
	CHECK_FOR_INTERRUPTS();
	return scan->table ? systable_getnext(scan->scan) : NULL;
}

static void
end_scan(const Reading *scan)
{
	if (!scan->table)
		return;
	systable_endscan(scan->scan);
	table_close(scan->table, NoLock);
}

bool
mq_staged_has(Oid topic, int kind)
{
	Reading scan = begin_scan(topic, kind, AccessShareLock);
	bool has = next_tuple(&scan) != NULL;

	end_scan(&scan);
	return has;
}

/* Of all but the notes. */
int64
mq_staged_count(Oid topic)
{
	Reading scan = begin_scan(topic, MQ_STAGED_ANY, AccessShareLock);
	int64 count = 0;

	while (next_tuple(&scan))
		count++;
	end_scan(&scan);
	return count;
}

static void
read_item(HeapTuple staged, TupleDesc descriptor, int queues, MqDumpRow *row)
{
	NullableDatum item;
	HeapTupleData tuple = {0};
	TupleDesc columns;

	item.value = heap_getattr(staged, COL_ITEM + 1, descriptor, &item.isnull);
	tuple.t_data = DatumGetHeapTupleHeader(mq_required(item, "item"));
	tuple.t_len = HeapTupleHeaderGetDatumLength(tuple.t_data);
	columns = lookup_rowtype_tupdesc(HeapTupleHeaderGetTypeId(tuple.t_data),
									 HeapTupleHeaderGetTypMod(tuple.t_data));
	mq_item_of_tuple(&tuple, columns, queues, row);
	ReleaseTupleDesc(columns);
}

/* False if the visitor has stopped it.  Its memory lasts for one item. */
bool
mq_staged_visit(Oid topic, int queues, int kind, MqItemVisitor visitor,
				void *argument)
{
	Reading scan = begin_scan(topic, kind, AccessShareLock);
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext,
												  "mqstore item",
												  ALLOCSET_DEFAULT_SIZES);
	bool goes_on = true;
	HeapTuple tuple;

	while (goes_on && (tuple = next_tuple(&scan)))
	{
		MemoryContext caller = MemoryContextSwitchTo(context);
		MqDumpRow row;

		read_item(tuple, RelationGetDescr(scan.table), queues, &row);
		goes_on = (kind != MQ_STAGED_NOTE && (int) row.item.kind != kind) ||
				  visitor(&row.item, argument);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(context);
	}
	MemoryContextDelete(context);
	end_scan(&scan);
	return goes_on;
}

/* Each job of a restore clears the old notes, so another may be at this one. */
static void
delete_note(Relation table, HeapTuple tuple)
{
	TupleTableSlot *slot = table_slot_create(table, NULL);
	ItemPointerData tid = tuple->t_self;
	TM_FailureData ignored;
	TM_Result result = table_tuple_lock(table, &tid, SnapshotSelf, slot,
										GetCurrentCommandId(true),
										LockTupleExclusive, LockWaitSkip, 0,
										&ignored);

	ExecDropSingleTupleTableSlot(slot);
	if (result == TM_Ok)
		CatalogTupleDelete(table, &tid);
}

void
mq_staged_delete(Oid topic, int kind)
{
	Reading scan = begin_scan(topic, kind, RowExclusiveLock);
	HeapTuple tuple;

	while ((tuple = next_tuple(&scan)))
		if (kind == MQ_STAGED_NOTE)
			delete_note(scan.table, tuple);
		else
			CatalogTupleDelete(scan.table, &tuple->t_self);
	end_scan(&scan);
}

/* The notes on a skipped topic; false if there are none. */
bool
mq_staged_delete_notes(const char *name)
{
	Reading scan = begin_scan(InvalidOid, MQ_STAGED_NOTE, RowExclusiveLock);
	bool has_deleted = false;
	HeapTuple tuple;

	while ((tuple = next_tuple(&scan)))
	{
		MqDumpRow row;

		read_item(tuple, RelationGetDescr(scan.table), 0, &row);
		if (!row.item.topic || strcmp(row.item.topic, name) != 0)
			continue;
		delete_note(scan.table, tuple);
		has_deleted = true;
	}
	end_scan(&scan);
	return has_deleted;
}

/* All that an earlier restore of a topic has loaded or noted. */
void
mq_staged_clear(Oid topic)
{
	mq_staged_delete(topic, MQ_STAGED_ANY);
	mq_staged_delete(topic, MQ_STAGED_NOTE);
}
