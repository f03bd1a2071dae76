/*
 * pull.c
 *	  Handing a group's next messages to one of its members, one at a time.
 *
 * A pull has two phases.  In one it takes the pending messages that are due
 * again, by holding their entries.  In the other it visits each queue once,
 * beginning after the one that was last used, and takes new messages (take.c).
 * Retries come first, unless they filled the last pull while new messages were
 * waiting: then neither kind can starve the other.  An ordered group takes each
 * queue's retries on its visit there.
 *
 * A pull without a lease, and an ordered group's, claims a queue to take from
 * it, or else goes on to the next.  Nobody waits.  Under share_queues it takes
 * messages as a leased one does.
 *
 * Nothing is logged before the commit, so a rollback or a crash leaves the
 * messages where they were.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "backend/consume/member.h"
#include "backend/consume/move.h"
#include "backend/consume/pull.h"
#include "backend/consume/take.h"
#include "backend/xact.h"
#include "pending/keys.h"
#include "pending/list.h"
#include "settings.h"

typedef enum Phase
{
	RETRIES,
	QUEUES,
	DONE
} Phase;

struct MqPull
{
	MqTaker taker; /* with the member, and the time at which the pull began */
	MqGroup group;
	MqVisibility visibility;
	int64 max_messages;
	int64 lease_us;
	const char *label; /* the consumer, or NULL; lasts the transaction */
	int number;		   /* among the member's pulls */
	int first_hold;	   /* so many holds are older */

	Phase phase;
	Phase next_phase;
	bool is_full;
	int first_queue;
	int visits;			  /* of queues, with the present one */
	bool is_visiting;	  /* the taker is open */
	MqAddress last_retry; /* in an ordered group's queue, */
	bool has_retries;	  /* while it may have more */

	int64 messages;
	uint64 body_bytes;

	/* As the last call left them.  If one differs, the caller has done more. */
	uint64 epoch;
	int steps;
	int holds;
};

/*
 * Give a broadcast consumer its bookmarks, at its first pull.  False if another
 * session is just doing that.
 */
static bool
join_broadcast(MqMember *member, const MqGroup *group)
{
	int claims_before = mq_claim_count();

	if (mq_member_exists(member))
		return true;
	if (!mq_claim(member, MQ_NEW_CONSUMER))
		return false;
	if (mq_member_exists(member))
		mq_claims_truncate(claims_before);
	else
		mq_group_start(member, group);
	return true;
}

static void
warn_of_missed(MqSubscriber *subscriber, const MqGroup *group)
{
	int64 missed;

	if (likely(subscriber->unwarned == 0))
		return;
	LWLockAcquire(&subscriber->lock, LW_EXCLUSIVE);
	missed = subscriber->unwarned;
	subscriber->unwarned = 0;
	LWLockRelease(&subscriber->lock);
	if (missed > 0)
		ereport(
			WARNING,
			(errmsg("%lld messages expired before group \"%s\" read them",
					(long long) missed, group->name),
			 errhint(
				 "Retention waits for a group with keep_unread, up to its topic's max_retention.")));
}

