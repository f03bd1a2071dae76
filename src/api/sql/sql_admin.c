/*
 * sql_admin.c
 *	  The store as a whole: its status and files, and the superuser's calls.
 */
#include "postgres.h"

#include <sys/stat.h>

#include "access/subtrans.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "storage/proc.h"
#include "storage/procarray.h"
#include "tcop/utility.h"

#include "api/result.h"
#include "backend/read/verify.h"
#include "backend/registry.h"
#include "compat.h"
#include "log/request.h"
#include "log/write/identity.h"
#include "log/write/state.h"
#include "schema/orphans.h"
#include "shared/log_extent.h"
#include "store/commitlog.h"
#include "store/files/directory.h"

PG_FUNCTION_INFO_V1(mq_stat_store);
PG_FUNCTION_INFO_V1(mq_stat_memory);
PG_FUNCTION_INFO_V1(mq_stat_owners);
PG_FUNCTION_INFO_V1(mq_stat_progress);
PG_FUNCTION_INFO_V1(mq_stat_files);
PG_FUNCTION_INFO_V1(mq_verify);
PG_FUNCTION_INFO_V1(mq_rebuild);
PG_FUNCTION_INFO_V1(mq_flush);
PG_FUNCTION_INFO_V1(mq_expire);

/*
 * A file or directory of the store that has messages and is not there, or
 * NULL.
 */
static const char *
missing_path(void)
{
	uint64 end = mq_get(&mq_shared->applied);
	ListCell *cell;

	for (uint64 at = mq_get(&mq_shared->log_start); at < end;
		 at = mq_skip_gap(mq_commitlog_file_end(at)))
	{
		const char *path = mq_commitlog_lost_file(at);

		/* Cleaning lets a file go before it deletes it. */
		if (path && mq_log_has(at))
			return path;
	}
	foreach(cell, mq_store_topics(InvalidOid))
		if (mq_get(&((MqTopic *) lfirst(cell))->archive.list) != 0)
			return mq_path_exists(MQ_ARCHIVE_DIR) ? NULL : MQ_ARCHIVE_DIR;
	return NULL;
}

/*
 * Sets *problem if the state has a reason that says more than the worker's
 * error.
 */
static const char *
state_name(const char **problem)
{
	MqState state = mq_state();
	const char *path;

	if (state == MQ_REFUSED)
	{
		*problem = mq_refusal_message();
		return mq_shared->lineage.refusal == MQ_STORE_MISSING ? "missing" :
																"refused";
	}
	if (mq_store_is_newer())
	{
		*problem = "the store was written by a newer version of mqstore";
		return "closed";
	}
	if (state == MQ_DAMAGED)
	{
		*problem = psprintf("file \"%s\" is damaged: %s",
							mq_shared->damage.path, mq_shared->damage.problem);
		return "damaged";
	}
	if ((path = mq_linked_path(".")))
	{
		*problem = psprintf("\"%s\" is a symbolic link", path);
		return "linked";
	}
	if (state != MQ_ABSENT && (path = missing_path()))
	{
		*problem = psprintf("\"%s\" is missing", path);
		return "incomplete";
	}
	switch (state)
	{
		case MQ_OPEN:
			return mq_full_reason(0) || mq_is_out_of_room() ? "full" : "open";
		case MQ_CLOSED:
			return "closed";
		case MQ_REBUILDING:
			return "rebuilding";
		case MQ_RECOVERING:
			return RecoveryInProgress() ? "standby" : "starting";
		default:
			return "absent";
	}
}

/* Text from another database or from the disk may be in another encoding. */
static void
add_foreign_text(MqResult *result, const char *string)
{
	char *copy = string && string[0] ? pstrdup(string) : NULL;

	if (copy && !pg_verifymbstr(copy, strlen(copy), true))
		for (char *c = copy; *c; c++)
			if (IS_HIGHBIT_SET(*c))
				*c = '?';
	mq_result_text(result, copy);
}

static void
add_counters(MqResult *result)
{
	uint64 sums[4] = {0};
	ListCell *cell;

	foreach(cell, mq_store_topics(InvalidOid))
	{
		MqTopic *topic = lfirst(cell);

		sums[0] += pg_atomic_read_u64(&topic->sent_messages);
		sums[1] += pg_atomic_read_u64(&topic->sent_bytes);
		sums[2] += pg_atomic_read_u64(&topic->pulled_messages);
		sums[3] += pg_atomic_read_u64(&topic->pulled_bytes);
	}
	for (size_t i = 0; i < lengthof(sums); i++)
		mq_result_bigint(result, sums[i]);
	mq_result_bigint(result, mq_get(&mq_shared->ring_waits));
}

