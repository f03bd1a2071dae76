/*
 * archive_file.c
 *	  The files under archive/: segments and lists, named by one counter.
 *
 * Each is written once, from start to end and under its final name.  Segments
 * are then mapped; a list is read into memory.
 */
#include "postgres.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "storage/fd.h"
#include "utils/memutils.h"

#include "fault.h"
#include "store/archive_file.h"
#include "store/files/directory.h"
#include "store/files/mapped_file.h"

#define NAME_DIGITS 16
#define MAX_SPARE_BYTES (64 * 1024 * 1024)

/* For a file's last block, and its directory's. */
#define SPARE_MARGIN_BYTES 16384

static const char *const suffixes[] =
	{[MQ_SEGMENT_FILE] = ".seg", [MQ_LIST_FILE] = ".list"};

void
mq_archive_path(char *path, const char *topic_dir, MqArchiveKind kind,
				uint64 number)
{
	snprintf(path, MQ_PATH_SIZE, MQ_ARCHIVE_DIR "/%s/%0*llu%s", topic_dir,
			 NAME_DIGITS, (unsigned long long) number, suffixes[kind]);
}

/* The number and kind in a file's name; 0 if it is no archive file. */
uint64
mq_archive_number_of(const char *name, MqArchiveKind *kind)
{
	if (strspn(name, "0123456789") != NAME_DIGITS)
		return 0;
	for (*kind = 0; *kind < lengthof(suffixes); (*kind)++)
		if (strcmp(name + NAME_DIGITS, suffixes[*kind]) == 0)
			return strtou64(name, NULL, 10);
	return 0;
}

/*
 * The size of the spare file, whose space lets cleaning write a segment when
 * the disk is full.
 */
uint64
mq_spare_bytes(void)
{
	return Min(mq_geometry->log_file_size, MAX_SPARE_BYTES);
}

/* On a full disk, give up just enough of the spare file for one write. */
static void
draw_on_spare(size_t length)
{
	off_t needed = length + SPARE_MARGIN_BYTES;
	struct statvfs fs;
	struct stat st;

	if (statvfs(MQ_DIR, &fs) == 0 &&
		(uint64) fs.f_bavail * fs.f_frsize < (uint64) needed &&
		stat(MQ_SPARE_FILE, &st) == 0 &&
		truncate(MQ_SPARE_FILE, Max(st.st_size - needed, 0)) != 0)
		mq_file_error("truncate", MQ_SPARE_FILE, -1);
}

/*
 * A write at 0 begins the file anew.  The bytes are on their way to the disk
 * at once, so that the next mark, which syncs them, finds little left to do.
 */
void
mq_archive_file_write(const char *path, uint64 at, const char *data,
					  size_t length)
{
	int fd;

	MQ_FAULT("archive_write");
	draw_on_spare(length);
	mq_prepare_directory_of(path);
	mq_sync_later(path);
	fd = BasicOpenFile(path, O_WRONLY | O_CREAT | (at == 0 ? O_TRUNC : 0));
	if (fd < 0)
		mq_file_error("create", path, fd);
	for (size_t done = 0; done < length;)
	{
		ssize_t count;

		errno = ENOSPC; /* what writing nothing means */
		count = pwrite(fd, data + done, length - done, at + done);
		if (count <= 0 && errno != EINTR)
			mq_file_error("write to", path, fd);
		done += Max(count, 0);
	}
	pg_flush_data(fd, at, length);
	if (close(fd) != 0)
		mq_file_error("close", path, -1);
}

/* Open a file and learn its size.  -1, with *damage set, if it is missing. */
static int
open_to_read(const char *path, uint64 *size, MqDamage *damage)
{
	int fd = OpenTransientFile(path, O_RDONLY);
	struct stat st = {0};

	if (fd < 0 && (errno == ENOENT || errno == ENOTDIR))
	{
		mq_damage_set(damage, path, 0, "the file is missing");
		return -1;
	}
	if (fd < 0 || fstat(fd, &st) != 0)
		mq_file_error("open", path, -1);
	*size = st.st_size;
	return fd;
}

static MqList *
read_and_close(int fd, const char *path, uint64 at, uint64 size,
			   MqDamage *damage)
{
	MqList *list = palloc(Min(size, MaxAllocSize));
	const char *problem = "the list of segments cannot be read";

	if (size <= MaxAllocSize && pread(fd, list, size, at) == (ssize_t) size)
		problem = mq_list_problem(list, size);
	(void) CloseTransientFile(fd);
	if (!problem)
		return list;
	pfree(list);
	mq_damage_set(damage, path, at, problem);
	return NULL;
}

