/*
 * reader.c
 *	  Reading messages by their address, wherever they are kept.
 *
 * With search.c, this is all that the layers above know of stored messages:
 * they get an MqMessage, and never a record.  Whoever uses more of it than its
 * head and address does so inside a bracket: see store/files/readers.h.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "log/read/archive.h"
#include "log/read/reader.h"
#include "log/xact_status.h"
#include "settings.h"
#include "shared/log_extent.h"
#include "store/commitlog.h"
#include "store/files/readers.h"

/* Returns only if the caller is to step over it. */
void
mq_meet_damage(const MqDamage *damage)
{
	mq_damage_report(mq_skip_damaged ? WARNING : ERROR, damage);
}

/* The message at an offset of any queue but the pending one. */
MqFound
mq_read_queued(MqTopic *topic, int queue, int64 offset, MqMessage *message,
			   MqDamage *damage)
{
	MqDecided decided = mq_decided();
	const MqRecord *record;
	MqFound found;

	Assert(queue != MQ_PENDING_QUEUE);
	mq_begin_reading();
	found = mq_queue_read(topic, queue, offset, &record, damage);
	if (found == MQ_FOUND)
	{
		mq_record_message(record, message);
		message->decided = decided;
	}
	mq_end_reading();
	return found;
}

/* Whatever its state: it is there until its copy has been made. */
static MqFound
read_archived_pending(MqTopic *topic, const MqAddress *address,
					  const MqRecord **record, MqDamage *damage)
{
	MqFound found = MQ_FOUND_TOMBSTONE;

	if (address->queue >= 0 &&
		address->offset < mq_queue_archived(topic, address->queue))
		found = mq_archive_read(topic, address->queue, address->offset, true,
								record, damage);
	if (found == MQ_FOUND_DAMAGE ||
		(found == MQ_FOUND && (*record)->position == address->position))
		return found;
	mq_commitlog_damage(address->position, "the file has expired", damage);
	return MQ_FOUND_EXPIRED;
}

/*
 * A pending message, which may have outlived its queue entry.  If it has
 * expired at this address, the worker has copied it to another.
 */
MqFound
mq_read_pending_record(MqTopic *topic, const MqAddress *address,
					   const MqRecord **record, MqDamage *damage)
{
	if (!mq_log_has(address->position))
		return read_archived_pending(topic, address, record, damage);
	*record = mq_commitlog_read(address->position, damage);
	if (!*record)
		return !mq_log_has(address->position) ?
				   read_archived_pending(topic, address, record, damage) :
				   MQ_FOUND_DAMAGE;
	if ((*record)->flags & MQ_ERASED)
		return read_archived_pending(topic, address, record, damage);
	if ((*record)->type == MQ_RECORD_MESSAGE ||
		(*record)->type == MQ_RECORD_COPY)
		return MQ_FOUND;
	mq_commitlog_damage(address->position, "the record is no message", damage);
	return MQ_FOUND_DAMAGE;
}

MqFound
mq_read_pending(MqTopic *topic, const MqAddress *address, MqMessage *message,
				MqDamage *damage)
{
	const MqRecord *record;
	MqFound found;

	mq_begin_reading();
	found = mq_read_pending_record(topic, address, &record, damage);
	if (found == MQ_FOUND)
	{
		mq_record_message(record, message);
		message->decided = MQ_ALL_DECIDED;
	}
	mq_end_reading();
	return found;
}

/*
 * The record at an offset of a numbered queue, or NULL.  That of a tombstone
 * stays until it is erased, or its file goes.
 */
const MqRecord *
mq_read_even_removed(MqTopic *topic, int queue, int64 offset)
{
	const MqRecord *record;
	MqDamage ignored;
	MqEntry entry;
	MqFound found = mq_queue_entry(topic, queue, offset, &entry, &ignored);

	if (offset < mq_queue_archived(topic, queue))
		found = mq_archive_read(topic, queue, offset, true, &record, &ignored);
	else if (found == MQ_FOUND || found == MQ_FOUND_TOMBSTONE)
		found = mq_read_pending_record(topic,
									   &(MqAddress){.position = entry.position,
													.offset = offset,
													.queue = queue},
									   &record, &ignored);
	return found == MQ_FOUND ? record : NULL;
}

/*
 * Call after copying any part of a message that was read, and before using the
 * copy: one that has gone since may have been overwritten where it stands.
 */
void
mq_confirm_message(const MqMessage *message)
{
	pg_read_barrier();
	if (unlikely(
			message->record_flags &&
			(*(const volatile uint8 *) message->record_flags & MQ_ERASED)))
		ereport(ERROR, (errcode(message->is_recalled ?
									ERRCODE_T_R_SERIALIZATION_FAILURE :
									ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("a message was erased while it was being read"),
						errhint("It has expired or was removed. Try again.")));
}

/*
 * Say that a queue is being read in order, from an offset up to an end.  Its
 * records lie apart in the commitlog, so each would be a cache miss.
 */
void
mq_read_soon(MqTopic *topic, int queue, int64 offset, int64 end)
{
	MqEntry next;
	MqDamage ignored;
	MqFound found;

	if (offset < mq_queue_archived(topic, queue) || offset + 1 >= end)
		return;
	found = mq_queue_entry(topic, queue, offset + 1, &next, &ignored);
	if (found != MQ_FOUND && found != MQ_FOUND_TOMBSTONE)
		return;
	mq_commitlog_read_ahead(next.position, mq_get(&mq_shared->applied));
	mq_commitlog_prefetch(next.position, next.size);
}

/*
 * An entry that was written before the server started has been on the disk,
 * so its record must confirm it.
 */
bool
mq_tag_hash_is_sure(MqTopic *topic, int queue, int64 offset,
					const MqEntry *entry)
{
	MqFileQueue files;

	if (entry->position >= mq_get(&mq_shared->trusted) ||
		offset < mq_queue_archived(topic, queue))
		return true;
	files = mq_queue_files(topic, queue);
	return mq_entry_is_confirmed(&files, offset, entry);
}
