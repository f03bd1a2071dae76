/*
 * pull.c
 *	  Handing a group's next messages to one of its members.
 *
 * Messages that are due again come first, then new ones: from one queue for
 * as long as it lasts, beginning each time at the queue after the last used.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "backend/consume.h"
#include "backend/pulled.h"
#include "backend/xact.h"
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
deliver(Pull *pull, const MqMessage *message, int32 attempt)
{
	const MqMessageHead *head = &message->head;

	if (pull->request->lease_us == 0 && !pull->group->broadcast)
		mq_pulled_add(&(MqPulled){pull->member, head->id,
								  message->address.position,
								  message->address.offset, attempt,
								  message->address.queue, mq_move_count()});
	pull->bytes += mq_content_bytes(&message->head);
	pull->body_bytes += head->body_length;
	pull->full = ++pull->messages >= pull->request->max_messages;
	pull->request->emit(message, attempt, pull->request->argument);
}

/* What pulling makes of a message: leased, or done with. */
static MqChange
taken(const Pull *pull, MqPendingHead head, int32 attempt)
{
	MqChange change = {.head = head,
					   .from_commit_us = pull->request->lease_us};

	change.head.attempt = attempt;
	if (pull->request->lease_us == 0)
		change.head.state = MQ_NOT_PENDING;
	else
		change.head.state = attempt >= pull->group->max_attempts ?
								MQ_LEASED_LAST :
								MQ_LEASED;
	return change;
}

/* Called with the topic's lock, which it releases.  False to stop. */
static bool
deliver_again(Pull *pull, int32 number)
{
	MqPendingHead head = mq_pending_at(pull->member->subscriber, number)->head;
	MqChange change = taken(pull, head, mq_pending_attempt(&head, pull->now));
	int holds_before = mq_hold_count();
	MqMessage message;
	MqDamage damage;

	mq_hold_change(pull->member, number, &change);
	LWLockRelease(&pull->topic->lock);

	if (mq_read_pending(pull->topic,
						&(MqAddress){head.message_position, head.queue_offset,
									 head.queue},
						&message, &damage) != MQ_FOUND)
	{
		mq_meet_damage(&damage);
		change.head.state = MQ_NOT_PENDING;
		LWLockAcquire(&pull->topic->lock, LW_EXCLUSIVE);
		mq_hold_change(pull->member, number, &change);
		LWLockRelease(&pull->topic->lock);
		return true;
	}
	if (mq_fate(&pull->judge, &message, PG_UINT64_MAX) == MQ_RUNNING ||
		!has_room_for(pull, &message))
	{
		mq_holds_truncate(holds_before);
		return false;
	}
	deliver(pull, &message, change.head.attempt);
	return true;
}

static void
pull_due(Pull *pull)
{
	MqSubscriber *group = pull->member->subscriber;

	while (!pull->full)
	{
		int32 number;

		LWLockAcquire(&pull->topic->lock, LW_EXCLUSIVE);
		number = mq_pending_earliest(group, pull->now);
		if (number == 0 ||
			mq_pending_at(group, number)->head.due_at > pull->now)
		{
			LWLockRelease(&pull->topic->lock);
			return;
		}
		if (!deliver_again(pull, number))
			return;
	}
}

/*
 * In an ordered group's queue, the first pending message after one we hold (or
 * 0), if it is due.  Otherwise 0, and *blocked_until is 0 if new messages may
 * follow.  Needs the topic's lock.
 */
int32
mq_next_in_order(MqMember *member, int queue, int32 after, TimestampTz now,
				 TimestampTz *blocked_until)
{
	MqSubscriber *group = member->subscriber;
	int32 number = after != 0 ? mq_pending_at(group, after)->later :
								group->positions[queue].first_pending;

	*blocked_until = 0;
	for (; number != 0; number = mq_pending_at(group, number)->later)
	{
		const MqPending *entry = mq_pending_at(group, number);
		MqChange view = mq_hold_view(entry);
		MqPendingState state = mq_pending_state(&view.head, now);
		bool held_by_other = entry->holder != 0 && entry->holder != mq_me();

		if (!held_by_other && (state == MQ_NOT_PENDING || state == MQ_DEAD))
			continue;
		if (entry->holder == 0 && view.head.due_at <= now)
			return number;
		*blocked_until = entry->holder != 0 ? DT_NOEND : view.head.due_at;
		break;
	}
	return 0;
}

/* False if the queue is blocked. */
static bool
pull_due_in_order(Pull *pull, int queue)
{
	int32 number = 0;

	while (!pull->full)
	{
		TimestampTz blocked_until;

		LWLockAcquire(&pull->topic->lock, LW_EXCLUSIVE);

		/* For its burying of the dead, who would be walked over each time. */
		(void) mq_pending_earliest(pull->member->subscriber, pull->now);
		number = mq_next_in_order(pull->member, queue, number, pull->now,
								  &blocked_until);
		if (number == 0)
		{
			LWLockRelease(&pull->topic->lock);
			return blocked_until == 0;
		}
		if (!deliver_again(pull, number))
			break;
	}
	return false;
}

