/*
 * handler_function.c
 *	  The function that a group's handler setting names, and who may choose it.
 *
 * A handler runs as the topic's owner, so whoever can replace it can act as
 * that role.  It is stored by name, since pg_upgrade keeps no function's OID,
 * and both owners may change later.  So it is only called while its owner could
 * act as the topic's anyway, or while both are the roles that they were when it
 * was set, by somebody with that right.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "common/string.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"
#include "utils/varlena.h"

#include "compat.h"
#include "datum/args.h"
#include "schema/handler_function.h"
#include "schema/topics.h"

void
mq_require_acting_as_owner(const MqGroupRow *row)
{
	Oid owner = mq_topic_owner(row->topic);

	if (!mq_can_set_role(GetUserId(), owner))
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg("permission denied for the handler of group \"%s\"",
					row->group.name),
			 errdetail("It runs as role \"%s\", to which you cannot SET ROLE.",
					   GetUserNameFromId(owner, false))));
}

Oid
mq_message_type(void)
{
	return GetSysCacheOid2(TYPENAMENSP, Anum_pg_type_oid,
						   CStringGetDatum("mq_message"),
						   ObjectIdGetDatum(
							   get_rel_namespace(mq_group_table())));
}

static List *
parts_of(const char *name)
{
	return textToQualifiedNameList(cstring_to_text(name));
}

/* A function's name, without the argument list that regprocedure prints. */
static const char *
bare_name(const char *name)
{
	const char *list = strrchr(name, '(');

	if (list && !strchr(list, '"') &&
		(pg_str_endswith(list, "mq_message)") ||
		 pg_str_endswith(list, "mq_message[])")))
		return pnstrdup(name, list - name);
	return name;
}

static bool
is_callable(const FormData_pg_proc *proc)
{
	return !proc->proretset && !isAnyTempNamespace(proc->pronamespace) &&
		   (proc->prokind == PROKIND_FUNCTION ||
			proc->prokind == PROKIND_PROCEDURE);
}

/* By the caller's search path.  InvalidOid if there is none for that type. */
static Oid
function_named(const char *name, Oid type)
{
	for (FuncCandidateList candidate =
			 mq_function_candidates(parts_of(bare_name(name)), 1);
		 candidate; candidate = candidate->next)
		if (candidate->args[0] == type)
			return candidate->oid;
	return InvalidOid;
}

/* For mq_consume. */
Oid
mq_function_for_message(const char *name)
{
	Oid function = function_named(name, mq_message_type());

	if (!OidIsValid(function))
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_FUNCTION),
				 errmsg("handler %s(mq_message) does not exist",
						bare_name(name)),
				 errhint("Name a function that takes one mq_message.")));
	return function;
}

/* With its schema, and quoted. */
const char *
mq_function_name(Oid function)
{
	const char *name = get_func_name(function);

	if (!name)
		elog(ERROR, "cache lookup failed for function %u", function);
	return quote_qualified_identifier(get_namespace_name_or_temp(
										  get_func_namespace(function)),
									  name);
}

static Oid
function_for_either(const char *name)
{
	Oid for_one = function_named(name, mq_message_type());
	Oid for_array = function_named(name, get_array_type(mq_message_type()));

	if (OidIsValid(for_one) && OidIsValid(for_array))
		mq_invalid_argument(
			errmsg("%s exists both for mq_message and for mq_message[]",
				   bare_name(name)));
	if (!OidIsValid(for_one) && !OidIsValid(for_array))
		mq_invalid_argument(
			errmsg("function %s(mq_message) does not exist", bare_name(name)));
	return OidIsValid(for_one) ? for_one : for_array;
}

