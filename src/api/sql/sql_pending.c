/*
 * sql_pending.c
 *	  mq_pending and mq_dead_letters.
 *
 * The delayed messages come first, and then each group's in the order of their
 * addresses.  So a message is listed once, whatever the query does to it.
 * A query that wants the first few by due_at gets those, and perhaps some more,
 * and sorts them itself: times change while they are read.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "api/sql/sql_pending.h"
#include "backend/consume/due_order.h"
#include "backend/consume/inspect.h"
#include "backend/read/cursor.h"
#include "backend/read/delayed.h"
#include "backend/remove/removed.h"
#include "datum/args.h"
#include "schema/groups.h"
#include "schema/topics.h"
#include "store/files/readers.h"

PG_FUNCTION_INFO_V1(mq_pending);
PG_FUNCTION_INFO_V1(mq_dead_letters);

typedef struct Listing
{
	MqStream stream;
	MemoryContext context;
	MqTopic *topic;
	MqVisibility visibility;
	TimestampTz now;
	bool only_dead;
	bool with_delayed;
	MqDelayedScan *delayed; /* from the first row on, if with_delayed */
	List *groups;			/* of MqGroup */
	List *scans;			/* of each, or NULL while it has none */
	int group;				/* the one that is being listed */
	MqDueOrder *order; /* from the first row on, if the stream asks for it */
	bool is_past_order;
	bool has_begun;
} Listing;

typedef struct Row
{
	const char *state;
	const char *group;
	TimestampTz due_at; /* DT_NOEND for none */
	const char *reason;
	int32 attempt;
	MqMessage message;
} Row;

/*
 * Copy what is needed of a group: the catalog may change during the listing.
 */
static void
add_group(Listing *listing, const MqGroup *group)
{
	MqGroup *copy = palloc0(sizeof(MqGroup));

	copy->id = group->id;
	strlcpy(copy->name, group->name, sizeof(copy->name));
	listing->groups = lappend(listing->groups, copy);
	listing->scans = lappend(listing->scans, NULL);
}

/* Delayed messages belong to no group, and are listed when none is named. */
static MqStream *
begin_listing(FunctionCallInfo fcinfo, bool only_dead)
{
	Listing *listing = palloc0(sizeof(Listing));
	MqTopicRef topic;
	ListCell *cell;

	mq_open_topic(MQ_ARG(0), MQ_ACCESS_READ, &topic);
	listing->stream.source = (MqRowSource){CStringGetTextDatum(
											   NameStr(topic.name)),
										   1, MQ_ALL_COLUMNS};
	listing->context = CurrentMemoryContext;
	listing->topic = topic.store;
	listing->now = GetCurrentTimestamp();
	listing->only_dead = only_dead;
	if (only_dead || !PG_ARGISNULL(1))
		add_group(listing,
				  mq_open_group(&topic, MQ_ARG(1), MQ_ACCESS_READ, NoLock));
	else if (topic.store)
	{
		listing->with_delayed = true;
		foreach(cell, mq_group_rows(topic.relation, NULL))
			add_group(listing, &((MqGroupRow *) lfirst(cell))->group);
	}
	if (topic.store && listing->groups != NIL)
		mq_meet_loss(topic.store, false);
	return &listing->stream;
}

/* mq_pending(topic, consumer_group) */
static MqStream *
begin_pending(FunctionCallInfo fcinfo)
{
	return begin_listing(fcinfo, false);
}

/* mq_dead_letters(topic, consumer_group) */
static MqStream *
begin_dead_letters(FunctionCallInfo fcinfo)
{
	return begin_listing(fcinfo, true);
}

static bool
as_delayed(Row *row)
{
	row->state = "delayed";
	row->group = row->reason = NULL;
	row->due_at = row->message.due_at;
	row->attempt = 1;
	return true;
}

static MqPendingScan *
scan_of(Listing *listing, int group)
{
	ListCell *cell = list_nth_cell(listing->scans, group);

	if (!lfirst(cell))
	{
		MemoryContext caller = MemoryContextSwitchTo(listing->context);

		lfirst(cell) = mq_pending_scan_begin(
			listing->topic, ((MqGroup *) list_nth(listing->groups, group))->id,
			listing->only_dead);
		MemoryContextSwitchTo(caller);
	}
	return lfirst(cell);
}

/*
 * Fill in the row of a pending message; false if it is no longer to be listed.
 * If "is_placed", it has been sorted by due time, and is shown as it was then.
 */
