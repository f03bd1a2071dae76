/*
 * expiry.c
 *	  Raising a queue's first offset, which is what hides a message from
 *	  readers.  Its files follow at a later mark.
 */
#include "postgres.h"

#include "fault.h"
#include "log/queue.h"
#include "worker/expiry.h"
#include "yield.h"

#define ENTRIES_PER_STEP 1024

static void
raise_min(MqTopic *topic, int number, int64 offset, int64 messages,
		  int64 bytes)
{
	MqQueue *queue = mq_queue(topic, number);
	bool empty = offset == mq_queue_next(topic, number);

	Assert(offset > mq_queue_min(topic, number) &&
		   offset <= mq_queue_next(topic, number));
	LWLockAcquire(&topic->lock, LW_EXCLUSIVE);
	mq_publish(&queue->min_offset, offset);
	queue->messages = empty ? 0 : Max(queue->messages - messages, 0);
	queue->bytes = empty ? 0 : Max(queue->bytes - bytes, 0);
	LWLockRelease(&topic->lock);
}

/* Where the search through one queue has got to. */
typedef struct Expiry
{
	int64 offset;
	int64 end;		 /* lowered to the first entry that stays */
	uint64 previous; /* the position of the last entry that went */
} Expiry;

/* Publishes what it finds, since entries can become holes before the next. */
static void
expire_step(MqTopic *topic, int queue, uint64 position, Expiry *expiry)
{
	MqFileQueue files = mq_queue_files(topic, queue);
	int64 stop = expiry->offset + ENTRIES_PER_STEP;
	int64 min = 0;
	int64 messages = 0;
	int64 bytes = 0;

	for (; expiry->offset < Min(stop, expiry->end); expiry->offset++)
	{
		MqEntry entry;
		MqDamage ignored;

		if (!mq_entry_read(&files, expiry->offset, &entry, &ignored) ||
			entry.position < expiry->previous)
			continue;
		if (entry.position >= position)
		{
			if (entry.size == 0 ||
				mq_entry_is_confirmed(&files, expiry->offset, &entry))
				expiry->end = expiry->offset;
			continue;
		}
		expiry->previous = entry.position;
		messages += entry.size > 0;
		bytes += entry.size;
		min = expiry->offset + 1;
	}
	if (min > 0)
		raise_min(topic, queue, min, messages, bytes);
}

/*
 * Expire a queue's entries before a position.  A damaged entry goes only if a
 * sound one after it does, so that its message is never dropped unnoticed.
 * Yields.
 */
void
mq_expire_entries(MqTopic *topic, int queue, uint64 position)
{
	Expiry expiry = {mq_queue_min(topic, queue), mq_queue_next(topic, queue),
					 mq_get(&mq_shared->log_start)};

	while (expiry.offset < expiry.end)
	{
		expire_step(topic, queue, position, &expiry);
		MQ_FAULT("expire_step");
		mq_yield();
	}
}

/*
 * Most entries of an internal queue soon become holes: forget the first.
 * Yields.
 */
void
mq_trim_internal_queues(MqTopic *topic)
{
	for (int q = MQ_FIRST_QUEUE; q < 0; q++)
	{
		int64 min = mq_queue_min(topic, q);
		int64 end = mq_queue_next(topic, q);
		MqEntry entry;
		MqDamage ignored;

		while (min < end && mq_queue_entry(topic, q, min, &entry, &ignored) ==
								MQ_FOUND_HOLE)
			mq_yield_at_step(min++);
		if (min > mq_queue_min(topic, q))
			raise_min(topic, q, min, 0, 0);
	}
}
