/*
 * queue.c
 *	  Reading a queue, in either tier, while the writer is changing it.
 *
 * Readers take no lock.  What looks damaged may be a tombstone half written or a
 * file that has just expired or been archived, so those are ruled out before
 * it is called that.  A backend that gets a record from here keeps it inside a
 * bracket of its own: see store/files/readers.h.
 */
#include "postgres.h"

#include "log/read/archive.h"
#include "log/read/queue.h"
#include "shared/log_extent.h"
#include "store/commitlog.h"
#include "store/files/readers.h"

#define ENTRIES_PER_MEASURE 1024

/* An offset that has no entry any more gives MQ_FOUND_EXPIRED. */
static MqFound
read_entry(MqTopic *topic, int queue, int64 offset, MqEntry *entry,
		   MqDamage *damage)
{
	MqFileQueue files = mq_queue_files(topic, queue);
	bool sound;

	if (offset < mq_queue_logged(topic, queue))
		return MQ_FOUND_EXPIRED;
	sound = mq_entry_read(&files, offset, entry, damage);
	if (unlikely(!sound))
	{
		LWLockAcquire(&mq_shared->tombstone_lock, LW_SHARED);
		sound = mq_entry_read(&files, offset, entry, damage);
		LWLockRelease(&mq_shared->tombstone_lock);
	}
	if (sound)
		return entry->size > 0 ? MQ_FOUND : MQ_FOUND_TOMBSTONE;
	return offset < mq_queue_logged(topic, queue) ? MQ_FOUND_EXPIRED :
													MQ_FOUND_DAMAGE;
}

static bool
is_archived(MqTopic *topic, int queue, int64 offset)
{
	return offset < mq_queue_archived(topic, queue) &&
		   offset >= mq_queue_min(topic, queue);
}

/* The archive drops what has expired, and that must not pass for a tombstone. */
static MqFound
unless_expired(MqTopic *topic, int queue, int64 offset, MqFound found)
{
	return found != MQ_FOUND && offset < mq_queue_min(topic, queue) ?
			   MQ_FOUND_EXPIRED :
			   found;
}

static MqFound
read_archived(MqTopic *topic, int queue, int64 offset, const MqRecord **record,
			  MqDamage *damage)
{
	return unless_expired(topic, queue, offset,
						  mq_archive_read(topic, queue, offset, false, record,
										  damage));
}

MqFound
mq_queue_entry(MqTopic *topic, int queue, int64 offset, MqEntry *entry,
			   MqDamage *damage)
{
	MqFound found;

	mq_begin_reading();
	found = read_entry(topic, queue, offset, entry, damage);
	if (found == MQ_FOUND_EXPIRED && is_archived(topic, queue, offset))
		found = unless_expired(topic, queue, offset,
							   mq_archive_entry(topic, queue, offset, entry,
												damage));
	mq_end_reading();
	return found;
}

/* The record of an entry that mq_queue_entry() found. */
MqFound
mq_queue_record(MqTopic *topic, int queue, int64 offset, const MqEntry *entry,
				const MqRecord **record, MqDamage *damage)
{
	MqFileQueue files = mq_queue_files(topic, queue);
	MqEntry again;
	MqDamage ignored;
	MqFound found;

	if (offset < mq_queue_archived(topic, queue))
		return read_archived(topic, queue, offset, record, damage);
	*record = mq_entry_record(&files, offset, entry, damage);
	if (likely(*record != NULL))
		return MQ_FOUND;
	if (offset < mq_queue_archived(topic, queue))
		return read_archived(topic, queue, offset, record, damage);

	LWLockAcquire(&mq_shared->tombstone_lock, LW_SHARED);
	LWLockRelease(&mq_shared->tombstone_lock);
	found = mq_queue_entry(topic, queue, offset, &again, &ignored);
	if (found != MQ_FOUND)
		return found;

	/* With no record at the position, it may be the entry that is wrong. */
	if (!mq_log_has(entry->position) ||
		entry->position >= mq_get(&mq_shared->applied) + MQ_RING_BYTES)
		mq_file_queue_damage(&files, offset * MQ_ENTRY_BYTES,
							 "the entry points outside the commitlog", damage);
	return MQ_FOUND_DAMAGE;
}

MqFound
mq_queue_read(MqTopic *topic, int queue, int64 offset, const MqRecord **record,
			  MqDamage *damage)
{
	MqEntry entry;
	MqFound found = read_entry(topic, queue, offset, &entry, damage);

	*record = NULL;
	if (found == MQ_FOUND_EXPIRED && is_archived(topic, queue, offset))
		return read_archived(topic, queue, offset, record, damage);
	if (found != MQ_FOUND)
		return found;
	return mq_queue_record(topic, queue, offset, &entry, record, damage);
}

