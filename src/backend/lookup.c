/*
 * lookup.c
 *	  Finding a topic's messages by id or key, newest first.
 *
 * First comes the end of the commitlog that the index has not reached, then
 * each index file.  All that must be kept is the last position tried: when
 * the set of files changes, the search simply starts again below it.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "backend/scan.h"
#include "log/request.h"
#include "store/commitlog.h"
#include "store/hash.h"
#include "store/index.h"

struct MqLookup
{
	MqTopic *topic;
	MqLookupKind kind;
	const char *key;
	size_t length;
	bool by_id;
	pg_uuid_t id;
	uint32 hash;
	TimestampTz since;
	TimestampTz until;
	MqJudge judge;
	uint64 before; /* everything from here on has been tried */
	MqRecordCopy *copy;

	bool started;
	uint64 version; /* of the set of files that the rest refers to */
	uint64 generation;
	uint64 indexed;
	uint64 *tail; /* candidates beyond the index, oldest first */
	size_t tail_count;
	size_t tail_capacity;
	int file;	   /* in the chain; -1 when there are no more */
	bool in_file;  /* else its slot has yet to be read */
	uint32 number; /* the next entry */
};

/* Shared by this backend's lookups. */
static MqIndexChain chain;
static uint64 chain_version;
static bool chain_is_whole;

/* Returns how far the files reach. */
static uint64
refresh_chain(void)
{
	uint64 indexed = mq_get(&mq_shared->indexed);
	MqIndexChain fresh;
	MqIndexFile *files;

	if (chain_is_whole && mq_get(&mq_shared->index_version) == chain_version)
		return indexed;

	LWLockAcquire(&mq_shared->index_lock, LW_SHARED);
	chain_is_whole = false;
	mq_notice_file_changes();
	mq_index_chain(mq_get(&mq_shared->log_start), &fresh);
	while (fresh.count > 0 &&
		   fresh.files[fresh.count - 1].name > mq_shared->last_index_name)
		fresh.count--;
	files = MemoryContextAlloc(TopMemoryContext,
							   fresh.count * sizeof(MqIndexFile));
	memcpy(files, fresh.files, fresh.count * sizeof(MqIndexFile));
	if (chain.files)
		pfree(chain.files);
	chain = fresh;
	chain.files = files;
	chain_version = mq_get(&mq_shared->index_version);
	chain_is_whole = (chain.count > 0 ? files[chain.count - 1].name : 0) ==
					 mq_shared->last_index_name;
	indexed = mq_get(&mq_shared->indexed);
	LWLockRelease(&mq_shared->index_lock);
	if (chain_is_whole)
		return indexed;

	/* The commitlog can stand in for the rest, though slowly. */
	mq_meet_damage(&chain.end);
	return chain.count > 0 ? files[chain.count - 1].header.end_position : 0;
}

MqLookup *
mq_lookup_begin(MqTopic *topic, MqLookupKind kind, const char *key,
				size_t length, TimestampTz since, TimestampTz until)
{
	MqLookup *lookup = palloc(sizeof(MqLookup));

	if (topic)
		mq_wait_for_topic(topic);
	*lookup = (MqLookup){.topic = topic,
						 .kind = kind,
						 .key = key,
						 .length = length,
						 .since = since,
						 .until = until,
						 .copy = palloc(sizeof(MqRecordCopy)),
						 .before = mq_get(&mq_shared->applied)};
	if (topic)
		lookup->hash = mq_index_hash(topic->id, key, length);
	lookup->by_id = kind == MQ_BY_ID ||
					(kind == MQ_BY_ANY_KEY &&
					 mq_key_is_uuid(key, length, &lookup->id));
	if (kind == MQ_BY_ID)
		memcpy(&lookup->id, key, UUID_LEN);
	return lookup;
}

static bool
is_key(const MqLookup *lookup, const char *key, size_t length)
{
	return key && length == lookup->length &&
		   memcmp(key, lookup->key, length) == 0;
}

static bool
is_wanted(const MqLookup *lookup, const MqRecord *record)
{
	MqMessage message;

	if (record->topic != lookup->topic->id ||
		record->type != MQ_RECORD_MESSAGE || record->queue < 0 ||
		record->queue >= lookup->topic->head.queues)
		return false;
	mq_record_message(record, &message);
	if (lookup->by_id && memcmp(&message.head.id, &lookup->id, UUID_LEN) == 0)
		return true;
	if (lookup->kind != MQ_BY_ID &&
		is_key(lookup, message.key, message.head.key_length))
		return true;
	if (lookup->kind == MQ_BY_ANY_KEY)
		mq_foreach_extra_key(key, &message)
			if (is_key(lookup, key, strlen(key)))
				return true;
	return false;
}

