/*
 * lag.c
 *	  Looking at what a subscriber has yet to read, own changes included.
 *
 * A commit makes a message pending only after it has passed the offset, and a
 * seek makes it unread before it ends the entry.  So to overlook no message,
 * look here first and at the pending ones next, and begin again if
 * mq_count_seeks() has changed meanwhile.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/proc.h"

#include "backend/consume/lag.h"
#include "backend/consume/move.h"
#include "backend/read/amount.h"
#include "backend/remove/removed.h"
#include "group/pending_index.h"

#define STRETCHES_PER_LOCK 1024

typedef struct Offsets
{
	MqTopic *topic;
	MqOffsetInfo *infos;
	MqOffsetSet *unread; /* for each queue: what is still to be counted */
	bool is_known;		 /* the store has the subscriber */
} Offsets;

/* Add up to so many unread stretches of a range.  Returns where it stopped. */
static int64
add_unread(MqOffsetSet *set, const MqBookmark *bookmark, const MqView *view,
		   int64 from, int64 to, int64 limit)
{
	for (; from < to && limit > 0; limit--)
	{
		int64 end;
		int64 first = mq_bookmark_next_unread(bookmark, view, from, &end);

		from = Min(end, to);
		mq_offset_set_add(set, CurrentMemoryContext, first, from);
	}
	return from;
}

/*
 * What was passed beyond the bookmark may have been removed since.  So in a sparse
 * queue, the unread stretches are noted, and counted when the lock has gone.
 */
static void
find_lag(Offsets *offsets, int queue, const MqBookmark *bookmark,
		 const MqView *view)
{
	MqOffsetInfo *info = &offsets->infos[queue];
	int64 next = mq_queue_next(offsets->topic, queue);
	int64 from = info->next_offset;

	if (from < next && !mq_queue_is_sparse(offsets->topic, queue, from))
		info->lag = mq_bookmark_count_unread(bookmark, view, from, next);
	else
		(void) add_unread(&offsets->unread[queue], bookmark, view, from, next,
						  PG_INT64_MAX);
}

static bool
is_unread_in(const MqSubscriber *subscriber, const MqAddress *address)
{
	MqView view = mq_subscriber_view(subscriber, address->queue);
	int64 end;

	return mq_bookmark_next_unread(&subscriber->bookmarks[address->queue],
								   &view, address->offset,
								   &end) == address->offset;
}

/*
 * A commit, or its verdict, passes an offset before the message shows as
 * pending.  It counts as unread meanwhile, or the group would seem to be done.
 */
static const MqPending *
next_nearly_pending(const MqSubscriber *subscriber, const MqPending *entry)
{
	const MqPendingSet *set = mq_set_of(subscriber);

	while (set->counts[MQ_NOT_PENDING] > 0 &&
		   (entry = mq_set_next_held(set, entry)))
		if (mq_is_expected(entry) &&
			!is_unread_in(subscriber, &entry->delivery.address))
			return entry;
	return NULL;
}

static void
describe_bookmarks(const MqSubscriber *subscriber, void *argument)
{
	Offsets *offsets = argument;

	offsets->is_known = true;
	for (int q = 0; q < subscriber->queues; q++)
	{
		const MqBookmark *bookmark = &subscriber->bookmarks[q];
		MqOffsetInfo *info = &offsets->infos[q];
		MqView view = mq_subscriber_view(subscriber, q);
		int64 end;

		info->next_offset = mq_bookmark_next_unread(bookmark, &view,
													info->next_offset, &end);
		find_lag(offsets, q, bookmark, &view);
		info->missed = mq_view_missed(subscriber, q);
		info->last_pull_at = bookmark->durable.last_pull_at;
		if (bookmark->claimed_at == 0)
			continue;
		info->claimant_pid = GetPGProcByNumber(bookmark->claimed_by - 1)->pid;
		info->claimant = mq_consumer_labels[bookmark->claimed_by - 1];
		NameStr(info->claimant)[NAMEDATALEN - 1] = '\0';
		info->claimed_at = bookmark->claimed_at;
	}
	for (const MqPending *entry = NULL;
		 (entry = next_nearly_pending(subscriber, entry));)
		offsets->infos[entry->delivery.address.queue].lag++;
}

