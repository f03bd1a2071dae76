/*
 * directory.c
 *	  Creating, listing, syncing and removing the store's paths.
 */
#include "postgres.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "storage/fd.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "fault.h"
#include "store/files/directory.h"
#include "store/layout.h"
#include "yield.h"

#define MANY_PATHS 64

typedef struct DuePath
{
	char path[MQ_PATH_SIZE];
	uint64 cycle; /* the last in which it changed */
} DuePath;

static HTAB *due_paths;
static uint64 sync_cycle;

/* Raise errno as an ERROR, after closing fd unless it is -1. */
void
mq_file_error(const char *verb, const char *path, int fd)
{
	int saved_errno = errno;

	if (fd >= 0)
		close(fd);
	errno = saved_errno;
	ereport(ERROR, (saved_errno == EDQUOT ? errcode(ERRCODE_DISK_FULL) :
											errcode_for_file_access(),
					errmsg("could not %s file \"%s\": %m", verb, path)));
}

/* True also if that cannot be told, so that no error passes for absence. */
bool
mq_path_exists(const char *path)
{
	return access(path, F_OK) == 0 || errno != ENOENT;
}

static int
compare_names(const ListCell *a, const ListCell *b)
{
	return strcmp(lfirst(a), lfirst(b));
}

/* The sorted names in a directory; none if it is missing or unreadable. */
List *
mq_list_directory(const char *path)
{
	DIR *dir = AllocateDir(path);
	struct dirent *entry;
	List *names = NIL;

	if (!dir && (errno == ENOENT || errno == ENOTDIR))
		return NIL;
	while ((entry = ReadDirExtended(dir, path, WARNING)) != NULL)
		if (strcmp(entry->d_name, ".") != 0 &&
			strcmp(entry->d_name, "..") != 0)
			names = lappend(names, pstrdup(entry->d_name));
	FreeDir(dir);
	list_sort(names, compare_names);
	return names;
}

/* The names that are numbers of so many digits, in ascending order. */
uint64 *
mq_list_numbered(const char *path, size_t digits, int *count)
{
	List *names = mq_list_directory(path);
	uint64 *numbers = palloc(list_length(names) * sizeof(uint64));
	ListCell *cell;

	*count = 0;
	foreach(cell, names)
	{
		const char *name = lfirst(cell);

		if (strlen(name) == digits && strspn(name, "0123456789") == digits)
			numbers[(*count)++] = strtou64(name, NULL, 10);
	}
	list_free_deep(names);
	return numbers;
}

/* Get ready to create a file: its directories exist, and will be synced. */
void
mq_prepare_directory_of(const char *path)
{
	char parent[MQ_PATH_SIZE];

	strlcpy(parent, path, sizeof(parent));
	get_parent_directory(parent);
	if (parent[0] == '\0')
	{
		mq_sync_later(".");
		return;
	}
	if (!mq_path_exists(parent))
	{
		mq_prepare_directory_of(parent);
		if (MakePGDirectory(parent) != 0)
			ereport(ERROR,
					(errcode_for_file_access(),
					 errmsg("could not create directory \"%s\": %m", parent)));
	}
	mq_sync_later(parent);
}

/*
 * Have a file hold so much space, if that is possible.  Where the filesystem
 * cannot allocate, libc reads and writes each block, so that is not repeated.
 */
bool
mq_preallocate(const char *path, uint64 size)
{
	int fd = BasicOpenFile(path, O_RDWR | O_CREAT);
	struct stat st;
	bool allocated = fd >= 0 && fstat(fd, &st) == 0 &&
					 (((uint64) st.st_size >= size &&
					   (uint64) st.st_blocks * 512 >= size) ||
					  posix_fallocate(fd, 0, size) == 0);

	if (fd >= 0)
		close(fd);
	return allocated;
}

/* Overwrite in place, so that space which the file already has is used. */
bool
mq_write_whole_file(const char *path, const void *data, size_t size,
					int elevel)
{
	int fd = OpenTransientFile(path, O_WRONLY | O_CREAT);
	bool written = false;

	if (fd >= 0)
	{
		int saved_errno;

		errno = ENOSPC; /* what a short write means */
		written = write(fd, data, size) == (ssize_t) size &&
				  ftruncate(fd, size) == 0;
		saved_errno = errno;
		if (CloseTransientFile(fd) != 0)
			written = false;
		else
			errno = saved_errno;
	}
	if (!written)
		ereport(elevel, (errcode_for_file_access(),
						 errmsg("could not write file \"%s\": %m", path)));
	return written;
}

