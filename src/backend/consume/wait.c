/*
 * wait.c
 *	  Waiting until a group has something to pull.
 *
 * A waiter gets in line at each topic (group/waiters.c) before it looks, and
 * sleeps until it is signalled.  Whoever ends a transaction that changed a
 * topic does that, as does the worker for a delayed message.  For leases and
 * retries the line's lookout sets its own timeout.
 */
#include "postgres.h"

#include "access/xact.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "backend/consume/client.h"
#include "backend/consume/hold.h"
#include "backend/consume/move.h"
#include "backend/consume/wait.h"
#include "backend/read/cursor.h"
#include "backend/xact.h"
#include "group/take.h"
#include "log/request.h"
#include "store/files/readers.h"

/* Sleep no longer at a time, so that a jump of the clock is noticed. */
#define MAX_SLEEP_MS 60000

/* How long one who has left to pull is given, before the next one looks. */
#define GRACE_MS 5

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
static uint64
line_of(const MqLook *look)
{
	const char *name = look->group->broadcast ? look->consumer : "";
	bool is_apart = mq_move_count() > 0 || mq_holder_so_far()->count > 0 ||
					TransactionIdIsValid(GetTopTransactionIdIfAny());

	return hash_bytes_extended((const unsigned char *) name, strlen(name),
							   look->group->id + (is_apart ? mq_me() : 0)) ^
		   look->group->ordered_by_key;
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
mq_wait_is_lookout(int index)
{
	return mq_waiter_is_lookout(&watches[index].topic->waiters,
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
finds_message(const MqLook *look, MqMember *member, int queue, int64 *from,
			  int64 to)
{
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
	found = found &&
			!(look->group->ordered_by_key &&
			  mq_stops_queue(member->subscriber, mq_holder_so_far(), &message,
							 mq_member_is_alone(member, queue),
							 GetCurrentTimestamp()));
	mq_end_reading();
	return found;
}

/*
 * Only the first free stretch is remembered: what is taken may come back.  A
 * pull reaches a parked message only if no free one before it stops the queue.
 */
static bool
has_new_message(const MqLook *look, MqMember *member, int queue,
				TimestampTz now)
{
	MqBarren *barren = &look->barren[queue];
	int64 from = mq_member_glance(member, queue);
	int64 end = PG_INT64_MAX;
	int64 ready = PG_INT64_MAX;

	/* What a removal has skipped can still be parked. */
	if (from >= mq_queue_end(look->topic, queue))
		return false;
	if (!mq_member_is_alone(member, queue))
	{
		ready = mq_first_ready(member->subscriber, mq_holder_so_far(), queue,
							   now);
		from = mq_first_free(member->subscriber, queue, from, &end);
	}
	if (from < barren->from || from > barren->to)
		*barren = (MqBarren){from, from};
	if (finds_message(look, member, queue, &barren->to, end))
		return true;
	for (from = barren->to; from >= end;)
	{
		from = mq_first_free(member->subscriber, queue, end, &end);
		if (finds_message(look, member, queue, &from, end))
			return true;
	}
	return ready <= from;
}

static bool
look_at_queue(MqLook *look, MqMember *member, int queue, TimestampTz now)
{
	MqSubscriber *subscriber = member->subscriber;
	MqBookmark shared = mq_bookmark_of(subscriber, queue);
	TimestampTz first_due = DT_NOBEGIN;

	/* A claimant who is only looking will wake nobody. */
	if (shared.claimed_at != 0 && shared.claimed_by != mq_me())
		return false;
	if (look->group->ordered)
		first_due = mq_pending_next_due_in(subscriber, mq_holder_so_far(),
										   queue,
										   &member->queues[queue].resume, now);
	if (first_due != DT_NOBEGIN)
		return is_due(look, first_due, now);
	return has_new_message(look, member, queue, now);
}

/* Whether a pull may find something now. */
bool
mq_wait_look(MqLook *look)
{
	const MqGroup *group = look->group;
	MqMember *member = mq_group_member(look->topic, group, look->consumer);
	TimestampTz now = GetCurrentTimestamp();

	/* Until its first pull it has no bookmark, and would miss what comes. */
	if (group->broadcast && group->start_latest && !mq_member_exists(member))
		return true;
	if (group->paused)
		return false;
	if (!group->ordered &&
		is_due(look, mq_pending_next_due(member->subscriber, now), now))
		return true;
	for (int q = 0; q < look->topic->head.queues; q++)
		if (look_at_queue(look, member, q, now))
			return true;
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
mq_wait_sleep(TimestampTz until)
{
	TimestampTz now = GetCurrentTimestamp();
	MqSignal signal;

	until = Min(until, TimestampTzPlusMilliseconds(now, MAX_SLEEP_MS));
	while ((signal = take_signals()) != MQ_LOOK_NOW && now < until)
	{
		if (signal == MQ_LOOK_SOON)
			until = Min(until, TimestampTzPlusMilliseconds(now, GRACE_MS));
		mq_client_sleep(TimestampDifferenceMilliseconds(now, until),
						mq_wait_event(MQ_WAIT_MESSAGE));
		CHECK_FOR_INTERRUPTS();
		now = GetCurrentTimestamp();
	}
	CHECK_FOR_INTERRUPTS();
}
