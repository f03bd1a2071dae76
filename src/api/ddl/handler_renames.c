/*
 * handler_renames.c
 *	  Keeping the names of handlers in step with their functions.
 *
 * This runs in the object access hook, where the caches still show the object
 * as it was, and only SnapshotSelf shows it as it is.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/objectaddress.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_proc.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"
#include "utils/varlena.h"

#include "api/ddl/handler_renames.h"
#include "backend/lock.h"
#include "schema/extension.h"
#include "schema/handler_function.h"
#include "schema/topics.h"

static HeapTuple
altered_tuple(Oid catalog, Oid object)
{
	Relation table = table_open(catalog, AccessShareLock);
	SysScanDesc scan;
	ScanKeyData key;
	HeapTuple tuple;

	ScanKeyInit(&key, get_object_attnum_oid(catalog), BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(object));
	scan = systable_beginscan(table, get_object_oid_index(catalog), true,
							  SnapshotSelf, 1, &key);
	tuple = heap_copytuple(systable_getnext(scan));
	systable_endscan(scan);
	table_close(table, AccessShareLock);
	if (!tuple)
		elog(ERROR, "could not find object %u of catalog %u", object, catalog);
	return tuple;
}

/* NULL if the change does not concern that group's handler. */
static const char *
new_name(const MqGroupRow *row, Oid catalog, Oid object)
{
	const FormData_pg_proc *proc;
	const FormData_pg_namespace *schema;
	List *parts;

	if (!row->group.has_handler)
		return NULL;
	if (catalog == ProcedureRelationId)
	{
		if (mq_find_handler(row).function != object)
			return NULL;
		proc = (Form_pg_proc) GETSTRUCT(altered_tuple(catalog, object));
		return quote_qualified_identifier(get_namespace_name(
											  proc->pronamespace),
										  NameStr(proc->proname));
	}
	parts = textToQualifiedNameList(cstring_to_text(row->handler.name));
	if (strcmp(strVal(linitial(parts)), get_namespace_name(object)) != 0)
		return NULL;
	schema = (Form_pg_namespace) GETSTRUCT(altered_tuple(catalog, object));
	return quote_qualified_identifier(NameStr(schema->nspname),
									  strVal(llast(parts)));
}

/* For any object that has just been renamed, or moved to another schema. */
void
mq_follow_rename(Oid catalog, Oid object)
{
	List *renamed = NIL;
	ListCell *cell;

	if ((catalog != ProcedureRelationId && catalog != NamespaceRelationId) ||
		!mq_extension_is_updated())
		return;

	/* 1. Lock the groups concerned, and read each again under its lock. */
	foreach(cell, mq_group_rows(InvalidOid, NULL))
	{
		MqGroupRow *row = lfirst(cell);
		List *again;

		if (!new_name(row, catalog, object))
			continue;
		LockRelationOid(row->topic, RowShareLock);
		mq_lock_group(row->topic, row->group.name, MQ_CONFIGURE_GROUP);
		again = mq_group_rows(row->topic, row->group.name);
		if (again == NIL || !OidIsValid(mq_topic_owner(row->topic)))
			continue;
		row = linitial(again);
		row->handler.name = new_name(row, catalog, object);
		if (row->handler.name)
			renamed = lappend(renamed, row);
	}

	/* 2. Only now store them: the first makes the caches show the new name. */
	foreach(cell, renamed)
		mq_group_row_store(lfirst(cell));
}
