/*
 * expiry.c
 *	  Raising a queue's first offset, which is what hides a message from
 *	  readers.  Its files follow at a later mark.
 *
 * A damaged entry goes only if a sound one after it does, so that its message
 * is never dropped unnoticed.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "fault.h"
#include "log/read/archive.h"
#include "log/read/queue.h"
#include "log/read/reader.h"
#include "log/read/time_search.h"
#include "log/write/upkeep.h"
#include "shared/unread.h"
#include "shared/verdicts.h"
#include "worker/retention/expiry.h"
#include "yield.h"

#define ENTRIES_PER_LOOK 1024

/*
 * Nothing may have become a tombstone since the amount was measured.  If a group
 * has gone back into it since, and unread messages are to stay, all of it does.
 */
void
mq_expire_amount(MqTopic *topic, int queue, const MqAmount *amount,
				 MqReach reach)
{
	LWLock *lock = &topic->subscribers.expiry_lock;
	TimestampTz newest = DT_NOEND;

	if (amount->end <= mq_queue_min(topic, queue))
		return;
	Assert(amount->end <= mq_queue_next(topic, queue));
	if (queue >= 0)
		newest = mq_time_at_offset(topic, queue, amount->end - 1);
	MQ_FAULT("expire_measured");
	LWLockAcquire(lock, LW_EXCLUSIVE);
	if (reach == MQ_UNREAD_TOO || mq_queue_unread(topic, queue) >= amount->end)
		mq_upkeep_expire(topic, queue, amount,
						 newest == DT_NOEND ?
							 0 :
							 Min(newest, GetCurrentTimestamp()));
	LWLockRelease(lock);
	MQ_FAULT("expire_step");
}

/* This and the next two return false if the slice is over before they are. */
static bool
measure_archived(MqTopic *topic, int queue, int64 end, MqAmount *amount)
{
	for (int64 offset = mq_queue_min(topic, queue); offset < end;)
	{
		if (amount->end > 0 && mq_yield_is_due())
			return false;
		offset = mq_archive_measure(topic, queue, offset, end, amount);
	}
	return true;
}

/* What a stalled commit has sent may have been archived, and stops expiry too. */
static bool
find_end_of_decided(MqTopic *topic, int queue, int64 *end)
{
	uint64 decided = mq_get(&mq_shared->decided);
	int64 archived = Min(*end, mq_queue_archived(topic, queue));
	int64 first;

	if (archived <= mq_queue_min(topic, queue) ||
		decided == mq_get(&mq_shared->covered))
		return true;
	first = mq_offset_at_position(topic, queue, decided);
	for (int64 offset = first; offset < archived;
		 offset = mq_queue_skip(topic, queue, offset, 1))
	{
		MqEntry entry;
		MqDamage ignored;
		bool is_over = offset > first && mq_yield_is_due();

		if (is_over || (mq_queue_entry(topic, queue, offset, &entry,
									   &ignored) == MQ_FOUND &&
						!mq_record_is_decided(entry.position)))
		{
			*end = offset;
			return !is_over;
		}
	}
	return true;
}

static bool
measure_logged(MqTopic *topic, int queue, int64 end, uint64 position,
			   MqAmount *amount)
{
	MqFileQueue files = mq_queue_files(topic, queue);
	uint64 previous = mq_get(&mq_shared->log_start);
	int64 first = mq_queue_logged(topic, queue);

	for (int64 offset = first; offset < end; offset++)
	{
		MqEntry entry;
		MqDamage ignored;

		if ((offset - first + 1) % ENTRIES_PER_LOOK == 0 && amount->end > 0 &&
			mq_yield_is_due())
			return false;
		if (!mq_entry_read(&files, offset, &entry, &ignored) ||
			entry.position < previous)
			continue;
		if (entry.position >= position ||
			(queue >= 0 && !mq_record_is_decided(entry.position)))
		{
			if (entry.size == 0 ||
				mq_entry_is_confirmed(&files, offset, &entry))
				break;
			continue;
		}
		previous = entry.position;
		amount->messages += entry.size > 0;
		amount->bytes += entry.size;
		amount->end = offset + 1;
	}
	return true;
}

static bool
expire_slice(MqTopic *topic, int queue, int64 end, uint64 position,
			 MqReach reach)
{
	MqAmount amount = {0};
	bool is_done;

	end = Min(end, mq_queue_next(topic, queue));
	is_done = find_end_of_decided(topic, queue, &end);
	is_done &= measure_archived(topic, queue,
								Min(end, mq_queue_archived(topic, queue)),
								&amount) &&
			   measure_logged(topic, queue, end, position, &amount);
	mq_expire_amount(topic, queue, &amount, reach);
	return is_done;
}

/*
 * Expire a slice of what a queue has before an offset, as far as that has its
 * verdict; true if that was all.  Does not yield.
 */
bool
mq_expire_to_offset(MqTopic *topic, int queue, int64 end, MqReach reach)
{
	return end <= mq_queue_min(topic, queue) ||
		   expire_slice(topic, queue, end, mq_get(&mq_shared->covered), reach);
}

/* All the entries of an internal queue before a position.  Yields. */
void
mq_expire_entries(MqTopic *topic, int queue, uint64 position)
{
	Assert(queue < 0);
	while (!expire_slice(topic, queue, PG_INT64_MAX, position, MQ_UNREAD_TOO))
		mq_yield();
	mq_yield();
}

/*
 * Most entries of an internal queue soon become tombstones: forget the first.
 * Yields.
 */
void
mq_trim_internal_queues(MqTopic *topic)
{
	for (int q = MQ_FIRST_QUEUE; q < 0; q++)
	{
		MqAmount tombstones = {.end = mq_queue_min(topic, q)};
		int64 end = mq_queue_next(topic, q);
		MqEntry entry;
		MqDamage ignored;

		while (tombstones.end < end &&
			   mq_queue_entry(topic, q, tombstones.end, &entry, &ignored) ==
				   MQ_FOUND_TOMBSTONE)
			mq_yield_at_step(tombstones.end++);
		mq_expire_amount(topic, q, &tombstones, MQ_UNREAD_TOO);
	}
}
