/*
 * commitlog.h
 *	  The one sequence of records that all topics share.
 */
#ifndef MQ_COMMITLOG_H
#define MQ_COMMITLOG_H

#include "store/files/file_queue.h"
#include "store/record.h"

static inline MqFileQueue
mq_commitlog_files(void)
{
	return (MqFileQueue){0, MQ_PART_COMMITLOG, NULL,
						 mq_geometry->log_file_size};
}

/* The end of the file that holds a position. */
static inline uint64
mq_commitlog_file_end(uint64 position)
{
	return position - position % mq_geometry->log_file_size +
		   mq_geometry->log_file_size;
}

/* Where the next record is: a file's last bytes may be too few for one. */
static inline uint64
mq_commitlog_after(const MqRecord *record)
{
	uint64 file_end = mq_commitlog_file_end(record->position);
	uint64 next = record->position + MQ_ALIGN(record->size);

	if (record->type == MQ_RECORD_PAD || next + sizeof(MqRecord) > file_end)
		return file_end;
	return next;
}

/*
 * A stretch of the log that is mapped: see window.h for how long.  Zeros for
 * none.
 */
typedef struct MqLogView
{
	const char *base;
	uint64 from;
	uint64 to;
} MqLogView;

/*
 * So many bytes at a position, or NULL if they are not mapped yet.  Moves the
 * view.
 */
static inline const MqRecord *
mq_commitlog_mapped(MqLogView *view, uint64 position, uint32 size)
{
	if (position < view->from || position >= view->to ||
		size > view->to - position)
	{
		MqFile *file = mq_file_recent(0, MQ_PART_COMMITLOG, position);
		MqWindow *window = file ?
							   mq_file_window(file, position - file->key.name,
											  size) :
							   NULL;

		if (!window)
			return NULL;
		mq_window_use(window);
		*view = (MqLogView){window->base, file->key.name + window->start,
							file->key.name + Min(window->end, file->size)};
	}
	return (const MqRecord *) (view->base + (position - view->from));
}

/* Room for a record of ordinary size. */
typedef union MqRecordCopy
{
	MqRecord record;
	char bytes[2048];
} MqRecordCopy;

typedef struct MqLogScan
{
	uint64 position; /* of the next record */
	uint64 end;
	uint64 trusted; /* checksums from here on are not computed */

	/*
	 * The result of the last step.  With damage, record is what can still be
	 * made out, if anything, and is not to be believed.
	 */
	const MqRecord *record;
	bool damaged;
	MqDamage damage;
} MqLogScan;

extern const MqRecord *mq_commitlog_header(uint64 position, MqDamage *damage);
extern const MqRecord *mq_commitlog_read(uint64 position, MqDamage *damage);
extern const MqRecord *mq_commitlog_fetch(uint64 position, uint64 log_bytes,
										  MqRecordCopy *copy,
										  MqDamage *damage);
extern void mq_commitlog_damage(uint64 position, const char *problem,
								MqDamage *damage);
extern const char *mq_commitlog_lost_file(uint64 position);
extern void mq_commitlog_prefetch(uint64 position, uint32 size);
extern void mq_commitlog_read_ahead(uint64 position, uint64 end);
extern void mq_commitlog_write(char *data, size_t length);
extern void mq_commitlog_erase(uint64 position);

extern void mq_log_scan_begin(MqLogScan *scan, uint64 from, uint64 to);
extern bool mq_log_scan_next(MqLogScan *scan);

#endif
