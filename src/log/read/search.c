/*
 * search.c
 *	  Finding a topic's messages by id or key, newest first.
 *
 * First comes the end of the commitlog that the index has not reached, then
 * each index file, then the archive.  All that must be kept is the last
 * position tried: when the set of files changes, the search simply starts
 * again below it.
 *
 * Delayed and prepared messages have hashes, and a search, of their own.  One
 * may be appended again meanwhile, above where the search began, so it then
 * makes another pass over what is new.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "array.h"
#include "fault.h"
#include "log/read/archive_search.h"
#include "log/read/reader.h"
#include "log/read/recall.h"
#include "log/read/search.h"
#include "log/request.h"
#include "log/xact_status.h"
#include "settings.h"
#include "shared/key_floors.h"
#include "shared/log_extent.h"
#include "shared/removal_history.h"
#include "shared/time_runs.h"
#include "store/commitlog.h"
#include "store/files/readers.h"
#include "store/hash.h"

/* A search looks for its key's floor once it has met so many dead records. */
#define MANY_DEAD 4

/* What a probe may spend, in index entries.  The archive has to be unpacked. */
#define PROBE_BUDGET 200
#define ARCHIVED_COST 25

/* The rest of a search among waiting messages. */
typedef struct Waiting
{
	uint64 from; /* the positions of this pass */
	uint64 to;
	uint64 extent_version; /* when it began */
	uint64 sheddings;	   /* likewise */
	int64 delayed_end;
	bool may_have_moved;
} Waiting;

struct MqSearch
{
	MqTopic *topic;
	MqSought sought;
	MqVisibility *visibility; /* for what it recalls; or NULL */
	uint32 hash;
	uint64 before;		/* everything from here on has been tried */
	MqRecordCopy *copy; /* NULL until it is needed */
	Waiting *waiting;	/* NULL for a search of the numbered queues */

	/* See key_floors.c. */
	int64 dead;
	uint64 floor;
	uint64 lowest; /* position of a message found, or else where it began */

	bool is_past;  /* all that is left is older than "since", or has gone */
	bool is_probe; /* it reports no damage */
	bool started;
	uint64 version; /* of the set of files that the rest refers to */
	uint64 generation;
	uint64 indexed;
	uint64 *tail; /* candidates beyond the index, oldest first */
	size_t tail_count;
	int file;	   /* in the chain; -1 when there are no more */
	bool in_file;  /* else its slot has yet to be read */
	uint32 number; /* the next entry */

	MqArchiveSearch archive; /* has a topic once the commitlog is done with */
};

/* Shared by this process's searches. */
static MqIndexChain chain;
static uint64 chain_version;
static bool chain_is_whole;

/*
 * Needs the index lock.  A gap is forgotten once log_start has passed it, and
 * would look like a missing file to whoever has the older log_start.
 */
void
mq_present_index_chain(MqIndexChain *present)
{
	for (;;)
	{
		uint64 extent = mq_log_extent_version();
		uint64 log_start = mq_get(&mq_shared->log_start);

		MQ_FAULT("index_chain");
		mq_index_chain(log_start, present);
		if (extent == mq_log_extent_version())
			return;
		pfree(present->files);
	}
}

/* Returns how far the files reach. */
static uint64
refresh_chain(bool is_probe)
{
	uint64 indexed = mq_get(&mq_shared->indexed);
	MqIndexChain fresh;
	MqIndexFile *files;

	if (chain_is_whole && mq_get(&mq_shared->index_version) == chain_version)
		return indexed;

	LWLockAcquire(&mq_shared->index_lock, LW_SHARED);
	chain_is_whole = false;
	mq_notice_file_changes();
	mq_present_index_chain(&fresh);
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
	if (chain_is_whole || is_probe)
		return indexed;

	/* The commitlog can stand in for the rest, though slowly. */
	mq_meet_damage(&chain.end);
	return chain.count > 0 ? files[chain.count - 1].header.end_position : 0;
}

/* With a visibility, it also finds the removed messages that that recalls. */
MqSearch *
mq_search_begin(MqTopic *topic, const MqSought *sought,
				MqVisibility *visibility)
{
	MqSearch *search = palloc(sizeof(MqSearch));

	mq_wait_for_topic(topic);
	*search = (MqSearch){.topic = topic,
						 .sought = *sought,
						 .visibility = visibility,
						 .hash = mq_index_hash(topic->id, sought->key,
											   sought->length),
						 .before = mq_get(&mq_shared->applied)};
	search->lowest = search->before;
	return search;
}

