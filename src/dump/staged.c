/*
 * staged.c
 *	  The table mq_dump.staged, where a restore's items wait.
 *
 * Like mq_group_settings, it is used as a system catalog is.  It has messages,
 * so no role is granted anything on it.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/indexing.h"
#include "catalog/namespace.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/timestamp.h"
#include "utils/typcache.h"

#include "datum/args.h"
#include "dump/staged.h"
#include "schema/extension.h"
#include "schema/names.h"

/* All but the last are the primary key. */
enum
{
	COL_TOPIC,
	COL_KIND,
	COL_DUE_AT,
	COL_LINE,
	COL_ITEM,
	COLUMNS
};

typedef struct Reading
{
	Relation table; /* NULL if there is none */
	SysScanDesc scan;
} Reading;

/* InvalidOid unless the extension has it, which at version 1.0 it has not. */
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

/* The row is one of mq_dump.state, or 0. */
void
mq_staged_add(Oid topic, int kind, TimestampTz due_at, int64 line, Datum row)
{
	Relation table = open_table(RowExclusiveLock);
	Datum values[COLUMNS] = {ObjectIdGetDatum(topic), Int16GetDatum(kind),
							 TimestampTzGetDatum(due_at), Int64GetDatum(line),
							 row};
	bool nulls[COLUMNS] = {[COL_ITEM] = row == 0};

	if (!table)
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_TABLE),
						errmsg("table \"%s\" does not exist",
							   MQ_DUMP_SCHEMA "." MQ_STAGED_TABLE)));
	CatalogTupleInsert(table, heap_form_tuple(RelationGetDescr(table), values,
											  nulls));
	table_close(table, NoLock);
}

/* By due time, then line; as last committed. */
static Reading
begin_scan(Oid topic, int kind, LOCKMODE mode)
{
	Reading scan = {.table = open_table(mode)};
	ScanKeyData keys[2];

	ScanKeyInit(&keys[0], COL_TOPIC + 1, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(topic));
	ScanKeyInit(&keys[1], COL_KIND + 1, BTEqualStrategyNumber, F_INT2EQ,
				Int16GetDatum(kind));
	if (scan.table)
		scan.scan = systable_beginscan(scan.table, scan.table->rd_pkindex,
									   true, NULL,
									   kind == MQ_STAGED_ANY ? 1 : 2, keys);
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

/* It stops at the limit. */
int64
mq_staged_count(Oid topic, int kind, int64 limit)
{
	Reading scan = begin_scan(topic, kind, AccessShareLock);
	int64 count = 0;

	while (count < limit && next_tuple(&scan))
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
	mq_dump_row_of(&tuple, columns, queues, row);
	ReleaseTupleDesc(columns);
}

/* False if the visitor has stopped it.  Its memory lasts for one item. */
bool
mq_staged_visit(Oid topic, int queues, MqItemKind kind, MqItemVisitor visitor,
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
		goes_on = row.item.kind != kind || visitor(&row.item, argument);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(context);
	}
	MemoryContextDelete(context);
	end_scan(&scan);
	return goes_on;
}

void
mq_staged_delete(Oid topic, int kind)
{
	Reading scan = begin_scan(topic, kind, RowExclusiveLock);
	HeapTuple tuple;

	while ((tuple = next_tuple(&scan)))
		CatalogTupleDelete(scan.table, &tuple->t_self);
	end_scan(&scan);
}
