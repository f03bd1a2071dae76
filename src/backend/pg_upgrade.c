/*
 * pg_upgrade.c
 *	  Bringing the store into the new cluster while pg_upgrade runs.
 *
 * pg_upgrade knows nothing of the store, and tells the server neither the old
 * directory nor the mode.  But it copies pg_xact, and with it the identity
 * file.  These are the servers that it starts:
 *
 * 1. The old one.  We note its directory, which may have been renamed.
 * 2. The new one, still empty.  --check ends here.
 * 3. The new one, with the old pg_xact, to restore the schema.  We make sure of
 *    what we can, while the old cluster is untouched in every mode.
 * 4. The new one, after the tables' files.  If those were linked or swapped,
 *    the old pg_control has been renamed, and we move the store.  Otherwise we
 *    copy it: it is written in place, so it cannot be shared by links.
 *
 * A cluster that still runs 1.0 or 1.1 has no identity file.  Server 3 writes one
 * for it when the schema shows the first topic; see old_cluster.c.
 *
 * The work is done in the first query, since pg_ctl waits only a minute for a
 * start, and since pg_upgrade shows a query's error and fails with it.
 */
#include "postgres.h"

#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "access/xlog.h"
#include "catalog/pg_extension.h"
#include "common/controldata_utils.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "storage/copydir.h"
#include "storage/fd.h"
#include "storage/lmgr.h"
#include "tcop/utility.h"
#include "utils/timeout.h"

#include "backend/old_cluster.h"
#include "backend/pg_upgrade.h"
#include "fault.h"
#include "store/checkpoint.h"
#include "store/deferred_wal.h"
#include "store/files/directory.h"
#include "store/identity_file.h"

typedef enum Stage
{
	STAGE_NONE,
	STAGE_CHECK, /* 3 above */
	STAGE_IMPORT /* 4 */
} Stage;

/* Set in the postmaster, and inherited. */
static Stage stage;
static FullTransactionId first_xid;

static ExecutorStart_hook_type next_start_hook;
static ProcessUtility_hook_type next_utility_hook;

static char *
join(const char *directory, const char *name)
{
	return psprintf("%s/%s", directory, name);
}

static void
fail(int sqlstate, const char *detail)
{
	ereport(
		ERROR,
		(errcode(sqlstate),
		 errmsg("could not bring the message store into the new cluster"),
		 errdetail("%s", detail),
		 errhint(
			 "The old cluster still has its store. Do not delete it: mend this, and run pg_upgrade again.")));
}

/*
 * Without lost+found, which a mount point has, and which may be closed to us.
 */
static List *
list_store_directory(const char *path)
{
	DIR *dir = AllocateDir(path);
	struct dirent *entry;
	List *names = NIL;

	while ((entry = ReadDir(dir, path)) != NULL)
		if (strcmp(entry->d_name, ".") != 0 &&
			strcmp(entry->d_name, "..") != 0 &&
			strcmp(entry->d_name, "lost+found") != 0)
			names = lappend(names, pstrdup(entry->d_name));
	FreeDir(dir);
	return names;
}

/* Follows symbolic links. */
static struct stat
status_of(const char *path)
{
	struct stat st;

	if (stat(path, &st) != 0)
		mq_file_error("stat", path, -1);
	return st;
}

static uint64
tree_bytes(const char *path)
{
	struct stat st = status_of(path);
	uint64 bytes = st.st_size;
	ListCell *cell;

	if (S_ISDIR(st.st_mode))
		foreach(cell, list_store_directory(path))
			bytes += tree_bytes(join(path, lfirst(cell)));
	return bytes;
}

static const char *
target_volume(void)
{
	return mq_path_exists(MQ_DIR) ? MQ_DIR : ".";
}

static void
require_room(const char *source)
{
	uint64 needed = tree_bytes(source);
	struct statvfs volume;
	uint64 available;

	if (statvfs(target_volume(), &volume) != 0)
		mq_file_error("stat", target_volume(), -1);
	available = (uint64) volume.f_bavail * volume.f_frsize;
	if (needed > available)
		fail(ERRCODE_DISK_FULL,
			 psprintf("A copy of \"%s\" needs %llu MB, and %llu MB are free.",
					  source, (unsigned long long) (needed >> 20) + 1,
					  (unsigned long long) (available >> 20)));
}

/* Whether the old cluster's library is 1.0 or 1.1. */
static bool
is_of_earlier_release(const MqIdentityFile *file)
{
	return file->next.cluster == 0 &&
		   !mq_path_exists(join(file->data_directory, MQ_IDENTITY_PATH));
}

