/*
 * groups.c
 *	  The table mq_group_settings.
 *
 * It is used like a system catalog: by the extension alone, whatever the
 * caller's privileges on it, and as last committed.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/indexing.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/inval.h"
#include "utils/jsonpath.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/timestamp.h"

#include "compat.h"
#include "datum/args.h"
#include "datum/rate.h"
#include "schema/extension.h"
#include "schema/groups.h"

#define TABLE_NAME "mq_group_settings"

#define ROW_VERSION 2

enum
{
	COL_TOPIC,
	COL_NAME,
	COL_ID,
	COL_TAGS,
	COL_FILTER,
	COL_START_LATEST,
	COL_BROADCAST,
	COL_ORDERED,
	COL_MAX_ATTEMPTS,
	COL_RETRY_DELAYS,
	COL_KEEP_UNREAD,
	COL_ROLE,

	/* NULL is the default, so that older dumps restore. */
	COL_PAUSED,
	COL_ORDERED_BY_KEY,
	COL_HANDLER,
	COL_WORKERS,
	COL_BATCH,
	COL_HANDLER_TIMEOUT,
	COL_HANDLER_DATABASE, /* in any other, the group is paused */
	COL_HANDLER_RUNS_AS,
	COL_HANDLER_OWNED_BY,
	COL_ROLE_ID,
	COL_HANDLER_RUNS_AS_ID,
	COL_HANDLER_OWNED_BY_ID,
	COL_ROW_VERSION, /* NULL in a dump from before version 2.0 */
	COL_TOPIC_NAME,	 /* in a dump only */
	COL_MAX_LEASED,
	COL_MAX_PER_KEY,
	COL_RATE,
	COL_RATE_PER_KEY,
	COL_SHARE_QUEUES,
	COLUMNS
};

static const Oid column_types[COLUMNS] = {
	[COL_TOPIC] = REGCLASSOID,
	[COL_NAME] = NAMEOID,
	[COL_ID] = INT8OID,
	[COL_TAGS] = TEXTARRAYOID,
	[COL_FILTER] = JSONPATHOID,
	[COL_START_LATEST] = BOOLOID,
	[COL_BROADCAST] = BOOLOID,
	[COL_ORDERED] = BOOLOID,
	[COL_MAX_ATTEMPTS] = INT4OID,
	[COL_RETRY_DELAYS] = INTERVALARRAYOID,
	[COL_KEEP_UNREAD] = BOOLOID,
	[COL_ROLE] = NAMEOID,
	[COL_PAUSED] = BOOLOID,
	[COL_ORDERED_BY_KEY] = BOOLOID,
	[COL_HANDLER] = TEXTOID,
	[COL_WORKERS] = INT4OID,
	[COL_BATCH] = INT4OID,
	[COL_HANDLER_TIMEOUT] = INTERVALOID,
	[COL_HANDLER_DATABASE] = OIDOID,
	[COL_HANDLER_RUNS_AS] = NAMEOID,
	[COL_HANDLER_OWNED_BY] = NAMEOID,
	[COL_ROLE_ID] = OIDOID,
	[COL_HANDLER_RUNS_AS_ID] = OIDOID,
	[COL_HANDLER_OWNED_BY_ID] = OIDOID,
	[COL_ROW_VERSION] = INT2OID,
	[COL_TOPIC_NAME] = TEXTOID,
	[COL_MAX_LEASED] = INT4OID,
	[COL_MAX_PER_KEY] = INT4OID,
	[COL_RATE] = TEXTOID,
	[COL_RATE_PER_KEY] = TEXTOID,
	[COL_SHARE_QUEUES] = BOOLOID,
};

static void
check_columns(TupleDesc descriptor)
{
	bool is_same = descriptor->natts == COLUMNS;

	if (!mq_extension_is_updated())
		mq_report_update_needed();
	for (int i = 0; is_same && i < COLUMNS; i++)
		is_same = TupleDescAttr(descriptor, i)->atttypid == column_types[i];
	if (!is_same)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("the columns of table \"%s\" have been changed",
							   TABLE_NAME)));
}

/* InvalidOid in a database without the extension. */
Oid
mq_group_table(void)
{
	return get_relname_relid(TABLE_NAME, mq_extension_schema());
}

/* Open mq_group_settings.  NULL while the extension is being dropped. */
static Relation
open_table(LOCKMODE mode)
{
	Oid relation = mq_group_table();

	return OidIsValid(relation) ? try_table_open(relation, mode) : NULL;
}

/*
 * Scan one group, or with a NULL name all of a topic's, or with InvalidOid too
 * all in the database.
 */