/* False if it has just expired. */
static bool
lease_new(Pull *pull, const MqMessage *message)
{
	MqPendingHead head = {.id = message->head.id,
						  .group = pull->group->id,
						  .message_position = message->address.position,
						  .queue_offset = message->address.offset,
						  .queue = message->address.queue};
	MqChange change = taken(pull, head, 1);
	int32 number = 0;

	LWLockAcquire(&pull->topic->lock, LW_EXCLUSIVE);

	/* At the limit, an error would also undo the deliveries that relieve it. */
	if (pull->messages > 0 &&
		mq_pending_count(pull->member->subscriber) >= mq_max_pending)
		pull->full = true;
	else
		number = mq_hold_new(pull->member, &change);
	LWLockRelease(&pull->topic->lock);
	return number != 0;
}

static void
pull_new(Pull *pull, MqCursor *cursor)
{
	bool waited = false;

	while (!pull->full)
	{
		MqMessage message;

		if (!mq_cursor_find(cursor, &message))
		{
			if (waited || cursor->blocked ||
				cursor->offset >= mq_queue_end(pull->topic, cursor->queue))
				return;
			mq_wait_for_topic(pull->topic);
			cursor->end = mq_queue_next(pull->topic, cursor->queue);
			waited = true;
		}
		else if (has_room_for(pull, &message) &&
				 (pull->request->lease_us == 0 || lease_new(pull, &message)))
		{
			cursor->offset++;
			deliver(pull, &message, 1);
		}
	}
}

static void
note_use(Pull *pull, int queue)
{
	MqSubscriber *subscriber = pull->member->subscriber;

	LWLockAcquire(&pull->topic->lock, LW_EXCLUSIVE);
	subscriber->positions[queue].durable.last_pull_at = pull->now;
	subscriber->next_queue = (queue + 1) % pull->topic->head.queues;
	LWLockRelease(&pull->topic->lock);
}

/* The position is read after claiming: the last claimant has published. */
static void
pull_from_queue(Pull *pull, int queue)
{
	int64 messages_before = pull->messages;
	int64 min = mq_queue_min(pull->topic, queue);
	MqPositionImage position;
	MqCursor cursor;

	LWLockAcquire(&pull->topic->lock, LW_SHARED);
	position = mq_member_position(pull->member, queue);
	LWLockRelease(&pull->topic->lock);

	mq_cursor_open(&cursor, pull->topic, queue, Max(position.offset, min),
				   &pull->group->filter, &pull->judge);
	cursor.expired = mq_position_behind(&position, min);
	if (!pull->group->ordered || pull_due_in_order(pull, queue))
		pull_new(pull, &cursor);
	pull->missed += cursor.expired;

	if (pull->messages > messages_before)
		note_use(pull, queue);
	if (pull->messages > messages_before || cursor.expired > 0 ||
		(cursor.offset > position.offset &&
		 mq_member_has_claimed(pull->member, queue)))
	{
		mq_move_to(pull->member, queue, cursor.offset,
				   position.missed + cursor.expired);
		return;
	}
	if (cursor.offset > Max(position.offset, min))
		mq_move_past(pull->member, queue, cursor.offset);
	mq_unclaim(pull->member, queue);
}

/* The next queue, of so many from a first, that may have something for us. */
static int
next_queue(Pull *pull, int first, int *tried)
{
	MqSubscriber *subscriber = pull->member->subscriber;
	int queues = pull->topic->head.queues;
	int found = -1;

	LWLockAcquire(&pull->topic->lock, LW_SHARED);
	while (found < 0 && *tried < queues)
	{
		int queue = (first + (*tried)++) % queues;

		if (mq_member_position(pull->member, queue).offset <
				mq_queue_end(pull->topic, queue) ||
			(pull->group->ordered &&
			 subscriber->positions[queue].first_pending != 0))
			found = queue;
	}
	LWLockRelease(&pull->topic->lock);
	return found;
}

/* False if another session is just creating this broadcast consumer. */
static bool
join_broadcast(Pull *pull)
{
	if (mq_consumer_exists(pull->member))
		return true;
	if (!mq_claim(pull->member, MQ_NEW_CONSUMER))
		return false;
	if (mq_consumer_exists(pull->member))
		mq_unclaim(pull->member, MQ_NEW_CONSUMER);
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
				 .member = mq_member(topic, group->id,
									 group->broadcast ? request->consumer :
														""),
				 .judge = {.snapshot = request->snapshot},
				 .now = GetCurrentTimestamp()};
	int first = pull.member->subscriber->next_queue;
	int tried = 0;
	int queue;

	mq_meet_loss(topic, true);
	mq_xact_will_change(NULL);
	namestrcpy(&mq_consumer_labels[mq_me() - 1], request->consumer);
	if (group->broadcast && !join_broadcast(&pull))
		return;

	/* A first look without the lock: whatever it misses is not yet committed. */
	if (request->lease_us != 0 || group->ordered ||
		DsaPointerIsValid(pull.member->subscriber->pending))
	{
		mq_hold_prepare();
		if (!group->ordered)
			pull_due(&pull);
	}
	while (!pull.full && (queue = next_queue(&pull, first, &tried)) >= 0)
		if (mq_claim(pull.member, queue))
			pull_from_queue(&pull, queue);

	if (pull.messages > 0)
	{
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
