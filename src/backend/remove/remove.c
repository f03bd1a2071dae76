/*
 * remove.c
 *	  The messages that this transaction removes.
 *
 * 1. Enter each in the shared set, after waiting for any rival there.  From
 *	  then on pulls stop at it, and the worker leaves it where it is.
 * 2. See that it is still in its queue.  Of several removers, one finds it so.
 * 3. At the end of the statement, wait for the open pulls that got there first,
 *	  and then end the messages in every group that has them pending.
 * 4. Log them before the commit record.  The verdict makes the tombstones.
 *
 * A truncation is one entry for each queue.  Its caller is alone with the topic
 * but for the worker.  A crash before the commit record leaves records that the
 * first verdict ignores.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "port/pg_bitutils.h"
#include "storage/lmgr.h"
#include "utils/memutils.h"

#include "backend/consume/member.h"
#include "backend/consume/move.h"
#include "backend/lock.h"
#include "backend/remove/remove.h"
#include "backend/send/buffer.h"
#include "backend/send/quota.h"
#include "backend/serializable.h"
#include "backend/xact.h"
#include "fault.h"
#include "group/owner.h"
#include "log/read/queue.h"
#include "log/request.h"
#include "pending/list.h"
#include "store/files/readers.h"

/* The verdict may need 32 operations for each, and must fit any file. */
#define OPS_PER_RECORD 100

/* A transaction that has locked so many groups locks all of a topic's instead. */
#define MAX_GROUP_LOCKS 64

#define RECENT_REMOVALS 64

typedef struct Own
{
	MqTopic *topic;
	MqRemoval *removal;
} Own;

static struct
{
	Own *own;
	MqRemovalMark mark; /* how many there are, and have had step 3 */

	/* By queue, the number of the removal last used, if that still exists. */
	int recent[RECENT_REMOVALS];

	/* The open pulls of a topic, as of the statement's first message. */
	MqTopic *pulled_topic;
	List *pulls;

	List *locked_groups; /* one by one */
} state;

/* NULL if another removal has the offset. */
static MqRemoval *
enter(MqTopic *topic, MqRemoval wanted)
{
	MqRemoval *removal;

	mq_xact_will_change(topic);
	state.own = mq_xact_grow(state.own, state.mark.count, sizeof(Own));
	wanted.topic = topic->id;
	wanted.subxid = GetCurrentTransactionId();
	wanted.xid = U64FromFullTransactionId(GetTopFullTransactionId());
	wanted.owner = mq_me();
	wanted.number = state.mark.count + 1;
	removal = mq_removal_enter(&wanted, state.mark.finished);
	if (removal && removal->number == wanted.number)
		state.own[state.mark.count++] = (Own){topic, removal};
	return removal;
}

/* Step 1.  NULL if the message has been removed. */
static MqRemoval *
take(MqTopic *topic, const MqAddress *address, CommandId command)
{
	MqRemoval wanted = {.queue = address->queue,
						.first = mq_word_start(address->offset),
						.bits = mq_offset_bit(address->offset),
						.command = command};
	int *recent = &state.recent[(unsigned) address->queue % RECENT_REMOVALS];
	MqRemoval *removal = NULL;

	/* A DELETE most often goes on in the word where it was. */
	if (*recent > state.mark.finished && *recent <= state.mark.count)
	{
		MqRemoval *last = state.own[*recent - 1].removal;

		if (last->topic == topic->id && last->queue == wanted.queue &&
			last->first == wanted.first && last->command == command &&
			last->subxid == GetCurrentTransactionId() &&
			mq_removal_extend(last, wanted.bits))
			return last;
	}
	while (!removal)
	{
		MqRemover rival;
		MqRemoved removed = mq_find_removal(topic, address->queue,
											address->offset, MQ_ALL_COMMANDS,
											NULL, &rival);

		CHECK_FOR_INTERRUPTS();
		if (removed == MQ_REMOVED)
			return NULL;
		if (removed == MQ_BEING_REMOVED)
			XactLockTableWait(rival.subxid, NULL, NULL, XLTW_None);
		else
			removal = enter(topic, wanted);
	}
	*recent = removal->number;
	return removal;
}

static void
forget_pulls(void)
{
	state.pulled_topic = NULL;
	state.pulls = NIL;
}

/*
 * Step 3 would do, but a consumer may go on to delete what it has pulled, and
 * should not find that we have taken it.
 */
static void
wait_for_known_pulls(MqTopic *topic, const MqAddress *address)
{
	if (state.pulled_topic != topic)
	{
		MemoryContext caller = MemoryContextSwitchTo(CurTransactionContext);

		state.pulls = mq_ranges_of_others(&topic->subscribers, mq_me());
		state.pulled_topic = topic;
		MemoryContextSwitchTo(caller);
	}
	state.pulls = mq_wait_for_owners(state.pulls, address->queue,
									 mq_word_start(address->offset),
									 mq_offset_bit(address->offset));
}

/* The worker may have chosen a waiting message before we entered it. */
static void
wait_for_worker(void)
{
	if (mq_worker_is_moving())
		(void) mq_request(MQ_REQUEST_PREPARED, ERROR);
}

