/*
 * digest.c
 *	  What the writer remembers of the records that it has just applied.
 *
 * The indexer and the verdicts come to a record after it has left the
 * processor's cache, and would fault its page in to read a few bytes.  So
 * those bytes are noted while it is applied: its index keys, and the run of one
 * transaction's records that it belongs to.
 *
 * The notes are private, bounded and never needed.  Each says which positions
 * it covers, and what none covers is read from the commitlog.  Nothing here can
 * fail, so the troubles of the index stay out of the drain.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "log/write/digest.h"
#include "store/commitlog.h"

/* Enough for a full ring of keyed messages of 400 bytes. */
#define MAX_KEYS ((size_t) 128 * 1024)

/* Enough for 80,000 transactions a second. */
#define MAX_RUNS 4096

typedef struct Digest
{
	MqKeyDigest keys;

	/* A circle, in order of position; there may be gaps between runs. */
	MqRun runs[MAX_RUNS];
	uint64 first_run;
	uint64 end_run;
} Digest;

static Digest digest;

/* Once a record is left out, so are all until the keys have been taken. */
static void
add_keys(MqKeyDigest *keys, const MqRecord *record, uint64 after)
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
add_to_runs(const MqRecord *record, uint64 after)
{
	MqRun *last = &digest.runs[(digest.end_run - 1) % MAX_RUNS];
	uint64 count = digest.end_run - digest.first_run;
	bool is_settled = (record->flags & MQ_SETTLED) != 0;
	uint64 xid = is_settled ? 0 : record->xid;

	/* A verdict must read operations, to repeat them. */
	if (!is_settled && (xid == 0 || !mq_record_is_queued(record)))
		return;
	if (count > 0 && last->to == record->position && last->xid == xid)
		last->to = after;
	else if (count < MAX_RUNS)
		digest.runs[digest.end_run++ % MAX_RUNS] = (MqRun){record->position,
														   after, xid};
}

/* For records that have had their effect, once each and in order. */
void
mq_digest_add(char *data, size_t length)
{
	if (!digest.keys.keys)
		digest.keys.keys = MemoryContextAllocExtended(TopMemoryContext,
													  MAX_KEYS *
														  sizeof(MqIndexKey),
													  MCXT_ALLOC_NO_OOM);
	mq_foreach_record(record, data, length)
	{
		uint64 after = mq_commitlog_after(record);

		add_keys(&digest.keys, record, after);
		add_to_runs(record, after);
	}
}

/* The positions may come to hold other records. */
void
mq_digest_forget(void)
{
	(void) mq_digest_take_keys();
	digest.first_run = digest.end_run;
}

/* The keys noted since the last call.  They are good until the next apply. */
MqKeyDigest
mq_digest_take_keys(void)
{
	MqKeyDigest taken = digest.keys;

	digest.keys = (MqKeyDigest){.keys = taken.keys};
	return taken;
}

/* The run that holds a position, if one does.  Forgets those before it. */
bool
mq_digest_run_at(uint64 position, MqRun *run)
{
	for (; digest.first_run < digest.end_run; digest.first_run++)
	{
		*run = digest.runs[digest.first_run % MAX_RUNS];
		if (run->to > position)
			return run->from <= position;
	}
	return false;
}