static void
add_to_tail(MqLookup *lookup, uint64 position)
{
	if (lookup->tail_count == lookup->tail_capacity)
	{
		size_t bytes = Max(lookup->tail_capacity * 2, 16) * sizeof(uint64);

		lookup->tail = lookup->tail ?
						   repalloc_huge(lookup->tail, bytes) :
						   MemoryContextAlloc(GetMemoryChunkContext(lookup),
											  bytes);
		lookup->tail_capacity = bytes / sizeof(uint64);
	}
	lookup->tail[lookup->tail_count++] = position;
}

static void
start(MqLookup *lookup)
{
	MqLogScan scan;

	lookup->generation = mq_get(&mq_shared->file_generation);
	mq_notice_file_changes();
	lookup->indexed = refresh_chain();
	lookup->version = chain_version;
	lookup->file = chain.count - 1;
	lookup->in_file = false;
	lookup->tail_count = 0;
	lookup->started = true;

	mq_log_scan_begin(&scan,
					  Max(lookup->indexed, mq_get(&mq_shared->log_start)),
					  lookup->before);
	scan.trusted = mq_get(&mq_shared->trusted);
	for (uint64 at = scan.position; mq_log_scan_next(&scan);
		 at = scan.position)
	{
		CHECK_FOR_INTERRUPTS();
		if (!scan.record || is_wanted(lookup, scan.record))
			add_to_tail(lookup, at);
	}
}

/* Whether a file can hold anything for us.  The last one's ends are stale. */
static bool
is_relevant(const MqLookup *lookup)
{
	const MqIndexHeader *header = &chain.files[lookup->file].header;

	return header->begin_position < lookup->before &&
		   header->begin_time < lookup->until &&
		   (lookup->file == chain.count - 1 ||
			(header->end_time >= lookup->since &&
			 header->end_position > mq_get(&mq_shared->log_start)));
}

/* One step along the files; true if it found a candidate. */
static bool
step(MqLookup *lookup, uint64 *position)
{
	const MqIndexFile *file = &chain.files[lookup->file];
	MqIndexEntry entry;
	MqDamage damage;
	bool sound = true;

	if (!lookup->in_file)
	{
		lookup->number = 0;
		if (is_relevant(lookup))
			sound = mq_index_first(file, lookup->hash, &lookup->number,
								   &damage);
		lookup->in_file = true;
	}
	if (sound && lookup->number != 0)
		sound = mq_index_entry(file, lookup->number, &entry, &damage);

	/* A rebuild may have put another file under the same name. */
	if (lookup->generation != mq_get(&mq_shared->file_generation))
	{
		lookup->started = false;
		return false;
	}
	if (!sound && is_relevant(lookup))
		mq_meet_damage(&damage);

	if (!sound || lookup->number == 0 || entry.latest < lookup->since ||
		entry.position < mq_get(&mq_shared->log_start))
	{
		lookup->file--;
		lookup->in_file = false;
		return false;
	}
	lookup->number = entry.previous;
	*position = entry.position;
	return entry.hash == lookup->hash && entry.earliest < lookup->until &&
		   entry.position < Min(lookup->before, lookup->indexed);
}

/* Starts again only if it has to, since files may roll quickly. */
static bool
next_candidate(MqLookup *lookup, uint64 *position)
{
	for (;;)
	{
		CHECK_FOR_INTERRUPTS();
		if (!lookup->started || lookup->version != chain_version)
			start(lookup);
		if (lookup->tail_count > 0)
		{
			*position = lookup->tail[--lookup->tail_count];
			return true;
		}
		if (lookup->file < 0)
			return false;
		if (step(lookup, position))
			return true;
	}
}

static const MqRecord *
examine(MqLookup *lookup, uint64 position)
{
	uint64 decided = mq_get(&mq_shared->decided);
	MqDamage damage;
	const MqRecord *record = mq_commitlog_fetch(position, lookup->copy,
												&damage);
	MqEntry entry;
	MqFound found;

	if (!record && position >= mq_get(&mq_shared->log_start))
		mq_meet_damage(&damage);
	if (!record || !is_wanted(lookup, record) ||
		record->stored_at < lookup->since ||
		record->stored_at >= lookup->until)
		return NULL;

	/* Only the queue knows whether it aborted long ago. */
	found = mq_queue_entry(lookup->topic, record->queue, record->offset,
						   &entry, &damage);
	if (found == MQ_FOUND_DAMAGE)
		mq_meet_damage(&damage);
	if (found != MQ_FOUND ||
		mq_fate(&lookup->judge, record, decided) != MQ_COMMITTED)
		return NULL;
	return record;
}

const MqRecord *
mq_lookup_next(MqLookup *lookup, Snapshot snapshot)
{
	const MqRecord *record = NULL;
	uint64 position;

	lookup->judge.snapshot = snapshot;
	while (!record && lookup->topic && next_candidate(lookup, &position))
	{
		lookup->before = position;
		record = examine(lookup, position);
	}
	return record;
}