/*
 * The process that runs a transaction, or 0.  The id may be a
 * subtransaction's, as in a restore.
 */
static int
pid_of(TransactionId xid)
{
	if (!TransactionIdIsValid(xid) || !TransactionIdIsInProgress(xid))
		return 0;
	return BackendXidGetPid(SubTransGetTopmostTransaction(xid));
}

/* Waits for nothing, since it is what one looks at when things are stuck. */
Datum
mq_stat_store(PG_FUNCTION_ARGS)
{
	MqResult result;
	MqStatus status;
	uint64 applied;
	uint64 reserved;
	int blocked_by;
	const char *problem = status.last_error;

	mq_require_library();
	mq_result_begin(&result, fcinfo);
	status = mq_status();
	applied = mq_get(&mq_shared->applied);
	reserved = mq_get(&mq_shared->reserved);
	blocked_by = pid_of((TransactionId) status.blocked_by_xid);

	mq_result_text(&result, state_name(&problem));
	mq_result_int(&result, status.worker_pid, status.worker_pid == 0);
	mq_result_bigint(&result, mq_get(&mq_shared->log_start));
	mq_result_bigint(&result, Max(applied, reserved));
	mq_result_bigint(&result, mq_get(&mq_shared->flushed));
	mq_result_bigint(&result, mq_disk_bytes());
	mq_result_int(&result, blocked_by, blocked_by == 0);
	mq_result_add(&result, ObjectIdGetDatum(status.held_by_database),
				  status.held_bytes == 0);
	add_foreign_text(&result,
					 status.held_bytes > 0 ? status.held_by_topic : NULL);
	add_foreign_text(&result,
					 status.held_bytes > 0 ? status.held_by_group : NULL);
	mq_result_bigint(&result, status.held_bytes);
	add_foreign_text(&result, problem);
	mq_result_time(&result, status.last_error_at);
	mq_result_add(&result, Int64GetDatum(mq_get(&mq_shared->free_bytes)),
				  status.worker_pid == 0 || mq_state() != MQ_OPEN);
	add_counters(&result);
	mq_result_end_row(&result);
	return (Datum) 0;
}

Datum
mq_stat_owners(PG_FUNCTION_ARGS)
{
	MqAccount *accounts = palloc(MQ_ACCOUNTS * sizeof(MqAccount));
	int64 *disk_bytes = palloc0(MQ_ACCOUNTS * sizeof(int64));
	MqResult result;
	ListCell *cell;

	mq_require_library();
	mq_area_attach();
	mq_area_accounts(accounts);
	foreach(cell, mq_store_topics(InvalidOid))
	{
		MqTopic *topic = lfirst(cell);

		disk_bytes[topic->charge.account] += mq_topic_disk_bytes(topic);
	}
	mq_result_begin(&result, fcinfo);
	for (int i = 0; i < MQ_ACCOUNTS; i++)
	{
		if (accounts[i].bytes == 0)
			continue;
		mq_result_bigint(&result, accounts[i].database);
		mq_result_bigint(&result, accounts[i].owner);
		mq_result_bigint(&result, accounts[i].bytes);
		mq_result_bigint(&result, disk_bytes[i]);
		mq_result_end_row(&result);
	}
	return (Datum) 0;
}

/*
 * Open to all, so that a grant of mq_stat_store() is still all mq_status
 * needs.
 */
Datum
mq_stat_memory(PG_FUNCTION_ARGS)
{
	MqResult result;

	mq_require_library();
	mq_result_begin(&result, fcinfo);
	mq_result_bigint(&result, mq_area_budget());
	mq_result_bigint(&result, mq_area_used(MQ_SHARE_TOPICS));
	mq_result_bigint(&result, mq_area_used(MQ_SHARE_CONSUMERS));
	mq_result_bigint(&result, mq_area_used(MQ_SHARE_PENDING));
	mq_result_bigint(&result, mq_area_used(MQ_SHARE_IDS));
	mq_result_bigint(&result, mq_area_used(MQ_SHARE_FILTERS));
	mq_result_bigint(&result, mq_area_used(MQ_SHARE_REMOVALS));
	mq_result_end_row(&result);
	return (Datum) 0;
}

static void
add_progress(MqResult *result, const char *job, MqProgress *progress)
{
	int pid = pg_atomic_read_u32(&progress->pid);
	uint64 total = mq_get(&progress->total);
	uint64 done = mq_get(&progress->done);

	if (pid == 0)
		return;
	mq_result_text(result, job);
	mq_result_int(result, pid, false);
	mq_result_bigint(result, Min(done, total));
	mq_result_bigint(result, total);
	mq_result_end_row(result);
}

