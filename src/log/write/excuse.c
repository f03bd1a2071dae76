/*
 * excuse.c
 *	  Keeping what was removed from counting as expired unread.
 *
 * A group has missed as many messages as its bookmark is behind the first
 * offset.  Where exactly it stands down there means nothing else, so it is
 * moved up by one for each offset that goes without a message.  Redo does the
 * same, and nothing needs to be logged.
 */
#include "postgres.h"

#include "lib/qunique.h"

#include "log/read/queue.h"
#include "log/write/excuse.h"

/* Where a bookmark stands, and the tombstones from there to the end. */
typedef struct Start
{
	int64 offset;
	int64 tombstones;
} Start;

typedef struct Excuse
{
	int queue;
	int64 min;
	int64 end;
	int64 tombstones;
	StringInfoData starts; /* those between min and end */
} Excuse;

static int
compare_starts(const void *a, const void *b)
{
	return MQ_COMPARE(((const Start *) a)->offset,
					  ((const Start *) b)->offset);
}

static void
note_start(const MqSubscriber *subscriber, void *argument)
{
	Excuse *excuse = argument;
	Start start = {subscriber->bookmarks[excuse->queue].durable.offset, 0};

	if (start.offset > excuse->min && start.offset < excuse->end)
		appendBinaryStringInfo(&excuse->starts, (const char *) &start,
							   sizeof(start));
}

/* Reads each entry once, however many subscribers there are. */
static void
count_tombstones(MqTopic *topic, Excuse *excuse)
{
	Start *starts = (Start *) excuse->starts.data;
	size_t count = excuse->starts.len / sizeof(Start);
	MqAmount amount = {0};
	int64 to = excuse->end;

	qsort(starts, count, sizeof(Start), compare_starts);
	count = qunique(starts, count, sizeof(Start), compare_starts);
	excuse->starts.len = count * sizeof(Start);
	while (count-- > 0)
	{
		for (int64 at = starts[count].offset; at < to;)
			at = mq_queue_measure(topic, excuse->queue, at, to, &amount);
		to = starts[count].offset;
		starts[count].tombstones = excuse->end - to - amount.messages;
	}
}

/* A bookmark that has moved since is that of a group which is reading. */
static int64
tombstones_from(int64 offset, void *argument)
{
	const Excuse *excuse = argument;
	const Start *start;

	if (offset <= excuse->min)
		return excuse->tombstones;
	start = bsearch(&(Start){offset, 0}, excuse->starts.data,
					excuse->starts.len / sizeof(Start), sizeof(Start),
					compare_starts);
	return start ? start->tombstones : 0;
}

/* The amount has the messages that expire. */
void
mq_excuse_tombstones(MqTopic *topic, int queue, const MqAmount *amount)
{
	Excuse excuse = {.queue = queue,
					 .min = mq_queue_min(topic, queue),
					 .end = amount->end};

	excuse.tombstones = excuse.end - excuse.min - amount->messages;
	if (queue < 0 || excuse.tombstones <= 0)
		return;
	initStringInfo(&excuse.starts);
	mq_subscribers_visit_all(&topic->subscribers, note_start, &excuse);
	count_tombstones(topic, &excuse);
	mq_subscribers_excuse(&topic->subscribers, queue, excuse.end,
						  tombstones_from, &excuse);
	pfree(excuse.starts.data);
}

static int64
offsets_from(int64 offset, void *argument)
{
	const Excuse *excuse = argument;

	return excuse->end - Max(offset, excuse->min);
}

/* For a truncation.  What had expired before it stays missed. */
void
mq_excuse_all(MqTopic *topic, int queue, int64 end)
{
	Excuse excuse = {.min = mq_queue_min(topic, queue), .end = end};

	if (queue >= 0)
		mq_subscribers_excuse(&topic->subscribers, queue, end, offsets_from,
							  &excuse);
}
