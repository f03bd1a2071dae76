/*
 * index.c
 *	  Index files: hash tables from ids and keys to commitlog positions.
 *
 * A changed byte must not hide a message, so an entry has a check byte and a
 * slot is stored scrambled: almost no wrong value leads to an entry of that
 * slot.  The writer fills an entry before it points the slot at it, which is
 * all that readers need.
 */
#include "postgres.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "port/atomics.h"
#include "storage/fd.h"
#include "utils/datetime.h"
#include "utils/timestamp.h"

#include "fault.h"
#include "store/files/directory.h"
#include "store/hash.h"
#include "store/index.h"
#include "store/log_gaps.h"
#include "yield.h"

#define NAME_DIGITS 17
#define MAX_SECONDS 0xFFFFFF
#define WINDOW_BYTES ((uint64) 32 * 1024 * 1024)
#define FILL_BYTES ((uint64) 256 * 1024)

/* Each is the other's inverse, modulo 2^32. */
#define SCRAMBLE 0x9E3779B1U
#define UNSCRAMBLE 0x0E8B2F51U
#define EMPTY_SLOT 0xA5A5A5A5U

typedef struct StoredEntry
{
	uint32 hash;
	uint32 position_low;
	uint32 position_high;
	uint32 time; /* seconds from begin_time, above a check byte */
	uint32 previous;
} StoredEntry;

StaticAssertDecl(sizeof(MqIndexHeader) == 40,
				 "the header is part of the format");
StaticAssertDecl(sizeof(StoredEntry) == MQ_INDEX_ENTRY_BYTES,
				 "so is an entry");
StaticAssertDecl((uint32) (1ULL * SCRAMBLE * UNSCRAMBLE) == 1,
				 "slots must decode");

static inline uint32
encode_slot(uint32 number)
{
	return number * SCRAMBLE + EMPTY_SLOT;
}

static inline uint32
decode_slot(uint32 stored)
{
	return (stored - EMPTY_SLOT) * UNSCRAMBLE;
}

/* 0 for a sound entry: the check byte makes all its bytes XOR to 0xA5. */
static inline uint8
parity(const StoredEntry *entry)
{
	uint32 folded = entry->hash ^ entry->position_low ^ entry->position_high ^
					entry->time ^ entry->previous;

	folded ^= folded >> 16;
	return (uint8) (folded ^ (folded >> 8) ^ 0xA5);
}

uint64
mq_index_slot_offset(uint32 slot)
{
	return sizeof(MqIndexHeader) + (uint64) slot * sizeof(uint32);
}

/* The bytes in use in a file with so many entries. */
uint64
mq_index_size(uint32 entries)
{
	return mq_index_slot_offset(mq_geometry->index_slots) +
		   (uint64) entries * MQ_INDEX_ENTRY_BYTES;
}

MqFile *
mq_index_mapping(uint64 name)
{
	MqFileKey key = {0, MQ_PART_INDEX, name};
	MqFile *file = mq_file_cached(key);
	MqWindowing windowing;
	char path[MQ_PATH_SIZE];

	if (file)
		return file;

	/* All slots are in the first window. */
	windowing = (MqWindowing){Max(WINDOW_BYTES, mq_index_size(0)),
							  MQ_MAX_INDEX_BATCH * MQ_INDEX_ENTRY_BYTES, true};
	snprintf(path, sizeof(path), MQ_INDEX_DIR "/%0*llu", NAME_DIGITS,
			 (unsigned long long) name);
	return mq_file_enter(key, path, mq_index_size(mq_geometry->index_entries),
						 &windowing);
}

uint64 *
mq_index_names(int *count)
{
	return mq_list_numbered(MQ_INDEX_DIR, NAME_DIGITS, count);
}

static bool
fail(uint64 name, uint64 offset, const char *problem, MqDamage *damage)
{
	mq_damage_set(damage, mq_index_mapping(name)->path, offset, problem);
	return false;
}

static pg_crc32c
header_crc(const MqIndexHeader *header)
{
	return mq_crc(header, offsetof(MqIndexHeader, count), sizeof(*header));
}

