/*
 * left_over.c
 *	  Finding pending messages that have left their queues, by id or key.
 *
 * A lease, retry or dead letter outlives retention and compaction, and then no
 * index has its message.  A group knows its entries by id.  For a key, each
 * group's entries are walked, and the messages that no queue has are read.
 * What that shows is kept, and then spares the next search all but the leases and
 * retries whose offsets have expired.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "backend/consume/member.h"
#include "backend/read/left_over.h"
#include "backend/read/left_over_keys.h"
#include "backend/remove/removed.h"
#include "fault.h"
#include "log/read/reader.h"
#include "pending/copy.h"
#include "store/files/readers.h"

#define BATCH 128

struct MqLeftOver
{
	MqTopic *topic;
	MqSought sought;

	/* The entries to try are in these. */
	List *matches;		   /* of MqPendingMatch; these come first */
	MqPendingCopy *stored; /* where shared memory lacks them */
	MqPendingInfo *batch;  /* of the last of "groups" */
	int matched;
	size_t next;
	size_t count;

	List *groups; /* of uint64: the ids of those that are still to be walked */
	MqAddress after;
	bool needs_files;

	bool skips_dead;  /* since the matches have those with the key */
	MqKeyNotes notes; /* else, for the next search */
};

static void
note_group(const MqSubscriber *group, void *argument)
{
	MqLeftOver *search = argument;

	search->needs_files |= mq_set_of(group)->is_unloaded;
	if (mq_set_of(group)->total > 0)
		search->groups = lappend(search->groups, memcpy(palloc(sizeof(uint64)),
														&group->durable.group,
														sizeof(uint64)));
}

/* Pinned; NULL if it has gone. */
static MqSubscriber *
group_with_id(MqLeftOver *search, uint64 group)
{
	MqMember *member = mq_member_if_known(search->topic, group);

	return member ? member->subscriber : NULL;
}

static void
add_match(MqLeftOver *search, const MqKeyNote *note)
{
	MqSubscriber *group = group_with_id(search, note->group);
	MqAddress address = {.queue = note->queue, .offset = note->offset};
	MqPendingMatch *match = palloc0(sizeof(MqPendingMatch));

	match->group = note->group;
	if (group &&
		mq_pending_at(group, mq_holder_so_far(), &address, &match->info))
		search->matches = lappend(search->matches, match);
}

/* Of all the groups that have entries. */
static void
begin_walk(MqLeftOver *search, bool may_skip_dead)
{
	MemoryContext caller = MemoryContextSwitchTo(search->notes.context);
	List *found = NIL;
	ListCell *cell;

	search->notes.version = mq_left_over_version(search->topic);
	mq_subscribers_visit_active(&search->topic->subscribers, note_group,
								search);
	search->skips_dead = may_skip_dead && !search->needs_files &&
						 mq_find_key_notes(search->notes.version,
										   &search->sought, &found);
	foreach(cell, found)
		add_match(search, lfirst(cell));
	if (!search->needs_files && search->groups != NIL && !search->batch)
		search->batch = palloc(BATCH * sizeof(MqPendingInfo));
	MemoryContextSwitchTo(caller);
}

MqLeftOver *
mq_left_over_begin(MqTopic *topic, const MqSought *sought)
{
	MqLeftOver *search = palloc(sizeof(MqLeftOver));

	*search = (MqLeftOver){.topic = topic,
						   .sought = *sought,
						   .after = MQ_BEFORE_ALL,
						   .notes.context = CurrentMemoryContext,
						   .needs_files = !mq_shared->was_opened};
	if (sought->kind == MQ_BY_ID && !search->needs_files)
	{
		search->matches = mq_pending_with_id(&topic->subscribers,
											 mq_holder_so_far(), &sought->id);
		return search;
	}
	begin_walk(search, true);
	if (search->needs_files)
	{
		search->stored = mq_pending_copy(topic, NULL, mq_is_removed);
		search->count = search->stored->count;
		MQ_FAULT("left_over_copied");
	}
	return search;
}

/*
 * The next live entry that lies before its queue's first offset, if any.  One
 * whose message has left in any other way is among the notes.
 */
