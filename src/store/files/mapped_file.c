/*
 * mapped_file.c
 *	  A file that grows in steps, and is used through mappings.
 *
 * Sizes are checked before a read, and space is allocated before a write.
 * Where a page would be mapped for one use only, a system call costs less than
 * the fault; such files have a virtual descriptor too.
 */
#include "postgres.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "miscadmin.h"
#include "utils/wait_event.h"

#include "fault.h"
#include "store/files/directory.h"
#include "store/files/mapped_file.h"

#define MIN_STEP ((uint64) 4096)
#define MAX_STEP ((uint64) 1024 * 1024)

/* About as many can be read in order in the time of one random read. */
#define BYTES_PER_LOAD ((uint64) 64 * 1024)

static int
open_flags(void)
{
	return mq_file_is_writer() ? O_RDWR : O_RDONLY;
}

/*
 * Learn the size of the file behind fd.  If another file has taken the path,
 * drop the mappings of the old one.  False unless it is a regular file.
 */
static bool
examine(MqFile *file, int fd)
{
	struct stat st;

	if (fstat(fd, &st) != 0)
		mq_file_error("stat", file->path, fd);
	if (file->inode != st.st_ino || !S_ISREG(st.st_mode))
		mq_file_release(file);
	if (!S_ISREG(st.st_mode))
		return false;
	file->inode = st.st_ino;
	file->size = Min((uint64) st.st_size, file->capacity);
	return true;
}

/* Open the file and learn its present size.  -1 if there is no such file. */
static int
open_existing(MqFile *file)
{
	int fd = BasicOpenFile(file->path, open_flags());

	if (fd < 0 && errno != ENOENT && errno != ENOTDIR && errno != EISDIR)
		mq_file_error("open", file->path, fd);
	if (fd >= 0 && examine(file, fd))
		return fd;
	if (fd >= 0)
		close(fd);
	file->size = 0;
	return -1;
}

static void
refresh(MqFile *file)
{
	int fd = open_existing(file);

	if (fd >= 0)
		close(fd);
}

static void
map_window(MqFile *file, uint64 offset, int fd)
{
	if (!file->windows[offset >> file->shift] &&
		!mq_window_map(file, offset, fd, mq_file_is_writer()))
		mq_file_error("map", file->path, fd);
}

/* The slow half of mq_file_bytes(). */
const char *
mq_file_map_bytes(MqFile *file, uint64 offset, uint64 length)
{
	int fd = open_existing(file);
	MqWindow *window;

	Assert(length > 0);
	if (fd < 0)
		return NULL;
	if (offset + length <= file->size)
		map_window(file, offset, fd);
	close(fd);

	window = mq_file_window(file, offset, length);
	Assert(window || offset + length > file->size);
	if (!window)
		return NULL;
	mq_window_use(window);
	return window->base + (offset - window->start);
}

/* Whether the page at an offset can be had without the disk. */
bool
mq_file_is_cached(MqFile *file, uint64 offset)
{
	const char *page =
		mq_file_bytes(file, TYPEALIGN_DOWN(MQ_PAGE_MULTIPLE, offset), 1);
	unsigned char state = 0;

	return page &&
		   mincore(unconstify(char *, page), 1, (void *) &state) == 0 &&
		   (state & 1);
}

/*
 * Ask the kernel to read a range, no longer than the file's overlap.  Does
 * nothing for a file that this process has not read yet.
 */
void
mq_file_read_ahead(MqFile *file, uint64 offset, uint64 length)
{
	uint64 start = TYPEALIGN_DOWN(MQ_PAGE_MULTIPLE, offset);
	const char *bytes;

	if (start >= file->size)
		return;
	length = Min(length, file->size - start);

	/*
	 * The advice costs time even for cached pages, so probe the last one
	 * first.
	 */
	if (mq_file_is_cached(file, start + length - 1))
		return;
	bytes = mq_file_bytes(file, start, length);
	if (bytes)
		(void) posix_madvise(unconstify(char *, bytes), length,
							 POSIX_MADV_WILLNEED);
}

static bool
open_handle(MqFile *file)
{
	if (file->handle < 0)
		file->handle = PathNameOpenFile(file->path, open_flags());
	return file->handle >= 0;
}

/* Copy up to so many bytes without the mapping.  Any failure gives 0. */
size_t
mq_file_read(MqFile *file, uint64 offset, char *into, size_t length)
{
	int count = open_handle(file) ?
					FileRead(file->handle, into, length, offset,
							 WAIT_EVENT_DATA_FILE_READ) :
					0;

	return Max(count, 0);
}

/*
 * For a reader about to touch a mapped byte, at a random place.  A fault on a
 * cold page would read hundreds of kB around it, and a system call reads just
 * that page.  A process that has made so many that the whole file is worth
 * reading leaves it to the faults.
 */
void
mq_file_load_page(MqFile *file, uint64 offset)
{
	static uint64 loads;
	char byte;

	if (loads >= file->size / BYTES_PER_LOAD || mq_file_is_writer())
		return;
	loads++;
	(void) mq_file_read(file, offset, &byte, 1);
}

static void
mark_dirty(MqFile *file)
{
	Assert(mq_file_is_writer());
	if (!file->dirty)
		mq_sync_later(file->path);
	file->dirty = true;
}

