/*
 * unread.c
 *	  How far the groups that keep unread messages have got.
 *
 * Somebody has to create a group, so it holds messages back until it is
 * dropped.  A broadcast consumer comes into being by pulling, often under a
 * name that is never used again, so it holds them only while it goes on
 * pulling.  A seek holds them from when it is made.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "group/open_seek.h"
#include "shared/store_clock.h"
#include "shared/unread.h"

typedef struct Search
{
	MqUnread *queues; /* from the first on */
	int first;
	int end;
	MqSubscriberImage group; /* the last seen: it precedes its consumers */
	TimestampTz idle_before;
} Search;

static bool
is_idle_consumer(const MqSubscriber *subscriber, TimestampTz idle_before)
{
	TimestampTz pulled_at = 0;

	if (subscriber->durable.consumer[0] == '\0')
		return false;
	for (int q = 0; q < subscriber->queues; q++)
	{
		TimestampTz at = subscriber->bookmarks[q].durable.last_pull_at;

		if (at != 0 && (pulled_at == 0 || at > pulled_at))
			pulled_at = at;
	}

	/*
	 * Pulls are not logged, so one that came from redo or a restore has none.
	 */
	return (pulled_at != 0 ? pulled_at : PgStartTime) < idle_before;
}

static void
lower_to(const Search *search, int queue, int64 offset)
{
	MqUnread *unread = &search->queues[queue - search->first];

	if (offset >= unread->offset)
		return;
	unread->offset = offset;
	memcpy(&unread->group, search->group.group_name, NAMEDATALEN);
}

static void
lower_unread(const MqSubscriber *subscriber, void *argument)
{
	Search *search = argument;

	if (subscriber->durable.consumer[0] == '\0')
		search->group = subscriber->durable;
	if (DsaPointerIsValid(subscriber->open_seeks))
		for (int q = search->first; q < search->end; q++)
			mq_foreach_open_seek(seek, subscriber, q)
				if (seek->keeps_unread)
					lower_to(search, q, seek->offset);
	if (!subscriber->exists ||
		(subscriber->durable.flags & MQ_GROUP_BROADCAST) ||
		subscriber->durable.group != search->group.group ||
		!(search->group.flags & MQ_GROUP_KEEP_UNREAD) ||
		is_idle_consumer(subscriber, search->idle_before))
		return;
	for (int q = search->first; q < search->end; q++)
		lower_to(search, q, subscriber->bookmarks[q].durable.offset);
}

static void
search_queues(MqTopic *topic, int first, int count, MqUnread *queues)
{
	Search search = {.queues = queues,
					 .first = first,
					 .end = first + count,
					 .idle_before = mq_clock_long_ago()};

	for (int i = 0; i < count; i++)
		queues[i] = (MqUnread){.offset = PG_INT64_MAX};
	mq_subscribers_visit_all(&topic->subscribers, lower_unread, &search);
}

/* One for each queue, palloc'd.  For a primary. */
MqUnread *
mq_topic_unread(MqTopic *topic)
{
	MqUnread *queues = palloc(topic->head.queues * sizeof(MqUnread));

	search_queues(topic, 0, topic->head.queues, queues);
	return queues;
}

/* The offset alone, in one queue. */
int64
mq_queue_unread(MqTopic *topic, int queue)
{
	MqUnread unread;

	search_queues(topic, queue, 1, &unread);
	return unread.offset;
}
