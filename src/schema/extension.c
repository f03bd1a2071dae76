/*
 * extension.c
 *	  The extension itself in this database's catalog.
 *
 * The library also runs in databases that lack it, or have an older version.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/dependency.h"
#include "catalog/pg_extension.h"
#include "commands/extension.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"

#include "schema/extension.h"
#include "schema/names.h"

/* Zeros if it is not installed. */
typedef struct Installed
{
	Oid schema;
	bool is_updated; /* to this library's version */
} Installed;

static Installed
read_catalog(void)
{
	Relation catalog = table_open(ExtensionRelationId, AccessShareLock);
	Installed installed = {0};
	SysScanDesc scan;
	ScanKeyData name;
	HeapTuple tuple;

	ScanKeyInit(&name, Anum_pg_extension_extname, BTEqualStrategyNumber,
				F_NAMEEQ, CStringGetDatum(MQ_SERVER));
	scan = systable_beginscan(catalog, ExtensionNameIndexId, true, NULL, 1,
							  &name);
	tuple = systable_getnext(scan);
	if (tuple)
	{
		bool is_null;
		Datum value = heap_getattr(tuple, Anum_pg_extension_extversion,
								   RelationGetDescr(catalog), &is_null);
		char *version = is_null ? pstrdup("") : TextDatumGetCString(value);

		installed.schema =
			((Form_pg_extension) GETSTRUCT(tuple))->extnamespace;
		installed.is_updated = strcmp(version, MQ_VERSION) == 0;
		pfree(version);
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return installed;
}

/* InvalidOid if it is not installed. */
Oid
mq_extension_schema(void)
{
	return read_catalog().schema;
}

/* False also if it is not installed.  Reads the catalog at each call. */
bool
mq_extension_is_updated(void)
{
	return read_catalog().is_updated;
}

/* For whatever needs an object that an earlier version's script lacks. */
void
mq_report_update_needed(void)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		 errmsg(
			 "extension \"mqstore\" has not been updated to version %s in this database",
			 MQ_VERSION),
		 errhint("Run ALTER EXTENSION mqstore UPDATE.")));
}

/* Whether an object is one of its members. */
bool
mq_extension_has(Oid catalog, Oid object)
{
	Oid extension = getExtensionOfObject(catalog, object);

	return OidIsValid(extension) &&
		   extension == get_extension_oid(MQ_SERVER, true);
}
