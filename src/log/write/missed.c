/*
 * missed.c
 *	  Counting the messages that expire before a subscriber has read them.
 *
 * The worker counts them as it expires them, and moves the bookmarks up.  Redo
 * cannot always do the same, since it learns of a pull only from the verdict,
 * which may come after the expiry.  So the WAL record has the new total of each
 * subscriber that has been active.  It leaves out those that miss all that
 * expires, time after time: there may be many thousands, at each expiry.
 */
#include "postgres.h"

#include "nodes/pg_list.h"

#include "fault.h"
#include "group/open_seek.h"
#include "log/read/queue.h"
#include "log/write/discard.h"
#include "log/write/missed.h"
#include "store/format.h"

/* A group that is always behind gets a line in the log only so often. */
#define LOG_INTERVAL_MS 10000

/* So many consumers of one group are named in it, and the rest summed up. */
#define MAX_LOGGED_CONSUMERS 10

/* A subscriber whose bookmark, or open seek, is among the offsets that expire. */
typedef struct Laggard
{
	uint64 group;
	NameData consumer;
	int32 seek;			   /* its number, or 0 for the bookmark */
	StringInfoData unread; /* pairs of offsets, if tombstones are among them */
	int64 messages;		   /* how many it can miss at most */
} Laggard;

typedef struct Expiry
{
	MqTopic *topic;
	int queue;
	int64 from;
	int64 to;
	int64 messages;
	bool has_tombstones;
	List *laggards;
	const Laggard *current;
	StringInfo ops;
} Expiry;

/*
 * Whether a subscriber reads messages.  A broadcast group does not; its
 * consumers do.
 */
static bool
reads(const MqSubscriber *subscriber)
{
	return subscriber->exists &&
		   !(subscriber->durable.flags & MQ_GROUP_BROADCAST);
}

/* Whether a commit has made it exist, and has yet to set a queue's bookmark. */
static bool
is_starting(const MqSubscriber *subscriber, int queue)
{
	const MqOpenSeek *seek = mq_open_seek_up_to(subscriber, queue,
												MQ_ANY_SEEK);

	return seek && seek->starts &&
		   subscriber->bookmarks[queue].durable.version < subscriber->began;
}

/* Whether redo may not know yet where it stands. */
static bool
awaits_verdict(const MqSubscriber *subscriber)
{
	return subscriber->durable.version >= mq_get(&mq_shared->decided);
}

/* The version is that of a bookmark which expiry has moved, or else 0. */
static void
log_total(const Expiry *expiry, const MqSubscriber *subscriber, uint64 version)
{
	mq_op_add(expiry->ops,
			  &(MqOp){.kind = MQ_OP_ADVANCE,
					  .queue = expiry->queue,
					  .version = version,
					  .id = subscriber->durable.group,
					  .offset = expiry->to,
					  .value =
						  subscriber->bookmarks[expiry->queue].durable.missed},
			  subscriber->durable.consumer);
}

static void
add_laggard(Expiry *expiry, const MqSubscriber *subscriber, MqView view)
{
	const MqBookmark *bookmark = &subscriber->bookmarks[expiry->queue];
	int64 stretch[2] = {0, expiry->from};
	Laggard *laggard = palloc0(sizeof(Laggard));

	laggard->seek = view.seek;
	laggard->group = subscriber->durable.group;
	memcpy(&laggard->consumer, subscriber->durable.consumer, NAMEDATALEN);
	expiry->laggards = lappend(expiry->laggards, laggard);
	if (!expiry->has_tombstones)
		return;
	initStringInfo(&laggard->unread);
	while (stretch[1] < expiry->to)
	{
		stretch[0] = mq_bookmark_next_unread(bookmark, &view, stretch[1],
											 &stretch[1]);
		stretch[1] = Min(stretch[1], expiry->to);
		appendBinaryStringInfo(&laggard->unread, (const char *) stretch,
							   sizeof(stretch));
	}
}

static void
find_laggards(const MqSubscriber *subscriber, void *argument)
{
	Expiry *expiry = argument;

	mq_foreach_open_seek(seek, subscriber, expiry->queue)
		if (seek->offset < expiry->to)
			add_laggard(expiry, subscriber, mq_open_seek_view(seek));
	if (!reads(subscriber) || is_starting(subscriber, expiry->queue))
		return;
	if (subscriber->bookmarks[expiry->queue].durable.offset < expiry->to)
		add_laggard(expiry, subscriber, (MqView){0});
	else if (awaits_verdict(subscriber))
		log_total(expiry, subscriber, 0);
}

