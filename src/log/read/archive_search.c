/*
 * archive_search.c
 *	  The archived messages whose id or key has some hash, newest first.
 *
 * When the topic gets another list, the search starts again below the last
 * position that it tried.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "log/read/archive.h"
#include "log/read/archive_search.h"
#include "store/archive_file.h"

static MqFound
next_segment(MqArchiveSearch *search, MqFound found)
{
	search->segments--;
	search->keys = 0;
	return found;
}

/* The bucket's next key with the hash, or NULL. */
static const MqKey *
next_key(MqArchiveSearch *search, const MqKey *keys, uint32 count)
{
	while (search->keys < count)
		if (keys[count - ++search->keys].hash == search->hash)
			return &keys[count - search->keys];
	return NULL;
}

static MqFound
read_key(MqArchiveSearch *search, const MqSegment *segment, const MqKey *key,
		 const MqRecord **record, MqDamage *damage)
{
	const MqBlockEntry *block =
		mq_segment_block(segment, key->place >> MQ_SLOT_BITS, damage);
	uint32 slot = key->place % MQ_MAX_BLOCK_SLOTS;
	const MqSlot *slots;
	MqFound found;
	int64 offset;
	int queue;

	if (!block)
		return MQ_FOUND_DAMAGE;
	if (slot >= block->count || block->first_position >= search->before ||
		block->last_at < search->since || block->first_at >= search->until ||
		block->last_offset < mq_queue_min(search->topic, block->queue))
		return MQ_FOUND_TOMBSTONE;
	slots = mq_segment_slots(segment, block, damage);
	if (!slots)
		return MQ_FOUND_DAMAGE;
	offset = block->first_offset + slots[slot].distance;
	if (offset < mq_queue_min(search->topic, block->queue))
		return MQ_FOUND_TOMBSTONE;
	queue = block->queue;
	found = mq_archive_read(search->topic, queue, offset, false, record,
							damage);
	search->is_recalled = found == MQ_FOUND_TOMBSTONE;
	return search->is_recalled &&
				   mq_unseen_remover(search->visibility, queue, offset) != 0 ?
			   mq_archive_read(search->topic, queue, offset, true, record,
							   damage) :
			   found;
}

/* Try one key, or finish with one segment.  A tombstone stands for "not this". */
static MqFound
step(MqArchiveSearch *search, const MqList *list, const MqRecord **record,
	 MqDamage *damage)
{
	const MqSegmentHead *head = mq_list_segment(list, search->segments - 1);
	uint32 bucket = mq_bucket_of(search->hash, head->bucket_bits);
	const MqKey *keys;
	const MqKey *key;
	MqSegment segment;
	uint32 count;

	if (head->first_position >= search->before ||
		head->last_at < search->since || head->first_at >= search->until)
		return next_segment(search, MQ_FOUND_TOMBSTONE);
	if (!mq_segment_open(search->topic->dir, list, head, &segment, damage))
		return next_segment(search, MQ_FOUND_DAMAGE);

	/* A bucket is checked once, since a frequent key makes it large. */
	keys = mq_segment_bucket(&segment, bucket, search->keys == 0, &count,
							 damage);
	if (!keys)
		return next_segment(search, MQ_FOUND_DAMAGE);
	key = next_key(search, keys, count);
	if (!key)
		return next_segment(search, MQ_FOUND_TOMBSTONE);
	return read_key(search, &segment, key, record, damage);
}

/*
 * Read the next message with the hash that is still in its queue, or report
 * damage, after which the search can go on.  MQ_FOUND_EXPIRED is the end.
 */
MqFound
mq_archive_search(MqArchiveSearch *search, const MqRecord **record,
				  MqDamage *damage)
{
	pg_atomic_uint64 *current = &search->topic->archive.list;

	for (;;)
	{
		uint64 number = mq_get(current);
		const MqList *list;
		MqFound found = MQ_FOUND_DAMAGE;

		CHECK_FOR_INTERRUPTS();
		if (number == 0 || (number == search->list && search->segments == 0))
			return MQ_FOUND_EXPIRED;
		list = mq_archive_list(search->topic, damage);
		if (number != mq_get(current))
			continue;
		if (number != search->list || !list)
		{
			search->list = number;
			search->segments = list ? list->segments : 0;
			search->keys = 0;
		}
		if (search->segments > 0)
			found = step(search, list, record, damage);
		if (found == MQ_FOUND && (*record)->position < search->before)
		{
			search->before = (*record)->position;
			return found;
		}
		if (found == MQ_FOUND_DAMAGE && number == mq_get(current))
			return found;
	}
}