/* One for each queue. */
MqOffsetInfo *
mq_inspect_offsets(MqTopic *topic, uint64 group, const char *consumer)
{
	int queues = topic->head.queues;
	Offsets offsets = {.topic = topic,
					   .infos = palloc0(queues * sizeof(MqOffsetInfo)),
					   .unread = palloc0(queues * sizeof(MqOffsetSet))};

	for (int q = 0; q < queues; q++)
		offsets.infos[q].next_offset = mq_first_offset(topic, q);
	mq_subscribers_visit(&topic->subscribers, group, consumer,
						 describe_bookmarks, &offsets);
	for (int q = 0; q < queues; q++)
	{
		MqOffsetSet *unread = &offsets.unread[q];

		if (!offsets.is_known)
			offsets.infos[q].lag = mq_queue_amount(topic, q).messages;
		mq_offset_set_sort(unread);
		for (size_t i = 0; i < unread->count; i++)
			offsets.infos[q].lag += mq_messages_between(topic, q,
														unread->ranges[i].from,
														unread->ranges[i].to);
		if (unread->ranges)
			pfree(unread->ranges);
	}
	pfree(offsets.unread);
	return offsets.infos;
}

typedef struct Copy
{
	MqOffsetSet *sets;
	int queue;
	int64 from;
	bool exists;
} Copy;

static void
copy_stretches(const MqSubscriber *subscriber, void *argument)
{
	Copy *copy = argument;
	MqView view = mq_subscriber_view(subscriber, copy->queue);

	copy->exists = mq_view_exists(subscriber);
	if (copy->exists)
		copy->from = add_unread(&copy->sets[copy->queue],
								&subscriber->bookmarks[copy->queue], &view,
								copy->from, PG_INT64_MAX, STRETCHES_PER_LOCK);
}

static void
copy_nearly_pending(const MqSubscriber *subscriber, void *argument)
{
	MqOffsetSet *sets = argument;

	for (const MqPending *entry = NULL;
		 (entry = next_nearly_pending(subscriber, entry));)
	{
		const MqAddress *address = &entry->delivery.address;

		mq_offset_set_add(&sets[address->queue], CurrentMemoryContext,
						  address->offset, address->offset + 1);
	}
}

/*
 * A sorted set for each queue, which includes the offsets to come.  A subscriber
 * that does not exist has read all of them if it starts at the end, or else none.
 */
MqOffsetSet *
mq_copy_unread(MqTopic *topic, uint64 group, const char *consumer,
			   bool starts_at_end)
{
	MqOffsetSet *sets = palloc0(topic->head.queues * sizeof(MqOffsetSet));

	for (int q = 0; q < topic->head.queues; q++)
	{
		Copy copy = {.sets = sets,
					 .queue = q,
					 .from = mq_first_offset(topic, q)};

		do
		{
			CHECK_FOR_INTERRUPTS();
			copy.exists = false;
			mq_subscribers_visit(&topic->subscribers, group, consumer,
								 copy_stretches, &copy);
		} while (copy.exists && copy.from < PG_INT64_MAX);
		if (!starts_at_end)
			mq_offset_set_add(&sets[q], CurrentMemoryContext, copy.from,
							  PG_INT64_MAX);
	}
	mq_subscribers_visit(&topic->subscribers, group, consumer,
						 copy_nearly_pending, sets);
	for (int q = 0; q < topic->head.queues; q++)
		mq_offset_set_sort(&sets[q]);
	return sets;
}

typedef struct Question
{
	const MqAddress *address;
	bool is_unread;
} Question;

static void
answer_unread(const MqSubscriber *subscriber, void *argument)
{
	Question *question = argument;

	question->is_unread = is_unread_in(subscriber, question->address);
}

/* Whether a subscriber has yet to pass a queued message. */
bool
mq_is_unread(MqTopic *topic, uint64 group, const char *consumer,
			 const MqAddress *address)
{
	Question question = {address, true};

	mq_subscribers_visit(&topic->subscribers, group, consumer, answer_unread,
						 &question);
	return question.is_unread;
}

static void
copy_seeks(const MqSubscriber *subscriber, void *count)
{
	*(uint32 *) count = subscriber->seeks;
}

/* The topic may be NULL. */
uint32
mq_count_seeks(MqTopic *topic, uint64 group)
{
	uint32 count = 0;

	if (topic)
		mq_subscribers_visit(&topic->subscribers, group, "", copy_seeks,
							 &count);
	return count;
}