/* The file must be the old cluster's present one, or this could be any store. */
static bool
names_old_cluster(const MqIdentityFile *file)
{
	const char *old = file->data_directory;
	MqIdentityFile theirs;

	if (is_of_earlier_release(file))
		return mq_old_cluster_is_stopped(old, file->system);
	return mq_identity_file_read(join(old, MQ_IDENTITY_PATH), &theirs) &&
		   theirs.upgrading_to == 0 && theirs.system == file->system &&
		   memcmp(&theirs.next, &file->next, sizeof(MqIdentity)) == 0 &&
		   !mq_path_exists(join(old, "postmaster.pid"));
}

/* The operator may have brought it already, as by mounting its volume. */
static bool
is_here_already(const MqIdentityFile *file)
{
	const char *old = file->data_directory;
	MqDamage ignored;
	const MqImage *present = mq_checkpoint_read(0, &ignored);

	if (!present || !mq_identity_file_names(file, mq_image_identity(present)))
		return false;

	/* Without an identity, an early copy looks like the store itself. */
	return file->next.cluster != 0 ||
		   !mq_path_exists(join(old, MQ_CHECKPOINT_FILE)) ||
		   mq_old_cluster_has_same_checkpoint(old);
}

/* The old store's directory, or NULL if there is nothing to bring. */
static char *
find_source(const MqIdentityFile *file)
{
	const char *old = file->data_directory;

	if (!names_old_cluster(file))
		fail(
			ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
			psprintf(
				"Directory \"%s\" does not hold the old cluster as pg_upgrade stopped it.",
				old));
	if (mq_path_exists(join(old, MQ_DEFERRED_WAL_PATH)))
		fail(
			ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
			"The old server recovered from a crash without its store, and has to be started with it once.");

	if (is_here_already(file))
		return NULL;
	if (mq_store_exists())
		fail(
			ERRCODE_DUPLICATE_FILE,
			psprintf("Directory \"%s\" holds another store, or a part of one.",
					 join(DataDir, MQ_DIR)));

	if (mq_path_exists(join(old, MQ_CHECKPOINT_FILE)) ||
		mq_path_exists(join(old, MQ_COMMITLOG_DIR)))
		return join(old, MQ_DIR);
	if (file->has_topics)
		fail(
			ERRCODE_UNDEFINED_FILE,
			psprintf(
				"Directory \"%s\" is missing or empty. Put the store back, or call mq_rebuild() in the old cluster.",
				join(old, MQ_DIR)));
	return NULL;
}

/*
 * Fail now if this server lacks a library that the archive needs, and not once
 * the old cluster is gone.
 */
static void
require_compression(const MqIdentityFile *file)
{
	MqPacking packing = mq_old_cluster_unreadable_packing(
		file->data_directory);

	if (packing != MQ_PACKED_NOT)
		fail(
			ERRCODE_FEATURE_NOT_SUPPORTED,
			psprintf(
				"Its archive is compressed with %s, which the new server was built without.",
				packing == MQ_PACKED_LZ4 ? "lz4" : "zstd"));
}

/*
 * An earlier release's store is always copied.  If the operator went back to the
 * old cluster, that library could not say where it has gone, and would start anew.
 */
static bool
can_be_moved(const MqIdentityFile *file)
{
	const char *old = file->data_directory;

	return !is_of_earlier_release(file) && !mq_linked_path(old) &&
		   status_of(join(old, MQ_DIR)).st_dev == status_of(old).st_dev &&
		   status_of(old).st_dev == status_of(target_volume()).st_dev;
}

static void
check_import(const MqIdentityFile *file)
{
	char *source = find_source(file);

	require_compression(file);
	if (source && !can_be_moved(file))
		require_room(source);
}

static bool
is_checkpoint(const char *path)
{
	return strncmp(path, MQ_CHECKPOINT_FILE, strlen(MQ_CHECKPOINT_FILE)) == 0;
}

/* copydir() would leave out what is behind a symbolic link. */
static void
copy_tree(char *from, char *to, bool checkpoints)
{
	ListCell *cell;

	if (S_ISDIR(status_of(from).st_mode))
	{
		if (MakePGDirectory(to) != 0 && errno != EEXIST)
			mq_file_error("create", to, -1);
		foreach(cell, list_store_directory(from))
		{
			char *child = join(to, lfirst(cell));

			if (is_checkpoint(child) == checkpoints)
				copy_tree(join(from, lfirst(cell)), child, checkpoints);
		}
	}
	else
	{
		(void) unlink(to);
		copy_file(from, to);
	}
	fsync_fname(to, S_ISDIR(status_of(to).st_mode));
}

/* The checkpoint files go last, so that a part cannot pass for the whole. */
static void
copy_store(char *source)
{
	require_room(source);
	copy_tree(source, MQ_DIR, false);
	MQ_FAULT("upgrade_copying");
	copy_tree(source, MQ_DIR, true);
}

