/*
 * restore_groups.c
 *	  Giving a restored topic's groups their places and pending messages.
 *
 * 1. Set each bookmark, and pass the ranges beyond it that were done with.
 *	  Messages that are not the dump's stay unread, wherever they lie.
 * 2. Enter the retrying and dead messages.
 * 3. Make tombstones of the left-over messages, as expiry or compaction had left
 *	  them.  One that a group was not given stays in its queue instead: others
 *	  may then receive it again, but it is not lost.  It has to pass the
 *	  topic's constraints then.
 *
 * All of that is moves and holds, so a commit that fails can be tried again.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "backend/consume/inspect.h"
#include "backend/consume/lag.h"
#include "backend/consume/member.h"
#include "backend/consume/move.h"
#include "backend/consume/take.h"
#include "backend/remove/removed.h"
#include "backend/xact.h"
#include "dump/restore_groups.h"
#include "log/read/reader.h"
#include "log/request.h"
#include "schema/checks.h"
#include "store/files/readers.h"

typedef struct Named
{
	char name[NAMEDATALEN];
	const MqGroup *group;
} Named;

typedef struct Queue
{
	bool dump_leads;  /* no message but the dump's is before its first */
	MqOffsetSet kept; /* left-over messages that some group was not given */
} Queue;

struct MqGroupRestore
{
	MqRestore *restore;
	MqTopic *topic;
	MqVisibility visibility;
	HTAB *groups; /* a Named for each that is to be moved */
	Queue queues[FLEXIBLE_ARRAY_MEMBER];
};

/* The transaction, if this one, that commits tombstones of left-over messages. */
static uint64 tombstones_xid;

/* The offset of a queue's first rank, or MQ_NONE. */
static int64
first_restored(const MqRestore *restore, int queue)
{
	const MqRestoredQueue *restored = &restore->queues[queue];

	return restored->stretch_count > 0 ? restored->stretches[0].offset :
										 MQ_NONE;
}

static bool
dump_leads(MqGroupRestore *groups, int queue)
{
	int64 first = first_restored(groups->restore, queue);
	MqMessage message;

	for (int64 at = mq_first_offset(groups->topic, queue); at < first;
		 at = mq_queue_skip(groups->topic, queue, at, 1))
		if (!mq_offset_set_has(&groups->restore->queues[queue].left_over,
							   at) &&
			mq_restore_read(groups->topic, &groups->visibility, queue, at,
							&message))
			return false;
	return first != MQ_NONE;
}

/* The snapshot sees every earlier sender. */
MqGroupRestore *
mq_group_restore_begin(MqRestore *restore, Snapshot snapshot)
{
	int queues = restore->topic->head.queues;
	MqGroupRestore *groups = palloc0(offsetof(MqGroupRestore, queues) +
									 queues * sizeof(Queue));
	HASHCTL control = {.keysize = NAMEDATALEN,
					   .entrysize = sizeof(Named),
					   .hcxt = CurrentMemoryContext};

	groups->restore = restore;
	groups->topic = restore->topic;
	groups->visibility = (MqVisibility){.snapshot = snapshot,
										.ignores_standbys = true};
	groups->groups = hash_create("mqstore restored groups", 8, &control,
								 HASH_ELEM | HASH_STRINGS | HASH_CONTEXT);
	mq_restore_flush(restore);
	mq_wait_for_topic(groups->topic);
	for (int q = 0; q < queues; q++)
		groups->queues[q].dump_leads = dump_leads(groups, q);
	return groups;
}

typedef struct Use
{
	const MqRestore *restore;
	bool is_used;
} Use;

static void
look_for_use(const MqSubscriber *subscriber, void *argument)
{
	Use *use = argument;

	use->is_used |= mq_pending_total(subscriber) > 0 ||
					mq_set_of(subscriber)->is_unloaded;
	for (int q = 0; q < subscriber->queues; q++)
	{
		const MqBookmark *bookmark = &subscriber->bookmarks[q];
		MqView view = mq_subscriber_view(subscriber, q);
		int64 first = first_restored(use->restore, q);
		int64 end;

		use->is_used |= !mq_bitmap_is_empty(&bookmark->bitmap) ||
						(first != MQ_NONE &&
						 mq_bookmark_next_unread(bookmark, &view, 0, &end) >
							 first);
	}
}