static bool
read_entry(Listing *listing, int group, const MqDelivery *listed,
		   bool is_placed, Row *row)
{
	MqPendingScan *scan = scan_of(listing, group);
	MqPendingState state;
	MqPendingInfo info;
	MqDelivery shown;

	/* The scan reads ahead, and a cursor may have stood still for long. */
	if (!mq_pending_scan_find(scan, &listed->address, &info) ||
		(is_placed && mq_is_removed(listing->topic, &listed->address)))
		return false;
	shown = mq_delivery_at(is_placed ? *listed : info.delivery, listing->now);
	state = mq_delivery_state(&shown, listing->now);
	if ((listing->only_dead && state != MQ_DEAD) ||
		!mq_pending_scan_read(scan, &info, &row->message) ||
		mq_sender_status(&listing->visibility, &row->message) == MQ_RUNNING ||
		(listing->delayed &&
		 mq_delayed_has_given(listing->delayed, &row->message)))
		return false;
	row->state = mq_pending_state_name(state);
	row->group = ((MqGroup *) list_nth(listing->groups, group))->name;
	row->due_at = mq_due_time_is_shown(&shown, listing->now) ? shown.due_at :
															   DT_NOEND;
	row->reason = mq_pending_reason(&info, listing->now);
	row->attempt = shown.attempt;
	return true;
}

static bool
next_in_group(Listing *listing, int group, Row *row)
{
	MqPendingScan *scan = scan_of(listing, group);
	MqPendingInfo info;

	while (mq_pending_scan_next(scan, &info))
	{
		CHECK_FOR_INTERRUPTS();
		if (listing->order && mq_due_order_has_given(listing->order, group,
													 &info.delivery.address))
			continue;
		if (read_entry(listing, group, &info.delivery, false, row))
			return true;
	}
	mq_pending_scan_end(scan);
	return false;
}

static bool
has_enough(const Listing *listing)
{
	return listing->order &&
		   listing->stream.accepted >= listing->stream.first_due;
}

static bool
next_by_time(Listing *listing, Row *row)
{
	MqDue due;

	while (!has_enough(listing) && mq_due_order_next(listing->order, &due))
	{
		if (due.group != MQ_NO_GROUP)
		{
			if (read_entry(listing, due.group, &due.delivery, true, row))
				return true;
		}
		else if (mq_delayed_read(listing->delayed, due.delivery.address.offset,
								 &row->message))
			return as_delayed(row);
	}
	return false;
}

static void
begin_sources(Listing *listing)
{
	MemoryContext caller = MemoryContextSwitchTo(listing->context);
	int first_due = listing->stream.first_due;

	if (listing->with_delayed)
		listing->delayed = mq_delayed_begin(listing->topic,
											&listing->visibility,
											first_due > 0);
	if (first_due > 0)
	{
		for (int group = 0; group < list_length(listing->groups); group++)
			(void) scan_of(listing, group);
		listing->order = mq_due_order_begin(listing->topic,
											listing->with_delayed,
											listing->scans, listing->now,
											first_due);
	}
	listing->has_begun = true;
	MemoryContextSwitchTo(caller);
}

/*
 * After those by time come the delayed ones that were not at their places, and
 * then those that have no time.
 */
static bool
next_listed(Listing *listing, Row *row)
{
	if (!listing->topic)
		return false;
	if (!listing->has_begun)
		begin_sources(listing);
	if (listing->order && !listing->is_past_order &&
		next_by_time(listing, row))
		return true;
	listing->is_past_order = true;
	if (listing->delayed && mq_delayed_next(listing->delayed, &row->message))
		return as_delayed(row);
	for (;
		 listing->group < list_length(listing->groups) && !has_enough(listing);
		 listing->group++)
		if (next_in_group(listing, listing->group, row))
			return true;
	return false;
}

static void
set_text(Datum *value, bool *is_null, const char *text)
{
	*is_null = !text;
	*value = text ? CStringGetTextDatum(text) : (Datum) 0;
}

static bool
fill_row(MqStream *stream, Snapshot snapshot, Datum *values, bool *nulls)
{
	Listing *listing = (Listing *) stream;
	Row row;

	listing->visibility.snapshot = snapshot;
	if (!next_listed(listing, &row))
		return false;
	if (!listing->only_dead)
	{
		set_text(values++, nulls++, row.state);
		set_text(values++, nulls++, row.group);
		*values++ = TimestampTzGetDatum(row.due_at);
		*nulls++ = row.due_at == 0 || TIMESTAMP_NOT_FINITE(row.due_at);
	}
	set_text(values++, nulls++, row.reason);
	stream->source.attempt = row.attempt;
	mq_row_of(&row.message, &stream->source, values, nulls);
	return true;
}

static bool
next_row(MqStream *stream, Snapshot snapshot, Datum *values, bool *nulls)
{
	bool found;

	mq_begin_reading();
	found = fill_row(stream, snapshot, values, nulls);
	mq_end_reading();
	return found;
}

const MqStreamKind mq_pending_stream = {mq_pending, 4, begin_pending, next_row,
										NULL};
const MqStreamKind mq_dead_letters_stream = {mq_dead_letters, 1,
											 begin_dead_letters, next_row,
											 NULL};

Datum
mq_pending(PG_FUNCTION_ARGS)
{
	return mq_stream_call(&mq_pending_stream, fcinfo);
}

Datum
mq_dead_letters(PG_FUNCTION_ARGS)
{
	return mq_stream_call(&mq_dead_letters_stream, fcinfo);
}
