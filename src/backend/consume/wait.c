/*
 * wait.c
 *	  Waiting until a group has something to pull.
 *
 * A waiter gets in line at each topic (group/waiters.c) before it looks, and
 * sleeps until it is signalled.  Whoever ends a transaction that changed a
 * topic does that, as does the worker for a delayed message.  For leases and
 * retries the first waiter of the line sets its own timeout.
 *
 * A group whose members only pull after a wait would never get past messages
 * that its filter rejects.  So a waiter passes those, by a record that counts at
 * once: its own transaction may last as long as the wait.
 */
#include "postgres.h"

#include "access/xact.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "backend/consume/client.h"
#include "backend/consume/member.h"
#include "backend/consume/move.h"
#include "backend/consume/pulled.h"
#include "backend/consume/wait.h"
#include "backend/read/cursor.h"
#include "backend/registry.h"
#include "backend/xact.h"
#include "log/request.h"
#include "pending/keys.h"
#include "store/files/readers.h"

/* Sleep no longer at a time, so that a jump of the clock is noticed. */
#define MAX_SLEEP_MS 60000

/* How long one who has left to pull is given, before the next one looks. */
#define GRACE_MS 5

#define MAX_PASSES_BYTES (64 * 1024)

typedef struct Watch
{
	MqTopic *topic;
	uint64 line;
	MqWaiter *waiter;
} Watch;

static Watch *watches;
static int watch_count;

void
mq_wait_begin(int topics)
{
	Assert(watch_count == 0);
	mq_xact_join();
	watches = MemoryContextAllocZero(mq_xact_context, topics * sizeof(Watch));
	watch_count = topics;
}

static void
leave_line(Watch *watch, MqSignal to_next)
{
	if (watch->waiter)
		mq_waiter_remove(&watch->topic->waiters, watch->waiter, to_next);
	watch->waiter = NULL;
}

/* Cannot fail. */
void
mq_wait_end(bool will_pull)
{
	for (int i = 0; i < watch_count; i++)
		leave_line(&watches[i], will_pull ? MQ_LOOK_SOON : MQ_LOOK_NOW);
	if (watches)
		pfree(watches);
	watches = NULL;
	watch_count = 0;
}

/* A transaction that has changed anything may see what no other does. */
static bool
is_apart(void)
{
	return mq_has_consumed() ||
		   TransactionIdIsValid(GetTopTransactionIdIfAny());
}

static uint64
line_of(const MqLook *look)
{
	const char *name = look->group->broadcast ? look->consumer : "";
	uint64 view[] = {look->group->id, look->group->ordered_by_key,
					 is_apart() ? mq_me() : 0};

	return hash_bytes_extended((const unsigned char *) name, strlen(name),
							   hash_bytes_extended((const unsigned char *)
													   view,
												   sizeof(view), 0));
}

/* Be in line for one of the topics, whose name may have come to mean another. */
void
mq_wait_watch(int index, const MqLook *look)
{
	Watch *watch = &watches[index];
	uint64 line = line_of(look);

	Assert(index < watch_count);
	if (watch->waiter && watch->topic == look->topic && watch->line == line)
		return;
	leave_line(watch, MQ_LOOK_NOW);
	*watch = (Watch){look->topic, line,
					 mq_waiter_add(&look->topic->waiters, line)};
}

bool
mq_wait_is_first(int index)
{
	return mq_waiter_is_first(&watches[index].topic->waiters,
							  watches[index].waiter);
}

static bool
is_due(MqLook *look, TimestampTz due_at, TimestampTz now)
{
	look->due_at = Min(look->due_at, due_at);
	return due_at <= now;
}

/* Moves *from past what holds nothing for the group. */
static bool
finds_message(const MqLook *look, const MqFlow *flow, MqMember *member,
			  int queue, int64 *from, int64 to)
{
	MqView view = mq_member_view(member, queue);
	MqVisibility visibility = {0};
	MqCursor cursor;
	MqMessage message;
	bool found;

	if (*from >= Min(to, mq_queue_end(look->topic, queue)))
		return false;
	if (mq_queue_end(look->topic, queue) > mq_queue_next(look->topic, queue))
		mq_wait_for_topic(look->topic);

	/* What a later statement will see. */
	visibility.snapshot = RegisterSnapshot(GetLatestSnapshot());
	mq_cursor_open(&cursor, look->topic, queue, *from, &look->group->filter,
				   &visibility);
	cursor.end = Min(cursor.end, to);
	cursor.is_for_pull = true;
	mq_begin_reading();
	found = mq_cursor_find(&cursor, &message);
	*from = cursor.offset;
	UnregisterSnapshot(visibility.snapshot);
	found = found && !mq_stops_queue(flow, &view, &message);
	mq_end_reading();
	return found;
}

static int64
next_free(const MqMember *member, int queue, int64 from, int64 *end)
{
	MqSubscriber *subscriber = member->subscriber;
	MqView view = mq_member_view(member, queue);

	LWLockAcquire(&subscriber->lock, LW_SHARED);
	from = mq_bookmark_next_free(&subscriber->bookmarks[queue], &view, from,
								 end);
	LWLockRelease(&subscriber->lock);
	return from;
}

/* Some free offsets hold nothing for the group. */
static void
note_rejected(MqLook *look, const MqMember *member, int queue, int64 from,
			  int64 to)
{
	if (from >= to)
		return;
	look->has_rejected = true;
	if (look->passes && look->passes->len < MAX_PASSES_BYTES)
		mq_op_add(look->passes,
				  &(MqOp){.kind = MQ_OP_PASS,
						  .queue = queue,
						  .topic = look->topic->id,
						  .id = look->group->id,
						  .offset = from,
						  .value = to - from},
				  member->subscriber->durable.consumer);
}

