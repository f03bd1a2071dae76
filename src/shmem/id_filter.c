/*
 * id_filter.c
 *	  Which ids a topic surely does not have.
 *
 * A Bloom filter with all bits of an id in one word, so that a lookup costs one
 * cache miss, where the index costs one for each entry of a slot.  The server's
 * own Bloom filter can be neither shared nor kept to one word.
 *
 * Once complete, it has the id of every waiting or queued message whose sender
 * has committed, prepared, or given up its reservation.  A sender adds its ids
 * after it has appended them.  The worker creates the bits, and then scans all
 * that has been appended.  So one of the two does, whichever comes first.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "shmem/id_filter.h"
#include "shmem/id_hash.h"

#define BITS_PER_ID 4

typedef struct Bits
{
	MqBlock block;
	pg_atomic_uint64 words[FLEXIBLE_ARRAY_MEMBER];
} Bits;

static size_t
bits_size(uint64 words)
{
	return offsetof(Bits, words) + words * sizeof(pg_atomic_uint64);
}

void
mq_id_filter_init(MqIdFilter *filter, int tranche)
{
	LWLockInitialize(&filter->lock, tranche);
	pg_atomic_init_u64(&filter->added, 0);
	pg_atomic_init_u32(&filter->lookups, 0);
}

static uint64
index_of(const MqIdFilter *filter, uint64 hash)
{
	return (hash >> 32) * filter->words >> 32;
}

/* An id's word, and its bits there.  Needs the lock. */
static pg_atomic_uint64 *
word_of(const MqIdFilter *filter, const pg_uuid_t *id, uint64 *mask)
{
	uint64 hash = mq_id_hash(id);
	Bits *bits = mq_area_address(filter->bits);

	*mask = 0;
	for (int i = 0; i < BITS_PER_ID; i++)
		*mask |= UINT64CONST(1) << (hash >> 6 * i & 63);
	return &bits->words[index_of(filter, hash)];
}

/*
 * The id will soon be looked up or added.  Needs no lock: at worst it fetches
 * another word of the main segment.
 */
void
mq_id_filter_prefetch(const MqIdFilter *filter, const pg_uuid_t *id)
{
	uint64 at = filter->bits + bits_size(index_of(filter, mq_id_hash(id)));

	if (filter->words > 0 && at < mq_area_bytes)
		__builtin_prefetch(mq_area_base + at);
}

/*
 * Add some ids.  Prefetching them all first lets their cache misses overlap.
 */
void
mq_id_filter_add(MqIdFilter *filter, const pg_uuid_t *ids, int count)
{
	int added = 0;

	for (int i = 0; i < count; i++)
		mq_id_filter_prefetch(filter, &ids[i]);
	LWLockAcquire(&filter->lock, LW_SHARED);
	for (int i = 0; i < count && filter->words > 0; i++)
	{
		uint64 mask;
		pg_atomic_uint64 *word = word_of(filter, &ids[i], &mask);

		Assert(mq_id_is_filtered(&ids[i]));
		added += (pg_atomic_fetch_or_u64(word, mask) & mask) != mask;
	}
	pg_atomic_fetch_add_u64(&filter->added, added);
	LWLockRelease(&filter->lock);
}

/* True if the topic surely lacks the id; false if it may have it. */
bool
mq_id_filter_lacks(MqIdFilter *filter, const pg_uuid_t *id)
{
	bool lacks = false;

	if (!mq_id_is_filtered(id))
		return false;
	pg_atomic_fetch_add_u32(&filter->lookups, 1);
	LWLockAcquire(&filter->lock, LW_SHARED);
	if (filter->is_complete)
	{
		uint64 mask;
		pg_atomic_uint64 *word = word_of(filter, id, &mask);

		lacks = (pg_atomic_read_u64(word) & mask) != mask;
	}
	LWLockRelease(&filter->lock);
	return lacks;
}

static void
set_bits(MqIdFilter *filter, const Bits *bits, uint32 words)
{
	LWLockAcquire(&filter->lock, LW_EXCLUSIVE);
	filter->bits = bits ? bits->block.self : InvalidDsaPointer;
	filter->words = words;
	filter->is_complete = false;
	pg_atomic_write_u64(&filter->added, 0);
	LWLockRelease(&filter->lock);
}

/*
 * Give the filter its bits, to which senders add from now on.  Lookups ignore
 * them until mq_id_filter_complete().  False if the budget has no room.
 */
bool
mq_id_filter_create(MqIdFilter *filter, uint64 words)
{
	Bits *bits = bits_size(words) > MaxAllocSize ?
					 NULL :
					 mq_area_try_allocate(MQ_SHARE_FILTERS, bits_size(words));

	Assert(filter->words == 0 && words > 0);
	if (!bits)
		return false;
	for (uint64 i = 0; i < words; i++)
		pg_atomic_init_u64(&bits->words[i], 0);
	set_bits(filter, bits, words);
	return true;
}

void
mq_id_filter_complete(MqIdFilter *filter)
{
	Assert(filter->words > 0);
	LWLockAcquire(&filter->lock, LW_EXCLUSIVE);
	filter->is_complete = true;
	LWLockRelease(&filter->lock);
}

void
mq_id_filter_drop(MqIdFilter *filter)
{
	Bits *bits = mq_area_address(filter->bits);
	size_t size = bits_size(filter->words);

	if (!bits)
		return;
	set_bits(filter, NULL, 0);
	mq_area_free(MQ_SHARE_FILTERS, bits, size);
}
