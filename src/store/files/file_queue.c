/*
 * file_queue.c
 *	  A long run of bytes, kept in mapped files of equal size that are named
 *	  by their first byte.
 */
#include "postgres.h"

#include "fault.h"
#include "store/files/directory.h"
#include "store/files/file_queue.h"
#include "store/record.h"
#include "yield.h"

/* An entry needs less, but mappings come in pages. */
#define ENTRY_OVERLAP 4096

static void
directory_of(const MqFileQueue *files, char *path)
{
	static const char *const internal[] = {"delay", "prep", "pend"};

	if (!files->topic_dir)
		strlcpy(path, MQ_COMMITLOG_DIR, MQ_PATH_SIZE);
	else if (files->queue < 0)
		snprintf(path, MQ_PATH_SIZE, MQ_QUEUE_DIR "/%s/%s", files->topic_dir,
				 internal[-files->queue - 1]);
	else
		snprintf(path, MQ_PATH_SIZE, MQ_QUEUE_DIR "/%s/%d", files->topic_dir,
				 files->queue);
}

/* The writer stays at the ends of many queues; a reader may go anywhere. */
static const MqWindowing *
windowing_of(const MqFileQueue *files)
{
	static const MqWindowing records = {32 << 20, MQ_MAX_RECORD_BYTES, true};
	static const MqWindowing entries_written = {64 << 10, ENTRY_OVERLAP,
												false};
	static const MqWindowing entries_read = {1 << 20, ENTRY_OVERLAP, false};

	if (!files->topic_dir)
		return &records;
	return mq_file_is_writer() ? &entries_written : &entries_read;
}

static pg_noinline MqFile *
find_file(const MqFileQueue *files, uint64 byte)
{
	MqFileKey key = {files->topic, files->queue,
					 byte - byte % files->file_size};
	MqFile *file = mq_file_cached(key);
	char directory[MQ_PATH_SIZE];
	char path[MQ_PATH_SIZE];

	if (file)
		return file;
	directory_of(files, directory);
	snprintf(path, sizeof(path), "%s/%0*llu", directory, MQ_FILE_NAME_DIGITS,
			 (unsigned long long) key.name);
	return mq_file_enter(key, path, files->file_size, windowing_of(files));
}

/* The file that holds a byte, whether or not it exists, and where in it. */
MqFile *
mq_file_queue_at(const MqFileQueue *files, uint64 byte, uint64 *offset)
{
	MqFile *file = mq_file_recent(files->topic, files->queue, byte);

	if (unlikely(!file))
		file = find_file(files, byte);
	*offset = byte - file->key.name;
	return file;
}

void
mq_file_queue_damage(const MqFileQueue *files, uint64 byte,
					 const char *problem, MqDamage *damage)
{
	uint64 offset;
	MqFile *file = mq_file_queue_at(files, byte, &offset);

	mq_damage_set(damage, file->path, offset, problem);
}

const char *
mq_file_queue_bytes(const MqFileQueue *files, uint64 byte, uint64 length,
					MqDamage *damage)
{
	uint64 offset;
	MqFile *file = mq_file_queue_at(files, byte, &offset);
	const char *bytes = mq_file_bytes(file, offset, length);

	if (unlikely(!bytes))
		mq_damage_set(damage, file->path, offset,
					  mq_path_exists(file->path) ? "the file is too short" :
												   "the file is missing");
	return bytes;
}

char *
mq_file_queue_writable(const MqFileQueue *files, uint64 byte, uint64 length)
{
	uint64 offset;
	MqFile *file = mq_file_queue_at(files, byte, &offset);

	return mq_file_writable(file, offset, length);
}

void
mq_file_queue_each(const MqFileQueue *files, uint64 from, uint64 to,
				   MqFileAction action)
{
	while (from < to)
	{
		uint64 offset;
		MqFile *file = mq_file_queue_at(files, from, &offset);
		uint64 length = Min(to - from, files->file_size - offset);

		action(file, offset, length);
		from += length;
	}
}

static void
allocate_range(MqFile *file, uint64 offset, uint64 length)
{
	mq_file_allocate(file, offset + length);
}

void
mq_file_queue_allocate(const MqFileQueue *files, uint64 from, uint64 to)
{
	mq_file_queue_each(files, from, to, allocate_range);
}

/* Delete the files that start in a range.  Yields. */
void
mq_file_queue_delete_between(const MqFileQueue *files, uint64 from, uint64 to)
{
	char directory[MQ_PATH_SIZE];
	int count;
	uint64 *starts;

	directory_of(files, directory);
	starts = mq_list_numbered(directory, MQ_FILE_NAME_DIGITS, &count);
	for (int i = 0; i < count; i++)
	{
		uint64 offset;

		if (starts[i] % files->file_size != 0 || starts[i] < from ||
			starts[i] >= to)
			continue;
		MQ_FAULT("delete_before");
		mq_file_delete(mq_file_queue_at(files, starts[i], &offset));
		MQ_FAULT("delete_after");
		mq_yield();
	}
	pfree(starts);
}

void
mq_file_queue_delete_before(const MqFileQueue *files, uint64 byte)
{
	mq_file_queue_delete_between(files, 0, byte - byte % files->file_size);
}

/* Remove everything from a byte on. */
void
mq_file_queue_cut(const MqFileQueue *files, uint64 end)
{
	uint64 offset;
	MqFile *file;

	mq_file_queue_delete_between(files, end + 1, PG_UINT64_MAX);
	file = mq_file_queue_at(files, end, &offset);
	mq_file_truncate(file, offset);
}
