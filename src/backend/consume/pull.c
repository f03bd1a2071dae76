/*
 * pull.c
 *	  Handing a group's next messages to one of its members.
 *
 * A message that is due again is taken by holding its pending entry.  A leased
 * pull takes new ones from a queue beside other pulls (group/take.c), and adds
 * a move for each range that it got.  Any other pull, and an ordered group's:
 *
 * 1. Claims the queue, or goes on to the next.  Nobody waits.
 * 2. Reads the bookmark, which the last claimant has published, and delivers
 *	  from there for as long as the queue lasts.  If nothing is ahead of the
 *	  bookmark it is alone, and need only move that; else it takes ranges too.
 * 3. Keeps the claim or, with nothing delivered, gives it back.
 *
 * Nothing is logged before the commit, so a rollback or a crash leaves the
 * messages where they were.  Each pull begins at the queue after the last one
 * used.  Retries come first, unless they filled the last pull while new
 * messages were waiting: then neither kind can starve the other.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "backend/consume/hold.h"
#include "backend/consume/move.h"
#include "backend/consume/pull.h"
#include "backend/consume/pulled.h"
#include "backend/read/cursor.h"
#include "backend/xact.h"
#include "group/open_pull.h"
#include "group/take.h"
#include "log/request.h"
#include "settings.h"

typedef struct Pull
{
	MqTopic *topic;
	const MqGroup *group;
	const MqPullRequest *request;
	MqMember *member;
	MqHolder *holder;
	MqVisibility visibility;
	TimestampTz now;
	int64 messages;
	uint64 bytes;
	uint64 body_bytes;
	int64 missed;
	bool full;
	bool has_waited; /* for the ring */
} Pull;

static bool
has_room_for(Pull *pull, const MqMessage *message)
{
	if (pull->messages > 0 && pull->bytes + mq_content_bytes(&message->head) >
								  (uint64) mq_max_pull_bytes)
		pull->full = true;
	return !pull->full;
}

static void
deliver(Pull *pull, const MqMessage *message, const MqDelivery *delivery)
{
	if (pull->request->lease_us == 0 && !pull->group->broadcast)
	{
		mq_pulled_add(pull->member, delivery);
		pull->member->has_unheld |= !pull->group->ordered_by_key;
	}
	pull->bytes += mq_content_bytes(&message->head);
	pull->body_bytes += message->head.body_length;
	pull->full = ++pull->messages >= pull->request->max_messages;
	pull->request->emit(message, delivery->attempt, pull->request->argument);
}

/* What pulling makes of a held message: leased, or done with. */
static void
take(const Pull *pull, MqChange *change)
{
	MqDelivery delivery = change->delivery;

	if (pull->request->lease_us == 0)
		delivery.state = MQ_NOT_PENDING;
	else if (delivery.failures >= pull->group->max_attempts - 1)
		delivery.state = MQ_LEASED_LAST;
	else
		delivery.state = MQ_LEASED;
	delivery.changed_at = pull->now;
	delivery.has_consumer = false;
	*change = (MqChange){.delivery = delivery,
						 .note.consumer = pull->member->label,
						 .was_pulled = true,
						 .from_commit_us = pull->request->lease_us};
	mq_xact_will_change(pull->topic);
}

/* For the last hold taken.  False to stop. */
static bool
deliver_again(Pull *pull, MqChange *change)
{
	MqMessage message;
	MqDamage damage;
	MqFound found;

	take(pull, change);
	found = mq_read_pending(pull->topic, &change->delivery.address, &message,
							&damage);

	/* Without keep_unread, it can be compacted away between pull and nack. */
	if (found != MQ_FOUND)
	{
		if (found == MQ_FOUND_DAMAGE)
			mq_meet_damage(&damage);
		change->delivery.state = MQ_NOT_PENDING;
		return true;
	}
	if (mq_message_status(&pull->visibility, &message, PG_UINT64_MAX) ==
			MQ_RUNNING ||
		!has_room_for(pull, &message))
	{
		mq_holds_truncate(pull->holder->count - 1, pull->holder->range_count);
		return false;
	}
	deliver(pull, &message, &change->delivery);
	return true;
}

