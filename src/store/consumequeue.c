/*
 * consumequeue.c
 *	  One queue's array of entries that point into the commitlog.
 *
 * An entry has no checksum, so it is believed as far as its record confirms
 * it.  A tombstone has no record to ask, and carries a check value instead of
 * the tag hash: no changed byte can make a message look like one.
 */
#include "postgres.h"

#include "port/pg_bswap.h"

#include "store/commitlog.h"
#include "store/consumequeue.h"

#define SIZE_AT 8
#define TAG_AT 12

/* Never equal to a sign-extended tag hash: the top bits are 01. */
static uint64
tombstone_check(uint64 position, int64 offset)
{
	uint64 mixed = (position ^
					((uint64) offset << 32 | (uint64) offset >> 32)) *
				   UINT64CONST(0x9E3779B97F4A7C15);

	return (mixed ^ (mixed >> 62)) % (UINT64CONST(1) << 62) +
		   (UINT64CONST(1) << 62);
}

static inline uint64
get64(const char *bytes)
{
	uint64 value;

	memcpy(&value, bytes, sizeof(value));
	return pg_ntoh64(value);
}

static inline void
put64(char *bytes, uint64 value)
{
	value = pg_hton64(value);
	memcpy(bytes, &value, sizeof(value));
}

MqEntry
mq_entry_of(const MqRecord *record)
{
	const MqMessageHead *head = mq_record_payload(record);

	return (MqEntry){record->position, record->size,
					 record->type == MQ_RECORD_MESSAGE ? head->tag_hash : 0};
}

/* False if the bytes are neither a plausible entry nor a tombstone. */
static inline bool
decode(const char *bytes, int64 offset, MqEntry *entry)
{
	uint64 tag;

	entry->position = get64(bytes);
	entry->size = pg_ntoh32(*(const uint32 *) (bytes + SIZE_AT));
	tag = get64(bytes + TAG_AT);
	entry->tag_hash = (int32) tag;

	if ((int64) tag == entry->tag_hash && entry->position % 8 == 0 &&
		entry->size > sizeof(MqRecord) && entry->size <= MQ_MAX_RECORD_BYTES)
		return true;
	if (tag == tombstone_check(entry->position, offset))
	{
		entry->size = 0;
		entry->tag_hash = 0;
		return true;
	}
	return false;
}

bool
mq_entry_read(const MqFileQueue *queue, int64 offset, MqEntry *entry,
			  MqDamage *damage)
{
	const char *bytes = mq_file_queue_bytes(queue, offset * MQ_ENTRY_BYTES,
											MQ_ENTRY_BYTES, damage);

	if (!bytes)
		return false;
	if (decode(bytes, offset, entry))
		return true;
	mq_file_queue_damage(queue, offset * MQ_ENTRY_BYTES,
						 "the entry is invalid", damage);
	return false;
}

/*
 * Up to so many, as long as they are sound and in one file.  Returns how many.
 */
int
mq_entries_read(const MqFileQueue *queue, int64 offset, int count,
				MqEntry *entries)
{
	uint64 at;
	MqFile *file = mq_file_queue_at(queue, offset * MQ_ENTRY_BYTES, &at);
	const char *bytes;
	int done = 0;

	Assert(count > 0 && count <= MQ_MAX_ENTRIES_AT_ONCE);
	count = Min((uint64) count, (queue->file_size - at) / MQ_ENTRY_BYTES);
	bytes = mq_file_bytes(file, at, (uint64) count * MQ_ENTRY_BYTES);
	while (bytes && done < count &&
		   decode(bytes + (Size) done * MQ_ENTRY_BYTES, offset + done,
				  &entries[done]))
		done++;

	/* As many are likely to be wanted next.  A prefetch cannot fault. */
	for (int i = 0; i < done * MQ_ENTRY_BYTES; i += 64)
		__builtin_prefetch(bytes + (Size) done * MQ_ENTRY_BYTES + i);
	return done;
}

/* Whether the record's header agrees with the entry.  Reads no body. */
bool
mq_entry_is_confirmed(const MqFileQueue *queue, int64 offset,
					  const MqEntry *entry)
{
	MqDamage ignored;
	const MqRecord *record = mq_commitlog_header(entry->position, &ignored);

	return record && mq_entry_belongs(queue, offset, entry, record);
}

/* The checked record of an entry that is not a tombstone. */
const MqRecord *
mq_entry_record(const MqFileQueue *queue, int64 offset, const MqEntry *entry,
				MqDamage *damage)
{
	const MqRecord *record = mq_commitlog_read(entry->position, damage);

	if (record && !mq_entry_belongs(queue, offset, entry, record))
	{
		mq_file_queue_damage(queue, offset * MQ_ENTRY_BYTES,
							 "the entry does not match its record", damage);
		return NULL;
	}
	return record;
}

/*
 * Readers take no lock, so to change an entry that they may be reading the
 * caller holds the tombstone lock.
 */
void
mq_entry_write(const MqFileQueue *queue, int64 offset, const MqEntry *entry)
{
	char *bytes = mq_file_queue_writable(queue, offset * MQ_ENTRY_BYTES,
										 MQ_ENTRY_BYTES);

	put64(bytes, entry->position);
	put64(bytes + TAG_AT, entry->size ?
							  (uint64) (int64) entry->tag_hash :
							  tombstone_check(entry->position, offset));
	*(uint32 *) (bytes + SIZE_AT) = pg_hton32(entry->size);
}

/*
 * Turn an entry into a tombstone, and return its position.  A lost one gives
 * 0, and is left for a rebuild to restore.
 */
uint64
mq_entry_make_tombstone(const MqFileQueue *queue, int64 offset)
{
	MqDamage ignored;
	const char *bytes = mq_file_queue_bytes(queue, offset * MQ_ENTRY_BYTES,
											MQ_ENTRY_BYTES, &ignored);
	uint64 position = bytes ? get64(bytes) : 0;

	if (position != 0)
		mq_entry_write(queue, offset, &(MqEntry){.position = position});
	return position;
}

/* A quick look for lost or cut files: both ends of the range in each. */
bool
mq_consumequeue_is_whole(const MqFileQueue *queue, int64 from, int64 to)
{
	int64 per_file = mq_geometry->queue_file_entries;

	while (from < to)
	{
		int64 end = Min(from - from % per_file + per_file, to);
		MqEntry entry;
		MqDamage ignored;

		if (!mq_entry_read(queue, from, &entry, &ignored) ||
			!mq_entry_read(queue, end - 1, &entry, &ignored))
			return false;
		from = end;
	}
	return true;
}