static MqFloorKey
floor_key(const MqSearch *search)
{
	const unsigned char *key = (const unsigned char *) search->sought.key;
	int length = search->sought.length;

	return (MqFloorKey){.hashes = {hash_bytes_extended(key, length, 0),
								   hash_bytes_extended(key, length, 1)},
						.topic = search->topic->id,
						.kind = search->sought.kind * 2 +
								(search->waiting != NULL)};
}

static void
meet_dead(MqSearch *search)
{
	MqFloorKey key;

	if (++search->dead != MANY_DEAD)
		return;
	key = floor_key(search);
	search->floor = mq_key_floor(&key);

	/* What is dead for others may not be for this snapshot. */
	if (mq_recall_is_needed(search->visibility))
		search->floor = 0;
}

/* For a search that has ended, if it has left nothing out. */
static void
note_floor(const MqSearch *search)
{
	MqFloorKey key;

	if (search->dead < MANY_DEAD || mq_skip_damaged ||
		search->sought.since != DT_NOBEGIN || search->sought.until != DT_NOEND)
		return;
	key = floor_key(search);
	mq_key_floor_set(&key, search->lowest);
}

static bool
is_wanted(const MqSearch *search, const MqRecord *record)
{
	MqMessage message;

	if (record->topic != search->topic->id || (record->flags & MQ_ERASED) ||
		record->type != MQ_RECORD_MESSAGE ||
		(record->queue < 0) != (search->waiting != NULL) ||
		record->queue >= search->topic->head.queues)
		return false;
	mq_record_message(record, &message);
	return mq_is_sought(&search->sought, &message);
}

static void
add_to_tail(MqSearch *search, uint64 position)
{
	search->tail = mq_grow_array(GetMemoryChunkContext(search), search->tail,
								 search->tail_count, sizeof(uint64));
	search->tail[search->tail_count++] = position;
}

static void
start(MqSearch *search)
{
	MqLogScan scan;

	search->generation = mq_get(&mq_shared->file_generation);
	mq_notice_file_changes();
	search->indexed = refresh_chain(search->is_probe);
	search->version = chain_version;
	search->file = chain.count - 1;
	search->in_file = false;
	search->tail_count = 0;
	search->started = true;

	mq_log_scan_begin(&scan, mq_log_skip_gone(search->indexed),
					  search->before);
	scan.trusted = mq_get(&mq_shared->trusted);
	for (uint64 at = scan.position; mq_log_scan_next(&scan);
		 at = scan.position)
	{
		CHECK_FOR_INTERRUPTS();
		if (!scan.record || is_wanted(search, scan.record))
			add_to_tail(search,
						scan.record ? scan.record->position : mq_skip_gap(at));
		MQ_FAULT("search_tail");
		scan.position = mq_log_skip_gone(scan.position);
	}
}

/*
 * Whether a file can hold anything for us.  One that covers only what has gone
 * may be deleted at any moment, so ask before each read.  The last one's ends are
 * stale.
 */
static bool
is_relevant(const MqSearch *search)
{
	const MqIndexHeader *header = &chain.files[search->file].header;
	bool is_last = search->file == chain.count - 1;

	return header->begin_position < search->before &&
		   (is_last || header->end_time >= search->sought.since) &&
		   mq_log_has_any(header->begin_position,
						  is_last ? search->indexed : header->end_position);
}

/* One step along the files; true if it found a candidate. */
static bool
step(MqSearch *search, uint64 *position)
{
	const MqIndexFile *file = &chain.files[search->file];
	MqIndexEntry entry;
	MqDamage damage;
	bool sound = true;

	if (!is_relevant(search))
		search->number = 0;
	else if (!search->in_file)
		sound = mq_index_first(file, search->hash, &search->number, &damage);
	search->in_file = true;
	if (sound && search->number != 0)
		sound = mq_index_entry(file, search->number, &entry, &damage);

	/* A rebuild may have put another file under the same name. */
	if (search->generation != mq_get(&mq_shared->file_generation))
	{
		search->started = false;
		return false;
	}
	if (!sound && !search->is_probe && is_relevant(search))
		mq_meet_damage(&damage);

	if (!sound || search->number == 0 ||
		entry.position < mq_get(&mq_shared->log_start))
	{
		search->file--;
		search->in_file = false;
		return false;
	}
	search->number = entry.previous;
	*position = entry.position;
	return entry.hash == search->hash &&
		   entry.earliest < search->sought.until &&
		   entry.position < Min(search->before, search->indexed);
}

