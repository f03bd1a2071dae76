/*
 * commitlog.c
 *	  The one sequence of records that all topics share.
 */
#include "postgres.h"

#include <fcntl.h>
#include <unistd.h>

#include "miscadmin.h"
#include "storage/fd.h"

#include "store/commitlog.h"
#include "store/erasure.h"
#include "store/log_gaps.h"

#define READ_AHEAD_BYTES ((uint64) 2 * 1024 * 1024)
#define WINDOW_BYTES (16 * READ_AHEAD_BYTES)

/* Further into a record, the hardware prefetcher takes over. */
#define PREFETCH_BYTES 2048
#define PREFETCH_STRIDE 64

/* A reader this close to the end finds its pages in memory. */
#define WARM_BYTES ((uint64) 64 * 1024 * 1024)

/* What the kernel maps for one fault, at least. */
#define FAULT_BYTES ((uint64) 64 * 1024)
#define FETCHES_PER_SAMPLE 32
#define CACHED_SAMPLES 8

void
mq_commitlog_damage(uint64 position, const char *problem, MqDamage *damage)
{
	MqFileQueue files = mq_commitlog_files();

	mq_file_queue_damage(&files, position, problem, damage);
}

/*
 * The record at a position, unchecked but for its own position field; or NULL,
 * with *damage set.  record->size bytes can be read, unless that is more than
 * MQ_MAX_RECORD_BYTES.
 */
const MqRecord *
mq_commitlog_header(uint64 position, MqDamage *damage)
{
	MqFileQueue files = mq_commitlog_files();
	uint64 offset;
	MqFile *file = mq_file_queue_at(&files, position, &offset);
	const MqRecord *record =
		(const MqRecord *) mq_file_bytes(file, offset, sizeof(MqRecord));
	uint64 size;

	if (!record)
		return (const MqRecord *) mq_file_queue_bytes(&files, position,
													  sizeof(MqRecord),
													  damage);
	if (position % 8 != 0 || record->position != position)
	{
		mq_damage_set(damage, file->path, offset, "no record starts here");
		return NULL;
	}
	size = Min(Max(record->size, sizeof(MqRecord)), MQ_MAX_RECORD_BYTES);
	if (likely(mq_file_window(file, offset, size)))
		return record;
	record = (const MqRecord *) mq_file_bytes(file, offset, size);
	if (!record)
		mq_damage_set(damage, file->path, offset,
					  "the record runs past the end of the file");
	return record;
}

/* The record at a position, fully checked; or NULL, with *damage set. */
const MqRecord *
mq_commitlog_read(uint64 position, MqDamage *damage)
{
	const MqRecord *record = mq_commitlog_header(position, damage);
	const char *problem = record ? mq_stored_record_problem(record) : NULL;

	if (!problem)
		return record;
	mq_commitlog_damage(position, problem, damage);
	return NULL;
}

/*
 * A mapping beats a system call only once its pages are in the page table, and
 * loses badly where they are on the disk.  So it is for a process that has
 * fetched enough to pay for all the faults, and has lately found every page
 * cached.
 */
static bool
prefers_mapping(MqFile *file, uint64 offset, uint64 log_bytes)
{
	static uint64 fetches;
	static int cached_samples;

	if (++fetches < log_bytes / FAULT_BYTES)
		return false;
	if (fetches % FETCHES_PER_SAMPLE == 0)
		cached_samples = mq_file_is_cached(file, offset) ?
							 Min(cached_samples + 1, CACHED_SAMPLES) :
							 0;
	return cached_samples == CACHED_SAMPLES;
}

/*
 * mq_commitlog_read() for a reader that jumps about in a log of some size.  The
 * result may be in the copy.
 */
const MqRecord *
mq_commitlog_fetch(uint64 position, uint64 log_bytes, MqRecordCopy *copy,
				   MqDamage *damage)
{
	MqFileQueue files = mq_commitlog_files();
	uint64 offset;
	MqFile *file = mq_file_queue_at(&files, position, &offset);
	const MqRecord *record = &copy->record;
	size_t length = 0;

	if (!prefers_mapping(file, offset, log_bytes))
		length = mq_file_read(file, offset, copy->bytes, sizeof(*copy));
	if (length >= sizeof(MqRecord) && record->position == position &&
		record->size <= length && !mq_record_problem(record))
		return record;
	return mq_commitlog_read(position, damage);
}