/* Leaves the old cluster a note of where it went, for the way back. */
static void
move_store(const char *old)
{
	MqIdentityFile theirs;
	char *source = join(old, MQ_DIR);

	(void) mq_identity_file_read(join(old, MQ_IDENTITY_PATH), &theirs);
	strlcpy(theirs.data_directory, DataDir, MAXPGPATH);
	(void) mq_identity_file_write(join(old, MQ_IDENTITY_PATH), &theirs, ERROR);
	if (rename(source, MQ_DIR) != 0)
		mq_file_error("rename", source, -1);

	/* A script that still copies the directory finds nothing to do. */
	(void) MakePGDirectory(source);
	fsync_fname(old, true);
}

/* With --jobs there are several sessions. */
static void
lock_identity_file(void)
{
	LockSharedObject(ExtensionRelationId, InvalidOid, 0, ExclusiveLock);
}

static void
import_store(void)
{
	MqIdentityFile file;
	const char *old = file.data_directory;
	char *source;

	lock_identity_file();
	(void) mq_identity_file_read(MQ_IDENTITY_PATH, &file);
	if (file.upgrading_to == 0)
		return;
	if (stage == STAGE_CHECK)
	{
		check_import(&file);
		return;
	}
	source = find_source(&file);

	/* pg_upgrade turns fsync off, and has already synced the rest. */
	enableFsync = true;
	disable_timeout(STATEMENT_TIMEOUT, false);
	if (source && !mq_path_exists(join(old, "global/pg_control")) &&
		can_be_moved(&file))
		move_store(old);
	else if (source)
		copy_store(source);
	fsync_fname(".", true);
	mq_identity_file_claim(&file);
	(void) mq_identity_file_write(MQ_IDENTITY_PATH, &file, ERROR);
}

static void
on_executor_start(QueryDesc *query, int flags)
{
	if (stage != STAGE_NONE)
		import_store();
	stage = STAGE_NONE;
	(next_start_hook ? next_start_hook : standard_ExecutorStart)(query, flags);
}

/* For a cluster that has topics.  Fails unless it is known where their store is. */
static void
require_identity_file(void)
{
	MqIdentityFile file;
	char *old;

	if (mq_identity_file_read(MQ_IDENTITY_PATH, &file))
		return;
	lock_identity_file();
	if (mq_identity_file_read(MQ_IDENTITY_PATH, &file))
		return;
	old = mq_path_exists(MQ_IDENTITY_PATH) ?
			  NULL :
			  mq_old_cluster_find(first_xid, &file.system);
	if (!old)
		fail(
			ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
			"The old cluster's directory could not be identified. Start and stop the old server once with this version of mqstore, which records it.");
	file.has_topics = true;
	file.upgrading_to = GetSystemIdentifier();
	strlcpy(file.data_directory, old, MAXPGPATH);
	check_import(&file);
	(void) mq_identity_file_write(MQ_IDENTITY_PATH, &file, ERROR);
}

static void
on_utility(PlannedStmt *plan, const char *text, bool is_read_only,
		   ProcessUtilityContext context, ParamListInfo parameters,
		   QueryEnvironment *environment, DestReceiver *receiver,
		   QueryCompletion *completion)
{
	const CreateForeignTableStmt *create = (void *) plan->utilityStmt;

	if (IsA(create, CreateForeignTableStmt) &&
		strcmp(create->servername, "mqstore") == 0)
		require_identity_file();
	(next_utility_hook ? next_utility_hook :
						 standard_ProcessUtility)(plan, text, is_read_only,
												  context, parameters,
												  environment, receiver,
												  completion);
}

/* Two clusters that were made from one image have the same identifier. */
static bool
is_own(const MqIdentityFile *file)
{
	return file->system == GetSystemIdentifier() && file->upgrading_to == 0 &&
		   (mq_store_exists() || !file->has_topics ||
			strcmp(file->data_directory, DataDir) == 0);
}

/* For the postmaster of a server that pg_upgrade starts. */
void
mq_pg_upgrade_install(void)
{
	MqIdentityFile file;
	bool is_sound;

	/* Before any checkpoint, this is what pg_upgrade took from the old cluster. */
	first_xid = get_controlfile(DataDir, &is_sound)->checkPointCopy.nextXid;
	next_start_hook = ExecutorStart_hook;
	ExecutorStart_hook = on_executor_start;
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = on_utility;

	if (!mq_identity_file_read(MQ_IDENTITY_PATH, &file))
		return;
	if (is_own(&file))
		mq_identity_file_claim(&file);
	else
	{
		stage = file.upgrading_to == 0 ? STAGE_CHECK : STAGE_IMPORT;
		file.upgrading_to = GetSystemIdentifier();
	}
	(void) mq_identity_file_write(MQ_IDENTITY_PATH, &file, ERROR);
}