static int64
count_messages(const Expiry *expiry, const Laggard *laggard,
			   const MqAmount *all)
{
	const int64 *stretch = (const int64 *) laggard->unread.data;
	MqAmount amount = {0};

	if (!expiry->has_tombstones ||
		(stretch[0] == expiry->from && stretch[1] == expiry->to))
		return all->messages;
	for (; (const char *) stretch < laggard->unread.data + laggard->unread.len;
		 stretch += 2)
		for (int64 offset = stretch[0]; offset < stretch[1];)
			offset = mq_queue_measure(expiry->topic, expiry->queue, offset,
									  stretch[1], &amount);
	return amount.messages;
}

static void
move_open_seek(MqSubscriber *subscriber, void *argument)
{
	const Expiry *expiry = argument;
	MqOpenSeek *seek = mq_open_seek_find(subscriber, expiry->queue,
										 expiry->current->seek);
	MqView view;
	int64 unread;

	if (!seek)
		return;
	view = mq_open_seek_view(seek);
	unread = mq_bookmark_count_unread(&subscriber->bookmarks[expiry->queue],
									  &view, expiry->from, expiry->to);
	mq_open_seek_miss(seek, Min(unread, expiry->current->messages));
	seek->offset = expiry->to;
}

static void
move_bookmark(MqSubscriber *subscriber, void *argument)
{
	const Expiry *expiry = argument;
	MqBookmark *bookmark = &subscriber->bookmarks[expiry->queue];
	bool was_idle = bookmark->expired_to == expiry->from &&
					bookmark->durable.offset == expiry->from &&
					!awaits_verdict(subscriber);
	int64 missed = mq_bookmark_expire(bookmark, expiry->from, expiry->to,
									  expiry->current->messages);

	mq_note_missed(&expiry->topic->subscribers, subscriber, missed);
	mq_foreach_open_seek(seek, subscriber, expiry->queue)
		seek->unreported -= missed;
	bookmark->expired_to = expiry->to;
	if (!was_idle || missed != expiry->messages)
		log_total(expiry, subscriber, bookmark->durable.version);
}

/*
 * As mq_raise_min(), for the worker, which has the topic's expiry_lock.  Adds
 * what mq_redo_missed() needs to "ops".
 */
void
mq_expire_for_subscribers(MqTopic *topic, int queue, const MqAmount *amount,
						  StringInfo ops)
{
	Expiry expiry = {.topic = topic,
					 .queue = queue,
					 .from = mq_queue_min(topic, queue),
					 .to = amount->end,
					 .messages = amount->messages,
					 .ops = ops};
	ListCell *cell;

	Assert(
		LWLockHeldByMeInMode(&topic->subscribers.expiry_lock, LW_EXCLUSIVE));

	/* 1. While the entries can be read, tell messages from tombstones. */
	expiry.has_tombstones = amount->messages < expiry.to - expiry.from;
	if (queue >= 0)
		mq_subscribers_visit_all(&topic->subscribers, find_laggards, &expiry);
	foreach(cell, expiry.laggards)
		((Laggard *) lfirst(cell))->messages =
			count_messages(&expiry, lfirst(cell), amount);

	/* 2. Pulls go on meanwhile.  What they have taken by now is not missed. */
	foreach(cell, expiry.laggards)
	{
		expiry.current = lfirst(cell);
		mq_subscribers_change(&topic->subscribers, expiry.current->group,
							  NameStr(expiry.current->consumer),
							  expiry.current->seek != 0 ? move_open_seek :
														  move_bookmark,
							  &expiry);
		if (expiry.has_tombstones)
			pfree(expiry.current->unread.data);
	}
	list_free_deep(expiry.laggards);

	/*
	 * 3. Raise the first offset last.  A pull that found the messages gone
	 * before they were counted would pass them, and they would not count as
	 * missed.
	 */
	MQ_FAULT("expire_counted");
	mq_raise_min(topic, queue, amount);
}

static void
log_new_totals(MqSubscriber *subscriber, void *ops)
{
	for (int q = 0; subscriber->has_new_totals && q < subscriber->queues; q++)
		if (subscriber->bookmarks[q].expired_to > 0)
			log_total(&(Expiry){.queue = q,
								.to = subscriber->bookmarks[q].expired_to,
								.ops = ops},
					  subscriber, 0);
	subscriber->has_new_totals = false;
}

/* Add the totals that rollbacks have raised since the messages expired. */
void
mq_add_new_totals(MqTopic *topic, StringInfo ops)
{
	if (pg_atomic_exchange_u32(&topic->subscribers.has_new_totals, 0))
		mq_subscribers_change_all(&topic->subscribers, log_new_totals, ops);
}

static void
redo_one(MqSubscriber *subscriber, void *argument)
{
	const MqOp *op = argument;
	MqBookmark *bookmark = &subscriber->bookmarks[op->queue];

	if (!subscriber->exists)
		return;
	subscriber->unwarned += Max(op->value - bookmark->durable.missed, 0);
	bookmark->durable.missed = Max(bookmark->durable.missed, op->value);

	/*
	 * The total follows from a seek whose verdict is yet to come.  That must not
	 * set the bookmark back among the expired, to be counted a second time.
	 */
	if (op->version > Max(bookmark->durable.version, 1))
		mq_bookmark_set(bookmark,
						(MqBookmarkImage){op->offset, op->version, op->value,
										  bookmark->durable.last_pull_at});
	bookmark->expired_to = op->offset;
	mq_bookmark_pass(bookmark, 0, op->offset, MQ_IS_LOGGED);
}