static void
pull_due(Pull *pull)
{
	MqSubscriber *group = pull->member->subscriber;
	MqChange *change;

	while (!pull->full && mq_pending_total(group) > 0 &&
		   (change = mq_pending_hold_due(group, pull->holder,
										 pull->group->ordered_by_key,
										 pull->now)) &&
		   deliver_again(pull, change))
		;
}

/* False if the queue is blocked. */
static bool
pull_due_in_order(Pull *pull, int queue)
{
	MqMember *member = pull->member;
	MqAddress after = {.queue = queue, .offset = -1};

	while (!pull->full)
	{
		bool is_blocked;
		MqChange *change =
			mq_pending_hold_in_order(member->subscriber, pull->holder, &after,
									 &member->queues[queue].resume, pull->now,
									 &is_blocked);

		if (!change)
			return !is_blocked;
		if (!deliver_again(pull, change))
			break;
	}
	return false;
}

/* A message that the cursor has found, and stands at. */
static MqTaken
deliver_new(Pull *pull, const MqTaker *taker, const MqMessage *message)
{
	MqDelivery delivery = {.id = message->head.id,
						   .address = message->address,
						   .key_hash = mq_order_hash(message),
						   .attempt = 1};
	MqChange *change;
	MqTaken taken;

	/* At the limit, an error would also undo the deliveries that relieve it. */
	if (pull->messages > 0 &&
		(taker->is_leased ? mq_pending_is_full(taker->group) :
							taker->by_key && !mq_pending_has_room()))
		pull->full = true;
	if (!has_room_for(pull, message))
		return MQ_QUEUE_STOPS;
	taken = mq_take_message(taker, &delivery, &change);
	if (change)
		take(pull, change);
	if (taken != MQ_TAKEN)
		return taken;

	/* A waiter passes over it from now on, so a failure of this pull must wake. */
	if (!change && !taker->is_alone)
		mq_xact_will_change(pull->topic);
	mq_open_pull_add(&message->address);
	deliver(pull, message, &delivery);
	return taken;
}

/* Let a cursor reach its offset, if the queue goes so far. */
static bool
extend_cursor(Pull *pull, MqCursor *cursor)
{
	if (cursor->offset >= mq_queue_next(pull->topic, cursor->queue) &&
		cursor->offset < mq_queue_end(pull->topic, cursor->queue) &&
		!pull->has_waited)
	{
		mq_wait_for_topic(pull->topic);
		pull->has_waited = true;
	}
	cursor->end = mq_queue_next(pull->topic, cursor->queue);
	return cursor->offset < cursor->end;
}

/* Under a claim, with nothing ahead.  True if the bookmark needs it still. */
static bool
pull_alone(Pull *pull, const MqTaker *taker, MqCursor *cursor, bool is_open,
		   bool has_pulled)
{
	MqMember *member = pull->member;
	MqBookmarkImage bookmark = mq_member_bookmark(member, cursor->queue);
	int64 start = Max(bookmark.offset, cursor->offset);
	MqTaken taken = is_open ? MQ_TAKEN : MQ_QUEUE_STOPS;
	MqMessage message;

	cursor->expired = mq_bookmark_behind(&bookmark, cursor->offset);
	cursor->offset = start;
	while (!pull->full && taken != MQ_QUEUE_STOPS && !cursor->blocked &&
		   (cursor->offset < cursor->end || extend_cursor(pull, cursor)))
	{
		if (!mq_cursor_find(cursor, &message))
			continue;
		taken = deliver_new(pull, taker, &message);
		cursor->offset += taken == MQ_TAKEN;
		has_pulled |= taken == MQ_TAKEN;
	}
	pull->missed += cursor->expired;

	if (has_pulled || cursor->expired > 0 ||
		(cursor->offset > bookmark.offset &&
		 mq_member_is_alone(member, cursor->queue)))
	{
		mq_move_to(member, cursor->queue, cursor->offset,
				   bookmark.missed + cursor->expired);
		return true;
	}
	if (cursor->offset > start)
		mq_move_past(member, cursor->queue, cursor->offset);
	return false;
}

static void
note_missed(Pull *pull, int queue)
{
	int64 min = mq_queue_min(pull->topic, queue);
	int64 missing = mq_member_missing(pull->member, queue, min);

	/* A bookmark that was never set has missed nothing, yet has to catch up. */
	if (missing > 0)
		mq_move_miss(pull->member, queue, min);
	else if (mq_member_glance(pull->member, queue) < min)
		mq_move_past(pull->member, queue, min);
	pull->missed += missing;
}

