/*
 * cursor.c
 *	  Reading one queue in order, as a snapshot sees it.
 *
 * A cursor stops at the first message of a transaction that is still running
 * for its snapshot, so no message can later appear behind it.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/snapmgr.h"

#include "backend/read/cursor.h"
#include "backend/read/visibility.h"
#include "log/read/archive.h"
#include "log/read/recall.h"
#include "log/request.h"
#include "settings.h"
#include "shared/verdicts.h"
#include "store/files/readers.h"

/* Few enough for a query that stops at its first row. */
#define MESSAGES_PER_COUNT 1000

#define OFFSETS_PER_BRACKET 256

/* Any group may have been owed a waiting message that could not be read. */
void
mq_meet_loss(MqTopic *topic, bool is_pull)
{
	MqLoss loss;

	if (likely(topic->loss.damage.problem == NULL))
		return;
	LWLockAcquire(&topic->lock, LW_EXCLUSIVE);
	loss = topic->loss;
	topic->loss.was_skipped |= is_pull && mq_skip_damaged;
	LWLockRelease(&topic->lock);
	if (loss.damage.problem && loss.noticed_at > mq_get(&mq_shared->cleaned) &&
		!(is_pull && loss.was_skipped))
		mq_meet_damage(&loss.damage);
}

/* Whether the tag hash alone rules the entry out. */
static bool
is_ruled_out(const MqCursor *cursor)
{
	const MqFilter *filter = cursor->filter;

	return filter && filter->tags &&
		   !mq_filter_has_hash(filter, cursor->entry.tag_hash) &&
		   mq_tag_hash_is_sure(cursor->topic, cursor->queue, cursor->offset,
							   &cursor->entry);
}

/* It will read what the files hold now: see mq_wait_for_topic(). */
void
mq_cursor_open(MqCursor *cursor, MqTopic *topic, int queue, int64 offset,
			   const MqFilter *filter, MqVisibility *visibility)
{
	*cursor = (MqCursor){.topic = topic,
						 .queue = queue,
						 .offset = offset,
						 .end = mq_queue_next(topic, queue),
						 .filter = filter,
						 .visibility = visibility};
}

static void
step_over(MqCursor *cursor, MqFound found, const MqDamage *damage)
{
	MqTopic *topic = cursor->topic;
	int direction = cursor->is_backward ? -1 : 1;
	int64 next = cursor->offset + direction;

	if (found == MQ_FOUND_DAMAGE)
		mq_meet_damage(damage);
	if (found == MQ_FOUND_EXPIRED)
	{
		next = cursor->is_backward ? cursor->end :
									 mq_queue_min(topic, cursor->queue);
		(void) mq_require_recallable(cursor->visibility);
	}
	else if (found != MQ_FOUND &&
			 cursor->offset < mq_queue_archived(topic, cursor->queue))
		next = mq_next_recalled(cursor->visibility, cursor->queue,
								cursor->offset,
								mq_archive_skip(topic, cursor->queue,
												cursor->offset, direction));
	cursor->offset = next;
}

static bool
can_go_on(const MqCursor *cursor)
{
	return !cursor->blocked &&
		   (cursor->is_backward ? cursor->offset > cursor->end :
								  cursor->offset < cursor->end);
}

static MqFound
read_entry(MqCursor *cursor, MqDamage *damage)
{
	const MqEntry *entry = cursor->ahead ?
							   mq_lookahead_entry(cursor->ahead, cursor->topic,
												  cursor->queue,
												  cursor->offset,
												  cursor->end) :
							   NULL;

	if (!entry)
		return mq_queue_entry(cursor->topic, cursor->queue, cursor->offset,
							  &cursor->entry, damage);
	cursor->entry = *entry;
	return entry->size > 0 ? MQ_FOUND : MQ_FOUND_TOMBSTONE;
}

static MqFound
read_message(const MqCursor *cursor, MqMessage *message, MqDamage *damage)
{
	if (cursor->ahead &&
		mq_lookahead_read(cursor->ahead, cursor->topic, cursor->queue,
						  cursor->offset, cursor->end, message))
		return MQ_FOUND;
	if (!cursor->is_backward)
		mq_read_soon(cursor->topic, cursor->queue, cursor->offset,
					 cursor->end);
	return mq_read_queued(cursor->topic, cursor->queue, cursor->offset,
						  message, damage);
}

/* For a tombstone: what the snapshot still has in its place, if anything. */
static MqFound
recall_entry(MqCursor *cursor)
{
	const MqRecord *record;
	MqFound found = mq_recall_record(cursor->visibility, cursor->queue,
									 cursor->offset, &record);

	if (found == MQ_FOUND)
		cursor->entry = mq_entry_of(record);
	return found;
}

static MqFound
recall_message(const MqCursor *cursor, MqMessage *message)
{
	const MqRecord *record;
	MqFound found = mq_recall_record(cursor->visibility, cursor->queue,
									 cursor->offset, &record);

	if (found != MQ_FOUND)
		return found;
	mq_record_message(record, message);
	message->decided = MQ_ALL_DECIDED; /* or nobody could have removed it */
	message->is_recalled = true;
	return found;
}

/* The slow half of mq_cursor_peek(). */
bool
mq_cursor_seek_entry(MqCursor *cursor)
{
	bool is_found = false;

	while (!is_found && can_go_on(cursor))
	{
		MqDamage damage;
		MqFound found;

		CHECK_FOR_INTERRUPTS();
		mq_begin_reading();
		found = read_entry(cursor, &damage);
		if (found == MQ_FOUND_TOMBSTONE)
			found = recall_entry(cursor);
		is_found = found == MQ_FOUND && !is_ruled_out(cursor);
		if (!is_found)
			step_over(cursor, found, &damage);
		mq_end_reading();
	}
	return is_found;
}

