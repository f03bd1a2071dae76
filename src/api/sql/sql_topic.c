/*
 * sql_topic.c
 *	  mq_create_topic and mq_drop_topic.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/pg_namespace.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"

#include "backend/lock.h"
#include "compat.h"
#include "datum/args.h"
#include "datum/row.h"
#include "log/request.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_create_topic);
PG_FUNCTION_INFO_V1(mq_drop_topic);

/* 0 if there is no such topic.  Waits for nobody. */
static int
existing_queues(const char *name)
{
	Oid relation;

	AcceptInvalidationMessages();
	relation = get_relname_relid(name, get_namespace_oid(MQ_SCHEMA, false));
	return OidIsValid(relation) ? mq_topic_queues(relation) : 0;
}

static void
check_may_create(void)
{
	if (mq_schema_aclcheck(get_namespace_oid(MQ_SCHEMA, false), GetUserId(),
						   ACL_CREATE) != ACLCHECK_OK)
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("permission denied to create a topic"),
				 errhint("This needs CREATE on schema %s.", MQ_SCHEMA)));
}

/* As a statement, so that privileges and event triggers apply as usual. */
static void
execute(const char *sql)
{
	SPI_connect();
	if (SPI_execute(sql, false, 0) != SPI_OK_UTILITY)
		elog(ERROR, "could not execute \"%s\"", sql);
	SPI_finish();
}

/* mq_create_topic(topic, queues) */
Datum
mq_create_topic(PG_FUNCTION_ARGS)
{
	int queues = mq_optional_integer_arg(MQ_ARG(1), "queues", 1, MQ_MAX_QUEUES,
										 MQ_DEFAULT_QUEUES);
	StringInfoData sql;
	NameData name;
	int existing;

	mq_require_library();
	mq_name_arg(MQ_ARG(0), "topic", &name);
	existing = existing_queues(NameStr(name));
	if (existing == 0)
	{
		/* Of two who create it at once, the second gets false. */
		PreventCommandIfReadOnly("mq_create_topic()");
		check_may_create();
		mq_lock_topic_name(NameStr(name));
		existing = existing_queues(NameStr(name));
	}
	if (existing != 0 && !PG_ARGISNULL(1) && existing != queues)
		mq_invalid_argument(
			errmsg("topic \"%s\" already exists with %d queues, not %d",
				   NameStr(name), existing, queues),
			errhint(
				"The number of queues cannot be changed. Leave it out, or use another name."));
	if (existing != 0)
		PG_RETURN_BOOL(false);

	initStringInfo(&sql);
	appendStringInfo(&sql, "CREATE FOREIGN TABLE %s (",
					 quote_qualified_identifier(MQ_SCHEMA, NameStr(name)));
	mq_add_column_definitions(&sql);
	appendStringInfo(&sql,
					 ") SERVER " MQ_SERVER " OPTIONS (" MQ_QUEUES_OPTION
					 " '%d')",
					 queues);
	execute(sql.data);
	PG_RETURN_BOOL(true);
}

/* mq_drop_topic(topic, if_exists) */
Datum
mq_drop_topic(PG_FUNCTION_ARGS)
{
	bool if_exists = DatumGetBool(mq_required(MQ_ARG(1), "if_exists"));
	NameData name;

	mq_require_library();
	mq_name_arg(MQ_ARG(0), "topic", &name);
	if (existing_queues(NameStr(name)) != 0)
	{
		PreventCommandIfReadOnly("mq_drop_topic()");
		mq_lock_topic_name(NameStr(name));
	}
	if (existing_queues(NameStr(name)) == 0)
	{
		if (if_exists)
			PG_RETURN_BOOL(false);
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_OBJECT),
						errmsg("topic \"%s\" does not exist", NameStr(name)),
						errhint("With if_exists => true, that is no error.")));
	}
	execute(psprintf("DROP FOREIGN TABLE %s",
					 quote_qualified_identifier(MQ_SCHEMA, NameStr(name))));
	PG_RETURN_BOOL(true);
}
