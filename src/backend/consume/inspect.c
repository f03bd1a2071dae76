/*
 * inspect.c
 *	  Looking at bookmarks and pending messages, own changes included.
 *
 * Until the store has opened, as on a standby, pending messages are in the
 * files alone.  The primary keeps their queue short: see worker/retention/relocate.c.
 */
#include "postgres.h"

#include "storage/proc.h"
#include "utils/hsearch.h"

#include "array.h"
#include "backend/consume/inspect.h"
#include "backend/consume/member.h"
#include "backend/consume/move.h"
#include "backend/read/amount.h"
#include "backend/remove/removed.h"
#include "log/read/reader.h"
#include "log/request.h"
#include "log/xact_status.h"
#include "offset_set.h"
#include "pending/records.h"
#include "shared/log_extent.h"

#define BATCH 128

struct MqPendingScan
{
	MqTopic *topic;
	uint64 group;
	bool only_dead;
	MqDecided decided; /* when it began */
	size_t next;
	size_t count;

	MqStoredPending *stored; /* of the whole topic, or else: */
	MqSubscriber *subscriber;
	MqAddress after;
	MqPendingInfo batch[BATCH];
};

typedef struct Offsets
{
	MqTopic *topic;
	MqOffsetInfo *infos;
	MqOffsetSet *unread; /* for each queue: what is still to be counted */
	bool is_known;		 /* the store has the subscriber */
} Offsets;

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
	int64 end;

	if (from < next && !mq_queue_is_sparse(offsets->topic, queue))
	{
		info->lag = mq_bookmark_count_unread(bookmark, view, from, next);
		return;
	}
	while ((from = mq_bookmark_next_unread(bookmark, view, from, &end)) < next)
	{
		end = Min(end, next);
		mq_offset_set_add(&offsets->unread[queue], CurrentMemoryContext, from,
						  end);
		from = end;
	}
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
static void
add_nearly_pending(const MqSubscriber *subscriber, MqOffsetInfo *infos)
{
	const MqPendingSet *set = mq_set_of(subscriber);

	if (set->counts[MQ_NOT_PENDING] == 0)
		return;
	for (const MqPending *entry = NULL;
		 (entry = mq_set_next_held(set, entry));)
		if (entry->is_logging && entry->counted_as == MQ_NOT_PENDING &&
			!is_unread_in(subscriber, &entry->delivery.address))
			infos[entry->delivery.address.queue].lag++;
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
	add_nearly_pending(subscriber, offsets->infos);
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

/*
 * Whoever looks at what is unread, and then at what is pending, overlooks no
 * message unless this has changed meanwhile.  The topic may be NULL.
 */
uint32
mq_count_seeks(MqTopic *topic, uint64 group)
{
	uint32 count = 0;

	if (topic)
		mq_subscribers_visit(&topic->subscribers, group, "", copy_seeks,
							 &count);
	return count;
}

/* NULL if the files have to be read.  Sets *is_empty if they need not. */
static MqSubscriber *
loaded_group(MqTopic *topic, uint64 group, bool *is_empty)
{
	MqMember *member = mq_shared->was_opened ?
						   mq_member_if_known(topic, group) :
						   NULL;

	*is_empty = mq_shared->was_opened && !member;
	return member && !mq_set_of(member->subscriber)->is_unloaded ?
			   member->subscriber :
			   NULL;
}

/* In the order of their addresses.  With only_dead, others may be left out. */
MqPendingScan *
mq_pending_scan_begin(MqTopic *topic, uint64 group, bool only_dead)
{
	MqPendingScan *scan = palloc0(sizeof(MqPendingScan));
	bool is_empty;

	scan->topic = topic;
	scan->group = group;
	scan->only_dead = only_dead;
	scan->decided = mq_decided();
	scan->after = MQ_BEFORE_ALL;
	scan->subscriber = loaded_group(topic, group, &is_empty);
	if (!scan->subscriber && !is_empty)
		scan->stored = mq_pending_read_all(topic, &scan->count);
	return scan;
}

/* The files were read at the start, and a verdict may have come since. */
bool
mq_pending_scan_is_removed(const MqPendingScan *scan,
						   const MqPendingInfo *info)
{
	const MqAddress *address = &info->delivery.address;

	return mq_is_removed(scan->topic, address) ||
		   (scan->stored && mq_has_decided_since(scan->decided) &&
			!mq_queue_has(scan->topic, MQ_PENDING_QUEUE, info->place.offset) &&
			!mq_queue_has(scan->topic, address->queue, address->offset));
}

bool
mq_pending_scan_next(MqPendingScan *scan, MqPendingInfo *info)
{
	for (;;)
	{
		if (scan->next == scan->count && scan->subscriber)
		{
			scan->count = mq_pending_list(scan->subscriber, mq_holder_so_far(),
										  scan->only_dead, &scan->after,
										  scan->batch, BATCH);
			scan->next = 0;
		}
		if (scan->next == scan->count)
			return false;
		*info = scan->stored ? scan->stored[scan->next].info :
							   scan->batch[scan->next];
		scan->next++;
		if ((scan->stored ? scan->stored[scan->next - 1].group == scan->group :
							info->delivery.state != MQ_NOT_PENDING) &&
			!mq_pending_scan_is_removed(scan, info))
			return true;
	}
}

/* The entry at an address, if any.  The scan stays where it is. */
bool
mq_pending_scan_find(const MqPendingScan *scan, const MqAddress *address,
					 MqPendingInfo *info)
{
	const MqStoredPending *stored;

	if (scan->subscriber)
		return mq_pending_at(scan->subscriber, mq_holder_so_far(), address,
							 info) &&
			   info->delivery.state != MQ_NOT_PENDING;
	stored = mq_pending_among(scan->stored, scan->count, scan->group, address);
	if (stored)
		*info = stored->info;
	return stored != NULL;
}

/* Whether a commit that is under way has a new entry at an address. */
bool
mq_pending_scan_expects(const MqPendingScan *scan, const MqAddress *address)
{
	MqPendingInfo info;

	return scan->subscriber &&
		   mq_pending_at(scan->subscriber, NULL, address, &info) &&
		   info.is_logging && info.delivery.state == MQ_NOT_PENDING;
}

/* As mq_pending_earliest().  From the files, it gives them all. */
MqDelivery *
mq_pending_scan_earliest(const MqPendingScan *scan, TimestampTz now,
						 size_t wanted, size_t *count, TimestampTz *horizon)
{
	MqDelivery *all = NULL;

	if (scan->subscriber)
		return mq_pending_earliest(scan->subscriber, mq_holder_so_far(), now,
								   wanted, count, horizon);
	*count = 0;
	for (size_t i = 0; i < scan->count; i++)
	{
		if (scan->stored[i].group != scan->group)
			continue;
		all = mq_grow_array(CurrentMemoryContext, all, *count,
							sizeof(MqDelivery));
		all[(*count)++] = scan->stored[i].info.delivery;
	}
	return all;
}

static MqFound
read_with_note(MqTopic *topic, MqPendingInfo *info, MqMessage *message,
			   MqDamage *damage)
{
	if (!info->is_own &&
		(info->delivery.has_reason || info->delivery.has_consumer))
	{
		mq_wait_for_position(info->place.position + 1);
		if (!mq_pending_read_note(info, &info->note, damage))
			return !mq_log_has(info->place.position) ? MQ_FOUND_EXPIRED :
													   MQ_FOUND_DAMAGE;
	}
	return mq_read_pending(topic, &info->delivery.address, message, damage);
}

/* Read a listed message, which may be on the move, and fill in its note. */
bool
mq_pending_scan_read(MqPendingScan *scan, MqPendingInfo *info,
					 MqMessage *message)
{
	for (;;)
	{
		MqPendingInfo tried = *info;
		MqDamage damage;
		MqFound found = read_with_note(scan->topic, info, message, &damage);

		if (found == MQ_FOUND_DAMAGE)
			mq_meet_damage(&damage);
		if (found != MQ_FOUND_EXPIRED)
			return found == MQ_FOUND;
		if (!scan->subscriber || !mq_pending_refresh(scan->subscriber, info) ||
			info->place.offset == tried.place.offset)
			return false;
	}
}

void
mq_pending_scan_end(MqPendingScan *scan)
{
	if (scan->stored)
		pfree(scan->stored);
	pfree(scan);
}

/* Otherwise its due_at is NULL. */
bool
mq_due_time_is_shown(const MqDelivery *delivery, TimestampTz now)
{
	MqPendingState state = mq_delivery_state(delivery, now);

	return (state == MQ_LEASED || state == MQ_RETRYING) &&
		   delivery->due_at != 0 && !TIMESTAMP_NOT_FINITE(delivery->due_at);
}

/* Of a state that mq_delivery_state() gives. */
const char *
mq_pending_state_name(MqPendingState state)
{
	Assert(state == MQ_LEASED || state == MQ_RETRYING || state == MQ_DEAD);
	return state == MQ_LEASED ? "leased" :
		   state == MQ_DEAD	  ? "dead" :
								"retrying";
}

/* Of a message that has been read. */
const char *
mq_pending_reason(const MqPendingInfo *info, TimestampTz now)
{
	return mq_lease_has_expired(&info->delivery, now) ? MQ_LEASE_EXPIRED :
														info->note.reason;
}

/* Whether an earlier delivery of its queue has had its key.  Notes this one. */
static bool
is_behind_key(HTAB *keys, const MqDelivery *delivery)
{
	uint64 key[] = {delivery->key_hash, delivery->address.queue};
	bool found = false;

	if (delivery->key_hash != 0 && delivery->key_hash != MQ_KEY_UNKNOWN)
		(void) hash_search(keys, key, HASH_ENTER, &found);
	return found;
}

static MqPendingCounts
count_in_files(MqTopic *topic, uint64 group, bool ordered, bool by_key,
			   TimestampTz now)
{
	HASHCTL control = {.keysize = 2 * sizeof(uint64),
					   .entrysize = 2 * sizeof(uint64),
					   .hcxt = CurrentMemoryContext};
	HTAB *keys = hash_create("mqstore keys", 64, &control,
							 HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	MqPendingScan *scan = mq_pending_scan_begin(topic, group, false);
	MqPendingCounts result = {.oldest_due_at = DT_NOEND};
	MqPendingInfo info;
	int last_queue = -1;

	while (mq_pending_scan_next(scan, &info))
	{
		MqPendingState state = mq_delivery_state(&info.delivery, now);

		result.counts[state]++;
		if (state == MQ_DEAD ||
			(ordered && info.delivery.address.queue == last_queue) ||
			(by_key && is_behind_key(keys, &info.delivery)))
			continue;
		last_queue = info.delivery.address.queue;
		if (info.delivery.due_at <= now)
			result.oldest_due_at = Min(result.oldest_due_at,
									   info.delivery.due_at);
	}
	mq_pending_scan_end(scan);
	hash_destroy(keys);
	return result;
}

MqPendingCounts
mq_inspect_counts(MqTopic *topic, uint64 group, bool ordered, bool by_key,
				  TimestampTz now)
{
	MqSubscriber *subscriber = NULL;
	bool is_empty = true;

	if (topic)
		subscriber = loaded_group(topic, group, &is_empty);
	if (subscriber)
		return mq_pending_count(subscriber, mq_holder_so_far(), ordered, now);
	if (is_empty || mq_queue(topic, MQ_PENDING_QUEUE)->messages == 0)
		return (MqPendingCounts){.oldest_due_at = DT_NOEND};
	return count_in_files(topic, group, ordered, by_key, now);
}