static void
redo_idle(MqSubscriber *subscriber, void *argument)
{
	const Expiry *expiry = argument;
	const MqBookmarkImage *durable =
		&subscriber->bookmarks[expiry->queue].durable;

	if (reads(subscriber) && durable->offset < expiry->to)
		redo_one(subscriber,
				 &(MqOp){.queue = expiry->queue,
						 .offset = expiry->to,
						 .value = durable->missed + expiry->messages});
}

/* False if the bytes make no sense. */
bool
mq_redo_missed(MqTopic *topic, int queue, const MqAmount *amount,
			   const char *ops, size_t length)
{
	for (size_t at = 0; at < length;)
	{
		const MqOp *op = (const MqOp *) (ops + at);

		if (!mq_op_is_sound(op, length - at) || op->queue < 0 ||
			op->queue >= topic->head.queues)
			return false;
		mq_subscribers_change(&topic->subscribers, op->id, mq_op_name(op),
							  redo_one, unconstify(MqOp *, op));
		at += mq_op_size(op);
	}

	/* Whoever is still behind was idle.  For 1.1, see mq_count_old_misses(). */
	if (queue >= 0 && mq_shared->format == MQ_FORMAT_VERSION)
		mq_subscribers_change_all(&topic->subscribers, redo_idle,
								  &(Expiry){.queue = queue,
											.to = amount->end,
											.messages = amount->messages});
	return true;
}

static void
count_distance(MqSubscriber *subscriber, void *argument)
{
	MqTopic *topic = argument;

	for (int q = 0; reads(subscriber) && q < subscriber->queues; q++)
		if (subscriber->bookmarks[q].durable.version != 0)
			subscriber->unwarned +=
				mq_bookmark_expire(&subscriber->bookmarks[q], 0,
								   mq_queue_min(topic, q), PG_INT64_MAX);
}

/*
 * When the store opens.  1.0 and 1.1 left a bookmark behind its queue's first
 * offset by as many messages as it had missed.
 */
void
mq_count_old_misses(MqTopic *topic)
{
	mq_subscribers_change_all(&topic->subscribers, count_distance, topic);
}

typedef struct Report
{
	const MqTopic *topic;
	NameData group; /* the last seen: it precedes its consumers */
	int consumers;	/* of that group, which have missed some */
	int64 unnamed;	/* what those have missed that get no line */
	List *lines;
} Report;

static void
end_group(Report *report)
{
	if (report->unnamed > 0)
		report->lines = lappend(
			report->lines,
			psprintf(
				"%lld messages of topic \"%s\" in database %u expired before group \"%s\" (%d more consumers) read them",
				(long long) report->unnamed, report->topic->head.name,
				report->topic->head.database, NameStr(report->group),
				report->consumers - MAX_LOGGED_CONSUMERS));
	report->consumers = report->unnamed = 0;
}

static void
collect_report(MqSubscriber *subscriber, void *argument)
{
	Report *report = argument;
	const char *consumer = subscriber->durable.consumer;

	if (consumer[0] == '\0')
	{
		end_group(report);
		memcpy(&report->group, subscriber->durable.group_name, NAMEDATALEN);
	}
	if (subscriber->unlogged == 0)
		return;
	if (++report->consumers > MAX_LOGGED_CONSUMERS)
		report->unnamed += subscriber->unlogged;
	else
		report->lines = lappend(
			report->lines,
			psprintf(
				"%lld messages of topic \"%s\" in database %u expired before group \"%s\"%s%s%s read them",
				(long long) subscriber->unlogged, report->topic->head.name,
				report->topic->head.database, NameStr(report->group),
				consumer[0] ? " (consumer \"" : "", consumer,
				consumer[0] ? "\")" : ""));
	subscriber->unlogged = 0;
}

/* For the worker, now and then. */
void
mq_log_missed(MqTopic *topic)
{
	MqSubscribers *all = &topic->subscribers;
	Report report = {.topic = topic};
	ListCell *cell;

	if (!all->has_unlogged || mq_ms_since(all->logged_at) < LOG_INTERVAL_MS)
		return;
	all->has_unlogged = false;
	all->logged_at = mq_instant();
	mq_subscribers_change_all(all, collect_report, &report);
	end_group(&report);
	foreach(cell, report.lines)
		ereport(
			WARNING,
			(errmsg_internal("%s", (const char *) lfirst(cell)),
			 errhint(
				 "Retention waits for a group with keep_unread, up to its topic's max_retention.")));
	list_free_deep(report.lines);
}