/* Starts again only if it has to, since files may roll quickly. */
static bool
next_candidate(MqSearch *search, uint64 *position)
{
	for (;;)
	{
		CHECK_FOR_INTERRUPTS();
		if (!search->started || search->version != chain_version ||
			(search->file >= 0 &&
			 search->generation != mq_get(&mq_shared->file_generation)))
			start(search);
		if (search->tail_count > 0)
		{
			*position = search->tail[--search->tail_count];
			return true;
		}
		if (search->file < 0)
			return false;
		if (step(search, position))
			return true;
	}
}

static bool
is_in_time_and_wanted(const MqSearch *search, const MqRecord *record)
{
	return is_wanted(search, record) &&
		   record->stored_at >= search->sought.since &&
		   record->stored_at < search->sought.until;
}

/* Whether one of the topic's messages, and all before it, are too old. */
static bool
is_past_since(const MqSearch *search, const MqRecord *record)
{
	TimestampTz since = search->sought.since;
	MqTimeRuns runs;
	int i = 0;

	if (record->stored_at >= since || record->topic != search->topic->id ||
		record->queue < 0)
		return false;
	runs = mq_time_runs_of(search->topic);
	for (; i + 1 < runs.count && runs.items[i + 1].from <= record->position;
		 i++)
		if (runs.items[i].high >= since)
			return false;
	return record->stored_at + runs.items[i].slack < since;
}

static bool
examine(MqSearch *search, uint64 position, MqMessage *message)
{
	MqDamage damage;
	const MqRecord *record;
	MqEntry entry;
	MqFound found;

	if (!search->copy)
		search->copy = MemoryContextAlloc(GetMemoryChunkContext(search),
										  sizeof(MqRecordCopy));
	record = mq_commitlog_fetch(position,
								mq_get(&mq_shared->applied) -
									mq_get(&mq_shared->log_start),
								search->copy, &damage);

	/* If its file has just gone, the archive may have it. */
	if (!record && !mq_log_has(position))
		return false;
	search->before = position;
	if (!record)
		mq_meet_damage(&damage);
	search->is_past = record && is_past_since(search, record);
	if (!record || !is_in_time_and_wanted(search, record))
		return false;
	mq_record_message(record, message);

	/* Only the queue knows whether it aborted long ago. */
	found = mq_queue_entry(search->topic, record->queue, record->offset,
						   &entry, &damage);
	message->is_recalled = found == MQ_FOUND_TOMBSTONE &&
						   mq_unseen_remover(search->visibility,
											 message->address.queue,
											 message->address.offset) != 0;
	if (message->is_recalled)
		return true;
	if (found == MQ_FOUND_DAMAGE)
		mq_meet_damage(&damage);
	else if (found != MQ_FOUND)
		meet_dead(search);

	/* Redo can have retired this entry, and not yet shown its successor. */
	if (search->waiting && found == MQ_FOUND_TOMBSTONE)
		mq_wait_while_half_applied();

	/* Whoever reschedules a message sends it again under its id. */
	if (search->waiting &&
		(found != MQ_FOUND || search->sought.kind == MQ_BY_ID))
		search->waiting->may_have_moved = true;
	return found == MQ_FOUND;
}

static bool
next_archived(MqSearch *search, MqMessage *message)
{
	const MqRecord *record;
	MqDamage damage;
	MqFound found;

	while ((found = mq_archive_search(&search->archive, &record, &damage)) !=
		   MQ_FOUND_EXPIRED)
	{
		if (found == MQ_FOUND_DAMAGE)
			mq_meet_damage(&damage);
		else if (is_in_time_and_wanted(search, record))
		{
			mq_record_message(record, message);
			message->is_recalled = search->archive.is_recalled;
			return true;
		}
	}
	return false;
}

static void
begin_pass(MqSearch *search, uint64 from)
{
	Waiting *waiting = search->waiting;

	waiting->extent_version = mq_log_extent_version();
	waiting->sheddings = mq_last_shedding().count;
	waiting->delayed_end = mq_queue_next(search->topic, MQ_DELAYED_QUEUE);
	waiting->may_have_moved = false;
	mq_wait_for_topic(search->topic);
	waiting->from = from;
	waiting->to = search->before = mq_get(&mq_shared->applied);
	search->started = false;
}

static bool
is_empty(MqTopic *topic, int queue)
{
	int64 min = mq_queue_min(topic, queue);

	return min == mq_queue_end(topic, queue);
}

/*
 * A search among the delayed and prepared messages; NULL if there are none.
 * One that leaves them meanwhile is found by a search of the queues that begins
 * after this one has ended.  One that stays is found once, or twice if it is
 * appended again.
 */
