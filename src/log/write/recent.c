/*
 * recent.c
 *	  What the writer remembers of the records that it has just applied.
 *
 * The indexer and the verdicts come to a record after it has left the
 * processor's cache, and would fault its page in to read a few bytes.  So
 * those bytes are noted while it is applied: its index keys, and the stretch
 * of one transaction's records that it belongs to.
 *
 * The notes are private, bounded and never needed.  Each says which positions
 * it covers, and what none covers is read from the commitlog.  Nothing here can
 * fail, so the troubles of the index stay out of the drain.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "log/write/recent.h"
#include "store/commitlog.h"

/* Enough for a full ring of keyed messages of 400 bytes. */
#define MAX_KEYS ((size_t) 128 * 1024)

/* Enough for 80,000 transactions a second. */
#define MAX_STRETCHES 4096

typedef struct Recent
{
	MqRecentKeys keys;

	/* A circle, in order of position; there may be gaps between stretches. */
	MqRecentStretch stretches[MAX_STRETCHES];
	uint64 first_stretch;
	uint64 end_stretch;
} Recent;

static Recent recent;

/*
 * Note a record's keys.  The notes must have no gap, so once a record is left
 * out, so are all others until the indexer has fetched them.
 */
static void
add_keys(MqRecentKeys *keys, const MqRecord *record, uint64 after)
{
	uint32 hashes[MQ_MAX_INDEX_KEYS];
	int count;

	if (keys->from == keys->to)
		keys->from = keys->to = record->position;
	if (!keys->keys || keys->to != record->position ||
		keys->count + MQ_MAX_INDEX_KEYS > MAX_KEYS)
		return;
	count = mq_index_hashes(record, hashes);
	for (int i = 0; i < count; i++)
		keys->keys[keys->count++] = (MqIndexKey){hashes[i], record->position,
												 record->stored_at};
	keys->to = after;
}

static void
add_to_stretches(const MqRecord *record, uint64 after)
{
	MqRecentStretch *last =
		&recent.stretches[(recent.end_stretch - 1) % MAX_STRETCHES];
	uint64 count = recent.end_stretch - recent.first_stretch;
	bool is_settled = (record->flags & MQ_SETTLED) != 0;
	uint64 xid = is_settled ? 0 : record->xid;

	/* A verdict must read operations, to repeat them. */
	if (!is_settled && (xid == 0 || !mq_record_is_queued(record)))
		return;
	if (count > 0 && last->to == record->position && last->xid == xid)
		last->to = after;
	else if (count < MAX_STRETCHES)
		recent.stretches[recent.end_stretch++ % MAX_STRETCHES] =
			(MqRecentStretch){record->position, after, xid};
}

/* For records that have had their effect, once each and in order. */
void
mq_recent_add(char *data, size_t length)
{
	if (!recent.keys.keys)
		recent.keys.keys = MemoryContextAllocExtended(TopMemoryContext,
													  MAX_KEYS *
														  sizeof(MqIndexKey),
													  MCXT_ALLOC_NO_OOM);
	mq_foreach_record(record, data, length)
	{
		uint64 after = mq_commitlog_after(record);

		add_keys(&recent.keys, record, after);
		add_to_stretches(record, after);
	}
}

/* Drop all notes, since their positions may come to hold other records. */
void
mq_recent_forget(void)
{
	(void) mq_recent_take_keys();
	recent.first_stretch = recent.end_stretch;
}

/* The keys noted since the last call.  They are good until the next apply. */
MqRecentKeys
mq_recent_take_keys(void)
{
	MqRecentKeys taken = recent.keys;

	recent.keys = (MqRecentKeys){.keys = taken.keys};
	return taken;
}

/* The stretch that holds a position, if one does.  Forgets those before it. */
bool
mq_recent_stretch_at(uint64 position, MqRecentStretch *stretch)
{
	for (; recent.first_stretch < recent.end_stretch; recent.first_stretch++)
	{
		*stretch = recent.stretches[recent.first_stretch % MAX_STRETCHES];
		if (stretch->to > position)
			return stretch->from <= position;
	}
	return false;
}