/* Not through the mapping: recovery must get past an unusable file. */
static bool
read_header(MqIndexFile *file, MqDamage *damage)
{
	int fd = BasicOpenFile(mq_index_mapping(file->name)->path, O_RDWR);
	struct stat st;
	bool is_read = fd >= 0 && fstat(fd, &st) == 0 &&
				   read(fd, &file->header, sizeof(MqIndexHeader)) ==
					   sizeof(MqIndexHeader);

	if (fd >= 0)
		close(fd);
	if (!is_read)
		return fail(file->name, 0, "the header cannot be read", damage);
	if (header_crc(&file->header) != file->header.crc)
		return fail(file->name, 0, "the header's checksum does not match",
					damage);
	if ((uint64) st.st_size < mq_index_size(file->header.count))
		return fail(file->name, st.st_size, "the file is too short", damage);
	return true;
}

/* Whether all of the commitlog from one position up to another is in a gap. */
static bool
is_gap(uint64 from, uint64 to)
{
	return from <= to && mq_skip_gap(from) >= to;
}

/* It leaves out the files that cover only a gap, unless they come last. */
void
mq_index_chain(uint64 log_start, MqIndexChain *chain)
{
	int count;
	uint64 *names = mq_index_names(&count);

	chain->files = palloc(count * sizeof(MqIndexFile));
	chain->count = 0;
	mq_damage_set(&chain->end, MQ_INDEX_DIR, 0, "an index file is missing");
	for (int i = 0; i < count; i++)
	{
		MqIndexFile file = {.name = names[i]};
		const MqIndexHeader *last =
			chain->count > 0 ? &chain->files[chain->count - 1].header : NULL;

		if (!read_header(&file, &chain->end))
			break;
		if (file.header.begin_position <= log_start)
			chain->count = 0; /* all before it have expired */
		else if (!last ||
				 !is_gap(last->end_position, file.header.begin_position))
		{
			fail(file.name, 0, "the index file before it is missing",
				 &chain->end);
			break;
		}
		else if (mq_skip_gap(last->begin_position) > last->begin_position &&
				 is_gap(last->begin_position, last->end_position))
			chain->count--;
		chain->files[chain->count++] = file;
	}
	pfree(names);
}

/* The hashes under which a record is found: at most MQ_MAX_INDEX_KEYS. */
int
mq_index_hashes(const MqRecord *record, uint32 *hashes)
{
	MqMessage message;
	int count = 0;

	if (record->type != MQ_RECORD_MESSAGE || (record->flags & MQ_ERASED))
		return 0;
	mq_record_message(record, &message);
	hashes[count++] = mq_index_hash(record->topic,
									(const char *) &message.head.id, UUID_LEN);
	if (message.key)
		hashes[count++] = mq_index_hash(record->topic, message.key,
										message.head.key_length);
	mq_foreach_extra_key(key, &message)
		hashes[count++] = mq_index_hash(record->topic, key, strlen(key));
	for (int i = 0; record->queue < 0 && i < count; i++)
		hashes[i] = mq_waiting_hash(hashes[i]);
	return count;
}

/* A slot or an entry, or NULL. */
static const char *
item_at(const MqIndexFile *file, uint64 offset, uint64 length)
{
	MqFile *mapping = mq_index_mapping(file->name);
	const char *bytes = mq_file_bytes(mapping, offset, length);

	if (bytes)
		mq_file_load_page(mapping, offset);
	return bytes;
}

/* The newest entry in a hash's slot, or 0. */
bool
mq_index_first(const MqIndexFile *file, uint32 hash, uint32 *number,
			   MqDamage *damage)
{
	uint32 slots = mq_geometry->index_slots;
	uint64 offset = mq_index_slot_offset(hash % slots);
	const char *bytes = item_at(file, offset, sizeof(uint32));
	MqIndexEntry entry;

	if (!bytes)
		return fail(file->name, offset, "the file is missing or too short",
					damage);
	MQ_FAULT("index_read");
	*number = decode_slot(*(const volatile uint32 *) bytes);
	pg_read_barrier();
	if (*number == 0)
		return true;
	if (*number > mq_geometry->index_entries)
		return fail(file->name, offset, "the slot is invalid", damage);
	if (!mq_index_entry(file, *number, &entry, damage))
		return false;
	if (entry.hash % slots != hash % slots)
		return fail(file->name, offset, "the slot is invalid", damage);
	return true;
}

