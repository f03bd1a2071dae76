/*
 * log_gaps.c
 *	  The commitlog files that have gone while older ones have had to stay.
 *
 * Nearly always there are none.  The writer enters a gap before the mark that
 * deletes its files, and every scan of the commitlog steps over it.
 */
#include "postgres.h"

#include "store/log_gaps.h"

MqSharedGaps *mq_shared_gaps;

void
mq_gaps_init(void)
{
	pg_atomic_init_u64(&mq_shared_gaps->end, 0);
	mq_shared_gaps->version = 0;
	SpinLockInit(&mq_shared_gaps->mutex);
	mq_shared_gaps->gaps.count = 0;
}

static void
copy_gaps(MqGaps *to, const MqGaps *from)
{
	to->count = from->count;
	memcpy(to->items, from->items, from->count * sizeof(MqGap));
}

void
mq_gaps_read(MqGaps *copy)
{
	SpinLockAcquire(&mq_shared_gaps->mutex);
	copy_gaps(copy, &mq_shared_gaps->gaps);
	SpinLockRelease(&mq_shared_gaps->mutex);
}

/* For the writer, which needs no lock to read them. */
void
mq_gaps_set(const MqGaps *gaps)
{
	MqGaps *current = &mq_shared_gaps->gaps;

	if (gaps->count == current->count &&
		memcmp(gaps->items, current->items, gaps->count * sizeof(MqGap)) == 0)
		return;
	SpinLockAcquire(&mq_shared_gaps->mutex);
	mq_shared_gaps->version++;
	copy_gaps(current, gaps);
	pg_atomic_write_u64(&mq_shared_gaps->end,
						gaps->count > 0 ? gaps->items[gaps->count - 1].to : 0);
	SpinLockRelease(&mq_shared_gaps->mutex);
}

/* Grows with each change, and in the same instant. */
uint64
mq_gaps_version(void)
{
	uint64 version;

	SpinLockAcquire(&mq_shared_gaps->mutex);
	version = mq_shared_gaps->version;
	SpinLockRelease(&mq_shared_gaps->mutex);
	return version;
}

uint64
mq_gap_bytes_between(uint64 from, uint64 to)
{
	uint64 bytes = 0;
	MqGaps gaps;

	if (from >= mq_gaps_end())
		return 0;
	mq_gaps_read(&gaps);
	for (int i = 0; i < gaps.count; i++)
		if (gaps.items[i].from < to && from < gaps.items[i].to)
			bytes += Min(to, gaps.items[i].to) - Max(from, gaps.items[i].from);
	return bytes;
}

/* The slow part of mq_skip_gap(). */
uint64
mq_gaps_search(uint64 position)
{
	const MqGaps *gaps = &mq_shared_gaps->gaps;
	int i = 0;

	SpinLockAcquire(&mq_shared_gaps->mutex);
	while (i < gaps->count && gaps->items[i].to <= position)
		i++;
	if (i < gaps->count && gaps->items[i].from <= position)
		position = gaps->items[i].to;
	SpinLockRelease(&mq_shared_gaps->mutex);
	return position;
}