static SysScanDesc
begin_scan(Relation table, Oid topic, const char *name)
{
	ScanKeyData keys[2];

	/* This is what sets rd_pkindex. */
	list_free(RelationGetIndexList(table));
	ScanKeyInit(&keys[0], COL_TOPIC + 1, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(topic));
	ScanKeyInit(&keys[1], COL_NAME + 1, BTEqualStrategyNumber, F_NAMEEQ,
				CStringGetDatum(name));
	return systable_beginscan(table, table->rd_pkindex,
							  OidIsValid(table->rd_pkindex), NULL,
							  name ? 2 : OidIsValid(topic), keys);
}

static bool
is_always_true(Datum filter)
{
	JsonPathItem item;

	jspInit(&item, DatumGetJsonPathP(filter));
	return item.type == jpiBool && !jspHasNext(&item) && jspGetBool(&item);
}

static void
derive_settings(MqGroupRow *row)
{
	MqGroup *group = &row->group;
	Datum *delays =
		mq_array_arg((NullableDatum){PointerGetDatum(row->retry_delays),
									 false},
					 "retry_delays", &group->retry_delay_count);

	group->retry_delays = palloc0(Max(group->retry_delay_count, 1) *
								  sizeof(Interval));
	for (int i = 0; i < group->retry_delay_count; i++)
		group->retry_delays[i] = *DatumGetIntervalP(delays[i]);
	group->retry_delay_count = Max(group->retry_delay_count, 1);
	if (ARR_NDIM(row->tags) > 0)
		mq_filter_set_tags(&group->filter, row->tags);
	if (!is_always_true(row->filter))
		group->filter.predicate = row->filter;
}

/* InvalidOid for none. */
MqRoleRef
mq_role_ref(Oid role)
{
	MqRoleRef ref = {.id = role};

	if (OidIsValid(role))
		namestrcpy(&ref.name, GetUserNameFromId(role, false));
	return ref;
}

/*
 * Unless ordered_by_key is set, a handler keeps each key's order.  Apply that
 * default to a private copy of a group's settings.
 */
void
mq_use_handlers_order(MqGroup *group)
{
	if (group->by_key_is_unset)
		group->ordered_by_key = !group->ordered && !group->broadcast;
}

static MqRoleRef
read_role(const Datum *values, const bool *nulls, int name, int id)
{
	if (nulls[name])
		return mq_role_ref(InvalidOid);
	return (MqRoleRef){*DatumGetName(values[name]),
					   nulls[id] ? InvalidOid : DatumGetObjectId(values[id])};
}

static void
read_handler(MqGroupRow *row, const Datum *values, const bool *nulls)
{
	MqHandlerSettings *handler = &row->handler;

	handler->workers = nulls[COL_WORKERS] ? 1 :
											DatumGetInt32(values[COL_WORKERS]);
	handler->batch = nulls[COL_BATCH] ? 100 : DatumGetInt32(values[COL_BATCH]);
	handler->timeout = nulls[COL_HANDLER_TIMEOUT] ?
						   (Interval){.time = USECS_PER_MINUTE} :
						   *DatumGetIntervalP(values[COL_HANDLER_TIMEOUT]);
	if (nulls[COL_HANDLER])
		return;
	handler->name = TextDatumGetCString(values[COL_HANDLER]);
	handler->runs_as = read_role(values, nulls, COL_HANDLER_RUNS_AS,
								 COL_HANDLER_RUNS_AS_ID);
	handler->owned_by = read_role(values, nulls, COL_HANDLER_OWNED_BY,
								  COL_HANDLER_OWNED_BY_ID);
	row->group.has_handler = true;

	/*
	 * A handler is paused in any database but the one that it was set in.
	 * CREATE DATABASE copies a template's rows without running any code of
	 * ours.
	 */
	row->group.paused |= nulls[COL_HANDLER_DATABASE] ||
						 DatumGetObjectId(values[COL_HANDLER_DATABASE]) !=
							 MyDatabaseId;
}

static MqLimits
read_limits(const Datum *values, const bool *nulls)
{
#define COLUMN(number) ((NullableDatum){values[number], nulls[number]})
	return (MqLimits){
		.max_leased = nulls[COL_MAX_LEASED] ?
						  0 :
						  Max(DatumGetInt32(values[COL_MAX_LEASED]), 1),
		.max_per_key = nulls[COL_MAX_PER_KEY] ?
						   0 :
						   Max(DatumGetInt32(values[COL_MAX_PER_KEY]), 1),
		.rate = mq_rate_arg(COLUMN(COL_RATE)),
		.rate_per_key = mq_rate_arg(COLUMN(COL_RATE_PER_KEY)),
		.share_queues = mq_optional_bool_arg(COLUMN(COL_SHARE_QUEUES), false)};
#undef COLUMN
}