/*
 * Only the first free stretch is remembered: what is taken may come back.  A
 * pull reaches a parked message only if no free one before it stops the queue.
 */
static bool
has_new_message(MqLook *look, const MqFlow *flow, MqMember *member, int queue)
{
	MqRejected *known = &look->rejected[queue];
	int64 ready = PG_INT64_MAX;
	int64 from;
	int64 end;

	/* What a removal has skipped can still be parked. */
	if (mq_member_glance(member, queue) >= mq_queue_end(look->topic, queue))
		return false;
	if (mq_member_view(member, queue).seek == 0)
		ready = mq_first_ready(flow, queue);
	from = next_free(member, queue, 0, &end);
	if (from < known->from || from > known->to)
		*known = (MqRejected){from, from};
	if (finds_message(look, flow, member, queue, &known->to, end))
		return true;
	note_rejected(look, member, queue, from, Min(known->to, end));
	for (int64 at = known->to; at >= end;)
	{
		at = from = next_free(member, queue, end, &end);
		if (finds_message(look, flow, member, queue, &at, end))
			return true;
		note_rejected(look, member, queue, from, Min(at, end));
		if (at < end)
			return ready <= at;
	}
	return ready <= known->to;
}

static bool
look_at_queue(MqLook *look, const MqFlow *flow, MqMember *member, int queue)
{
	MqSubscriber *subscriber = member->subscriber;
	const MqBookmark *bookmark = &subscriber->bookmarks[queue];
	bool is_claimed;
	TimestampTz first_due = DT_NOBEGIN;

	/* A claimant who is only looking will wake nobody. */
	LWLockAcquire(&subscriber->lock, LW_SHARED);
	is_claimed = bookmark->claimed_at != 0 && bookmark->claimed_by != mq_me();
	LWLockRelease(&subscriber->lock);
	if (is_claimed)
		return false;
	if (look->group->ordered)
		first_due = mq_pending_next_due_in(flow, queue,
										   &member->queues[queue].resume);
	if (first_due != DT_NOBEGIN)
		return is_due(look, first_due, flow->now);
	return has_new_message(look, flow, member, queue);
}

/* Whether a pull would find something, if no limit holds the whole group. */
static bool
look_at_all(MqLook *look, const MqFlow *flow, MqMember *member)
{
	const MqGroup *group = look->group;

	if (mq_keys_wait_by_other_rules(flow))
		return true; /* its pull will set those free */
	mq_member_keep_order(member, group->ordered, group->ordered_by_key);
	if (!group->ordered &&
		is_due(look, mq_pending_next_due(member->subscriber, flow->now),
			   flow->now))
		return true;
	for (int q = 0; q < look->topic->head.queues; q++)
		if (look_at_queue(look, flow, member, q))
			return true;

	/* Looking at the keys may have set a timer. */
	if (group->limits.rate_per_key.count != 0)
		(void) mq_flow_look(flow, &look->due_at);
	return false;
}

/* While a limit holds the group, only the looks that may pass read its queues. */
static void
look_for_rejected(MqLook *look, const MqFlow *flow, MqMember *member)
{
	const MqFilter *filter = &look->group->filter;

	if (!filter->tags && !filter->predicate)
		return;
	look->has_rejected = !look->passes;
	for (int q = 0; look->passes && q < look->topic->head.queues; q++)
		(void) has_new_message(look, flow, member, q);
}

/* Whether a pull may find something now. */
bool
mq_wait_look(MqLook *look)
{
	const MqGroup *group = look->group;
	MqMember *member = mq_group_member(look->topic, group, look->consumer);
	MqFlow flow = mq_group_flow(member, group);

	/* Until its first pull it has no bookmark, and would miss what comes. */
	if (group->broadcast && group->start_latest && !mq_member_exists(member))
		return true;
	if (group->paused)
		return false;
	mq_flow_count_keys(&flow);
	if ((!look->is_last && mq_flow_is_gathering(&flow, &look->due_at)) ||
		mq_flow_look(&flow, &look->due_at) != MQ_NO_OBSTACLE)
		look_for_rejected(look, &flow, member);
	else if (look_at_all(look, &flow, member))
		return true;

	/* A pass would make a broadcast consumer that only a pull should make. */
	if (is_apart() || (group->broadcast && !mq_member_exists(member)))
		look->has_rejected = false;
	else if (look->passes && look->passes->len > 0)
		mq_apply_now(look->passes);
	return false;
}

static MqSignal
take_signals(void)
{
	MqSignal most = MQ_NO_SIGNAL;

	for (int i = 0; i < watch_count; i++)
	{
		MqSignal signal = watches[i].waiter ?
							  mq_waiter_take_signal(watches[i].waiter) :
							  MQ_NO_SIGNAL;

		most = Max(most, signal);
	}
	return most;
}

/* Until it is time to look again.  The latch is set for much else besides. */
void
mq_wait_sleep(MqInstant until)
{
	MqInstant now = mq_instant();
	MqSignal signal;

	until = Min(until, now + MQ_MS(MAX_SLEEP_MS));
	while ((signal = take_signals()) != MQ_LOOK_NOW && now < until)
	{
		if (signal == MQ_LOOK_SOON)
			until = Min(until, now + MQ_MS(GRACE_MS));
		mq_client_sleep((until - now + 999) / 1000,
						mq_wait_event(MQ_WAIT_MESSAGE));
		CHECK_FOR_INTERRUPTS();
		now = mq_instant();
	}
	CHECK_FOR_INTERRUPTS();
}