/* Have the processor load the start of a record that will be read soon. */
void
mq_commitlog_prefetch(uint64 position, uint32 size)
{
	MqFile *file = mq_file_recent(0, MQ_PART_COMMITLOG, position);
	uint64 offset = file ? position - file->key.name : 0;
	uint32 length = Min(size, PREFETCH_BYTES);
	MqWindow *window = file ? mq_file_window(file, offset, length) : NULL;

	for (uint32 at = 0; window && at < length; at += PREFETCH_STRIDE)
		__builtin_prefetch(window->base + (offset - window->start) + at);
}

/*
 * For a reader far behind the end.  One window serves all of a process's
 * cursors, since a topic's queues cover the same stretch of the log.
 */
void
mq_commitlog_read_ahead(uint64 position, uint64 end)
{
	static uint64 asked_to;
	MqFileQueue files = mq_commitlog_files();
	uint64 from;

	if (position + WARM_BYTES > end)
		return;
	if (position > asked_to || position + WINDOW_BYTES < asked_to)
		asked_to = position;
	else if (position + READ_AHEAD_BYTES / 2 < asked_to)
		return;
	from = asked_to;
	asked_to += READ_AHEAD_BYTES;
	mq_file_queue_each(&files, from, asked_to, mq_file_read_ahead);
}

/* Write whole, sealed records, all within one file. */
void
mq_commitlog_write(char *data, size_t length)
{
	MqFileQueue files = mq_commitlog_files();
	uint64 offset;
	MqFile *file = mq_file_queue_at(&files, ((MqRecord *) data)->position,
									&offset);

	Assert(offset + length <= files.file_size);
	mq_foreach_record(record, data, length)
		Assert(!mq_record_problem(record));
	mq_file_write(file, offset, data, length);
}

/*
 * Overwrite the message or reason of the record at a position.  Finding none
 * is no error: in redo the file may be gone, or a backup may have zeros there.
 */
void
mq_commitlog_erase(uint64 position)
{
	MqFileQueue files = mq_commitlog_files();
	MqDamage ignored;
	const MqRecord *record = mq_commitlog_header(position, &ignored);

	if (record && !mq_record_shape_problem(record) &&
		mq_record_can_be_erased(record))
		mq_record_erase((MqRecord *) mq_file_queue_writable(&files, position,
															record->size));
}

void
mq_log_scan_begin(MqLogScan *scan, uint64 from, uint64 to)
{
	scan->position = from;
	scan->end = to;
	scan->trusted = to;
}

/* The next place after a damaged one at which a record seems to start. */
static uint64
resynchronize(uint64 position, uint64 end)
{
	MqFileQueue files = mq_commitlog_files();
	uint64 limit = Min(mq_commitlog_file_end(position), end);
	uint64 offset;
	MqFile *file = mq_file_queue_at(&files, position, &offset);

	for (uint64 step = 8; position + step < limit; step += 8)
	{
		const MqRecord *record = (const MqRecord *)
			mq_file_bytes(file, offset + step, sizeof(MqRecord));

		if (!record)
			break;
		if (record->position == position + step)
			return position + step;
	}
	return limit;
}

/* Step to the next record, past any gap; or over the next damaged stretch. */
bool
mq_log_scan_next(MqLogScan *scan)
{
	uint64 position = mq_skip_gap(scan->position);
	const MqRecord *record;
	const char *problem = NULL;

	if (position >= scan->end)
	{
		scan->position = Max(scan->position, scan->end);
		return false;
	}
	record = mq_commitlog_header(position, &scan->damage);
	if (record)
		problem = position >= scan->trusted ? mq_record_shape_problem(record) :
											  mq_stored_record_problem(record);
	scan->record = record;
	scan->damaged = !record || problem;
	if (!scan->damaged)
	{
		scan->position = mq_commitlog_after(record);
		return true;
	}

	if (record)
	{
		mq_commitlog_damage(position, problem, &scan->damage);
		if (mq_record_shape_problem(record))
			scan->record = NULL;
	}
	scan->position = resynchronize(position, scan->end);
	return true;
}

/*
 * The path of the file that has a position, if it is gone; or if it begins with
 * zeros, as when the writer has made it again for later records.  Else NULL.
 */
const char *
mq_commitlog_lost_file(uint64 position)
{
	MqFileQueue files = mq_commitlog_files();
	uint64 offset;
	char *path = pstrdup(mq_file_queue_at(&files, position, &offset)->path);
	int fd = OpenTransientFile(path, O_RDONLY);
	MqRecord first = {0};

	if (fd < 0)
		return errno == ENOENT ? path : NULL;
	if (read(fd, &first, sizeof(first)) != sizeof(first))
		first.size = 0;
	(void) CloseTransientFile(fd);
	return first.size == 0 ? path : NULL;
}