static int
list_expired(MqLeftOver *search, MqSubscriber *group)
{
	MqAddress *after = &search->after;

	while (mq_pending_list_live(group, mq_holder_so_far(), after,
								search->batch, 1) > 0)
	{
		if (after->offset < mq_queue_min(search->topic, after->queue))
			return 1;
		*after = (MqAddress){.queue = after->queue + 1, .offset = -1};
	}
	return 0;
}

static bool
fill_batch(MqLeftOver *search)
{
	while (search->groups != NIL)
	{
		MqSubscriber *group = group_with_id(search,
											*(uint64 *) llast(search->groups));
		const MqHolder *holder = mq_holder_so_far();

		search->next = search->count = 0;
		if (group && search->skips_dead)
			search->count = list_expired(search, group);
		else if (group)
			search->count = mq_pending_list(group, holder, false,
											&search->after, search->batch,
											BATCH);
		if (search->count > 0)
			return true;
		search->groups = list_delete_last(search->groups);
		search->after = MQ_BEFORE_ALL;
	}
	return false;
}

static bool
walk_on(MqLeftOver *search)
{
	if (!search->batch)
		return false;
	if (fill_batch(search))
		return true;

	/* One that has died during a walk of the others may have escaped it. */
	if (search->skips_dead &&
		mq_left_over_version(search->topic) != search->notes.version)
	{
		begin_walk(search, false);
		return walk_on(search);
	}
	if (!search->skips_dead)
		mq_keep_key_notes(&search->notes);
	return false;
}

static bool
next_entry(MqLeftOver *search, MqPendingMatch *match)
{
	if (search->matched < list_length(search->matches))
	{
		*match = *(MqPendingMatch *) list_nth(search->matches,
											  search->matched++);
		return true;
	}
	if (search->next == search->count && !walk_on(search))
		return false;
	if (search->stored)
		*match =
			(MqPendingMatch){.group = search->stored->all[search->next].group,
							 .info = search->stored->all[search->next].info};
	else
		*match = (MqPendingMatch){.group = *(uint64 *) llast(search->groups),
								  .info = search->batch[search->next]};
	search->next++;
	return true;
}

static bool
refresh(MqLeftOver *search, MqPendingMatch *match)
{
	MqSubscriber *group;

	if (search->stored)
		return mq_pending_copy_refresh(search->stored, match->group,
									   &match->info);
	group = group_with_id(search, match->group);
	return group && mq_pending_refresh(group, &match->info);
}

/* The worker may be copying it forward, and then the entry has its new place. */
static bool
read_message(MqLeftOver *search, MqPendingMatch *match, MqMessage *message)
{
	MqAddress *address = &match->info.delivery.address;

	for (;;)
	{
		uint64 tried = address->position;
		MqDamage damage;
		MqFound found = mq_read_pending(search->topic, address, message,
										&damage);

		if (found == MQ_FOUND)
			return true;
		if (!refresh(search, match))
			return false;
		if (address->position != tried)
			continue;
		search->notes.version = 0; /* they would lack it */
		if (found == MQ_FOUND_DAMAGE)
			mq_meet_damage(&damage);
		return false;
	}
}

/*
 * A message comes once for each group that has an entry for it, which is in
 * *match.  That may be one that an open transaction is making or ending, with
 * the state MQ_NOT_PENDING.  Only a search by id names a rival.
 */
bool
mq_left_over_next(MqLeftOver *search, MqMessage *message,
				  MqPendingMatch *match)
{
	const MqAddress *address = &match->info.delivery.address;
	bool found = false;

	while (!found && next_entry(search, match))
	{
		CHECK_FOR_INTERRUPTS();
		mq_begin_reading();
		found = !mq_queue_has(search->topic, address->queue,
							  address->offset) &&
				read_message(search, match, message);
		if (found && search->batch && !search->skips_dead)
			mq_note_keys(&search->notes, match->group, address, message);
		found = found && mq_is_sought(&search->sought, message);
		mq_end_reading();
	}
	if (found)
		message->address = *address;
	return found;
}