static void
check_conflicts(MqTopic *topic, const MqAddress *address)
{
	MqMessage message;
	MqDamage ignored;

	if (!IsolationIsSerializable() || address->queue < 0)
		return;
	mq_begin_reading();
	if (mq_read_queued(topic, address->queue, address->offset, &message,
					   &ignored) == MQ_FOUND)
		mq_serializable_wrote(topic, &message);
	mq_end_reading();
}

/*
 * False if it has left its queue, which a delayed or prepared one may have done
 * for another.  Waits, and reads files.  The caller ends its statement with
 * mq_removals_finish().
 */
bool
mq_remove_message(MqTopic *topic, const MqAddress *address, CommandId command)
{
	MqRemoval *removal;
	MqEntry entry;
	MqDamage ignored;
	MqFound found;

	mq_xact_join();
	if (address->queue >= 0)
		wait_for_known_pulls(topic, address);
	removal = take(topic, address, command);
	if (!removal)
		return false;
	MQ_FAULT("remove_after_take");
	if (address->queue < 0)
		wait_for_worker();
	check_conflicts(topic, address);

	found = mq_queue_entry(topic, address->queue, address->offset, &entry,
						   &ignored);
	if (found == MQ_FOUND && address->queue >= 0)
		mq_quota_removed(topic, entry.size);
	if (found == MQ_FOUND)
		removal->bytes += entry.size;
	else if (found != MQ_FOUND_DAMAGE)
		mq_removal_take_back(removal, address->offset);
	return found == MQ_FOUND || found == MQ_FOUND_DAMAGE;
}

typedef struct GroupSearch
{
	MqTopic *topic;
	List *groups;
} GroupSearch;

static void
note_if_pending(const MqSubscriber *group, void *argument)
{
	GroupSearch *search = argument;

	if (mq_set_of(group)->total > 0 || mq_set_of(group)->is_unloaded)
		search->groups =
			lappend(search->groups,
					mq_member_in_visit(search->topic, group)->subscriber);
}

/* MqSubscriber pointers, pinned. */
static List *
groups_with_pending(MqTopic *topic)
{
	GroupSearch search = {topic, NIL};

	mq_xact_join();
	mq_subscribers_visit_active(&topic->subscribers, note_if_pending, &search);
	return search.groups;
}

/* Whether a group has an entry at any of some offsets: see offset_bits.h. */
static bool
has_pending(MqSubscriber *group, int queue, int64 first, uint64 bits)
{
	mq_pending_require(group);
	while (bits != 0)
	{
		MqAddress at = {.queue = queue,
						.offset = first + pg_rightmost_one_pos64(bits) - 1};
		MqPendingInfo info;

		if (mq_pending_list(group, NULL, false, &at, &info, 1) == 0 ||
			at.queue != queue || at.offset >= first + MQ_WORD_OFFSETS)
			break;
		if (bits & mq_offset_bit(at.offset))
			return true;
		bits &= ~mq_bits_before(first, at.offset);
	}
	return false;
}

/* Against a seek or a drop, which would pass over the entries that we hold. */
static void
lock_group(MqTopic *topic, MqSubscriber *group)
{
	if (list_length(state.locked_groups) < MAX_GROUP_LOCKS)
	{
		MemoryContext caller = MemoryContextSwitchTo(mq_xact_context);

		state.locked_groups = list_append_unique_ptr(state.locked_groups,
													 group);
		MemoryContextSwitchTo(caller);
		mq_lock_group(topic->head.relation, group->durable.group_name,
					  MQ_USE_GROUP);
	}
	else
		mq_lock_all_groups(topic->head.relation);
}

/* Returns how many entries there were. */
static int
end_pending(MqTopic *topic, List *groups, int queue, int64 first, uint64 bits)
{
	int count = 0;
	ListCell *cell;

	foreach(cell, groups)
	{
		CHECK_FOR_INTERRUPTS();
		if (!has_pending(lfirst(cell), queue, first, bits))
			continue;
		lock_group(topic, lfirst(cell));
		count += mq_pending_remove(lfirst(cell), mq_holder(), queue, first,
								   bits);
	}
	return count;
}

/* For a message that has left its queue.  False if no group has it any more. */
bool
mq_remove_pending(MqTopic *topic, const MqAddress *address, CommandId command)
{
	MqRemoval *removal = take(topic, address, command);
	List *groups;
	int count;

	if (!removal)
		return false;
	groups = groups_with_pending(topic);
	count = end_pending(topic, groups, address->queue, removal->first,
						mq_offset_bit(address->offset));
	list_free(groups);
	if (count == 0)
		mq_removal_take_back(removal, address->offset);
	return count > 0;
}

static bool
may_be_in_use(const MqRemoval *removal)
{
	return removal->queue >= 0 && removal->first != MQ_TRUNCATION;
}