MqPull *
mq_pull_begin(MqTopic *topic, const MqGroup *group,
			  const MqPullRequest *request)
{
	MqPull *pull = palloc0(sizeof(MqPull));
	MqMember *member;

	mq_group_copy(group, &pull->group);
	group = &pull->group;
	member = mq_group_member(topic, group, request->consumer);
	pull->taker = (MqTaker){.member = member,
							.flow = mq_group_flow(member, group),
							.group = group,
							.visibility = &pull->visibility,
							.outcome = request->lease_us != 0 ||
											   group->broadcast ?
										   MQ_DELIVERED :
										   MQ_CONSUMED,
							.is_leased = request->lease_us != 0,
							.is_first = true,
							.bytes_left = mq_max_pull_bytes};
	pull->taker.flow.holder = mq_holder();
	pull->max_messages = request->max_messages;
	if (group->limits.rate.count != 0)
		pull->max_messages = Min(pull->max_messages,
								 mq_rate_burst(group->limits.rate));
	pull->lease_us = request->lease_us;
	pull->phase = pull->next_phase = DONE;
	namestrcpy(&mq_consumer_labels[mq_me() - 1], request->consumer);

	/* A new consumer joins even during a pause, or that would skip messages. */
	if ((group->broadcast && !join_broadcast(member, group)) || group->paused)
		return pull;
	if (request->can_wait &&
		mq_flow_is_gathering(&pull->taker.flow, &(TimestampTz){DT_NOEND}))
		return pull;
	mq_meet_loss(topic, true);
	warn_of_missed(member->subscriber, group);
	mq_prepare_keys(&pull->taker.flow);
	if (request->consumer[0])
		pull->label = MemoryContextStrdup(mq_xact_context, request->consumer);
	pull->number = ++member->pulls;
	pull->first_hold = pull->taker.flow.holder->count;
	pull->first_queue = member->subscriber->next_queue;
	pull->epoch = mq_xact_epoch;
	pull->steps = -1;

	/* Where a new lease would be refused, only retries can go on. */
	pull->phase = group->ordered || (member->new_goes_first &&
									 !mq_pending_is_full(member->subscriber)) ?
					  QUEUES :
					  RETRIES;
	if (!group->ordered)
		pull->next_phase = pull->phase == RETRIES ? QUEUES : RETRIES;
	return pull;
}

void
mq_pull_promise_all(MqPull *pull)
{
	MqTaker *taker = &pull->taker;

	if (!pull->group.limits.share_queues || taker->is_leased ||
		taker->batch.context)
		return;
	taker->promised = pull->max_messages - pull->messages;
	taker->batch.context = AllocSetContextCreate(GetMemoryChunkContext(pull),
												 "mqstore batch",
												 ALLOCSET_DEFAULT_SIZES);
}

/* What pulling makes of a held message: leased, or done with. */
static void
fill_hold(const MqPull *pull, MqChange *change)
{
	MqDelivery delivery = change->delivery;

	if (pull->lease_us == 0)
		delivery.state = MQ_NOT_PENDING;
	else if (delivery.failures >= pull->group.max_attempts - 1)
		delivery.state = MQ_LEASED_LAST;
	else
		delivery.state = MQ_LEASED;
	delivery.changed_at = pull->taker.flow.now;
	delivery.has_consumer = false;
	*change = (MqChange){.delivery = delivery,
						 .note.consumer = pull->label,
						 .was_pulled = true,
						 .from_commit_us = pull->lease_us};
}

/* A rollback or a nack has taken back rows of the queue: see pulled.c, lease.c. */
static bool
is_stopped(const MqPull *pull, int queue)
{
	return pull->taker.member->queues[queue].stops_pulls >= pull->number;
}

/* The worker may relocate it, and delete the old file, even though it is held. */
static MqFound
read_held(MqMember *member, MqDelivery *delivery, MqMessage *message,
		  MqDamage *damage)
{
	for (;;)
	{
		MqPendingInfo now = {.delivery = *delivery};
		MqFound found = mq_read_pending(member->topic, &delivery->address,
										message, damage);

		if (found == MQ_FOUND ||
			!mq_pending_refresh(member->subscriber, &now) ||
			now.delivery.address.position == delivery->address.position)
			return found;
		delivery->address = now.delivery.address;
	}
}

/* Read the pending message that was held last, or let go of it again. */
static MqTaken
take_again(MqPull *pull, MqChange *change, MqMessage *message)
{
	MqTaker *taker = &pull->taker;
	MqTaken taken = MQ_TAKEN;
	MqDamage damage;
	MqFound found;

	mq_pulled_prepare(taker->member);
	fill_hold(pull, change);
	found = read_held(taker->member, &change->delivery, message, &damage);

	/* Without keep_unread, it can be compacted away between pull and nack. */
	if (found != MQ_FOUND)
	{
		if (found == MQ_FOUND_DAMAGE)
			mq_meet_damage(&damage);
		change->delivery.state = MQ_NOT_PENDING;
		return MQ_LOOK_AGAIN;
	}
	if (is_stopped(pull, message->address.queue) ||
		mq_sender_status(&pull->visibility, message) == MQ_RUNNING)
		taken = MQ_QUEUE_STOPS;
	else if (!mq_taker_has_room(taker, message))
		taken = MQ_PULL_IS_FULL;
	if (taken == MQ_TAKEN)
		mq_pulled_again(taker->member, &change->delivery, taker->outcome);
	else
		mq_pending_roll_back(mq_holder_so_far(),
							 taker->flow.holder->count - 1);
	return taken;
}