/* Whether there is a message at an offset, or damage.  Reads no record. */
bool
mq_queue_has(MqTopic *topic, int queue, int64 offset)
{
	MqEntry entry;
	MqDamage ignored;
	MqFound found;

	mq_begin_reading();
	found = read_entry(topic, queue, offset, &entry, &ignored);
	if (found == MQ_FOUND_EXPIRED && is_archived(topic, queue, offset) &&
		mq_archive_has(topic, queue, offset))
		found = MQ_FOUND;
	mq_end_reading();
	return found == MQ_FOUND || found == MQ_FOUND_DAMAGE;
}

/*
 * From an offset that gave no message, the next in a direction (1 or -1) that
 * may.  A compacted archive can have millions of offsets in between.
 */
int64
mq_queue_skip(MqTopic *topic, int queue, int64 offset, int direction)
{
	if (is_archived(topic, queue, offset))
		return mq_archive_skip(topic, queue, offset, direction);
	return direction > 0 ? Max(offset + 1, mq_queue_min(topic, queue)) :
						   offset - 1;
}

static int64
measure(MqTopic *topic, int queue, int64 offset, int64 end, MqAmount *amount)
{
	if (offset < mq_queue_min(topic, queue))
		return Min(mq_queue_min(topic, queue), end);
	if (offset < mq_queue_archived(topic, queue))
		return mq_archive_measure(topic, queue, offset, end, amount);
	for (end = Min(end, offset + ENTRIES_PER_MEASURE); offset < end; offset++)
	{
		MqEntry entry;
		MqDamage ignored;
		MqFound found = read_entry(topic, queue, offset, &entry, &ignored);

		if (found == MQ_FOUND_EXPIRED)
			break;
		if (found == MQ_FOUND_DAMAGE)
			continue;
		amount->end = offset + 1;
		amount->messages += found == MQ_FOUND;
		amount->bytes += entry.size;
	}
	return offset;
}

/*
 * Add some of the messages from an offset up to an end to an amount, and
 * return where to go on.  Reads no record, and does not count the damaged.
 */
int64
mq_queue_measure(MqTopic *topic, int queue, int64 offset, int64 end,
				 MqAmount *amount)
{
	int64 result;

	mq_begin_reading();
	result = measure(topic, queue, offset, end, amount);
	mq_end_reading();
	return result;
}

static int64
count_logged(MqTopic *topic, int queue, int64 offset, int64 end, uint64 before,
			 int64 *count)
{
	MqFileQueue files = mq_queue_files(topic, queue);
	MqEntry entries[MQ_MAX_ENTRIES_AT_ONCE];
	int sound = mq_entries_read(&files, offset,
								Min(end - offset, MQ_MAX_ENTRIES_AT_ONCE),
								entries);
	int found = 0;
	int i = 0;

	for (; i < sound && entries[i].position < before; i++)
		found += entries[i].size > 0;
	*count += found;
	return offset + i;
}

/*
 * Add some of the messages from an offset up to an end to a count, and return
 * where to go on.  Reads no record.  Unlike mq_queue_measure() it passes over
 * nothing: it stops at damage, and where messages may not lie before a position.
 */
int64
mq_queue_count(MqTopic *topic, int queue, int64 offset, int64 end,
			   uint64 before, int64 *count)
{
	mq_begin_reading();
	if (offset >= mq_queue_logged(topic, queue))
		offset = count_logged(topic, queue, offset, end, before, count);
	else if (is_archived(topic, queue, offset))
		offset = mq_archive_count(topic, queue, offset, end, before, count);
	mq_end_reading();
	return offset;
}

/* The worker has nobody to raise an error to, so it leaves word for consumers. */
void
mq_note_loss(MqTopic *topic, const MqDamage *damage)
{
	mq_damage_report(WARNING, damage);
	LWLockAcquire(&topic->lock, LW_EXCLUSIVE);
	topic->loss = (MqLoss){*damage, mq_get(&mq_shared->applied), false};
	LWLockRelease(&topic->lock);
}

/* A record of an internal queue, or NULL. */
const MqRecord *
mq_queue_waiting_record(MqTopic *topic, int queue, int64 offset)
{
	const MqRecord *record;
	MqDamage damage;

	if (mq_queue_read(topic, queue, offset, &record, &damage) ==
		MQ_FOUND_DAMAGE)
		mq_note_loss(topic, &damage);
	return record;
}

/* The time of the first record from a position on. */
TimestampTz
mq_log_time_at(uint64 position)
{
	TimestampTz time = DT_NOEND;
	MqLogScan scan;

	mq_begin_reading();
	mq_log_scan_begin(&scan, mq_log_skip_gone(position),
					  mq_get(&mq_shared->applied));
	while (time == DT_NOEND && mq_log_scan_next(&scan))
		if (!scan.damaged)
			time = scan.record->stored_at;
	mq_end_reading();
	return time;
}