MqGroupRow *
mq_group_row_of(HeapTuple tuple, TupleDesc descriptor)
{
	MqGroupRow *row = palloc0(sizeof(MqGroupRow));
	Datum values[COLUMNS];
	bool nulls[COLUMNS];

	check_columns(descriptor);
	heap_deform_tuple(tuple, descriptor, values, nulls);
	for (int i = 0; i < COL_ROLE; i++)
		(void) mq_required((NullableDatum){values[i], nulls[i]},
						   "a group's setting");

	row->topic = DatumGetObjectId(values[COL_TOPIC]);
	strlcpy(row->group.name, NameStr(*DatumGetName(values[COL_NAME])),
			NAMEDATALEN);
	row->group.id = DatumGetInt64(values[COL_ID]);
	row->tags = DatumGetArrayTypePCopy(values[COL_TAGS]);
	row->filter = PointerGetDatum(PG_DETOAST_DATUM_COPY(values[COL_FILTER]));
	row->group.start_latest = DatumGetBool(values[COL_START_LATEST]);
	row->group.broadcast = DatumGetBool(values[COL_BROADCAST]);
	row->group.ordered = DatumGetBool(values[COL_ORDERED]);
	row->group.max_attempts = DatumGetInt32(values[COL_MAX_ATTEMPTS]);
	row->retry_delays = DatumGetArrayTypePCopy(values[COL_RETRY_DELAYS]);
	row->group.keep_unread = DatumGetBool(values[COL_KEEP_UNREAD]);
	row->role = read_role(values, nulls, COL_ROLE, COL_ROLE_ID);
	row->group.paused = !nulls[COL_PAUSED] && DatumGetBool(values[COL_PAUSED]);
	row->group.ordered_by_key = !nulls[COL_ORDERED_BY_KEY] &&
								DatumGetBool(values[COL_ORDERED_BY_KEY]);
	row->group.by_key_is_unset = nulls[COL_ORDERED_BY_KEY];
	row->is_from_old_dump = nulls[COL_ROW_VERSION];
	row->group.limits = read_limits(values, nulls);
	read_handler(row, values, nulls);
	derive_settings(row);
	return row;
}

/* An MqGroupRow for each that begin_scan() finds, in the current context. */
List *
mq_group_rows(Oid topic, const char *name)
{
	Relation table = open_table(AccessShareLock);
	List *rows = NIL;
	SysScanDesc scan;
	HeapTuple tuple;

	if (!table)
		return NIL;
	scan = begin_scan(table, topic, name);
	while ((tuple = systable_getnext(scan)) != NULL)
		rows = lappend(rows, mq_group_row_of(tuple, RelationGetDescr(table)));
	systable_endscan(scan);
	table_close(table, AccessShareLock);
	return rows;
}

static void
write_role(const MqRoleRef *role, Datum *values, bool *nulls, int name, int id)
{
	nulls[name] = nulls[id] = !role || NameStr(role->name)[0] == '\0';
	if (nulls[name])
		return;
	values[name] = NameGetDatum(&role->name);
	values[id] = ObjectIdGetDatum(role->id);
}

static void
write_handler(const MqHandlerSettings *handler, Datum *values, bool *nulls)
{
	values[COL_WORKERS] = Int32GetDatum(handler->workers);
	values[COL_BATCH] = Int32GetDatum(handler->batch);
	values[COL_HANDLER_TIMEOUT] = PointerGetDatum(&handler->timeout);
	nulls[COL_HANDLER] = nulls[COL_HANDLER_DATABASE] = !handler->name;
	write_role(handler->name ? &handler->runs_as : NULL, values, nulls,
			   COL_HANDLER_RUNS_AS, COL_HANDLER_RUNS_AS_ID);
	write_role(handler->name ? &handler->owned_by : NULL, values, nulls,
			   COL_HANDLER_OWNED_BY, COL_HANDLER_OWNED_BY_ID);
	if (!handler->name)
		return;
	values[COL_HANDLER] = CStringGetTextDatum(handler->name);
	values[COL_HANDLER_DATABASE] = ObjectIdGetDatum(MyDatabaseId);
}

