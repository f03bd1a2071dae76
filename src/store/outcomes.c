/*
 * outcomes.c
 *	  The file that keeps how transactions ended, in case pg_xact does not.
 *
 * It is a checksum and a sorted array.  Each outcome in it stays true, so it
 * does no harm when it is old.
 */
#include "postgres.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/qunique.h"
#include "storage/fd.h"
#include "utils/memutils.h"

#include "store/files/directory.h"
#include "store/hash.h"
#include "store/layout.h"
#include "store/outcomes.h"

#define OUTCOMES_FILE MQ_DIR "/outcomes"
#define NEXT_FILE OUTCOMES_FILE ".next"

typedef struct OutcomeFile
{
	pg_crc32c crc; /* of all that follows */
	uint32 count;
	uint64 outcomes[FLEXIBLE_ARRAY_MEMBER];
} OutcomeFile;

static OutcomeFile *cached;

static size_t
file_size(size_t count)
{
	return offsetof(OutcomeFile, outcomes) + count * sizeof(uint64);
}

static pg_crc32c
file_crc(const OutcomeFile *file)
{
	return mq_crc(file, offsetof(OutcomeFile, count), file_size(file->count));
}

static int
compare_xids(const void *a, const void *b)
{
	uint64 left = *(const uint64 *) a >> 1;
	uint64 right = *(const uint64 *) b >> 1;

	return (left > right) - (left < right);
}

/* Replace the file.  The outcomes may repeat, and are sorted in place. */
void
mq_outcomes_write(uint64 *outcomes, size_t count)
{
	OutcomeFile *file;

	if (count == 0)
	{
		mq_remove_tree(OUTCOMES_FILE);
		return;
	}
	qsort(outcomes, count, sizeof(uint64), compare_xids);
	count = qunique(outcomes, count, sizeof(uint64), compare_xids);
	file = palloc(file_size(count));
	file->count = count;
	memcpy(file->outcomes, outcomes, count * sizeof(uint64));
	file->crc = file_crc(file);
	if (mq_write_whole_file(NEXT_FILE, file, file_size(count), WARNING))
		(void) durable_rename(NEXT_FILE, OUTCOMES_FILE, WARNING);
	pfree(file);
}

/* NULL if it is missing or damaged. */
static OutcomeFile *
read_file(void)
{
	int fd = OpenTransientFile(OUTCOMES_FILE, O_RDONLY);
	OutcomeFile *file = NULL;
	struct stat st;

	if (fd < 0)
		return NULL;
	if (fstat(fd, &st) == 0 && (size_t) st.st_size >= file_size(0) &&
		AllocSizeIsValid(st.st_size))
		file = MemoryContextAlloc(TopMemoryContext, st.st_size);
	if (file && (read(fd, file, st.st_size) != st.st_size ||
				 file_size(file->count) != (size_t) st.st_size ||
				 file_crc(file) != file->crc))
	{
		pfree(file);
		file = NULL;
	}
	(void) CloseTransientFile(fd);
	return file;
}

static const uint64 *
find_cached(uint64 xid)
{
	uint64 key = mq_outcome(xid, false);

	return cached ? bsearch(&key, cached->outcomes, cached->count,
							sizeof(uint64), compare_xids) :
					NULL;
}

/* False if the file does not say. */
bool
mq_outcomes_find(uint64 xid, bool *committed)
{
	const uint64 *found = find_cached(xid);

	if (!found)
	{
		OutcomeFile *file = read_file();

		if (cached)
			pfree(cached);
		cached = file;
		found = find_cached(xid);
	}
	*committed = found && *found == mq_outcome(xid, true);
	return found != NULL;
}
