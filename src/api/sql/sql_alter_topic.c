/*
 * sql_alter_topic.c
 *	  mq_alter_topic.
 *
 * It changes the catalog itself, because ALTER FOREIGN TABLE would wait for
 * every sender and reader, and keep them waiting.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/indexing.h"
#include "catalog/pg_foreign_table.h"
#include "commands/defrem.h"
#include "foreign/foreign.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "backend/consume/move.h"
#include "datum/args.h"
#include "schema/topic_options.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_alter_topic);

enum
{
	ARG_TOPIC,
	ARG_SETTING,
	ARG_VALUE
};

/* The table's options, with one of them replaced, added or left out. */
static Datum
options_with(Oid relation, char *name, char *value)
{
	List *options = GetForeignTable(relation)->options;
	ListCell *cell;

	foreach(cell, options)
		if (strcmp(lfirst_node(DefElem, cell)->defname, name) == 0)
			options = foreach_delete_current(options, cell);
	if (value)
		options = lappend(options,
						  makeDefElem(name, (Node *) makeString(value), -1));
	return transformGenericOptions(ForeignTableRelationId,
								   PointerGetDatum(NULL), options, InvalidOid);
}

static void
store_options(Oid relation, Datum options)
{
	Relation catalog = table_open(ForeignTableRelationId, RowExclusiveLock);
	HeapTuple tuple = SearchSysCacheCopy1(FOREIGNTABLEREL,
										  ObjectIdGetDatum(relation));
	int column = Anum_pg_foreign_table_ftoptions;
	bool is_null = DatumGetPointer(options) == NULL;

	if (!tuple)
		elog(ERROR, "cache lookup failed for foreign table %u", relation);
	tuple = heap_modify_tuple_by_cols(tuple, RelationGetDescr(catalog), 1,
									  &column, &options, &is_null);
	CatalogTupleUpdate(catalog, &tuple->t_self, tuple);
	table_close(catalog, RowExclusiveLock);
	CacheInvalidateRelcacheByRelid(relation);
	CommandCounterIncrement();
}

/* mq_alter_topic(topic, setting, value) */
Datum
mq_alter_topic(PG_FUNCTION_ARGS)
{
	char *name = mq_short_text_arg(MQ_ARG(ARG_SETTING), "setting",
								   NAMEDATALEN - 1,
								   ERRCODE_INVALID_PARAMETER_VALUE);
	char *value = mq_setting_value_arg(fcinfo, ARG_VALUE, name);
	MqTopicRef topic;
	bool is_dump = strcmp(name, MQ_DUMP_OPTION) == 0;
	MqOp op;

	PreventCommandIfReadOnly("mq_alter_topic()");
	mq_open_topic(MQ_ARG(ARG_TOPIC), MQ_ACCESS_OWN, &topic);
	if (is_dump)
		(void) mq_dump_value(value);
	else
		op = mq_setting_op(name, value);
	mq_require_unit(name, value);

	/* Keeps out only others who change the table. */
	LockRelationOid(topic.relation, ShareUpdateExclusiveLock);
	store_options(topic.relation, options_with(topic.relation, name, value));
	if (!is_dump)
		mq_move_add(topic.store, &op, "");
	PG_RETURN_VOID();
}
