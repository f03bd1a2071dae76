/*
 * pull.c
 *	  Handing a group's next messages to one of its members.
 *
 * A message that is due again is taken by holding its pending entry.  New ones
 * are taken from a queue:
 *
 * 1. Claim it, or go on to the next.  Nobody waits.
 * 2. Read the bookmark, which the last claimant has published, and deliver
 *	  from there for as long as the queue lasts.  A lease makes each pending.
 * 3. Add a move of the bookmark to the transaction, which keeps the claim; or,
 *	  with nothing delivered, give the claim back.
 *
 * Nothing is logged before the commit, so a rollback or a crash leaves the
 * messages where they were.  Each pull begins at the queue after the last one
 * used.  Retries come first, unless they filled the last pull while new
 * messages were waiting: then neither kind can starve the other.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "backend/cursor.h"
#include "backend/hold.h"
#include "backend/move.h"
#include "backend/pull.h"
#include "backend/pulled.h"
#include "backend/xact.h"
#include "group/open_pull.h"
#include "log/request.h"
#include "settings.h"

typedef struct Pull
{
	MqTopic *topic;
	const MqGroup *group;
	const MqPullRequest *request;
	MqMember *member;
	MqJudge judge;
	TimestampTz now;
	int64 messages;
	uint64 bytes;
	uint64 body_bytes;
	int64 missed;
	bool full;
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
		mq_pulled_add(pull->member, delivery);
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
	*change = (MqChange){.delivery = delivery,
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
	if (mq_fate(&pull->judge, &message, PG_UINT64_MAX) == MQ_RUNNING ||
		!has_room_for(pull, &message))
	{
		mq_holds_truncate(mq_holder()->count - 1);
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
		   (change = mq_pending_hold_due(group, mq_holder(), pull->now)) &&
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
			mq_pending_hold_in_order(member->subscriber, mq_holder(), &after,
									 &member->queues[queue].resume, pull->now,
									 &is_blocked);

		if (!change)
			return !is_blocked;
		if (!deliver_again(pull, change))
			break;
	}
	return false;
}

/* False if it has just expired, or the group can take no more. */
static bool
lease_new(Pull *pull, const MqDelivery *delivery)
{
	MqSubscriber *group = pull->member->subscriber;
	MqChange *change;

	/* At the limit, an error would also undo the deliveries that relieve it. */
	if (pull->messages > 0 && mq_pending_is_full(group))
	{
		pull->full = true;
		return false;
	}
	change = mq_pending_hold_message(
		group, mq_holder(), delivery,
		&mq_queue(pull->topic, delivery->address.queue)->min_offset);
	if (change)
		take(pull, change);
	return change != NULL;
}

static void
deliver_new(Pull *pull, MqCursor *cursor, const MqMessage *message)
{
	MqDelivery delivery = {.id = message->head.id,
						   .address = message->address,
						   .attempt = 1};

	if (has_room_for(pull, message) &&
		(pull->request->lease_us == 0 || lease_new(pull, &delivery)))
	{
		cursor->offset++;
		mq_open_pull_add(&delivery.address);
		deliver(pull, message, &delivery);
	}
}

static void
pull_new(Pull *pull, MqCursor *cursor)
{
	bool waited = false;

	while (!pull->full)
	{
		MqMessage message;

		if (mq_cursor_find(cursor, &message))
			deliver_new(pull, cursor, &message);
		else if (waited || cursor->blocked ||
				 cursor->offset >= mq_queue_end(pull->topic, cursor->queue))
			return;
		else
		{
			mq_wait_for_topic(pull->topic);
			cursor->end = mq_queue_next(pull->topic, cursor->queue);
			waited = true;
		}
	}
}

static void
pull_from_queue(Pull *pull, int queue)
{
	MqMember *member = pull->member;
	bool had_claim = mq_has_claimed(member, queue);
	int claims_before = mq_claim_count();
	int64 messages_before = pull->messages;
	int64 min = mq_queue_min(pull->topic, queue);
	MqBookmarkImage bookmark;
	MqCursor cursor;

	if (!mq_claim(member, queue))
		return;
	bookmark = mq_member_bookmark(member, queue);
	mq_cursor_open(&cursor, pull->topic, queue, Max(bookmark.offset, min),
				   &pull->group->filter, &pull->judge);
	cursor.is_for_pull = true;
	cursor.expired = mq_bookmark_behind(&bookmark, min);
	if (!pull->group->ordered || pull_due_in_order(pull, queue))
		pull_new(pull, &cursor);
	pull->missed += cursor.expired;

	if (pull->messages > messages_before || cursor.expired > 0 ||
		(cursor.offset > bookmark.offset && had_claim))
	{
		mq_move_to(member, queue, cursor.offset,
				   bookmark.missed + cursor.expired);
		mq_claim_keep(member->subscriber, queue, pull->now,
					  pull->messages > messages_before);
		return;
	}
	if (cursor.offset > Max(bookmark.offset, min))
		mq_move_past(member, queue, cursor.offset);
	mq_claims_truncate(claims_before);
}

static bool
has_unread(const Pull *pull, int queue)
{
	return mq_member_glance(pull->member, queue) <
		   mq_queue_end(pull->topic, queue);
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
			mq_pending_next_due_in(member->subscriber, mq_holder(), queue,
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
	member->new_goes_first = false;
	for (int q = 0; pull->full && q < pull->topic->head.queues; q++)
		member->new_goes_first |= has_unread(pull, q);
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

void
mq_pull_messages(MqTopic *topic, const MqGroup *group,
				 const MqPullRequest *request)
{
	Pull pull = {.topic = topic,
				 .group = group,
				 .request = request,
				 .member = mq_group_member(topic, group, request->consumer),
				 .judge = {.snapshot = request->snapshot},
				 .now = GetCurrentTimestamp()};

	mq_meet_loss(topic, true);
	mq_xact_will_change(NULL);
	namestrcpy(&mq_consumer_labels[mq_me() - 1], request->consumer);
	if (group->broadcast && !join_broadcast(&pull))
		return;
	mq_open_pull_begin(topic->id);
	if (group->ordered)
		pull_from_queues(&pull);
	else
		pull_in_turns(&pull);
	mq_open_pull_end();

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
