/*
 * dump_groups.c
 *	  Dumping where a topic's groups stand, once its messages have their ranks.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "backend/consume/inspect.h"
#include "dump/dump_groups.h"

/* How many offsets expired before the dump got there, and were not passed. */
static int64
count_missed(MqQueueRanks *ranks, const MqPastPlace *place)
{
	MqOffsetSet missed = mq_offsets_without(&ranks->expired, &place->passed);
	int64 count = 0;

	for (size_t i = 0; i < missed.count; i++)
		count += missed.ranges[i].to - missed.ranges[i].from;

	/* A bookmark that was never set stands at the oldest message. */
	return place->setting.version != 0 ? count : 0;
}

/* The item names the subscriber and the queue.  False if it is not exact. */
static bool
dump_place(MqQueueRanks *ranks, const MqPastPlace *place, bool may_have_read,
		   MqItem item, const MqItemSink *sink)
{
	int64 missed = count_missed(ranks, place);
	MqOffsetSet passed = {0};
	size_t first;

	for (size_t i = 0; i < place->passed.count; i++)
		mq_offset_set_add(&passed, CurrentMemoryContext,
						  mq_rank_at(ranks, place->passed.ranges[i].from),
						  mq_rank_at(ranks, place->passed.ranges[i].to));
	first = passed.count > 0 && passed.ranges[0].from == 0;
	item.rank = first ? passed.ranges[0].to : 0;
	item.number = place->setting.missed + missed;
	mq_put_item(sink, &item);

	item.kind = MQ_ITEM_PASSED;
	for (size_t i = first; i < passed.count; i++)
	{
		item.rank = passed.ranges[i].from;
		item.number = passed.ranges[i].to - passed.ranges[i].from;
		mq_put_item(sink, &item);
	}

	/*
	 * It may have read, after the snapshot, what the dump could not.  If it
	 * keeps what is unread, that is how those messages came to expire.
	 */
	return !place->is_inexact &&
		   !(missed > 0 && (place->has_moved || may_have_read));
}

/*
 * Whether a broadcast consumer existed at the snapshot.  In doubt it did, or it
 * would begin anew, perhaps at the latest message.
 */
static bool
has_existed(const MqPast *past, const MqPastSubscriber *consumer)
{
	bool is_in_doubt = true;

	for (int q = 0; q < past->topic->head.queues; q++)
	{
		const MqPastPlace *place = &consumer->places[q];

		if (place->setting.version != 0)
			return !place->setting.is_dropped;
		is_in_doubt &= place->is_inexact;
	}
	return is_in_doubt;
}

/* Its bookmarks, or those of all its consumers.  Leaves garbage behind. */
void
mq_dump_group(const MqPast *past, MqQueueRanks *ranks, MqPastSubscriber *group,
			  const MqItemSink *sink)
{
	bool is_broadcast = group->group->broadcast;
	List *subscribers = is_broadcast ? group->consumers : list_make1(group);
	MqItem last = mq_new_item(MQ_ITEM_GROUP, MQ_NONE);
	ListCell *cell;

	last.group = group->group->name;
	last.is_inexact = is_broadcast && group->was_dropped;
	foreach(cell, subscribers)
	{
		const MqPastSubscriber *subscriber = lfirst(cell);

		CHECK_FOR_INTERRUPTS();
		if (is_broadcast && !has_existed(past, subscriber))
			continue;
		for (int q = 0; q < past->topic->head.queues; q++)
		{
			MqItem item = mq_new_item(MQ_ITEM_BOOKMARK, q);

			item.group = last.group;
			if (is_broadcast)
				item.consumer = NameStr(subscriber->name.consumer);
			if (!dump_place(&ranks[q], &subscriber->places[q],
							group->group->keep_unread ||
								!subscriber->has_stood_still,
							item, sink))
				last.is_inexact = true;
		}
	}
	mq_put_item(sink, &last);
}

/* A lease that is still running counts as released. */
static MqItem
pending_item(const MqDelivery *stored, TimestampTz now)
{
	MqDelivery delivery = mq_delivery_at(*stored, now);
	bool is_leased = mq_delivery_state(&delivery, now) == MQ_LEASED;
	MqItem item = mq_new_item(delivery.state == MQ_DEAD ? MQ_ITEM_DEAD :
														  MQ_ITEM_RETRYING,
							  delivery.address.queue);

	item.id = delivery.id;
	item.due_at = delivery.state == MQ_DEAD ? 0 : delivery.due_at;
	item.changed_at = delivery.changed_at;
	item.attempt = is_leased ? mq_one_more(delivery.attempt) :
							   delivery.attempt;
	item.failures = delivery.failures;
	return item;
}

/* One of the past's pending messages.  Leaves garbage behind. */
void
mq_dump_pending(MqPast *past, const MqQueueRanks *ranks,
				const MqStoredPending *stored, TimestampTz now,
				const MqItemSink *sink)
{
	const MqAddress *address = &stored->info.delivery.address;
	const MqLandmark *landmark = mq_landmark_at(&ranks[address->queue],
												address->offset);
	MqPastSubscriber *group = mq_past_group(past, stored->group);
	MqItem item = pending_item(&stored->info.delivery, now);
	MqPendingInfo info = stored->info;

	if (landmark->is_dumped)
		item.rank = landmark->rank;
	else if ((item.number = landmark->number) == MQ_NONE)
		return; /* its message could not be read, and that is noted */

	/* A group that has not passed it gets it as unread, unless it is left over. */
	if (landmark->is_dumped && !landmark->is_left_over &&
		!mq_offset_set_has(&group->places[address->queue].passed,
						   address->offset))
		return;
	mq_past_read_note(past, stored, &info.note);
	item.group = group->group->name;
	item.consumer = info.note.consumer;
	item.reason = mq_pending_reason(&info, now);
	mq_put_item(sink, &item);
}
