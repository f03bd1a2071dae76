/*
 * reader.c
 *	  Reading messages by their address, wherever they are kept.
 *
 * With search.c, this is all that the layers above know of stored messages:
 * they get an MqMessage, and never a record.
 */
#include "postgres.h"

#include "log/reader.h"
#include "settings.h"
#include "store/commitlog.h"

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
	const MqRecord *record;
	MqFound found = mq_queue_read(topic, queue, offset, &record, damage);

	Assert(queue != MQ_PENDING_QUEUE);
	if (found == MQ_FOUND)
		mq_record_message(record, message);
	return found;
}

/*
 * A pending message, which may have outlived its queue entry.  If it has
 * expired at this address, the worker has copied it to another.
 */
MqFound
mq_read_pending(MqTopic *topic, const MqAddress *address, MqMessage *message,
				MqDamage *damage)
{
	const MqRecord *record = NULL;

	(void) topic;
	if (address->position >= mq_get(&mq_shared->log_start))
		record = mq_commitlog_read(address->position, damage);
	else
		mq_commitlog_damage(address->position, "the file has expired", damage);
	if (record && record->type != MQ_RECORD_MESSAGE &&
		record->type != MQ_RECORD_COPY)
		mq_commitlog_damage(address->position, "the record is no message",
							damage);
	else if (record)
	{
		mq_record_message(record, message);
		return MQ_FOUND;
	}
	return address->position >= mq_get(&mq_shared->log_start) ?
			   MQ_FOUND_DAMAGE :
			   MQ_FOUND_EXPIRED;
}

/*
 * Say that a queue is being read in order, from this entry up to an end.  Its
 * records lie apart in the commitlog, so each would be a cache miss.
 */
void
mq_read_soon(MqTopic *topic, int queue, int64 offset, int64 end,
			 const MqEntry *entry)
{
	MqEntry next;
	MqDamage ignored;

	mq_commitlog_read_ahead(entry->position, mq_get(&mq_shared->applied));
	if (offset + 1 < end &&
		mq_queue_entry(topic, queue, offset + 1, &next, &ignored) == MQ_FOUND)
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

	if (entry->position >= mq_get(&mq_shared->trusted))
		return true;
	files = mq_queue_files(topic, queue);
	return mq_entry_is_confirmed(&files, offset, entry);
}

/* When the entry at an offset was stored, hole or not; DT_NOEND if unknown. */
TimestampTz
mq_time_at_offset(MqTopic *topic, int queue, int64 offset)
{
	MqEntry entry;
	MqDamage ignored;
	const MqRecord *record = NULL;

	switch (mq_queue_entry(topic, queue, offset, &entry, &ignored))
	{
		case MQ_FOUND:
			(void) mq_queue_record(topic, queue, offset, &entry, &record,
								   &ignored);
			break;
		case MQ_FOUND_HOLE:
			record = mq_commitlog_read(entry.position, &ignored);
			break;
		default:
			break;
	}
	return record ? record->stored_at : DT_NOEND;
}