/* The retry that has been due for longest. */
static MqTaken
next_retry(MqPull *pull, MqMessage *message, MqChange **change)
{
	bool is_at_limit = false;

	*change = NULL;
	if (mq_pending_total(pull->taker.flow.group) > 0)
		*change = mq_pending_hold_due(&pull->taker.flow, &is_at_limit);
	if (*change)
		return take_again(pull, *change, message);
	return is_at_limit ? MQ_PULL_IS_FULL : MQ_QUEUE_STOPS;
}

/* The next message of the queue that is being visited, which we may take from. */
static MqTaken
next_in_queue(MqPull *pull, MqMessage *message, MqChange **change)
{
	MqTaker *taker = &pull->taker;
	MqMember *member = taker->member;
	bool is_blocked = false;
	MqTaken taken;

	*change = NULL;
	if (pull->has_retries)
		*change =
			mq_pending_hold_in_order(&taker->flow, &pull->last_retry,
									 &member->queues[taker->queue].resume,
									 &is_blocked);
	if (is_blocked)
		return MQ_QUEUE_STOPS;
	if (*change)
	{
		taken = take_again(pull, *change, message);
		if (taken == MQ_TAKEN)
			mq_claim_keep(member->subscriber, taker->queue, taker->flow.now);
		return taken;
	}
	pull->has_retries = false;
	taken = mq_take_next(taker, message, change);
	if (*change)
		fill_hold(pull, *change);
	return taken;
}

/* Without the lock, so only a hint. */
static bool
has_unread(const MqMember *member, int queue)
{
	const MqSubscriber *subscriber = member->subscriber;
	int64 offset = mq_member_glance(member, queue);

	if (mq_member_view(member, queue).seek == 0 &&
		!mq_waits_for_keys(subscriber))
		offset = Max(offset, subscriber->bookmarks[queue].scan_from);
	return offset < mq_queue_end(member->topic, queue);
}

static bool
has_any_unread(const MqMember *member)
{
	for (int q = 0; q < member->topic->head.queues; q++)
		if (has_unread(member, q))
			return true;
	return false;
}

/* Open the taker at the next queue that may have something, if any is left. */
static bool
visit_next_queue(MqPull *pull)
{
	MqTaker *taker = &pull->taker;
	MqMember *member = taker->member;
	int queues = member->topic->head.queues;

	while (pull->visits < queues)
	{
		int queue = (pull->first_queue + pull->visits++) % queues;
		int32 claimant = mq_claimant(member->subscriber, queue);

		if (claimant != 0 && claimant != mq_me())
			continue;
		if (!has_unread(member, queue) &&
			(!pull->group.ordered ||
			 mq_pending_next_due_in(&taker->flow, queue,
									&member->queues[queue].resume) ==
				 DT_NOBEGIN))
			continue;
		mq_taker_open(taker, queue);
		pull->last_retry = (MqAddress){.queue = queue, .offset = -1};
		pull->has_retries = pull->group.ordered;
		return true;
	}
	return false;
}

/* The next message of any queue.  A claim is kept only if it delivers one. */
static MqTaken
next_in_queues(MqPull *pull, MqMessage *message, MqChange **change)
{
	MqTaker *taker = &pull->taker;
	bool claims = pull->group.ordered ||
				  (!taker->is_leased && !pull->group.limits.share_queues);

	while (pull->is_visiting || (pull->is_visiting = visit_next_queue(pull)))
	{
		int claims_before = mq_claim_count();
		MqTaken taken = MQ_QUEUE_STOPS;

		if (!is_stopped(pull, taker->queue) &&
			(!claims || mq_claim(taker->member, taker->queue)))
			do
				taken = next_in_queue(pull, message, change);
			while (taken == MQ_LOOK_AGAIN);
		if (taken != MQ_TAKEN)
			mq_claims_truncate(claims_before);
		if (taken != MQ_QUEUE_STOPS)
			return taken;
		pull->is_visiting = false;
	}
	return MQ_QUEUE_STOPS;
}