/* Step 3, for a run of one topic's removals. */
static void
finish_run(const Own *from, const Own *to)
{
	List *pulls = mq_ranges_of_others(&from->topic->subscribers, mq_me());
	List *groups;

	for (const Own *own = from; own < to && pulls != NIL; own++)
		if (may_be_in_use(own->removal))
			pulls = mq_wait_for_owners(pulls, own->removal->queue,
									   own->removal->first,
									   own->removal->bits);

	/* Only now: those pulls may have leased or nacked. */
	groups = groups_with_pending(from->topic);
	for (const Own *own = from; own < to && groups != NIL; own++)
		if (may_be_in_use(own->removal))
			(void) end_pending(from->topic, groups, own->removal->queue,
							   own->removal->first, own->removal->bits);
	list_free(groups);
	list_free_deep(pulls);
}

/* Step 3, for all that have not had it.  Waits. */
void
mq_removals_finish(void)
{
	forget_pulls();
	while (state.mark.finished < state.mark.count)
	{
		const Own *from = &state.own[state.mark.finished];
		const Own *to = from + 1;

		while (to < state.own + state.mark.count && to->topic == from->topic)
			to++;
		if (may_be_in_use(from->removal))
			finish_run(from, to);
		else
			to = from + 1;
		state.mark.finished = to - state.own;
	}
}

static void
withdraw_sends(MqTopic *topic, CommandId command)
{
	MqBufferSearch search;
	MqMessage message;

	mq_buffer_search_begin(&search, topic->id, NULL);
	while (mq_buffer_search_next(&search, &message))
		(void) mq_buffer_withdraw(message.address.position, command);
}

/* An empty delayed queue is cut too, for the snapshots that recall from it. */
static void
truncate_queue(MqTopic *topic, int queue, CommandId command)
{
	int64 end = mq_queue_end(topic, queue);

	if (end > (queue == MQ_DELAYED_QUEUE ? mq_truncated_to(topic, queue) :
										   mq_first_offset(topic, queue)))
		(void) enter(topic, (MqRemoval){.queue = queue,
										.first = MQ_TRUNCATION,
										.end = end,
										.command = command});
}

/*
 * The caller has the table's AccessExclusiveLock, which also keeps out whoever
 * would change a group.  Each queue is cut once the worker can move nothing more into it.
 */
void
mq_remove_all(MqTopic *topic)
{
	CommandId command = GetCurrentCommandId(true);

	mq_move_note_ddl(); /* no PREPARE, even if the topic is empty */
	withdraw_sends(topic, command);
	mq_pending_forget_all(groups_with_pending(topic), mq_holder());
	truncate_queue(topic, MQ_PENDING_QUEUE, command);

	for (int q = MQ_PREPARED_QUEUE; q <= MQ_DELAYED_QUEUE; q++)
		while (mq_first_offset(topic, q) < mq_queue_end(topic, q))
		{
			truncate_queue(topic, q, command);
			wait_for_worker();
		}
	for (int q = MQ_DELAYED_QUEUE; q < topic->head.queues; q++)
		truncate_queue(topic, q, command);
	mq_wait_for_topic(topic);
}

MqRemovalMark
mq_removal_mark(void)
{
	return state.mark;
}

void
mq_removals_roll_back(MqRemovalMark mark)
{
	while (state.mark.count > mark.count)
		mq_removal_release(state.own[--state.mark.count].removal, false);
	state.mark = mark;
	forget_pulls();
}

static bool
is_empty(const MqRemoval *removal)
{
	return removal->first != MQ_TRUNCATION && removal->bits == 0;
}

bool
mq_has_removed(void)
{
	for (int i = 0; i < state.mark.count; i++)
		if (!is_empty(state.own[i].removal))
			return true;
	return false;
}

static void
append_record(uint64 xid, const Own *from, const Own *to)
{
	MqRecord header = {.type = MQ_RECORD_CONTROL, .xid = xid};
	MqOp ops[OPS_PER_RECORD];
	StringInfoData buffer;
	const MqRecord *record;
	int count = 0;

	for (const Own *own = from; own < to; own++)
		if (!is_empty(own->removal))
			ops[count++] = mq_removal_op(own->removal);
	if (count == 0)
		return;
	initStringInfo(&buffer);
	record = mq_record_add(&buffer, &header, NULL, NULL, 0, ops,
						   count * sizeof(MqOp));
	mq_append(buffer.data, buffer.len, MQ_FOR_CONSUMING);
	for (const Own *own = from; own < to; own++)
		if (!is_empty(own->removal))
			mq_removal_logged(own->removal, record->position);
	pfree(buffer.data);
}

/* After the moves, whose bookmarks a truncation may carry forward. */
void
mq_removals_append(uint64 xid)
{
	Assert(state.mark.finished == state.mark.count);
	for (int i = 0; i < state.mark.count; i += OPS_PER_RECORD)
	{
		CHECK_FOR_INTERRUPTS();
		append_record(xid, state.own + i,
					  state.own + Min(i + OPS_PER_RECORD, state.mark.count));
	}
}

/* After the holds have been published.  Cannot fail. */
void
mq_removals_end(bool committed)
{
	for (int i = 0; i < state.mark.count; i++)
		mq_removal_release(state.own[i].removal, committed);
	memset(&state, 0, sizeof(state));
}