static int
open_or_create(MqFile *file)
{
	int fd = BasicOpenFile(file->path, O_RDWR);

	if (fd < 0 && errno == ENOENT)
	{
		mq_prepare_directory_of(file->path);
		MQ_FAULT("file_create");
		fd = BasicOpenFile(file->path, O_RDWR | O_CREAT);
	}
	if (fd < 0)
		mq_file_error("create", file->path, fd);
	return fd;
}

/* Extend a file to a size, with space for its bytes from one on. */
static void
extend(MqFile *file, uint64 from, uint64 size)
{
	int fd;

	Assert(mq_file_is_writer() && size <= file->capacity);
	if (size <= file->size)
		return;
	mark_dirty(file);
	MQ_FAULT("file_extend");
	fd = open_or_create(file);
	(void) examine(file, fd);
	if (size > file->size)
	{
		from = Max(from, file->size);
		do
			errno = posix_fallocate(fd, from, size - from);
		while (errno == EINTR);
		if (errno != 0)
			mq_file_error("extend", file->path, fd);
		file->size = size;
	}
	close(fd);
}

/* Make sure that the file exists and that its first bytes are on the disk. */
void
mq_file_allocate(MqFile *file, uint64 size)
{
	extend(file, 0, size);
}

/* Have a range of bytes allocated, and the file due to be synced. */
static void
prepare_write(MqFile *file, uint64 from, uint64 end)
{
	Assert(CritSectionCount == 0 && end <= file->capacity);
	if (unlikely(end > file->size))
		refresh(file);
	if (unlikely(end > file->size))
	{
		uint64 step = Min(Max(end / 2, MIN_STEP), MAX_STEP);

		extend(file, from, Min(end + step, file->capacity));
	}
	mark_dirty(file);
}

/* As mq_file_bytes(), but allocated, and due to be synced. */
char *
mq_file_writable(MqFile *file, uint64 offset, uint64 length)
{
	const char *bytes = mq_file_bytes(file, offset, length);

	prepare_write(file, 0, offset + length);
	if (unlikely(!bytes))
		bytes = mq_file_bytes(file, offset, length);
	if (unlikely(!bytes))
	{
		errno = ENOENT;
		mq_file_error("write to", file->path, -1);
	}
	return unconstify(char *, bytes);
}

/*
 * Write with a system call.  Through the mapping, each new page would be
 * faulted in and zeroed first.
 */
void
mq_file_write(MqFile *file, uint64 offset, char *data, size_t length)
{
	/* The descriptor and the mappings must be of one file. */
	if (file->handle < 0)
		refresh(file);

	/*
	 * Allocate only from the offset on.  Redo may write to the end of a file
	 * that was deleted later, whose space other files have taken.
	 */
	prepare_write(file, offset, offset + length);
	for (size_t done = 0; done < length;)
	{
		int count = open_handle(file) ?
						FileWrite(file->handle, data + done, length - done,
								  offset + done, WAIT_EVENT_DATA_FILE_WRITE) :
						-1;

		if (count <= 0)
		{
			/* The next try looks again at what the path names. */
			file->size = 0;
			mq_file_error("write to", file->path, -1);
		}
		done += count;
	}
}

/* Start writing a range to the disk, so that the next sync is short. */
void
mq_file_write_back(MqFile *file, uint64 offset, uint64 length)
{
	int fd = length > 0 ? BasicOpenFile(file->path, O_RDWR) : -1;

	if (fd < 0)
		return;
	pg_flush_data(fd, offset, length);
	close(fd);
}

/*
 * Force a range to the disk.  That does not cover the file's name, so the file
 * stays due for a sync.
 */
void
mq_file_sync_range(MqFile *file, uint64 offset, uint64 length)
{
	uint64 end = offset + length;

	for (offset = TYPEALIGN_DOWN(MQ_PAGE_MULTIPLE, offset);
		 enableFsync && offset < end; offset += length)
	{
		const char *bytes;

		length = Min(end, ((offset >> file->shift) + 1) << file->shift) -
				 offset;
		bytes = mq_file_bytes(file, offset, length);

		/* The error is reported only once: a later fsync would succeed. */
		if (bytes && msync(unconstify(char *, bytes), length, MS_SYNC) != 0)
			ereport(PANIC,
					(errcode_for_file_access(),
					 errmsg("could not fsync file \"%s\": %m", file->path)));
	}
}

void
mq_file_truncate(MqFile *file, uint64 size)
{
	refresh(file);
	if (file->size <= size)
		return;
	mark_dirty(file);
	if (truncate(file->path, size) != 0)
		mq_file_error("truncate", file->path, -1);
	file->size = size;
}

void
mq_file_delete(MqFile *file)
{
	char path[MQ_PATH_SIZE];

	Assert(mq_file_is_writer());
	strlcpy(path, file->path, sizeof(path));
	mq_file_forget(file);
	mq_remove_tree(path);
}

/* Force everything written so far to the disk.  Yields between files. */
void
mq_file_sync_all(void)
{
	Assert(mq_file_is_writer());
	mq_file_note_all_clean();
	mq_sync_due_paths();
}