/*
 * Read the message at the cursor, which stays there; or return false, with the
 * cursor past it or blocked.  The entry is read again, because a verdict may
 * have made a tombstone of it since mq_cursor_peek().
 */
bool
mq_cursor_read(MqCursor *cursor, MqMessage *message)
{
	CommandId command = cursor->is_for_pull ?
							MQ_ALL_COMMANDS :
							cursor->visibility->snapshot->curcid;
	MqRemover remover = {.next = cursor->offset + 1};
	MqSight sight = MQ_GONE;
	MqDamage damage;
	MqFound found;

	CHECK_FOR_INTERRUPTS();
	mq_begin_reading();
	found = read_message(cursor, message, &damage);
	if (unlikely(found == MQ_FOUND_TOMBSTONE))
		found = recall_message(cursor, message);
	if (found == MQ_FOUND)
		sight = mq_message_visibility(cursor->visibility, command,
									  cursor->topic, message, &remover);
	else if (found == MQ_FOUND_DAMAGE &&
			 mq_find_removal(cursor->topic, cursor->queue, cursor->offset,
							 command, cursor->visibility,
							 &remover) == MQ_REMOVED)
		found = MQ_FOUND; /* nobody misses what has been removed */
	if (sight == MQ_VISIBLE && !mq_filter_matches(cursor->filter, message))
		sight = MQ_GONE;
	else if (sight == MQ_GONE && found == MQ_FOUND && !cursor->is_backward)
		cursor->offset = remover.next - 1; /* all of a truncation at once */

	cursor->remover = sight == MQ_VISIBLE ? remover.xid : 0;
	cursor->blocked = sight == MQ_NOT_YET ||
					  (cursor->is_for_pull && cursor->remover != 0);
	if (sight == MQ_GONE)
		step_over(cursor, found, &damage);
	mq_end_reading();
	if (sight == MQ_GONE && cursor->offset % OFFSETS_PER_BRACKET == 0)
		mq_renew_reading();
	return sight == MQ_VISIBLE && !cursor->blocked;
}

/*
 * Move over some of the entries before an offset, and before a position that
 * mq_visible_before() allows.  Returns how many messages they stand for.
 */
int64
mq_cursor_count(MqCursor *cursor, int64 end, uint64 before)
{
	int64 count = 0;

	Assert(!cursor->is_backward && !cursor->blocked && end <= cursor->end);
	while (count < MESSAGES_PER_COUNT && cursor->offset < end &&
		   mq_entries_are_final(cursor->topic) &&
		   !mq_recall_is_needed(cursor->visibility))
	{
		int64 counted = 0;
		int64 next;

		CHECK_FOR_INTERRUPTS();
		next = mq_queue_count(cursor->topic, cursor->queue, cursor->offset,
							  end, before, &counted);

		/* Only afterwards is it known that the tombstones were old enough. */
		if (next == cursor->offset || mq_recall_is_needed(cursor->visibility))
			break;
		cursor->offset = next;
		count += counted;
	}
	return count;
}

/* Read the next matching message, if any, and leave the cursor at it. */
bool
mq_cursor_find(MqCursor *cursor, MqMessage *message)
{
	/* Where the next entry is most likely wanted, a peek only costs time. */
	if (!(cursor->filter && cursor->filter->tags) &&
		!mq_may_have_removals(cursor->topic->id) && can_go_on(cursor) &&
		mq_cursor_read(cursor, message))
		return true;
	while (mq_cursor_peek(cursor))
		if (mq_cursor_read(cursor, message))
			return true;
	return false;
}

/*
 * Every message that a snapshot taken earlier sees lies before the result, and
 * all that lie before it are in their queues.
 */
uint64
mq_readable_position(MqTopic *topic)
{
	mq_wait_for_topic(topic);
	return mq_get(&mq_shared->applied);
}

/* The end of a queue, short of any undecided message that a snapshot sees as running. */
int64
mq_readable_end(MqTopic *topic, int queue, MqVisibility *visibility)
{
	int64 first = mq_queue_logged(topic, queue);
	MqCoverage coverage;
	int64 end;

	/* Only what a stalled commit has sent is archived before its verdict. */
	mq_coverage_read(&coverage);
	if (coverage.count > 0)
		first = mq_offset_at_position(topic, queue,
									  mq_coverage_decided(&coverage));
	end = mq_queue_next(topic, queue);
	for (int64 offset = end - 1; offset >= first; offset--)
	{
		MqMessage message;
		MqEntry entry;
		MqDamage ignored;
		MqFound found = mq_queue_entry(topic, queue, offset, &entry, &ignored);

		CHECK_FOR_INTERRUPTS();
		if ((found == MQ_FOUND ||
			 (found == MQ_FOUND_TOMBSTONE &&
			  offset >= mq_queue_archived(topic, queue))) &&
			mq_coverage_has(&coverage, entry.position, 0))
		{
			uint64 open_end = mq_open_end_before(&coverage, entry.position);
			int64 next = mq_offset_at_position(topic, queue, open_end);

			/* Go on with what a stalled commit may have sent, if anything. */
			offset = Min(offset, next);
			continue;
		}
		if (found == MQ_FOUND &&
			mq_read_queued(topic, queue, offset, &message, &ignored) ==
				MQ_FOUND &&
			mq_sender_status(visibility, &message) == MQ_RUNNING)
			end = offset;
	}
	return end;
}

/* The same as of now. */
int64
mq_offset_of_latest(MqTopic *topic, int queue)
{
	return mq_readable_end(topic, queue,
						   &(MqVisibility){.snapshot = GetLatestSnapshot()});
}
