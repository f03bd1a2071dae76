/*
 * compat.h
 *	  Every difference between PostgreSQL 15 and 19 that mqstore meets.
 */
#ifndef MQ_COMPAT_H
#define MQ_COMPAT_H

#if PG_VERSION_NUM < 150000
#error "mqstore needs PostgreSQL 15 or later"
#endif

#if PG_VERSION_NUM >= 160000
#include "varatt.h"
#define mq_can_set_role(member, role) member_can_set_role(member, role)
#define mq_function_aclcheck(function, role, mode) \
	object_aclcheck(ProcedureRelationId, function, role, mode)
#define mq_owns_relation(relid, role) \
	object_ownercheck(RelationRelationId, relid, role)
#define mq_owns_schema(schema, role) \
	object_ownercheck(NamespaceRelationId, schema, role)
#define mq_schema_aclcheck(schema, role, mode) \
	object_aclcheck(NamespaceRelationId, schema, role, mode)
#define mq_column_order(root, column, less, relids) \
	build_expression_pathkey(root, column, less, relids, false)
#define MQ_POSTMASTER_OVERSLEEPS false
#else
#define MQ_POSTMASTER_OVERSLEEPS true
#define mq_column_order(root, column, less, relids) \
	build_expression_pathkey(root, column, NULL, less, relids, false)
#define mq_can_set_role(member, role) is_member_of_role(member, role)
#define mq_function_aclcheck(function, role, mode) \
	pg_proc_aclcheck(function, role, mode)
#define mq_owns_relation(relid, role) pg_class_ownercheck(relid, role)
#define mq_owns_schema(schema, role) pg_namespace_ownercheck(schema, role)
#define mq_schema_aclcheck(schema, role, mode) \
	pg_namespace_aclcheck(schema, role, mode)
#endif

#if PG_VERSION_NUM >= 170000
#define MQ_MY_PROC_NUMBER MyProcNumber
#define MQ_LXID_OF(proc) ((proc)->vxid.lxid)
#define MQ_MY_LXID MQ_LXID_OF(MyProc)
#define MQ_OLDEST_CLOG_XID (TransamVariables->oldestClogXid)
#define mq_wait_event_new(name) WaitEventExtensionNew(name)
#else
#define MQ_MY_PROC_NUMBER (MyProc->pgprocno)
#define MQ_LXID_OF(proc) ((proc)->lxid)
#define MQ_MY_LXID MQ_LXID_OF(MyProc)
#define MQ_OLDEST_CLOG_XID (ShmemVariableCache->oldestClogXid)
#define mq_wait_event_new(name) ((void) (name), PG_WAIT_EXTENSION)
#endif

#if PG_VERSION_NUM >= 180000
#define mq_report_session_user() pgstat_bestart_final()
#define mq_pathkey_ascends(key) ((key)->pk_cmptype == COMPARE_LT)
#define mq_check_is_enforced(check) ((check)->ccenforced)
#define mq_aliased_columns(entry) \
	((entry)->rtekind == RTE_GROUP ? (entry)->groupexprs : \
									 (entry)->joinaliasvars)
#define MQ_LAST_RUN_PARAMETER
#define MQ_LAST_RUN_ARGUMENT
#else
#define mq_report_session_user() pgstat_bestart()
#define mq_pathkey_ascends(key) ((key)->pk_strategy == BTLessStrategyNumber)
#define mq_check_is_enforced(check) true
#define mq_aliased_columns(entry) ((entry)->joinaliasvars)
#define MQ_LAST_RUN_PARAMETER , bool execute_once
#define MQ_LAST_RUN_ARGUMENT , execute_once
#endif

#if PG_VERSION_NUM >= 180000
#include "commands/explain_format.h"
#include "commands/explain_state.h"
#define MQ_MODULE_MAGIC \
	PG_MODULE_MAGIC_EXT(.name = "mqstore", .version = MQ_VERSION)
#define mq_foreign_path(root, rel, rows, startup, total, order, outer, \
						fdw_private) \
	create_foreignscan_path(root, rel, NULL, rows, 0, startup, total, order, \
							outer, NULL, NIL, fdw_private)
#elif PG_VERSION_NUM >= 170000
#define MQ_MODULE_MAGIC PG_MODULE_MAGIC
#define mq_foreign_path(root, rel, rows, startup, total, order, outer, \
						fdw_private) \
	create_foreignscan_path(root, rel, NULL, rows, startup, total, order, \
							outer, NULL, NIL, fdw_private)
#else
#define MQ_MODULE_MAGIC PG_MODULE_MAGIC
#define mq_foreign_path(root, rel, rows, startup, total, order, outer, \
						fdw_private) \
	create_foreignscan_path(root, rel, NULL, rows, startup, total, order, \
							outer, NULL, fdw_private)
#endif

/* A time that is out of range becomes infinite. */
#if PG_VERSION_NUM >= 190000
#include "nodes/miscnodes.h"
#define MQ_IGNORE_ERRORS \
	((Node *) &(ErrorSaveContext){.type = T_ErrorSaveContext})
#define mq_date_as_time(date) date2timestamptz_safe(date, MQ_IGNORE_ERRORS)
#define mq_timestamp_as_time(timestamp) \
	timestamp2timestamptz_safe(timestamp, MQ_IGNORE_ERRORS)
#define MQ_JUMBLE_STATE const JumbleState
#else
#define MQ_JUMBLE_STATE JumbleState
#define mq_date_as_time(date) date2timestamptz_opt_overflow(date, &(int){0})
#define mq_timestamp_as_time(timestamp) \
	timestamp2timestamptz_opt_overflow(timestamp, &(int){0})
#endif

#if PG_VERSION_NUM >= 190000
#define mq_function_candidates(names, count) \
	FuncnameGetCandidates(names, count, NIL, false, false, false, true, \
						  &(int){0})
#define mq_tranche_new(name) LWLockNewTrancheId(name)
#define MQ_PLANNER_PARAMETERS \
	const char *source, int options, ParamListInfo params, \
		ExplainState *explain
#define MQ_PLANNER_ARGUMENTS source, options, params, explain
#else
#include "storage/lwlock.h"
#define MQ_PLANNER_PARAMETERS \
	const char *source, int options, ParamListInfo params
#define MQ_PLANNER_ARGUMENTS source, options, params
#define PG_SIG_IGN SIG_IGN
#define pg_fallthrough __attribute__((fallthrough))
#define mq_function_candidates(names, count) \
	FuncnameGetCandidates(names, count, NIL, false, false, false, true)

/* For the postmaster, whose children inherit the name. */
static inline int
mq_tranche_new(const char *name)
{
	int tranche = LWLockNewTrancheId();

	LWLockRegisterTranche(tranche, name);
	return tranche;
}
#endif

#endif