/*
 * Idle backends may still map the file, and would keep its space, so empty
 * it.  Unlinking first tells a reader that gets SIGBUS that it is no damage.
 */
static int
remove_file(const char *path)
{
	int fd = BasicOpenFile(path, O_RDWR | O_NOFOLLOW);
	int result = unlink(path);

	if (fd >= 0)
	{
		if (result == 0)
			result = ftruncate(fd, 0);
		close(fd);
	}
	return result;
}

/*
 * Remove a file or a whole directory, yielding between files.  What stays only
 * wastes space, so a failure is a WARNING.  Nothing is synced: a crash may
 * bring files back for the next sweep.
 */
void
mq_remove_tree(const char *path)
{
	struct stat st;
	int result;

	if (lstat(path, &st) != 0)
		return;
	if (S_ISDIR(st.st_mode))
	{
		List *names = mq_list_directory(path);
		ListCell *cell;

		foreach(cell, names)
		{
			char *child = psprintf("%s/%s", path, (char *) lfirst(cell));

			mq_remove_tree(child);
			pfree(child);
			mq_yield();
		}
		list_free_deep(names);
		result = rmdir(path);
	}
	else
		result = remove_file(path);
	if (result != 0)
		ereport(WARNING, (errcode_for_file_access(),
						  errmsg("could not remove \"%s\": %m", path)));
}

/* -1 if there is nothing to sync. */
static int
open_for_sync(const char *path)
{
	int fd;

	if (MQ_FAULT_SKIPS("sync"))
		return -1;
	fd = BasicOpenFile(path, O_RDWR);
	if (fd < 0 && errno == EISDIR)
		fd = BasicOpenFile(path, O_RDONLY);
	if (fd < 0 && errno != ENOENT && errno != ENOTDIR)
		ereport(ERROR, (errcode_for_file_access(),
						errmsg("could not open file \"%s\": %m", path)));
	return fd;
}

/*
 * The first half of a sync.  It sets the file's time, by which backup tools
 * choose what to copy, since a write through a mapping need not.
 */
static void
begin_sync(const char *path, bool starts_writing)
{
	int fd = open_for_sync(path);

	if (fd < 0)
		return;
	if (futimens(fd, NULL) != 0)
		ereport(WARNING,
				(errcode_for_file_access(),
				 errmsg("could not set the time of file \"%s\": %m", path)));
	if (starts_writing)
		pg_flush_data(fd, 0, 0);
	close(fd);
}

static void
finish_sync(const char *path)
{
	int fd = open_for_sync(path);

	if (fd < 0)
		return;

	/* The kernel may have dropped the pages, so a retry would prove nothing. */
	if (pg_fsync(fd) != 0 && errno != EINVAL)
		ereport(PANIC, (errcode_for_file_access(),
						errmsg("could not fsync file \"%s\": %m", path)));
	close(fd);
}

void
mq_sync_now(const char *path)
{
	begin_sync(path, false);
	finish_sync(path);
}

/* Have the next mq_sync_due_paths() sync a file or directory. */
void
mq_sync_later(const char *path)
{
	DuePath *due;

	if (!due_paths)
	{
		HASHCTL control = {.keysize = MQ_PATH_SIZE,
						   .entrysize = sizeof(DuePath)};

		due_paths = hash_create("mqstore paths to sync", 256, &control,
								HASH_ELEM | HASH_STRINGS);
	}
	due = hash_search(due_paths, path, HASH_ENTER, NULL);
	due->cycle = sync_cycle;
}

/* Sync what is due.  It yields, and a path that changes meanwhile stays due. */
void
mq_sync_due_paths(void)
{
	HASH_SEQ_STATUS status;
	DuePath *due;
	List *paths = NIL;
	ListCell *cell;

	if (!due_paths)
		return;
	sync_cycle++;
	hash_seq_init(&status, due_paths);
	while ((due = hash_seq_search(&status)) != NULL)
		paths = lappend(paths, due);

	/* Begun together, many syncs share the filesystem's journal commits. */
	foreach(cell, paths)
	{
		due = lfirst(cell);
		begin_sync(due->path, list_length(paths) >= MANY_PATHS);
		mq_yield();
	}
	foreach(cell, paths)
	{
		due = lfirst(cell);
		finish_sync(due->path);
		if (due->cycle != sync_cycle)
			hash_search(due_paths, due->path, HASH_REMOVE, NULL);
		mq_yield();
	}
	list_free(paths);
}
