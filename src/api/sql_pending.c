/*
 * sql_pending.c
 *	  mq_pending and mq_dead_letters.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "api/args.h"
#include "api/result.h"
#include "api/topics.h"
#include "backend/cursor.h"
#include "backend/inspect.h"
#include "log/request.h"

PG_FUNCTION_INFO_V1(mq_pending);
PG_FUNCTION_INFO_V1(mq_dead_letters);

typedef struct Listing
{
	MqResult rows;
	MqTopicRef topic;
	Datum topic_name;
	MqJudge judge;
	TimestampTz now;
	bool only_dead;
} Listing;

static void
begin_listing(Listing *listing, FunctionCallInfo fcinfo, bool only_dead)
{
	mq_result_begin(&listing->rows, fcinfo);
	mq_open_topic(MQ_ARG(0), MQ_ACCESS_READ, &listing->topic);
	listing->topic_name = CStringGetTextDatum(NameStr(listing->topic.name));
	listing->judge = (MqJudge){.snapshot = GetActiveSnapshot()};
	listing->now = GetCurrentTimestamp();
	listing->only_dead = only_dead;
}

static void
add_row(Listing *listing, const char *state, const char *group,
		TimestampTz due_at, const char *reason, const MqMessage *message,
		int32 attempt)
{
	if (!listing->only_dead)
	{
		mq_result_text(&listing->rows, state);
		mq_result_text(&listing->rows, group);
		mq_result_time(&listing->rows, due_at);
	}
	mq_result_text(&listing->rows, reason);
	mq_result_message(&listing->rows, message, listing->topic_name, attempt);
	mq_result_end_row(&listing->rows);
}

static void
list_delayed(Listing *listing)
{
	MqTopic *topic = listing->topic.store;
	MqCursor cursor;

	mq_wait_for_topic(topic);
	mq_cursor_open(&cursor, topic, MQ_DELAYED_QUEUE, 0, NULL, &listing->judge);
	while (cursor.offset < cursor.end)
	{
		MqMessage message;

		if (mq_cursor_find(&cursor, &message))
			add_row(listing, "delayed", NULL, message.due_at, NULL, &message,
					1);

		/* Order does not matter here, so go past a running transaction. */
		cursor.blocked = false;
		cursor.offset++;
	}
}

static void
list_group(Listing *listing, const MqGroup *group)
{
	MqPendingScan *scan = mq_pending_scan_begin(listing->topic.store,
												group->id, listing->only_dead);
	MqPendingInfo info;

	mq_meet_loss(listing->topic.store, false);
	while (mq_pending_scan_next(scan, &info))
	{
		MqDelivery shown = mq_delivery_at(info.delivery, listing->now);
		MqPendingState state = mq_delivery_state(&shown, listing->now);
		MqMessage message;

		CHECK_FOR_INTERRUPTS();
		if ((listing->only_dead && state != MQ_DEAD) ||
			!mq_pending_scan_read(scan, &info, &message) ||
			mq_fate(&listing->judge, &message, PG_UINT64_MAX) == MQ_RUNNING)
			continue;
		add_row(listing, mq_pending_state_name(state), group->name,
				state == MQ_DEAD ? 0 : shown.due_at,
				mq_pending_reason(&info, listing->now), &message,
				shown.attempt);
	}
	mq_pending_scan_end(scan);
}

static void
list_named_group(Listing *listing, NullableDatum name)
{
	const MqGroup *group = mq_open_group(&listing->topic, name, MQ_ACCESS_READ,
										 NoLock);

	if (listing->topic.store)
		list_group(listing, group);
}

/* Delayed messages belong to no group, and are listed when none is named. */
Datum
mq_pending(PG_FUNCTION_ARGS)
{
	Listing listing;
	ListCell *cell;

	begin_listing(&listing, fcinfo, false);
	if (!PG_ARGISNULL(1))
		list_named_group(&listing, MQ_ARG(1));
	else if (listing.topic.store)
	{
		list_delayed(&listing);
		foreach(cell, mq_group_rows(listing.topic.relation, NULL))
			list_group(&listing, &((MqGroupRow *) lfirst(cell))->group);
	}
	return (Datum) 0;
}

Datum
mq_dead_letters(PG_FUNCTION_ARGS)
{
	Listing listing;

	begin_listing(&listing, fcinfo, true);
	list_named_group(&listing, MQ_ARG(1));
	return (Datum) 0;
}
