/*
 * lookahead.c
 *	  Reading a queue's entries several at a time, for a forward scan.
 *
 * Finding an entry's file and window costs more than reading it.  The copies
 * serve until a tombstone may have been made.  Whatever is out of the ordinary,
 * such as damage, is left to queue.c, and so is reading an archived message.
 */
#include "postgres.h"

#include "fault.h"
#include "log/read/archive.h"
#include "log/read/lookahead.h"
#include "log/xact_status.h"
#include "store/commitlog.h"
#include "store/files/readers.h"

/* So many records should be on their way from memory, in all of the queues. */
#define RECORDS_IN_FLIGHT 8

/* How far a queue goes on before the kernel is told again. */
#define ANNOUNCE_BYTES 65536

/* What usually stands before a body. */
#define HEAD_BYTES 192

MqLookahead *
mq_lookahead_create(MemoryContext context, int readers, bool skips_bodies)
{
	MqLookahead *ahead = MemoryContextAllocZero(context, sizeof(MqLookahead));

	ahead->readers = readers;
	ahead->skips_bodies = skips_bodies;
	return ahead;
}

/*
 * Whether the queues together seem to cover most of this stretch of the log.  The
 * processor then sees what comes next, and being told only holds it up.
 */
static bool
is_dense(const MqLookahead *ahead)
{
	uint64 span = ahead->entries[ahead->count - 1].position -
				  ahead->entries[0].position;
	uint64 bytes = 0;

	for (int i = 0; i < ahead->count; i++)
		bytes += ahead->skips_bodies &&
						 ahead->entries[i].size > MQ_LARGE_BODY_BYTES ?
					 HEAD_BYTES :
					 ahead->entries[i].size;
	return span < 2 * bytes * ahead->readers;
}

static pg_noinline void
refill(MqLookahead *ahead, MqTopic *topic, int queue, int64 offset, int64 end)
{
	MqFileQueue files = mq_queue_files(topic, queue);

	MQ_FAULT("lookahead_refill");
	ahead->usable = ahead->count = 0;
	ahead->is_archived = false;
	ahead->decided = mq_decided();
	ahead->tombstone_version = topic->archive.tombstone_version;
	ahead->from = offset;

	/* If it has just been archived, its entry may lack a tombstone by now. */
	pg_read_barrier();
	if (offset < mq_queue_logged(topic, queue))
		return;
	ahead->count = mq_entries_read(&files, offset,
								   Min(end - offset, MQ_LOOKAHEAD_ENTRIES),
								   ahead->entries);
	ahead->usable = Min(ahead->count,
						MQ_LOOKAHEAD_ENTRIES - RECORDS_IN_FLIGHT);
	ahead->distance = ahead->count == 0 || is_dense(ahead) ?
						  0 :
						  Max(RECORDS_IN_FLIGHT / ahead->readers, 1);
}

static inline const MqEntry *
current_entry(MqLookahead *ahead, MqTopic *topic, int queue, int64 offset,
			  int64 end)
{
	Assert(mq_reading_depth > 0 && offset < end);
	if (offset < mq_queue_logged(topic, queue))
		return NULL;
	if (unlikely((uint64) (offset - ahead->from) >= (uint64) ahead->usable ||
				 mq_has_decided_since(ahead->decided) ||
				 ahead->tombstone_version != topic->archive.tombstone_version))
		refill(ahead, topic, queue, offset, end);
	return ahead->usable > 0 ? &ahead->entries[offset - ahead->from] : NULL;
}

/* The entry at an offset, which may be a tombstone; or NULL.  Needs a bracket. */
const MqEntry *
mq_lookahead_entry(MqLookahead *ahead, MqTopic *topic, int queue, int64 offset,
				   int64 end)
{
	if (offset >= mq_queue_archived(topic, queue) ||
		offset < mq_queue_min(topic, queue))
		return current_entry(ahead, topic, queue, offset, end);
	if (!ahead->is_archived || !mq_lookahead_hint(ahead, offset))
	{
		ahead->usable = ahead->count = 0;
		ahead->is_archived = true;
		ahead->from = offset;
		ahead->count = mq_archive_entries(topic, queue, offset,
										  Min(end - offset,
											  MQ_LOOKAHEAD_ENTRIES),
										  ahead->entries);
	}
	return mq_lookahead_hint(ahead, offset);
}

