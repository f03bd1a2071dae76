/*
 * old_cluster.c
 *	  What can be read from the files of the cluster that pg_upgrade leaves.
 *
 * A cluster that still runs 1.0 or 1.1 has no identity file to say where it is.
 * But pg_upgrade logs its commands in the new data directory, and one of them
 * has copied pg_xact.  That is only a lead: the directory counts if its control
 * file has the next transaction id that pg_upgrade has given to this cluster.
 */
#include "postgres.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "catalog/pg_control.h"
#include "common/string.h"
#include "lib/stringinfo.h"
#include "storage/fd.h"

#include "backend/old_cluster.h"
#include "store/checkpoint.h"
#include "store/files/directory.h"
#include "store/segment.h"

#define RUNS_DIR "pg_upgrade_output.d"
#define COMMAND_LOG "log/pg_upgrade_utility.log"
#define COPY_COMMAND "command: cp -Rf \""
#define COPY_SOURCE_END "/pg_xact\" \""

/*
 * The start of pg_control.  The last field is there in 15 to 18, the versions
 * that 1.0 and 1.1 run on.
 */
typedef struct OldControl
{
	uint64 system;
	uint32 versions[2];
	DBState state;
	pg_time_t time;
	XLogRecPtr checkpoint;
	XLogRecPtr redo;
	uint32 timelines_and_settings[4];
	FullTransactionId next_xid;
} OldControl;

static bool
read_start(const char *directory, const char *name, void *data, size_t size)
{
	int fd = OpenTransientFile(psprintf("%s/%s", directory, name), O_RDONLY);
	bool is_read = fd >= 0 && read(fd, data, size) == (ssize_t) size;

	if (fd >= 0)
		(void) CloseTransientFile(fd);
	return is_read;
}

/* False unless it was shut down.  --link and --swap rename the file. */
static bool
read_control(const char *directory, OldControl *control)
{
	size_t size = sizeof(*control);

	return (read_start(directory, "global/pg_control", control, size) ||
			read_start(directory, "global/pg_control.old", control, size)) &&
		   control->state == DB_SHUTDOWNED &&
		   !mq_path_exists(psprintf("%s/postmaster.pid", directory));
}

/* Where one run of pg_upgrade has copied pg_xact from, or NULL. */
static char *
logged_directory(const char *run)
{
	FILE *log = AllocateFile(psprintf(RUNS_DIR "/%s/" COMMAND_LOG, run), "r");
	const char *start = getenv("PWD");
	char *directory = NULL;
	StringInfoData line;

	if (!log)
		return NULL;
	initStringInfo(&line);
	while (pg_get_line_buf(log, &line))
	{
		char *end = strstr(line.data, COPY_SOURCE_END);

		if (!end ||
			strncmp(line.data, COPY_COMMAND, strlen(COPY_COMMAND)) != 0)
			continue;
		*end = '\0';
		directory = pstrdup(line.data + strlen(COPY_COMMAND));
	}
	(void) FreeFile(log);

	/* The shell that started us has recorded pg_upgrade's working directory. */
	if (directory && !is_absolute_path(directory))
		return start ? psprintf("%s/%s", start, directory) : NULL;
	return directory;
}

/* Its data directory and system identifier, or NULL. */
char *
mq_old_cluster_find(FullTransactionId next_xid, uint64 *system)
{
	List *runs = mq_list_directory(RUNS_DIR);

	/* They are named by their time, and earlier ones may have left logs. */
	for (; runs != NIL; runs = list_delete_last(runs))
	{
		char *directory = logged_directory(llast(runs));
		OldControl control;

		if (directory && strlen(directory) < MAXPGPATH &&
			read_control(directory, &control) &&
			FullTransactionIdEquals(control.next_xid, next_xid))
		{
			*system = control.system;
			return directory;
		}
	}
	return NULL;
}

bool
mq_old_cluster_is_stopped(const char *directory, uint64 system)
{
	OldControl control;

	return read_control(directory, &control) && control.system == system;
}

/*
 * Whether its checkpoint file is the same as this cluster's.  The headers are
 * enough, since they have a checksum of the rest.
 */
bool
mq_old_cluster_has_same_checkpoint(const char *directory)
{
	MqImage ours;
	MqImage theirs;

	return read_start(".", MQ_CHECKPOINT_FILE, &ours, sizeof(ours)) &&
		   read_start(directory, MQ_CHECKPOINT_FILE, &theirs,
					  sizeof(theirs)) &&
		   memcmp(&ours, &theirs, sizeof(ours)) == 0;
}

/* False if the file is no sound segment.  Its trailer's size is not known. */
static bool
find_trailer(MqSegment *segment, uint64 size)
{
	for (int queues = 1; queues <= MQ_MAX_QUEUES; queues++)
	{
		uint64 length = mq_list_size(queues, 1);
		const MqList *trailer;

		if (length > size || size != MQ_ALIGN(size))
			break;
		trailer = (const MqList *) (segment->base + size - length);
		if (mq_list_problem(trailer, length) || trailer->queues != queues)
			continue;
		segment->head = mq_list_segment(trailer, 0);
		segment->topic = trailer->topic;
		segment->queues = queues;
		return mq_segment_size(segment->head, queues) == size;
	}
	return false;
}

/* What is damaged is passed over: the old server cannot read it either. */
static MqPacking
unreadable_packing(const char *path)
{
	int fd = OpenTransientFile(path, O_RDONLY);
	MqSegment segment = {.path = path};
	MqPacking packing = MQ_PACKED_NOT;
	struct stat st = {0};
	void *base;

	if (fd < 0 || fstat(fd, &st) != 0)
		mq_file_error("open", path, fd);
	base = mmap(NULL, Max(st.st_size, 1), PROT_READ, MAP_SHARED, fd, 0);
	if (base == MAP_FAILED)
		mq_file_error("map", path, fd);
	segment.base = base;
	if (find_trailer(&segment, st.st_size))
		for (uint32 i = 0; i < segment.head->blocks; i++)
		{
			MqDamage ignored;
			const MqBlockEntry *block = mq_segment_block(&segment, i,
														 &ignored);

			if (block && !mq_can_unpack(block->packing))
				packing = block->packing;
		}
	(void) munmap(base, Max(st.st_size, 1));
	(void) CloseTransientFile(fd);
	return packing;
}

/* One in its archive that this server was built without, or MQ_PACKED_NOT. */
MqPacking
mq_old_cluster_unreadable_packing(const char *directory)
{
	char *archive = psprintf("%s/%s", directory, MQ_ARCHIVE_DIR);
	ListCell *topic;
	ListCell *name;

	if (mq_can_unpack(MQ_PACKED_LZ4) && mq_can_unpack(MQ_PACKED_ZSTD))
		return MQ_PACKED_NOT;
	foreach(topic, mq_list_directory(archive))
	{
		char *folder = psprintf("%s/%s", archive, (char *) lfirst(topic));

		foreach(name, mq_list_directory(folder))
		{
			MqPacking packing = unreadable_packing(
				psprintf("%s/%s", folder, (char *) lfirst(name)));

			if (packing != MQ_PACKED_NOT)
				return packing;
		}
	}
	return MQ_PACKED_NOT;
}