bool
mq_index_entry(const MqIndexFile *file, uint32 number, MqIndexEntry *entry,
			   MqDamage *damage)
{
	uint64 offset = mq_index_size(number - 1);
	const StoredEntry *stored =
		(const StoredEntry *) item_at(file, offset, sizeof(StoredEntry));
	TimestampTz time;
	uint32 seconds;

	if (!stored)
		return fail(file->name, offset, "the file is missing or too short",
					damage);
	entry->hash = stored->hash;
	entry->previous = stored->previous;
	entry->position = (uint64) stored->position_high << 32 |
					  stored->position_low;
	if (parity(stored) != 0 || entry->previous >= number ||
		entry->position % 8 != 0 ||
		entry->position < file->header.begin_position)
		return fail(file->name, offset, "the entry is invalid", damage);

	seconds = stored->time >> 8;
	time = file->header.begin_time + seconds * USECS_PER_SEC;

	/*
	 * A time outside the field's range was stored as its first or last value.
	 */
	entry->earliest = seconds == 0 ? DT_NOBEGIN : time;
	entry->latest = seconds == MAX_SECONDS ? DT_NOEND : time + USECS_PER_SEC;
	return true;
}

/*
 * Compute the slots from the entries before a position, and count those.  If
 * an unsound entry stops it, damage->problem is set.
 */
uint32
mq_index_replay(const MqIndexFile *file, uint64 end, uint32 *slots,
				MqDamage *damage)
{
	uint64 last_position = 0;
	uint32 count;

	memset(slots, 0, mq_geometry->index_slots * sizeof(uint32));
	damage->problem = NULL;
	for (count = 0; count < mq_geometry->index_entries; count++)
	{
		MqIndexEntry entry;
		uint32 *slot;

		if (!mq_index_entry(file, count + 1, &entry, damage) ||
			entry.position >= end)
			break;
		slot = &slots[entry.hash % mq_geometry->index_slots];
		if (entry.previous != *slot || entry.position < last_position)
		{
			fail(file->name, mq_index_size(count), "the entry is out of order",
				 damage);
			break;
		}
		*slot = count + 1;
		last_position = entry.position;
	}
	return count;
}

static uint64
name_of(TimestampTz time)
{
	struct pg_tm tm;
	fsec_t microseconds;
	uint64 day;
	uint64 second;

	if (timestamp2tm(time, NULL, &tm, &microseconds, NULL, NULL) != 0 ||
		tm.tm_year < 1 || tm.tm_year > 9999)
		return 0;
	day = (tm.tm_year * 100 + tm.tm_mon) * 100 + tm.tm_mday;
	second = (tm.tm_hour * 100 + tm.tm_min) * 100 + tm.tm_sec;
	return (day * 1000000 + second) * 1000 + microseconds / 1000;
}

/*
 * A new file's name: the time, or a later one if that is needed to sort after
 * the previous file, as when the clock has been set back.
 */
static uint64
next_name(TimestampTz time, uint64 previous)
{
	for (int i = 0; i < 60000; i++, time += 1000)
		if (name_of(time) > previous)
			return name_of(time);
	return previous + 1;
}

/*
 * Create an empty file.  It counts once its header has been written.  Yields.
 */
void
mq_index_create(MqIndexFile *file, uint64 previous_name, uint64 position,
				TimestampTz time)
{
	uint64 size = mq_index_size(0);

	StaticAssertStmt(EMPTY_SLOT == 0xA5A5A5A5U, "memset writes empty slots");

	file->name = next_name(time, previous_name);
	file->header = (MqIndexHeader){0, 0, time, time, position, position};
	mq_file_allocate(mq_index_mapping(file->name), size);
	for (uint64 at = 0; at < size; at += FILL_BYTES)
	{
		uint64 length = Min(size - at, FILL_BYTES);

		memset(mq_file_writable(mq_index_mapping(file->name), at, length),
			   0xA5, length);
		mq_yield();
	}
}

void
mq_index_write_header(MqIndexFile *file)
{
	MqFile *mapping = mq_index_mapping(file->name);
	const char *stored = mq_file_bytes(mapping, 0, sizeof(MqIndexHeader));

	file->header.crc = header_crc(&file->header);
	if (stored && memcmp(stored, &file->header, sizeof(MqIndexHeader)) != 0)
		memcpy(mq_file_writable(mapping, 0, sizeof(MqIndexHeader)),
			   &file->header, sizeof(MqIndexHeader));
}