Datum
mq_stat_progress(PG_FUNCTION_ARGS)
{
	MqResult result;

	mq_require_library();
	mq_result_begin(&result, fcinfo);
	add_progress(&result, "verify", &mq_shared->verify);
	add_progress(&result, "rebuild", &mq_shared->rebuild);
	return (Datum) 0;
}

static void
add_files(MqResult *result, const char *kind, const char *path)
{
	struct stat st;
	ListCell *cell;

	CHECK_FOR_INTERRUPTS();
	if (stat(path, &st) != 0)
		return;
	if (!S_ISDIR(st.st_mode))
	{
		add_foreign_text(result, kind);
		add_foreign_text(result, path);
		mq_result_bigint(result, st.st_size);
		mq_result_end_row(result);
		return;
	}

	/* The kind is the name under the store's directory, less any suffix. */
	foreach(cell, mq_list_directory(path))
	{
		const char *name = lfirst(cell);

		add_files(result, kind ? kind : pnstrdup(name, strcspn(name, ".")),
				  psprintf("%s/%s", path, name));
	}
}

Datum
mq_stat_files(PG_FUNCTION_ARGS)
{
	MqResult result;

	mq_require_library();
	mq_result_begin(&result, fcinfo);
	add_files(&result, NULL, MQ_DIR);
	return (Datum) 0;
}

static void
add_fault(const MqDamage *damage, void *argument)
{
	mq_result_text(argument, damage->path);
	mq_result_bigint(argument, damage->offset);
	mq_result_text(argument, damage->problem);
	mq_result_end_row(argument);
}

Datum
mq_verify(PG_FUNCTION_ARGS)
{
	MqResult result;

	mq_require_library();
	mq_result_begin(&result, fcinfo);
	mq_verify_store(add_fault, &result);
	return (Datum) 0;
}

/* False if there is no store to do anything to. */
static bool
begin_job(const char *command)
{
	mq_require_library();
	PreventCommandDuringRecovery(command);
	PreventCommandIfParallelMode(command);
	if (mq_state() == MQ_ABSENT)
		return false;
	mq_require_open();
	return true;
}

/* With no store it makes an empty one, for topics that have lost theirs. */
Datum
mq_rebuild(PG_FUNCTION_ARGS)
{
	(void) fcinfo;
	mq_require_library();
	PreventCommandDuringRecovery("mq_rebuild()");
	if (mq_store_is_missing())
		(void) mq_request(MQ_REQUEST_CREATE, ERROR);
	else
	{
		mq_require_open();
		(void) mq_request(MQ_REQUEST_REBUILD, ERROR);
	}
	PG_RETURN_VOID();
}

Datum
mq_flush(PG_FUNCTION_ARGS)
{
	(void) fcinfo;
	if (begin_job("mq_flush()"))
		(void) mq_request(MQ_REQUEST_FLUSH, ERROR);
	PG_RETURN_VOID();
}

/*
 * Ask the worker for expiry.  This statement reads nothing more, so tell the
 * worker that its snapshot need not hold compaction back.
 */
static void
request_expiry(void)
{
	MqProcess *me = &mq_processes[MQ_MY_PROC_NUMBER];

	if (!IsolationUsesXactSnapshot())
		me->reads_no_more = MQ_MY_LXID;
	PG_TRY();
	{
		(void) mq_request(MQ_REQUEST_EXPIRE, ERROR);
	}
	PG_FINALLY();
	{
		me->reads_no_more = InvalidLocalTransactionId;
	}
	PG_END_TRY();
}

Datum
mq_expire(PG_FUNCTION_ARGS)
{
	uint64 end;

	(void) fcinfo;
	if (!begin_job("mq_expire()"))
		PG_RETURN_VOID();
	mq_sweep_orphans();
	(void) mq_request(MQ_REQUEST_PREPARED, ERROR);
	end = mq_get(&mq_shared->reserved);
	request_expiry();
	if (mq_get(&mq_shared->expire_covered) < end)
		ereport(
			WARNING,
			(errmsg("a commit that is still under way holds up erasure"),
			 errdetail(
				 "Whatever was removed after it began is still in the files."),
			 errhint(
				 "See blocked_by_pid in mq_status, and call mq_expire() again when that commit has ended.")));
	if (mq_shared->purge_was_put_off)
		ereport(
			WARNING,
			(errmsg("could not erase from all of the archive"),
			 errdetail(
				 "A file cannot be read, or a stalled commit has changed a pending message of a segment that has to be written again."),
			 errhint("See mq_verify(), and blocked_by_pid in mq_status.")));
	PG_RETURN_VOID();
}
