/*
 * expiry.c
 *	  Raising a queue's first offset, which is what hides a message from
 *	  readers.  Its files follow at a later mark.
 */
#include "postgres.h"

#include "log/queue.h"
#include "worker/expiry.h"

#define HOLES_PER_ROUND 1000000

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

/*
 * Expire a queue's entries before a position.  A damaged entry goes only if a
 * sound one after it does, so that its message is never dropped unnoticed.
 */
void
mq_expire_entries(MqTopic *topic, int queue, uint64 position)
{
	MqFileQueue files = mq_queue_files(topic, queue);
	int64 min = mq_queue_min(topic, queue);
	int64 end = mq_queue_next(topic, queue);
	uint64 previous = mq_get(&mq_shared->log_start);
	int64 messages = 0;
	int64 bytes = 0;

	for (int64 offset = min; offset < end; offset++)
	{
		MqEntry entry;
		MqDamage ignored;

		if (!mq_entry_read(&files, offset, &entry, &ignored) ||
			entry.position < previous)
			continue;
		if (entry.position >= position)
		{
			if (entry.size == 0 ||
				mq_entry_is_confirmed(&files, offset, &entry))
				break;
			continue;
		}
		previous = entry.position;
		messages += entry.size > 0;
		bytes += entry.size;
		min = offset + 1;
	}
	if (min > mq_queue_min(topic, queue))
		raise_min(topic, queue, min, messages, bytes);
}

/* Most entries of an internal queue soon become holes: forget the first. */
void
mq_trim_internal_queues(MqTopic *topic)
{
	for (int q = MQ_FIRST_QUEUE; q < 0; q++)
	{
		int64 min = mq_queue_min(topic, q);
		int64 end = Min(mq_queue_next(topic, q), min + HOLES_PER_ROUND);
		MqEntry entry;
		MqDamage ignored;

		while (min < end && mq_queue_entry(topic, q, min, &entry, &ignored) ==
								MQ_FOUND_HOLE)
			min++;
		if (min > mq_queue_min(topic, q))
			raise_min(topic, q, min, 0, 0);
	}
}
