/*
 * wait.c
 *	  Waiting until a group has something to pull.
 *
 * A waiter registers for one topic before it looks.  Whoever ends a
 * transaction that changed that topic sets its latch, as does the worker for a
 * delayed message.  For leases and retries it sets its own timeout.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "backend/client.h"
#include "backend/cursor.h"
#include "backend/hold.h"
#include "backend/move.h"
#include "backend/wait.h"
#include "backend/xact.h"
#include "log/request.h"

/* Sleep no longer at a time, so that a jump of the clock is noticed. */
#define MAX_SLEEP_MS 60000

static MqTopic *watched;
static uint32 seen_wakeups;

void
mq_wait_end(void)
{
	if (!watched)
		return;
	pg_atomic_write_u32(&mq_waiting_for[mq_me() - 1], 0);
	pg_atomic_fetch_sub_u32(&watched->waiters, 1);
	watched = NULL;
}

static void
watch(MqTopic *topic)
{
	if (watched == topic)
		return;
	mq_wait_end();
	mq_xact_join();
	watched = topic;
	pg_atomic_write_u32(&mq_waiting_for[mq_me() - 1], topic->id);
	pg_atomic_fetch_add_u32(&topic->waiters, 1);
}

static bool
has_due_message(MqMember *member, TimestampTz now, TimestampTz *wake_at)
{
	TimestampTz due = mq_pending_next_due(member->subscriber, now);

	*wake_at = Min(*wake_at, due);
	return due <= now;
}

/* In place of the offset at which a pull would begin. */
#define QUEUE_IS_BLOCKED (-1)
#define QUEUE_HAS_DUE (-2)

static int64
look_at_queue(MqMember *member, bool ordered, int queue, TimestampTz now,
			  TimestampTz *wake_at)
{
	MqBookmark shared = mq_bookmark_of(member->subscriber, queue);
	TimestampTz due = DT_NOBEGIN;

	/* A claimant who is only looking will wake nobody. */
	if (shared.claimed_at != 0 && shared.claimed_by != mq_me())
		return QUEUE_IS_BLOCKED;
	if (ordered)
		due = mq_pending_next_due_in(member->subscriber, mq_holder_so_far(),
									 queue, &member->queues[queue].resume,
									 now);
	if (due == DT_NOBEGIN)
		return mq_member_glance(member, queue);
	if (due <= now)
		return QUEUE_HAS_DUE;
	*wake_at = Min(*wake_at, due);
	return QUEUE_IS_BLOCKED;
}

static bool
has_new_message(MqTopic *topic, const MqGroup *group, int queue, int64 offset,
				MqBarren *barren)
{
	MqJudge judge = {0};
	MqCursor cursor;
	MqMessage message;
	bool found;

	if (offset < barren->from || offset > barren->to)
		*barren = (MqBarren){offset, offset};
	if (barren->to >= mq_queue_end(topic, queue))
		return false;
	if (mq_queue_end(topic, queue) > mq_queue_next(topic, queue))
		mq_wait_for_topic(topic);

	/* What a later statement will see. */
	judge.snapshot = RegisterSnapshot(GetLatestSnapshot());
	mq_cursor_open(&cursor, topic, queue, barren->to, &group->filter, &judge);
	cursor.is_for_pull = true;
	found = mq_cursor_find(&cursor, &message);
	barren->to = cursor.offset;
	UnregisterSnapshot(judge.snapshot);
	return found;
}

/*
 * Whether a pull may find something now.  If not, the latch will be set when
 * that may have changed, unless by time: *wake_at is lowered for that.
 */
bool
mq_wait_look(MqTopic *topic, const MqGroup *group, const char *consumer,
			 MqBarren *barren, TimestampTz *wake_at)
{
	MqMember *member = mq_group_member(topic, group, consumer);
	TimestampTz now = GetCurrentTimestamp();

	watch(topic);
	seen_wakeups = pg_atomic_read_u32(&topic->wakeups);
	pg_memory_barrier();

	/* Until its first pull it has no bookmark, and would miss what comes. */
	if (group->broadcast && group->start_latest && !mq_member_exists(member))
		return true;
	if (!group->ordered && has_due_message(member, now, wake_at))
		return true;
	for (int q = 0; q < topic->head.queues; q++)
	{
		int64 offset = look_at_queue(member, group->ordered, q, now, wake_at);

		if (offset == QUEUE_HAS_DUE ||
			(offset >= 0 &&
			 has_new_message(topic, group, q, offset, &barren[q])))
			return true;
	}
	return false;
}

/* Waiting for the ring may have used up the latch, hence the counter. */
void
mq_wait_sleep(TimestampTz until)
{
	TimestampTz now = GetCurrentTimestamp();

	until = Min(until, TimestampTzPlusMilliseconds(now, MAX_SLEEP_MS));
	if (!watched || pg_atomic_read_u32(&watched->wakeups) == seen_wakeups)
		mq_client_sleep(TimestampDifferenceMilliseconds(now, until),
						mq_wait_event(MQ_WAIT_MESSAGE));
	CHECK_FOR_INTERRUPTS();
}