/* The next message within a stretch that was free. */
static MqTaken
pull_next(Pull *pull, const MqTaker *taker, MqCursor *cursor)
{
	int64 from = cursor->offset;
	MqMessage message;
	bool found = mq_cursor_find(cursor, &message);

	if (cursor->expired > 0)
		note_missed(pull, cursor->queue);
	else if ((cursor->offset == from ||
			  mq_take_unwanted(taker, from,
							   Min(cursor->offset, cursor->end))) &&
			 found)
		return deliver_new(pull, taker, &message);
	return cursor->blocked ? MQ_QUEUE_STOPS : MQ_LOOK_AGAIN;
}

/* Deal with the next free stretch of a queue; false if there is no going on. */
static bool
pull_stretch(Pull *pull, const MqTaker *taker, MqCursor *cursor)
{
	int64 end;
	MqTaken taken;

	cursor->offset = mq_take_next_free(taker, 0, &end);
	cursor->expired = 0;
	if (cursor->offset == MQ_QUEUE_IS_CLAIMED || !extend_cursor(pull, cursor))
		return false;
	cursor->end = Min(cursor->end, end);

	/* With order by key, a parked message may come first at any moment. */
	do
		taken = pull_next(pull, taker, cursor);
	while (taken == MQ_TAKEN && !taker->by_key && !pull->full &&
		   ++cursor->offset < cursor->end);
	return taken != MQ_QUEUE_STOPS;
}

static void
pull_ranges(Pull *pull, const MqTaker *taker, MqCursor *cursor)
{
	note_missed(pull, cursor->queue);
	while (!pull->full && pull_stretch(pull, taker, cursor))
		;
	for (int i = taker->first_range; i < pull->holder->range_count; i++)
		mq_move_over(pull->member, &pull->holder->ranges[i]);
}

static bool
is_alone(const Pull *pull, int queue)
{
	MqBookmark shared;

	if (mq_member_is_alone(pull->member, queue))
		return true;
	if (pull->group->ordered_by_key || !mq_has_claimed(pull->member, queue))
		return false;
	shared = mq_bookmark_of(pull->member->subscriber, queue);
	return mq_ahead_is_empty(&shared.ahead);
}

static void
pull_from_queue(Pull *pull, int queue)
{
	MqMember *member = pull->member;
	int claims_before = mq_claim_count();
	int64 messages_before = pull->messages;
	MqTaker taker = {.group = member->subscriber,
					 .holder = pull->holder,
					 .queue = queue,
					 .min_offset = &mq_queue(pull->topic, queue)->min_offset,
					 .now = pull->now,
					 .is_leased = pull->request->lease_us != 0,
					 .by_key = pull->group->ordered_by_key,
					 .first_range = pull->holder->range_count};
	bool keeps_claim = false;
	bool is_open;
	MqCursor cursor;

	if ((!taker.is_leased || pull->group->ordered) && !mq_claim(member, queue))
		return;
	taker.is_alone = is_alone(pull, queue);
	pull->has_waited = false;
	mq_cursor_open(&cursor, pull->topic, queue,
				   mq_queue_min(pull->topic, queue), &pull->group->filter,
				   &pull->visibility);
	cursor.is_for_pull = true;
	is_open = !pull->group->ordered || pull_due_in_order(pull, queue);
	if (taker.is_alone)
		keeps_claim = pull_alone(pull, &taker, &cursor, is_open,
								 pull->messages > messages_before);
	else if (is_open)
		pull_ranges(pull, &taker, &cursor);

	if (!keeps_claim && pull->messages == messages_before)
		mq_claims_truncate(claims_before);
	else if (mq_has_claimed(member, queue))
		mq_claim_keep(member->subscriber, queue, pull->now,
					  pull->messages > messages_before);
}

/* Without the lock, so only a hint. */
static bool
has_unread(const Pull *pull, int queue)
{
	const MqSubscriber *group = pull->member->subscriber;
	int64 offset = mq_member_glance(pull->member, queue);

	if (!mq_member_is_alone(pull->member, queue) &&
		mq_parked_is_empty(&group->pending.parked))
		offset = Max(offset, group->bookmarks[queue].ahead.scan_from);
	return offset < mq_queue_end(pull->topic, queue);
}

