/*
 * next_delayed.c
 *	  The delayed messages of a topic that are due first.
 *
 * Their queue is in the order of sending, and the timers are the worker's own.
 * But an entry's time never changes.  So a session reads the queue once, keeps
 * the earliest, and from then on reads only what is new, until those run out.
 * Only the last topic's are kept.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "array.h"
#include "backend/read/next_delayed.h"
#include "log/read/reader.h"

#define MIN_KEPT 1024

/* Any other message before "end" is due at the horizon, or later. */
typedef struct Earliest
{
	uint32 topic;
	int64 end;
	TimestampTz horizon;
	MqDelayed *items;
	size_t count;
	bool is_sorted;
} Earliest;

static Earliest earliest;

static int
compare_delayed(const void *a, const void *b)
{
	const MqDelayed *left = a;
	const MqDelayed *right = b;

	return left->due_at != right->due_at ?
			   MQ_COMPARE(left->due_at, right->due_at) :
			   MQ_COMPARE(left->offset, right->offset);
}

static void
sort_and_cut(size_t kept)
{
	if (!earliest.is_sorted && earliest.count > 1)
		qsort(earliest.items, earliest.count, sizeof(MqDelayed),
			  compare_delayed);
	earliest.is_sorted = true;
	if (earliest.count <= kept)
		return;
	earliest.horizon = earliest.items[kept].due_at;
	earliest.count = kept;
	earliest.items = mq_shrink_array(earliest.items, kept, sizeof(MqDelayed));
}

/* One that cannot be read comes first, so that its damage is reported. */
static void
read_new_entries(MqTopic *topic, size_t kept)
{
	int64 first = mq_queue_min(topic, MQ_DELAYED_QUEUE);
	int64 end = mq_queue_next(topic, MQ_DELAYED_QUEUE);

	for (earliest.end = Max(earliest.end, first); earliest.end < end;
		 earliest.end++)
	{
		MqDelayed item = {DT_NOBEGIN, earliest.end};
		MqMessage message;
		MqDamage ignored;
		MqFound found;

		CHECK_FOR_INTERRUPTS();
		mq_read_soon(topic, MQ_DELAYED_QUEUE, item.offset, end);
		found = mq_read_queued(topic, MQ_DELAYED_QUEUE, item.offset, &message,
							   &ignored);
		if (found == MQ_FOUND)
			item.due_at = message.due_at;
		if ((found != MQ_FOUND && found != MQ_FOUND_DAMAGE) ||
			item.due_at >= earliest.horizon)
			continue;
		earliest.items = mq_grow_array(TopMemoryContext, earliest.items,
									   earliest.count, sizeof(MqDelayed));
		earliest.items[earliest.count++] = item;
		earliest.is_sorted = false;
		if (earliest.count >= 2 * kept)
			sort_and_cut(kept);
	}
	sort_and_cut(kept);
}

/* Until so many at the front are known to be in the queue still. */
static void
drop_those_gone(MqTopic *topic, size_t wanted)
{
	size_t left = 0;
	size_t at = 0;

	for (; at < earliest.count && left < wanted; at++)
		if (mq_queue_has(topic, MQ_DELAYED_QUEUE, earliest.items[at].offset))
			earliest.items[left++] = earliest.items[at];
	if (left < at)
		memmove(earliest.items + left, earliest.items + at,
				(earliest.count - at) * sizeof(MqDelayed));
	earliest.count -= at - left;
}

static void
start_again(void)
{
	earliest = (Earliest){.horizon = DT_NOEND, .items = earliest.items};
}

/*
 * Up to so many, in order, which are good until the next call.  None of the rest
 * is due before *horizon, which is DT_NOEND if there are no more.  They may be
 * uncommitted or removed: see visibility.c.
 */
const MqDelayed *
mq_next_delayed(MqTopic *topic, size_t wanted, size_t *count,
				TimestampTz *horizon)
{
	size_t kept = Max(wanted, MIN_KEPT);

	if (earliest.topic != topic->id)
		start_again();
	earliest.topic = 0; /* after an error, nothing is believed */
	read_new_entries(topic, kept);
	drop_those_gone(topic, wanted);
	if (earliest.count < wanted && earliest.horizon != DT_NOEND)
	{
		start_again();
		read_new_entries(topic, kept);
	}
	earliest.topic = topic->id;
	*count = Min(earliest.count, wanted);
	*horizon = *count < earliest.count ? earliest.items[*count].due_at :
										 earliest.horizon;
	return earliest.items;
}