/* Put a function that the caller names into the row. */
void
mq_choose_handler(MqGroupRow *row, const char *name)
{
	Oid function = function_for_either(name);
	HeapTuple tuple;
	MqHandlerSettings *handler = &row->handler;
	const FormData_pg_proc *proc;
	Oid owner = mq_topic_owner(row->topic);
	const char *problem;

	mq_require_acting_as_owner(row);

	/*
	 * Make a concurrent rename wait, so that it finds our row and updates it.
	 */
	LockDatabaseObject(ProcedureRelationId, function, 0, AccessShareLock);
	tuple = SearchSysCacheCopy1(PROCOID, ObjectIdGetDatum(function));
	if (!tuple)
		mq_invalid_argument(
			errmsg("function %s was dropped concurrently", name));
	proc = (Form_pg_proc) GETSTRUCT(tuple);
	if (!is_callable(proc))
		mq_invalid_argument(
			errmsg("%s is temporary, an aggregate, or returns a set", name));
	handler->name = mq_function_name(function);
	handler->runs_as = mq_role_ref(owner);

	/*
	 * Trust the function's owner by name only if it cannot SET ROLE to the
	 * topic's.  Otherwise the trust would outlast a REVOKE of that right.
	 */
	handler->owned_by = mq_role_ref(
		mq_can_set_role(proc->proowner, owner) ? InvalidOid : proc->proowner);
	row->group.has_handler = true;

	problem = mq_find_handler(row).problem;
	if (problem)
		ereport(WARNING, (errmsg_internal("%s", problem)));
}

/*
 * Check the handler settings of a row, which may have been written directly.
 */
void
mq_check_handler(const MqGroupRow *row)
{
	const MqHandlerSettings *handler = &row->handler;

	(void) mq_integer_arg((NullableDatum){Int64GetDatum(handler->workers),
										  false},
						  "workers", 1, MQ_MAX_HANDLER_WORKERS);
	(void) mq_integer_arg((NullableDatum){Int64GetDatum(handler->batch),
										  false},
						  "batch", 1, MQ_MAX_HANDLER_BATCH);
	(void) mq_duration_arg((NullableDatum){PointerGetDatum(&handler->timeout),
										   false},
						   "handler_timeout", false);
	if (!handler->name)
		return;
	if (strlen(handler->name) > MQ_MAX_HANDLER_NAME ||
		list_length(parts_of(handler->name)) != 2)
		mq_invalid_argument(
			errmsg("handler \"%s\" is not of the form schema.name",
				   mq_excerpt(handler->name)));
	if (row->group.broadcast)
		mq_invalid_argument(
			errmsg("broadcast group \"%s\" cannot have a handler",
				   row->group.name),
			errdetail("It has no retries or dead letters."),
			errhint("Use an ordinary group."));
}

static bool
is_trusted(const MqHandlerSettings *handler, Oid author, Oid owner)
{
	return mq_can_set_role(author, owner) ||
		   (handler->runs_as.id == owner && handler->owned_by.id == author);
}

static const char *
problem_with(const MqGroupRow *row, const FormData_pg_proc *proc)
{
	const char *name = row->handler.name;
	Oid owner = mq_topic_owner(row->topic);

	if (mq_schema_aclcheck(proc->pronamespace, owner, ACL_USAGE) !=
			ACLCHECK_OK ||
		mq_function_aclcheck(proc->oid, owner, ACL_EXECUTE) != ACLCHECK_OK)
		return psprintf("role \"%s\" may not execute handler %s",
						GetUserNameFromId(owner, false), name);
	if (!is_trusted(&row->handler, proc->proowner, owner))
		return psprintf(
			"handler %s belongs to role \"%s\", and must be set again before it runs as \"%s\"",
			name, GetUserNameFromId(proc->proowner, false),
			GetUserNameFromId(owner, false));
	return NULL;
}

/*
 * Look up a group's handler, whatever the caller's privileges and search path.
 * If it cannot be called, the result says why.
 */
MqHandlerFunction
mq_find_handler(const MqGroupRow *row)
{
	List *parts = parts_of(row->handler.name);
	Oid schema = get_namespace_oid(strVal(linitial(parts)), true);
	MqHandlerFunction found = {.message_type = mq_message_type()};
	const Oid types[] = {found.message_type,
						 get_array_type(found.message_type)};

	for (size_t i = 0; i < lengthof(types); i++)
	{
		HeapTuple tuple =
			SearchSysCacheCopy3(PROCNAMEARGSNSP,
								CStringGetDatum(strVal(llast(parts))),
								PointerGetDatum(buildoidvector(&types[i], 1)),
								ObjectIdGetDatum(schema));
		const FormData_pg_proc *proc = tuple ?
										   (Form_pg_proc) GETSTRUCT(tuple) :
										   NULL;

		if (!proc || !is_callable(proc))
			continue;
		found.function = proc->oid;
		found.takes_array = types[i] != found.message_type;
		found.problem = problem_with(row, proc);
		if (!found.problem)
			return found;
	}
	if (!found.problem)
		found.problem = psprintf("handler %s does not exist",
								 row->handler.name);
	return found;
}