static bool
has_any_unread(const Pull *pull)
{
	for (int q = 0; q < pull->topic->head.queues; q++)
		if (has_unread(pull, q))
			return true;
	return false;
}

static bool
is_worth_claiming(const Pull *pull, int queue)
{
	MqMember *member = pull->member;
	int32 claimant = mq_claimant(member->subscriber, queue);

	if (claimant != 0 && claimant != mq_me())
		return false;
	return has_unread(pull, queue) ||
		   (pull->group->ordered &&
			mq_pending_next_due_in(member->subscriber, pull->holder, queue,
								   &member->queues[queue].resume,
								   pull->now) != DT_NOBEGIN);
}

static void
pull_from_queues(Pull *pull)
{
	int queues = pull->topic->head.queues;
	int first = pull->member->subscriber->next_queue;

	for (int i = 0; i < queues && !pull->full; i++)
		if (is_worth_claiming(pull, (first + i) % queues))
			pull_from_queue(pull, (first + i) % queues);
}

static void
pull_in_turns(Pull *pull)
{
	MqMember *member = pull->member;

	/* Where a new lease would be refused, only retries can go on. */
	if (member->new_goes_first && !mq_pending_is_full(member->subscriber))
	{
		pull_from_queues(pull);
		pull_due(pull);
		member->new_goes_first = false;
		return;
	}
	pull_due(pull);
	member->new_goes_first = pull->full && has_any_unread(pull);
	pull_from_queues(pull);
}

/* False if another session is just creating this broadcast consumer. */
static bool
join_broadcast(Pull *pull)
{
	int claims_before = mq_claim_count();

	if (mq_member_exists(pull->member))
		return true;
	if (!mq_claim(pull->member, MQ_NEW_CONSUMER))
		return false;
	if (mq_member_exists(pull->member))
		mq_claims_truncate(claims_before);
	else
		mq_group_start(pull->member, pull->group);
	return true;
}

/*
 * A dead letter may have come back ahead of what we have pulled.  Without the
 * lock, this misses only one that does so during the pull.
 */
static void
notice_redrives(MqMember *member)
{
	uint32 redrives = member->subscriber->pending.redrives;

	if (member->redrives != redrives)
		mq_holds_doubt();
	member->redrives = redrives;
}

void
mq_pull_messages(MqTopic *topic, const MqGroup *group,
				 const MqPullRequest *request)
{
	Pull pull = {.topic = topic,
				 .group = group,
				 .request = request,
				 .member = mq_group_member(topic, group, request->consumer),
				 .holder = mq_holder(),
				 .visibility = {.snapshot = request->snapshot},
				 .now = GetCurrentTimestamp()};

	namestrcpy(&mq_consumer_labels[mq_me() - 1], request->consumer);

	/* A new consumer joins even during a pause, or that would skip messages. */
	if ((group->broadcast && !join_broadcast(&pull)) || group->paused)
		return;
	mq_meet_loss(topic, true);
	if (group->ordered_by_key)
		notice_redrives(pull.member);
	pull.holder->pull_start = pull.holder->count;
	pull.member->label = request->consumer[0] ?
							 MemoryContextStrdup(mq_xact_context,
												 request->consumer) :
							 NULL;
	mq_open_pull_begin(topic->id);
	if (group->ordered)
		pull_from_queues(&pull);
	else
		pull_in_turns(&pull);
	mq_open_pull_end();

	/* Only one waiter was woken for all there is, and this may not commit soon. */
	if (pull.full && mq_has_waiters(&topic->waiters) &&
		(has_any_unread(&pull) ||
		 mq_pending_next_due(pull.member->subscriber, pull.now) <= pull.now))
		mq_topic_wake(topic);
	if (pull.messages > 0)
	{
		pull.member->has_pulled = true;
		pg_atomic_fetch_add_u64(&topic->pulled_messages, pull.messages);
		pg_atomic_fetch_add_u64(&topic->pulled_bytes, pull.body_bytes);
	}
	if (pull.missed > 0)
		ereport(
			WARNING,
			(errmsg("%lld messages expired before group \"%s\" read them",
					(long long) pull.missed, group->name),
			 errhint(
				 "Retention waits for a group with keep_unread, up to mqstore.max_retention.")));
}