/* False if the group is in use already; it then stays where it is. */
bool
mq_group_restore_add(MqGroupRestore *groups, const MqGroup *group)
{
	Use use = {groups->restore, false};

	mq_subscribers_visit(&groups->topic->subscribers, group->id, NULL,
						 look_for_use, &use);
	if (!use.is_used)
		((Named *) hash_search(groups->groups, group->name, HASH_ENTER, NULL))
			->group = group;
	return !use.is_used;
}

static void
refuse(const MqGroupRestore *groups, const MqItem *item, const char *detail)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
		 errmsg("invalid state for group \"%s\" in the dump of topic \"%s\"",
				item->group, groups->topic->head.name),
		 errdetail_internal("%s", detail)));
}

static int
compare_with_rank(const void *rank, const void *item)
{
	const MqRankStretch *stretch = item;

	return (*(const int64 *) rank >= stretch->rank + stretch->count) -
		   (*(const int64 *) rank < stretch->rank);
}

static const MqRankStretch *
stretch_of(const MqGroupRestore *groups, const MqItem *item, int64 rank)
{
	const MqRestoredQueue *queue = &groups->restore->queues[item->queue];

	if (rank >= queue->ranks)
		refuse(groups, item, "It names a message that the dump lacks.");
	return bsearch(&rank, queue->stretches, queue->stretch_count,
				   sizeof(MqRankStretch), compare_with_rank);
}

static void
pass_offsets(MqGroupRestore *groups, MqMember *member, const MqItem *item,
			 int64 from, int64 to)
{
	LWLock *expiry_lock = &groups->topic->subscribers.expiry_lock;
	bool is_sound;

	CHECK_FOR_INTERRUPTS();
	LWLockAcquire(expiry_lock, LW_SHARED);
	from = Max(from, mq_queue_min(groups->topic, item->queue));
	is_sound = from >= to || mq_take_offsets(member, item->queue, from, to);
	LWLockRelease(expiry_lock);
	if (!is_sound)
		refuse(groups, item, "It passes a message twice.");
}

static void
pass_ranks(MqGroupRestore *groups, MqMember *member, const MqItem *item,
		   int64 from, int64 to)
{
	while (from < to)
	{
		const MqRankStretch *stretch = stretch_of(groups, item, from);
		int64 end = Min(to, stretch->rank + stretch->count);
		int64 shift = stretch->offset - stretch->rank;

		if (stretch->offset != MQ_NONE)
			pass_offsets(groups, member, item, from + shift, end + shift);
		from = end;
	}
}

/* The bookmark itself goes as far as no other message is in its way. */
static void
set_bookmark(MqGroupRestore *groups, const MqGroup *group, MqMember *member,
			 const MqItem *item)
{
	int64 offset = Max(mq_member_glance(member, item->queue),
					   mq_first_offset(groups->topic, item->queue));
	int64 covered = 0;

	if (groups->queues[item->queue].dump_leads)
	{
		const MqRankStretch *first = stretch_of(groups, item, 0);

		covered = Min(item->rank, first->count);
		offset = first->offset + covered;
	}
	(void) mq_move_by_seek(member, item->queue, offset, item->number,
						   group->keep_unread);
	pass_ranks(groups, member, item, covered, item->rank);
}

/* The offset of a pending item's message, or MQ_NONE if it was not found. */
static int64
offset_of(const MqGroupRestore *groups, const MqItem *item)
{
	const MqRestore *restore = groups->restore;

	if (item->rank != MQ_NONE)
	{
		const MqRankStretch *stretch = stretch_of(groups, item, item->rank);

		return stretch->offset != MQ_NONE ?
				   stretch->offset + item->rank - stretch->rank :
				   MQ_NONE;
	}
	if ((size_t) item->number >= restore->left_over_count ||
		restore->left_over[item->number].queue != item->queue)
		refuse(groups, item, "It names a message that the dump lacks.");
	return restore->left_over[item->number].offset;
}

static const char *
keep(const char *text)
{
	return text ? MemoryContextStrdup(mq_xact_context, text) : NULL;
}

