/*
 * unread.c
 *	  How far the groups that keep unread messages have got.
 *
 * Somebody has to create a group, so it holds messages back until it is
 * dropped.  A broadcast consumer comes into being by pulling, often under a
 * name that is never used again, so it holds them only while it goes on
 * pulling.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "shared/store_clock.h"
#include "shared/unread.h"

typedef struct Search
{
	MqUnread *queues;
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
lower_unread(const MqSubscriber *subscriber, void *argument)
{
	Search *search = argument;

	if (subscriber->durable.consumer[0] == '\0')
		search->group = subscriber->durable;
	if (!subscriber->exists ||
		(subscriber->durable.flags & MQ_GROUP_BROADCAST) ||
		subscriber->durable.group != search->group.group ||
		!(search->group.flags & MQ_GROUP_KEEP_UNREAD) ||
		is_idle_consumer(subscriber, search->idle_before))
		return;
	for (int q = 0; q < subscriber->queues; q++)
	{
		MqUnread *unread = &search->queues[q];

		if (subscriber->bookmarks[q].durable.offset >= unread->offset)
			continue;
		unread->offset = subscriber->bookmarks[q].durable.offset;
		memcpy(&unread->group, search->group.group_name, NAMEDATALEN);
	}
}

/* One for each queue, palloc'd.  For a primary. */
MqUnread *
mq_topic_unread(MqTopic *topic)
{
	Search search = {.queues = palloc0(topic->head.queues * sizeof(MqUnread)),
					 .idle_before = mq_clock_long_ago()};

	for (int q = 0; q < topic->head.queues; q++)
		search.queues[q].offset = PG_INT64_MAX;
	mq_subscribers_visit_all(&topic->subscribers, lower_unread, &search);
	return search.queues;
}
