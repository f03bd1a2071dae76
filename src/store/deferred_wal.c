/*
 * deferred_wal.c
 *	  The WAL records that crash recovery kept while the store was missing.
 *
 * After a power loss the store's volume may not be mounted yet.  The server
 * starts all the same, and then recycles the only copy of the last commits.  So
 * recovery keeps those records in a file, until the store is back.  Nothing is
 * added later, since a closed store writes no WAL.
 */
#include "postgres.h"

#include <fcntl.h>
#include <unistd.h>

#include "storage/fd.h"
#include "utils/memutils.h"

#include "store/deferred_wal.h"
#include "store/files/directory.h"
#include "store/hash.h"

#define NEXT_PATH MQ_DEFERRED_WAL_PATH ".next"

/* Followed by its data. */
typedef struct DeferredRecord
{
	pg_crc32c crc; /* of the rest of this header */
	pg_crc32c data_crc;
	uint32 info;
	uint32 length;
	XLogRecPtr lsn;
} DeferredRecord;

static int writing = -1;

static pg_crc32c
header_crc(const DeferredRecord *record)
{
	return mq_crc(record, offsetof(DeferredRecord, data_crc), sizeof(*record));
}

/* For the startup process, in which an ERROR ends recovery. */
void
mq_deferred_wal_add(uint8 info, const char *data, size_t length,
					XLogRecPtr lsn)
{
	DeferredRecord record = {0, mq_crc(data, 0, length), info, length, lsn};

	if (writing < 0)
		writing = BasicOpenFile(NEXT_PATH, O_WRONLY | O_CREAT | O_TRUNC);
	if (writing < 0)
		mq_file_error("create", NEXT_PATH, -1);
	record.crc = header_crc(&record);
	errno = ENOSPC; /* what a short write means */
	if (write(writing, &record, sizeof(record)) != sizeof(record) ||
		write(writing, data, length) != (ssize_t) length)
		mq_file_error("write", NEXT_PATH, -1);
}

/* Before the checkpoint that ends recovery.  Until then the WAL has it all. */
void
mq_deferred_wal_finish(void)
{
	if (writing < 0)
		return;
	close(writing);
	writing = -1;
	(void) durable_rename(NEXT_PATH, MQ_DEFERRED_WAL_PATH, ERROR);
}

static void
report_damage(void)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_DATA_CORRUPTED),
		 errmsg("file \"%s\" is damaged", MQ_DEFERRED_WAL_PATH),
		 errhint(
			 "To go on without the last commits before the crash, remove it and restart the server.")));
}

/* False if there is no such file. */
bool
mq_deferred_wal_replay(MqRedo redo)
{
	FILE *file = AllocateFile(MQ_DEFERRED_WAL_PATH, PG_BINARY_R);
	DeferredRecord record;
	size_t got;

	if (!file && errno == ENOENT)
		return false;
	if (!file)
		mq_file_error("open", MQ_DEFERRED_WAL_PATH, -1);
	while ((got = fread(&record, 1, sizeof(record), file)) > 0 || ferror(file))
	{
		char *data;

		if (got != sizeof(record) || header_crc(&record) != record.crc)
			report_damage();
		data = palloc(record.length);
		if (fread(data, 1, record.length, file) != record.length ||
			mq_crc(data, 0, record.length) != record.data_crc)
			report_damage();
		redo(record.info, data, record.length, record.lsn);
		pfree(data);
	}
	(void) FreeFile(file);
	return true;
}

void
mq_deferred_wal_remove(void)
{
	if (mq_path_exists(MQ_DEFERRED_WAL_PATH))
		(void) durable_unlink(MQ_DEFERRED_WAL_PATH, ERROR);
	(void) unlink(NEXT_PATH);
}