static void
write_limits(const MqLimits *limits, Datum *values, bool *nulls)
{
	values[COL_MAX_LEASED] = Int32GetDatum(limits->max_leased);
	nulls[COL_MAX_LEASED] = limits->max_leased == 0;
	values[COL_MAX_PER_KEY] = Int32GetDatum(limits->max_per_key);
	nulls[COL_MAX_PER_KEY] = limits->max_per_key == 0;
	values[COL_RATE] = mq_rate_text(limits->rate, &nulls[COL_RATE]);
	values[COL_RATE_PER_KEY] = mq_rate_text(limits->rate_per_key,
											&nulls[COL_RATE_PER_KEY]);
	values[COL_SHARE_QUEUES] = BoolGetDatum(limits->share_queues);
}

static HeapTuple
tuple_of(const MqGroupRow *row, TupleDesc descriptor)
{
	NameData name;
	bool nulls[COLUMNS] = {[COL_ORDERED_BY_KEY] = row->group.by_key_is_unset,
						   [COL_TOPIC_NAME] = true};
	Datum values[COLUMNS] =
		{[COL_TOPIC] = ObjectIdGetDatum(row->topic),
		 [COL_NAME] = PointerGetDatum(&name),
		 [COL_ID] = Int64GetDatum(row->group.id),
		 [COL_TAGS] = PointerGetDatum(row->tags),
		 [COL_FILTER] = row->filter,
		 [COL_START_LATEST] = BoolGetDatum(row->group.start_latest),
		 [COL_BROADCAST] = BoolGetDatum(row->group.broadcast),
		 [COL_ORDERED] = BoolGetDatum(row->group.ordered),
		 [COL_MAX_ATTEMPTS] = Int32GetDatum(row->group.max_attempts),
		 [COL_RETRY_DELAYS] = PointerGetDatum(row->retry_delays),
		 [COL_KEEP_UNREAD] = BoolGetDatum(row->group.keep_unread),
		 [COL_ROW_VERSION] = Int16GetDatum(ROW_VERSION),
		 [COL_PAUSED] = BoolGetDatum(row->group.paused),
		 [COL_ORDERED_BY_KEY] = BoolGetDatum(row->group.ordered_by_key)};

	namestrcpy(&name, row->group.name);
	write_role(&row->role, values, nulls, COL_ROLE, COL_ROLE_ID);
	write_handler(&row->handler, values, nulls);
	write_limits(&row->group.limits, values, nulls);
	return heap_form_tuple(descriptor, values, nulls);
}

/* Insert or update.  The caller has locked the group. */
void
mq_group_row_store(const MqGroupRow *row)
{
	Relation table = open_table(RowExclusiveLock);
	SysScanDesc scan;
	HeapTuple old;

	if (!table)
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_TABLE),
						errmsg("table \"%s\" does not exist", TABLE_NAME)));
	check_columns(RelationGetDescr(table));
	scan = begin_scan(table, row->topic, row->group.name);
	old = systable_getnext(scan);
	if (old)
		CatalogTupleUpdate(table, &old->t_self,
						   tuple_of(row, RelationGetDescr(table)));
	else
		CatalogTupleInsert(table, tuple_of(row, RelationGetDescr(table)));
	systable_endscan(scan);
	table_close(table, NoLock);
	CacheInvalidateRelcacheByRelid(row->topic);
	CommandCounterIncrement();
}

/*
 * Delete a group's row, or with a NULL name all of a topic's.  If the topic
 * stays, the caller must send a relcache invalidation for it.
 */
void
mq_group_rows_delete(Oid topic, const char *name)
{
	Relation table = open_table(RowExclusiveLock);
	SysScanDesc scan;
	HeapTuple tuple;

	if (!table)
		return;
	scan = begin_scan(table, topic, name);
	while ((tuple = systable_getnext(scan)) != NULL)
		CatalogTupleDelete(table, &tuple->t_self);
	systable_endscan(scan);
	table_close(table, NoLock);
}

/* The name that a dumped row has in place of its topic, or NULL. */
const char *
mq_dumped_group_topic(HeapTuple tuple, TupleDesc descriptor)
{
	NullableDatum value;
	Name name;

	check_columns(descriptor);
	value.value = heap_getattr(tuple, COL_TOPIC_NAME + 1, descriptor,
							   &value.isnull);
	if (value.isnull)
		return NULL;
	name = palloc(sizeof(NameData));
	mq_name_arg(value, "topic_name", name);
	return NameStr(*name);
}

/* A copy of a dumped row, with its topic's OID in place of the name. */
HeapTuple
mq_dumped_group_with(HeapTuple tuple, TupleDesc descriptor, Oid topic)
{
	int columns[] = {COL_TOPIC + 1, COL_TOPIC_NAME + 1};
	Datum values[] = {ObjectIdGetDatum(topic), 0};
	bool nulls[] = {false, true};

	return heap_modify_tuple_by_cols(tuple, descriptor, lengthof(columns),
									 columns, values, nulls);
}