static uint32 *
writable_slots(MqFile *mapping)
{
	return (uint32 *) mq_file_writable(mapping, mq_index_slot_offset(0),
									   mq_geometry->index_slots *
										   sizeof(uint32));
}

static inline void
add_key(MqIndexHeader *header, volatile uint32 *slot, StoredEntry *stored,
		const MqIndexKey *key)
{
	int64 seconds = (Max(key->time, header->begin_time) - header->begin_time) /
					USECS_PER_SEC;
	StoredEntry entry = {key->hash, (uint32) key->position,
						 (uint32) (key->position >> 32),
						 (uint32) Min(seconds, MAX_SECONDS) << 8, 0};

	/*
	 * Read the slot by adding 0, so that a missing page takes one write fault,
	 * and not a read fault first: see mq_indexer_unmap().
	 */
	entry.previous = decode_slot(
		__atomic_fetch_add(slot, 0, __ATOMIC_RELAXED));
	entry.time |= parity(&entry);
	*stored = entry;
	pg_write_barrier();
	*slot = encode_slot(++header->count);
	header->end_time = Max(header->end_time, key->time);
}

/*
 * Add keys, in order of position.  Whatever can fail comes before the first is
 * added.
 */
void
mq_index_add(MqIndexFile *file, const MqIndexKey *keys, int count)
{
	MqFile *mapping = mq_index_mapping(file->name);
	uint32 slot_count = mq_geometry->index_slots;
	StoredEntry *entries;
	uint32 *slots;

	Assert(count > 0 && count <= MQ_MAX_INDEX_BATCH);
	Assert(file->header.count + count <= mq_geometry->index_entries);

	/*
	 * If the file has been replaced on disk, mapping a part unmaps all others.
	 * So provoke that before keeping any pointer.
	 */
	(void) writable_slots(mapping);
	entries = (StoredEntry *)
		mq_file_writable(mapping, mq_index_size(file->header.count),
						 count * sizeof(StoredEntry));
	slots = writable_slots(mapping);
	for (int i = 0; i < count; i++)
		__builtin_prefetch(&slots[keys[i].hash % slot_count], 1);
	for (int i = 0; i < count; i++)
		add_key(&file->header, &slots[keys[i].hash % slot_count], &entries[i],
				&keys[i]);
}

static void
restore_slots(const MqIndexFile *file, const uint32 *slots)
{
	uint32 *stored = writable_slots(mq_index_mapping(file->name));

	for (uint32 i = 0; i < mq_geometry->index_slots; i++)
		if (stored[i] != encode_slot(slots[i]))
			stored[i] = encode_slot(slots[i]);
}

/*
 * Cut a file that may be torn, or newer than a position, back to what is
 * sure.  Its header then says where indexing has to go on.
 */
void
mq_index_recover(MqIndexFile *file, uint64 end)
{
	MqIndexHeader *header = &file->header;
	uint32 *slots = palloc(mq_geometry->index_slots * sizeof(uint32));
	MqDamage ignored;
	MqIndexEntry entry;
	uint32 count = mq_index_replay(file, end, slots, &ignored);

	/* 1. Distrust the header's end if entries are lost, or it is too new. */
	if (count < header->count || header->end_position > end)
		header->end_position = header->begin_position;

	/* 2. Count in the sound entries that were added after the header. */
	for (uint32 number = header->count + 1; number <= count; number++)
		if (mq_index_entry(file, number, &entry, &ignored))
			header->end_time = Max(header->end_time, entry.latest);

	/*
	 * 3. The last message may have lost some of its entries, so drop them all.
	 */
	if (count > 0 && mq_index_entry(file, count, &entry, &ignored))
		header->end_position = Max(header->end_position, entry.position);
	while (count > 0 && mq_index_entry(file, count, &entry, &ignored) &&
		   entry.position >= header->end_position)
	{
		slots[entry.hash % mq_geometry->index_slots] = entry.previous;
		count--;
	}
	header->count = count;

	/* 4. Make the file agree. */
	restore_slots(file, slots);
	mq_index_write_header(file);
	mq_file_truncate(mq_index_mapping(file->name), mq_index_size(count));
	pfree(slots);
}