static void
enter_pending(MqGroupRestore *groups, MqMember *member, const MqItem *item,
			  int64 offset)
{
	MqTopic *topic = groups->topic;
	MqAddress address = {.queue = item->queue, .offset = offset};
	bool is_left_over =
		mq_offset_set_has(&groups->restore->queues[item->queue].left_over,
						  offset);
	MqDelivery delivery = {.id = item->id,
						   .due_at = item->due_at,
						   .changed_at = item->changed_at,
						   .attempt = item->attempt,
						   .failures = item->failures,
						   .state = item->kind == MQ_ITEM_DEAD ? MQ_DEAD :
																 MQ_RETRYING};
	MqMessage message;
	MqChange *change;

	mq_begin_reading();
	if (!mq_restore_read(topic, &groups->visibility, item->queue, offset,
						 &message))
		refuse(groups, item, "A pending message has gone.");
	if (memcmp(&message.head.id, &item->id, UUID_LEN) != 0)
		refuse(groups, item, "A pending message has another id.");
	delivery.address = message.address;
	delivery.key_hash = mq_order_hash(&message);
	mq_end_reading();

	if (!is_left_over &&
		mq_is_unread(topic, member->subscriber->durable.group, "", &address))
		refuse(groups, item, "A pending message is also unread.");
	change =
		mq_pending_hold_message(member->subscriber, mq_holder(), &delivery,
								&mq_queue(topic, item->queue)->min_offset);
	if (!change)
		refuse(groups, item, "A pending message has gone.");
	mq_xact_will_change(topic);
	change->note = (MqDeliveryNote){keep(item->consumer), keep(item->reason)};
}

/* A subscriber's bookmark comes first, then what it has passed, then the rest. */
void
mq_group_restore_item(MqGroupRestore *groups, const MqItem *item)
{
	const Named *named = hash_search(groups->groups, item->group, HASH_FIND,
									 NULL);
	bool is_pending = item->kind == MQ_ITEM_RETRYING ||
					  item->kind == MQ_ITEM_DEAD;
	int64 offset = is_pending ? offset_of(groups, item) : MQ_NONE;
	MqMember *member;

	if (!named)
	{
		if (offset != MQ_NONE)
			mq_offset_set_add(&groups->queues[item->queue].kept,
							  GetMemoryChunkContext(groups), offset,
							  offset + 1);
		return;
	}
	if (named->group->broadcast != (item->consumer && !is_pending))
		refuse(
			groups, item,
			"It is a broadcast group in the dump, or here, but not in both.");
	member = mq_group_member(groups->topic, named->group,
							 item->consumer ? item->consumer : "");
	if (item->kind == MQ_ITEM_BOOKMARK)
		set_bookmark(groups, named->group, member, item);
	else if (item->kind == MQ_ITEM_PASSED)
		pass_ranks(groups, member, item, item->rank,
				   item->rank + item->number);
	else if (offset != MQ_NONE)
		enter_pending(groups, member, item, offset);
}

void
mq_group_restore_end(MqGroupRestore *groups)
{
	const MqRestore *restore = groups->restore;

	for (size_t i = 0; i < restore->left_over_count; i++)
	{
		const MqAddress *address = &restore->left_over[i];
		MqDamage ignored;
		MqEntry entry;

		CHECK_FOR_INTERRUPTS();
		if (mq_offset_set_has(&groups->queues[address->queue].kept,
							  address->offset))
		{
			/* A template's copy, whose catalog is out of reach, has all groups. */
			Assert(groups->topic->head.database == MyDatabaseId);
			mq_check_left_in_queue(groups->topic, address,
								   &groups->visibility);
			continue;
		}
		if (mq_queue_entry(groups->topic, address->queue, address->offset,
						   &entry, &ignored) != MQ_FOUND)
			continue;
		mq_move_add(groups->topic,
					&(MqOp){.kind = MQ_OP_TOMBSTONE,
							.queue = address->queue,
							.id = entry.size,
							.offset = address->offset,
							.value = 1},
					"");
		tombstones_xid = U64FromFullTransactionId(GetTopFullTransactionId());
	}
}

/*
 * Call when a transaction has ended, before its locks go.  Only its verdict
 * makes the tombstones, so wait for that, or a consumer could meet a left-over
 * message in its queue.  That would be no loss, so the wait is short.
 */
void
mq_group_restore_settle(bool committed)
{
	uint64 xid = tombstones_xid;

	tombstones_xid = 0;
	if (xid != 0 && committed)
		mq_await_verdict(xid);
}
