/*
 * lookahead.c
 *	  Reading a queue's entries several at a time, for a forward scan.
 *
 * Finding an entry's file and window costs more than reading it.  The copies
 * serve until a tombstone may have been made.  Whatever is out of the ordinary,
 * such as damage or an archived offset, is left to queue.c.
 */
#include "postgres.h"

#include "log/read/lookahead.h"
#include "log/xact_status.h"
#include "store/commitlog.h"
#include "store/files/readers.h"

/* So many records should be on their way from memory, in all of the queues. */
#define RECORDS_IN_FLIGHT 8

MqLookahead *
mq_lookahead_create(MemoryContext context, int readers)
{
	MqLookahead *ahead = MemoryContextAllocZero(context, sizeof(MqLookahead));

	ahead->readers = readers;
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
		bytes += ahead->entries[i].size;
	return span < 2 * bytes * ahead->readers;
}

static void
refill(MqLookahead *ahead, MqTopic *topic, int queue, int64 offset, int64 end)
{
	MqFileQueue files = mq_queue_files(topic, queue);

	ahead->usable = ahead->count = 0;
	ahead->decided = mq_decided();
	ahead->punches = topic->archive.punches;
	ahead->from = offset;
	ahead->count = mq_entries_read(&files, offset,
								   Min(end - offset, MQ_LOOKAHEAD_ENTRIES),
								   ahead->entries);
	ahead->usable = Min(ahead->count,
						MQ_LOOKAHEAD_ENTRIES - RECORDS_IN_FLIGHT);
	ahead->distance = ahead->count == 0 || is_dense(ahead) ?
						  0 :
						  Max(RECORDS_IN_FLIGHT / ahead->readers, 1);
}

/* The entry at an offset, which may be a tombstone; or NULL.  Needs a bracket. */
const MqEntry *
mq_lookahead_entry(MqLookahead *ahead, MqTopic *topic, int queue, int64 offset,
				   int64 end)
{
	Assert(mq_reading_depth > 0 && offset < end);
	if (offset < mq_queue_logged(topic, queue))
		return NULL;
	if (unlikely((uint64) (offset - ahead->from) >= (uint64) ahead->usable ||
				 mq_has_decided_since(ahead->decided) ||
				 ahead->punches != topic->archive.punches))
		refill(ahead, topic, queue, offset, end);
	return ahead->usable > 0 ? &ahead->entries[offset - ahead->from] : NULL;
}

/* For an offset whose entry has just been given, and whose record is wanted. */
void
mq_lookahead_prefetch(const MqLookahead *ahead, int64 offset)
{
	int next = Min(offset - ahead->from + ahead->distance, ahead->count - 1);
	const MqEntry *entry = &ahead->entries[next];

	mq_commitlog_read_ahead(entry->position, mq_get(&mq_shared->applied));
	if (ahead->distance > 0)
		mq_commitlog_prefetch(entry->position, entry->size);
}