/* Take in whatever the transaction has done since the last row. */
static void
catch_up(MqPull *pull)
{
	MqMember *member = pull->taker.member;
	MqHolder *holder = pull->taker.flow.holder;
	uint32 redrives = mq_set_of(member->subscriber)->redrives;

	/* A seek or a drop ends the pull, and so does undoing a consumer's start. */
	if (member->ends_pulls >= pull->number ||
		(pull->epoch != mq_xact_epoch && pull->group.broadcast &&
		 !mq_member_exists(member)))
		pull->phase = DONE;
	if (pull->epoch == mq_xact_epoch && pull->steps == mq_pulled_count() &&
		pull->holds == holder->count)
		return;
	mq_taker_look_again(&pull->taker);
	mq_member_keep_order(member, pull->group.ordered,
						 pull->group.ordered_by_key);
	pull->first_hold = Min(pull->first_hold, holder->count);

	/*
	 * A dead letter may have come back ahead of what we have pulled.  Without
	 * the lock, this misses only one that does so during the pull.
	 */
	if (pull->group.ordered_by_key && member->redrives != redrives)
	{
		mq_holder_doubt(mq_holder_so_far());
		member->redrives = redrives;
	}
}

/* False at the end of the pull. */
static bool
take_next(MqPull *pull, MqMessage *message, MqChange **change)
{
	MqTaken taken = MQ_QUEUE_STOPS;

	if (pull->is_full || pull->phase == DONE)
		return false;
	catch_up(pull);
	pull->taker.flow.holder->pull_start = pull->first_hold;
	while (pull->phase != DONE && taken != MQ_TAKEN && !pull->is_full)
	{
		taken = pull->phase == RETRIES ? next_retry(pull, message, change) :
										 next_in_queues(pull, message, change);
		pull->is_full = taken == MQ_PULL_IS_FULL;
		if (taken != MQ_QUEUE_STOPS)
			continue;
		pull->phase = pull->next_phase;
		pull->next_phase = DONE;
	}
	pull->epoch = mq_xact_epoch;
	pull->steps = mq_pulled_count();
	pull->holds = pull->taker.flow.holder->count;
	return taken == MQ_TAKEN;
}

bool
mq_pull_next(MqPull *pull, Snapshot snapshot, MqMessage *message,
			 int32 *attempt)
{
	MqTaker *taker = &pull->taker;
	MqMember *member = taker->member;
	MqChange *change = NULL;

	pull->visibility.snapshot = snapshot;
	if (mq_taker_owes_rows(taker))
		mq_taker_next_owed(taker, message);
	else if (!take_next(pull, message, &change))
		return false;

	*attempt = change ? change->delivery.attempt : 1;
	member->label = pull->label;
	member->has_pulled = true;
	member->has_pulled_by_key |= pull->group.ordered_by_key;
	taker->is_first = false;
	taker->bytes_left -= Min(taker->bytes_left,
							 mq_content_bytes(&message->head));
	pull->body_bytes += message->head.body_length;
	pull->is_full = ++pull->messages >= pull->max_messages;
	taker->promised -= taker->promised > 0;
	return true;
}

void
mq_pull_end(MqPull *pull)
{
	MqMember *member = pull->taker.member;
	MqTopic *topic = member->topic;
	TimestampTz now = pull->taker.flow.now;

	if (mq_taker_owes_rows(&pull->taker))
		elog(ERROR, "a pull has ended before the rows that it was to read");
	if (pull->messages == 0)
		return;

	pg_atomic_fetch_add_u64(&topic->pulled_messages, pull->messages);
	pg_atomic_fetch_add_u64(&topic->pulled_bytes, pull->body_bytes);
	member->new_goes_first = pull->phase == RETRIES &&
							 pull->next_phase == QUEUES &&
							 has_any_unread(member);

	/* Only one waiter was woken for all there is, and this may not commit soon. */
	if (pull->phase != DONE && mq_has_waiters(&topic->waiters) &&
		(has_any_unread(member) ||
		 mq_pending_next_due(member->subscriber, now) <= now))
		mq_topic_wake(topic);
}
