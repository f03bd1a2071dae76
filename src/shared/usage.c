/*
 * usage.c
 *	  How much of each commitlog file is wanted, and what is left to erase.
 *
 * The counts only decide when a file is worth cleaning, so they may be
 * estimates, and files that are MQ_USAGE_FILES apart share one.  The note of
 * garbage must never be too narrow.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "shared/usage.h"

/* For all of a topic's queues together. */
#define SAMPLES 1024

static uint64
file_of(uint64 position)
{
	return position / mq_geometry->log_file_size;
}

static MqFileUsage *
usage_of(uint64 file)
{
	return &mq_shared->usage[file % MQ_USAGE_FILES];
}

MqFileUsage *
mq_usage_at(uint64 position)
{
	return usage_of(file_of(position));
}

/* Records that have expired or were removed are dead; the retired are not. */
void
mq_usage_subtract(uint64 position, uint64 bytes, bool is_dead)
{
	MqFileUsage *usage = mq_usage_at(position);

	if (position < mq_get(&mq_shared->cleaned))
		return;
	usage->live -= Min(usage->live, bytes);
	if (is_dead)
		mq_usage_add(&usage->dead, bytes);
}

/* Where an entry's record is, or else the position given. */
static uint64
position_at(MqTopic *topic, int queue, int64 offset, uint64 if_unknown)
{
	MqFileQueue files = mq_queue_files(topic, queue);
	MqEntry entry;
	MqDamage ignored;

	return mq_entry_read(&files, offset, &entry, &ignored) ? entry.position :
															 if_unknown;
}

/*
 * A range of a queue's entries has gone, with so many bytes.  They are shared
 * out by a sample, so that the cost does not follow the range.
 */
void
mq_usage_discard(MqTopic *topic, int queue, int64 from, int64 to, int64 bytes)
{
	int64 samples = Min(to - from, SAMPLES / topic->head.queues);

	for (int64 i = 0; i < samples && bytes > 0; i++)
		mq_usage_subtract(position_at(topic, queue,
									  from + (to - from) * (2 * i + 1) /
												 (2 * samples),
									  0),
						  bytes / samples, true);
}

/* The records of a range of a queue's entries are due to be erased. */
void
mq_note_garbage_entries(MqTopic *topic, int queue, int64 from, int64 to)
{
	if (from < to)
		mq_note_garbage(position_at(topic, queue, from, 0),
						position_at(topic, queue, to - 1,
									mq_get(&mq_shared->applied)) +
							1);
}

/* Call before "cleaned" moves. */
void
mq_usage_forget(uint64 new_start)
{
	for (uint64 file = file_of(mq_get(&mq_shared->cleaned));
		 file < file_of(new_start); file++)
		*usage_of(file) = (MqFileUsage){0};
}

static void
widen(MqGarbage *garbage, uint64 from, uint64 to)
{
	if (garbage->since == 0)
		*garbage = (MqGarbage){GetCurrentTimestamp(), PG_UINT64_MAX, 0};
	if (from >= to)
		return;
	garbage->from = Min(garbage->from, from);
	garbage->to = Max(garbage->to, to);
}

/*
 * Some bytes are due to be erased: in the archive, or in records that begin in
 * a range of the commitlog, which may be empty.
 */
void
mq_note_garbage(uint64 from, uint64 to)
{
	widen(&mq_shared->upkeep.garbage, from, to);
	widen(&mq_shared->fresh_garbage, from, to);
}

/*
 * A relocated pending message will have to be erased some day, and with it the
 * reasons of nacks yet to come.  So the range has no end.
 */
void
mq_note_pending_garbage(uint64 position)
{
	mq_note_garbage(position, MQ_MAX_COUNTER);
}

static uint64
count_files(uint64 log_start, uint64 log_end)
{
	return Min(file_of(log_end) - file_of(log_start) + 1, MQ_USAGE_FILES);
}

void
mq_usage_capture(StringInfo buffer)
{
	uint64 log_start = mq_get(&mq_shared->log_start);
	uint64 count = count_files(log_start, mq_get(&mq_shared->applied));
	int start = mq_section_begin(buffer, MQ_SECTION_UPKEEP);

	appendBinaryStringInfo(buffer, (const char *) &mq_shared->upkeep,
						   sizeof(MqUpkeepImage));
	for (uint64 i = 0; i < count; i++)
		appendBinaryStringInfo(buffer,
							   (const char *) usage_of(file_of(log_start) + i),
							   sizeof(MqFileUsage));
	mq_section_end(buffer, start);
}

/*
 * A store of format 1 has no counts.  Assume that any byte may be live, and
 * that any may be garbage.
 */
static void
assume_the_worst(const MqImage *image)
{
	uint64 file_size = mq_geometry->log_file_size;

	mq_shared->upkeep = (MqUpkeepImage){0};
	for (uint64 at = image->log_start; at < image->log_end; at += file_size)
		mq_usage_add(&mq_usage_at(at)->live,
					 Min(file_size, image->log_end - at));
	mq_note_garbage(image->log_start, image->log_end);
}

void
mq_usage_restore(const MqImage *image)
{
	const MqUpkeepImage *upkeep = mq_section_find(mq_image_sections(image),
												  MQ_SECTION_UPKEEP);
	uint64 count;

	memset(mq_shared->usage, 0, sizeof(mq_shared->usage));
	if (!upkeep)
	{
		assume_the_worst(image);
		return;
	}
	mq_shared->upkeep = *upkeep;
	count = (mq_section_size(upkeep) - sizeof(*upkeep)) / sizeof(MqFileUsage);
	for (uint64 i = 0; i < count; i++)
		*usage_of(file_of(image->log_start) +
				  i) = ((const MqFileUsage *) (upkeep + 1))[i];
}
