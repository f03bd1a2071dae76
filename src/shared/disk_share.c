/*
 * disk_share.c
 *	  Sharing the disk among the owners of topics.
 *
 * All sends stop at mqstore.max_size or mqstore.min_free_disk.  The last part
 * of the room before that is kept for owners who hold little, as in the budget
 * of shared memory, whose accounts serve here too.  So one whose messages pile
 * up is refused while the others go on.  An only owner may take it all.
 *
 * The writer adds each record to its account at once, and measures about once a
 * second what has gone.  So a count errs only on the high side.
 */
#include "postgres.h"

#include "settings.h"
#include "shared/disk_share.h"
#include "yield.h"

/* The reserve, as a fraction of all that the store could hold. */
#define RESERVE_FRACTION 16
#define MAX_RESERVE_BYTES (4096 * MQ_MEGABYTE)

/* The most that counts as holding little, as a fraction of the same. */
#define LITTLE_FRACTION 4

/* Count again what each owner's topics take.  For the writer.  Yields. */
void
mq_measure_owners(void)
{
	uint64 before[MQ_ACCOUNTS];
	uint64 found[MQ_ACCOUNTS] = {0};
	bool has_topics[MQ_ACCOUNTS] = {0};
	uint32 owners = 0;

	for (int i = 0; i < MQ_ACCOUNTS; i++)
		before[i] = pg_atomic_read_u64(&mq_shared->owners_disk[i]);
	mq_foreach_topic(topic)
	{
		int account = topic->charge.account;

		found[account] += mq_topic_disk_bytes(topic);
		owners += !has_topics[account];
		has_topics[account] = true;
		mq_yield();
	}

	/* What was charged during the yields stays. */
	for (int i = 0; i < MQ_ACCOUNTS; i++)
		pg_atomic_fetch_add_u64(&mq_shared->owners_disk[i],
								(int64) (found[i] - before[i]));
	mq_shared->owners = owners;
}

/* How much more could be sent before all are refused, and by which setting. */
uint64
mq_disk_room(const char **setting)
{
	uint64 free_bytes = mq_get(&mq_shared->free_bytes);
	uint64 room = free_bytes -
				  Min(free_bytes, mq_min_free_disk_mb * MQ_MEGABYTE);
	uint64 max_size = mq_max_size_mb * MQ_MEGABYTE;
	uint64 used;

	*setting = "mqstore.min_free_disk";
	if (mq_max_size_mb < 0)
		return Min(room, MQ_MAX_COUNTER);
	used = mq_disk_bytes();
	used = Min(used, max_size);
	if (max_size - used <= room)
		*setting = "mqstore.max_size";
	return Min(room, max_size - used);
}

static uint64
reserve_of(uint64 capacity)
{
	return mq_shared->owners > 1 ?
			   Min(capacity / RESERVE_FRACTION, MAX_RESERVE_BYTES) :
			   0;
}

/*
 * Whether some owner's sends may be refused for the others' sake, or soon
 * will.
 */
bool
mq_disk_is_rationed(void)
{
	const char *ignored;
	uint64 room = mq_disk_room(&ignored);

	return room < 2 * reserve_of(mq_disk_bytes() + room);
}

/* Of all the topics that have this one's database and owner. */
uint64
mq_owner_disk_bytes(const MqTopic *topic)
{
	return pg_atomic_read_u64(&mq_shared->owners_disk[topic->charge.account]);
}

/*
 * Whether a topic's owner may send so many more bytes.  Within the reserve,
 * only one who holds little may.  "Little" shrinks with the room, so that some
 * always remains for the next such owner.
 */
bool
mq_owner_has_disk_for(const MqTopic *topic, uint64 more_bytes)
{
	const char *ignored;
	uint64 room = mq_disk_room(&ignored);
	uint64 capacity;
	uint64 reserve;

	if (likely(room >= MAX_RESERVE_BYTES + more_bytes))
		return true;
	capacity = mq_disk_bytes() + room;
	reserve = reserve_of(capacity);
	room -= Min(room, more_bytes);
	return room >= reserve ||
		   mq_owner_disk_bytes(topic) + more_bytes <=
			   (double) capacity / LITTLE_FRACTION * room / reserve;
}