/* One copy of a list, palloc'd; or NULL with damage. */
MqList *
mq_list_read(const char *path, int copy, MqDamage *damage)
{
	uint64 size;
	int fd = open_to_read(path, &size, damage);

	if (fd < 0)
		return NULL;
	size /= MQ_LIST_COPIES;
	return read_and_close(fd, path, copy * size, size, damage);
}

/* The same for the list at the end of a segment. */
MqList *
mq_trailer_read(const char *path, int queues, MqDamage *damage)
{
	uint64 length = mq_list_size(queues, 1);
	uint64 size;
	int fd = open_to_read(path, &size, damage);

	if (fd < 0)
		return NULL;
	return read_and_close(fd, path, Max(size, length) - length, length,
						  damage);
}

/* The trailers that can be read, of a topic's segments below a number. */
static List *
read_trailers(const char *topic_dir, int queues, uint64 below)
{
	List *trailers = NIL;
	ListCell *cell;

	foreach(cell, mq_list_directory(psprintf(MQ_ARCHIVE_DIR "/%s", topic_dir)))
	{
		MqArchiveKind kind;
		uint64 number = mq_archive_number_of(lfirst(cell), &kind);
		char path[MQ_PATH_SIZE];
		MqDamage ignored;
		MqList *trailer;

		if (number == 0 || number >= below || kind != MQ_SEGMENT_FILE)
			continue;
		mq_archive_path(path, topic_dir, kind, number);
		trailer = mq_trailer_read(path, queues, &ignored);
		if (trailer && trailer->queues == queues && trailer->segments == 1 &&
			mq_list_segment(trailer, 0)->number == number)
			trailers = lappend(trailers, trailer);
	}
	return trailers;
}

/* The same for all that a list can have named.  Good until the next call. */
List *
mq_trailers_cached(const char *topic_dir, int queues, uint64 list)
{
	static MemoryContext context;
	static List *trailers;
	static uint64 read_for;
	MemoryContext caller;

	if (list == read_for)
		return trailers;
	if (!context)
		context = AllocSetContextCreate(TopMemoryContext, "mqstore trailers",
										ALLOCSET_SMALL_SIZES);
	read_for = 0;
	MemoryContextReset(context);
	caller = MemoryContextSwitchTo(context);
	trailers = read_trailers(topic_dir, queues, list);
	MemoryContextSwitchTo(caller);
	read_for = list;
	return trailers;
}

static MqFileKey
key_of(uint64 number)
{
	return (MqFileKey){0, MQ_PART_ARCHIVE, number};
}

/* Map a segment whole.  It is good until another file's bytes are used. */
bool
mq_segment_open(const char *topic_dir, const MqList *list,
				const MqSegmentHead *head, MqSegment *segment,
				MqDamage *damage)
{
	uint64 size = mq_segment_size(head, list->queues);
	MqFile *file = mq_file_cached(key_of(head->number));

	if (unlikely(!file))
	{
		char path[MQ_PATH_SIZE];

		mq_archive_path(path, topic_dir, MQ_SEGMENT_FILE, head->number);
		file = mq_file_enter(key_of(head->number), path, size,
							 &(MqWindowing){.step = size});
	}
	*segment = (MqSegment){head, mq_file_bytes(file, 0, size), file->path,
						   list->topic, list->queues};
	if (unlikely(!segment->base))
		mq_damage_set(damage, file->path, file->size,
					  mq_path_exists(file->path) ? "the file is too short" :
												   "the file is missing");
	return segment->base != NULL;
}

/*
 * The state byte at an offset of a segment, for the writer to change.  The
 * segment must just have been opened.  The next mark syncs it.
 */
char *
mq_segment_writable(const MqSegment *segment, uint64 at)
{
	Assert(at >= mq_segment_states_at(segment->head) &&
		   at <= mq_segment_summary_at(segment->head));
	return mq_file_writable(mq_file_cached(key_of(segment->head->number)), at,
							1);
}

void
mq_segment_forget(uint64 number)
{
	MqFile *file = mq_file_cached(key_of(number));

	if (file)
		mq_file_forget(file);
}
