/*
 * mqstore.c
 *	  Loading the library.  docs/internals/architecture.md describes the whole.
 */
#include "postgres.h"

#include "fmgr.h"
#include "miscadmin.h"

#include "api/ddl/ddl.h"
#include "api/fdw/fdw_plan.h"
#include "api/query/full_run.h"
#include "api/query/hooks.h"
#include "api/query/memoize.h"
#include "api/stream_node.h"
#include "api/undone_cursor.h"
#include "api/wrapped_pull.h"
#include "backend/citus.h"
#include "backend/commit.h"
#include "backend/pg_upgrade.h"
#include "compat.h"
#include "dump/keep.h"
#include "dump/load.h"
#include "dump/restore_xid.h"
#include "handler/tasks.h"
#include "log/write/wal.h"
#include "settings.h"
#include "shared/setup.h"
#include "shared/shared.h"
#include "worker/worker.h"

MQ_MODULE_MAGIC;

void _PG_init(void);

void
_PG_init(void)
{
	/*
	 * pg_upgrade loads each library as a test, and would leave the store
	 * behind.
	 */
	if (!process_shared_preload_libraries_in_progress && IsBinaryUpgrade)
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg(
				 "mqstore must be in the new cluster's \"shared_preload_libraries\" before pg_upgrade")));

	/* Loaded any other way, each function says so when it is called. */
	if (!process_shared_preload_libraries_in_progress)
		return;
	mq_define_settings();
	mq_wal_register();
	mq_shared_install();
	mq_wal_watch_checkpoints();

	/* pg_upgrade's servers may have to recover, but must not use the store. */
	if (IsBinaryUpgrade)
	{
		mq_pg_upgrade_install();
		return;
	}
	mq_task_list_install();
	mq_worker_register();
	mq_commit_install();
	mq_undone_cursor_install();
	mq_wrapped_pull_install();
	mq_citus_install();
	mq_load_install();
	mq_restore_xid_install();
	mq_keep_install();
	mq_ddl_install();
	mq_fdw_install();
	mq_query_hooks_install();
	mq_stream_install();
	mq_full_run_install();
	mq_memoize_install();
}