MqSearch *
mq_search_waiting(MqTopic *topic, const MqSought *sought)
{
	MqSearch *search;

	/* In the order in which a message passes through them. */
	if (is_empty(topic, MQ_PREPARED_QUEUE) &&
		is_empty(topic, MQ_DELAYED_QUEUE))
		return NULL;
	search = mq_search_begin(topic, sought, NULL);
	search->hash = mq_waiting_hash(search->hash);
	search->waiting = palloc0(sizeof(Waiting));
	begin_pass(search, 0);
	MQ_FAULT("search_waiting");
	return search;
}

static bool
needs_another_pass(const MqSearch *search)
{
	const Waiting *waiting = search->waiting;

	/* A record that has been erased, or whose file has gone, gives no sign. */
	return waiting->delayed_end <
			   mq_queue_end(search->topic, MQ_DELAYED_QUEUE) &&
		   (waiting->may_have_moved ||
			waiting->extent_version != mq_log_extent_version() ||
			waiting->sheddings != mq_last_shedding().count);
}

static bool
next_waiting(MqSearch *search, MqMessage *message)
{
	Waiting *waiting = search->waiting;

	for (;;)
	{
		uint64 position;

		while (next_candidate(search, &position) &&
			   position >= Max(waiting->from, search->floor))
			if (mq_log_has(position) && examine(search, position, message))
				return true;
		if (!needs_another_pass(search))
			return false;
		begin_pass(search, waiting->to);
	}
}

static bool
next_message(MqSearch *search, MqMessage *message)
{
	uint64 position;

	if (!search)
		return false;
	if (search->waiting)
		return next_waiting(search, message);
	while (!search->archive.topic && !search->is_past &&
		   next_candidate(search, &position) &&
		   position >= mq_get(&mq_shared->cleaned))
	{
		search->is_past = position < search->floor;
		if (!search->is_past && examine(search, position, message))
			return true;
	}
	if (search->is_past)
		return false;
	if (!search->archive.topic)
		search->archive = (MqArchiveSearch){.topic = search->topic,
											.hash = search->hash,
											.since = search->sought.since,
											.until = search->sought.until,
											.before = search->before,
											.visibility = search->visibility};
	return next_archived(search, message);
}

/* False if it has gone meanwhile. */
static bool
read_again(const MqSearch *search, MqMessage *message)
{
	const MqRecord *record = mq_read_even_removed(search->topic,
												  message->address.queue,
												  message->address.offset);

	if (!record)
		return false;
	mq_record_message(record, message);
	message->is_recalled = !mq_queue_has(search->topic, message->address.queue,
										 message->address.offset);
	return true;
}

/*
 * Read the next older message that has the key and is in its queue.  Its
 * sender may still be running, or have aborted since the last verdict.
 */
bool
mq_search_next(MqSearch *search, MqMessage *message)
{
	MqDecided decided = mq_decided();
	bool result;

	mq_begin_reading();
	do
		result = next_message(search, message);
	while (search && mq_require_recallable(search->visibility) && result &&
		   !read_again(search, message));
	message->decided = decided;
	if (result)
		search->lowest = Min(search->lowest, message->address.position);
	else if (search)
		note_floor(search);
	mq_end_reading();
	return result;
}

/*
 * For the planner: about how many queued messages have the key, by the index
 * alone.  If there may be more, *stopped_at is the position of the oldest that
 * was counted, and otherwise 0.
 */
int
mq_search_probe(MqTopic *topic, const MqSought *sought, uint64 *stopped_at)
{
	MqSearch *search = mq_search_begin(topic, sought, NULL);
	MqArchiveSearch archive = {.topic = topic,
							   .hash = search->hash,
							   .since = DT_NOBEGIN,
							   .until = DT_NOEND};
	int budget = PROBE_BUDGET;
	const MqRecord *record;
	uint64 position = 0;
	MqDamage ignored;
	int count = 0;

	search->is_probe = true;
	mq_begin_reading();
	for (;
		 budget > 0 && next_candidate(search, &position) &&
		 position >= search->floor && position >= mq_get(&mq_shared->cleaned);
		 budget--)
	{
		search->before = position;
		meet_dead(search); /* as it may be, so learn the floor */
		count++;
	}
	archive.before = search->before;
	for (; budget > 0 &&
		   mq_archive_search(&archive, &record, &ignored) == MQ_FOUND;
		 budget -= ARCHIVED_COST)
	{
		position = record->position;
		count++;
	}
	mq_end_reading();
	*stopped_at = budget <= 0 ? position : 0;
	return count;
}