static inline void
prefetch_after(MqLookahead *ahead, const MqEntry *entry, MqLogView *view)
{
	entry = Min(entry + ahead->distance, &ahead->entries[ahead->count - 1]);
	if (ahead->skips_bodies && entry->size > MQ_LARGE_BODY_BYTES)
	{
		mq_commitlog_prefetch(entry->position, HEAD_BYTES);
		mq_commitlog_prefetch(entry->position + entry->size - 1, 1);
		return;
	}
	if (entry->position - ahead->announced >= ANNOUNCE_BYTES)
	{
		ahead->announced = entry->position;
		mq_commitlog_read_ahead(entry->position, mq_get(&mq_shared->applied));
		*view = (MqLogView){0}; /* that may have mapped other windows */
	}
	if (ahead->distance > 0)
		mq_commitlog_prefetch(entry->position, entry->size);
}

/* The record of an entry, with its checksum still to be checked; or NULL. */
static pg_attribute_always_inline const MqRecord *
record_of(MqLookahead *ahead, MqTopic *topic, int queue, int64 offset,
		  const MqEntry *entry, MqLogView *view)
{
	MqFileQueue files = {.topic = topic->id, .queue = queue};
	const MqRecord *record;

	if (!entry || entry->size == 0)
		return NULL;
	prefetch_after(ahead, entry, view);
	record = mq_commitlog_mapped(view, entry->position, entry->size);
	return record && record->position == entry->position &&
				   mq_entry_belongs(&files, offset, entry, record) ?
			   record :
			   NULL;
}

static inline bool
skips_body_of(const MqLookahead *ahead, const MqRecord *record)
{
	return ahead->skips_bodies && record->size > MQ_LARGE_BODY_BYTES;
}

/* With false, mq_read_queued() knows what is there.  Needs a bracket. */
bool
mq_lookahead_read(MqLookahead *ahead, MqTopic *topic, int queue, int64 offset,
				  int64 end, MqMessage *message)
{
	const MqEntry *entry = current_entry(ahead, topic, queue, offset, end);
	const MqRecord *record = record_of(ahead, topic, queue, offset, entry,
									   &(MqLogView){0});

	if (!record || (skips_body_of(ahead, record) ?
						!mq_record_is_sound_but_for_body(record) :
						mq_record_problem(record) != NULL))
		return false;
	mq_record_message(record, message);
	message->decided = ahead->decided;
	return true;
}

/*
 * Whether a sound message is at an offset, and fails a test.  It then does not
 * matter whether it is still in its queue.  The checksum comes last, since a
 * message that passes is read again; so the test may be given damaged bytes.
 * Needs a bracket.
 */
bool
mq_lookahead_fails(MqLookahead *ahead, MqTopic *topic, int queue, int64 offset,
				   MqSieve *sieve)
{
	const MqRecord *record;
	const MqMessageHead *head;
	MqMessage message;

	Assert(mq_reading_depth > 0);
	if (offset < mq_queue_logged(topic, queue))
		return false;
	record = record_of(ahead, topic, queue, offset,
					   mq_lookahead_hint(ahead, offset), &sieve->view);
	if (!record)
		return false;
	head = mq_record_payload(record);
	if (mq_record_payload_start(record) + sizeof(*head) +
			mq_content_bytes(head) >
		record->size)
		return false;
	mq_message_unpack(head, &message);
	if (sieve->passes(sieve->argument, &message) ||
		(skips_body_of(ahead, record) ?
			 !mq_record_is_sound_but_for_body(record) :
			 mq_record_crc(record) != record->crc))
		return false;

	/* As in mq_confirm_message(): the archive may have what was tested as zeros. */
	pg_read_barrier();
	return !(*(const volatile uint8 *) &record->flags & MQ_ERASED);
}
