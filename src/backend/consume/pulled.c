/*
 * pulled.c
 *	  The record of what this transaction has pulled.
 *
 * It is a list of steps, numbered from 1, and a savepoint is their count.  A
 * step adds offsets to one of our ranges in shared memory, or delivers a message,
 * or both.  A rollback takes the steps back in reverse; a commit passes the
 * ranges.
 *
 * A nack has to find a message by its id, and those behind it in its queue or
 * with its key.  Most transactions nack nothing, so those three indexes are made
 * only when one asks.  Each is a hash table of chains, newest step first.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/hsearch.h"

#include "backend/consume/member.h"
#include "backend/consume/move.h"
#include "backend/consume/pulled.h"
#include "backend/xact.h"
#include "group/open_seek.h"

#define PREFETCH_STEPS 8

typedef enum IndexKind
{
	BY_ID,
	BY_QUEUE,
	BY_KEY,
	INDEXES
} IndexKind;

typedef struct Step
{
	MqMember *member;
	MqRange *range;		 /* NULL unless it has taken offsets, */
	int64 from;			 /* which begin here */
	MqDelivery delivery; /* for MQ_SKIPPED, only its queue */
	int moves_before;	 /* to tell a later seek from an earlier one */
	uint8 outcome;
	uint8 pops; /* 1 + the index from whose chain it takes a step, or 0 */
	bool opens_range;
	bool locks_key;
} Step;

typedef struct ChainKey
{
	const MqMember *member;
	uint64 words[2];
} ChainKey;

typedef struct Chain
{
	ChainKey key;
	int newest;
} Chain;

typedef struct Link
{
	Chain *chain;  /* NULL if the step does not concern the index */
	int older;	   /* the chain's newest before the step */
	int64 highest; /* offset, of this step and the older ones */
} Link;

typedef struct StepIndex
{
	HTAB *chains;
	Link *links; /* one for each of the first so many steps */
	int count;
} StepIndex;

static struct
{
	Step *steps;
	int count;
	MqRange *growing; /* so that an error in a read leaves no range growing */
	StepIndex indexes[INDEXES];
} state;

static Step *
step_at(int number)
{
	Assert(number >= 1 && number <= state.count);
	return &state.steps[number - 1];
}

void
mq_pulled_prepare(MqMember *member)
{
	mq_xact_will_change(member->topic);
	mq_pulled_prepare_next();
}

/* The same, but the caller adds the topic.  It may be called under the lock. */
void
mq_pulled_prepare_next(void)
{
	state.steps = mq_xact_grow(state.steps, state.count, sizeof(Step));
}

static Step *
add_step(MqMember *member, const MqDelivery *delivery, MqOutcome outcome)
{
	Step *step = &state.steps[state.count++];

	*step = (Step){.member = member,
				   .delivery = *delivery,
				   .moves_before = mq_move_count(),
				   .outcome = outcome};
	return step;
}

/* The range of the last step, if it is one of this view and ends at an offset. */
static MqRange *
range_to_extend(const MqMember *member, int queue, const MqView *view,
				int64 from)
{
	const Step *last = state.count > 0 ? step_at(state.count) : NULL;

	return last && last->range && last->member == member &&
				   last->delivery.address.queue == queue &&
				   last->range->seek == view->seek &&
				   mq_range_end(last->range) == from ?
			   last->range :
			   NULL;
}

/* Take free offsets in the delivery's queue.  Needs the subscriber's lock. */
MqRange *
mq_pulled_take(MqMember *member, const MqView *view, int64 from, int64 to,
			   const MqDelivery *delivery, MqOutcome outcome, bool locks_key)
{
	MqSubscriber *subscriber = member->subscriber;
	int queue = delivery->address.queue;
	MqRange *range = range_to_extend(member, queue, view, from);

	/* Each of the two can be refused, so the step notes them as they succeed. */
	Step *step = add_step(member, delivery, MQ_SKIPPED);

	if (locks_key)
		mq_lock_key_for_pull(mq_holder_so_far(), mq_set_of(subscriber),
							 delivery->key_hash);
	step->locks_key = locks_key;
	if (range)
		mq_range_extend(range, to);
	else
		range = mq_bookmark_take(&subscriber->bookmarks[queue], view, from,
								 to);
	step->outcome = outcome;
	step->range = range;
	step->from = from;
	step->opens_range = from == range->from;
	subscriber->open_ranges += step->opens_range;
	return range;
}

/* The same for a claimant, without the lock, around its read: see bookmark.h. */
void
mq_pulled_begin_growth(MqRange *range)
{
	state.growing = range;
	mq_range_begin_growth(range);
}

void
mq_pulled_end_growth(MqMember *member, int64 to, const MqDelivery *delivery,
					 MqOutcome outcome)
{
	int64 from = mq_range_end(state.growing);

	if (to > from)
	{
		Step *step = add_step(member, delivery, outcome);

		step->range = state.growing;
		step->from = from;
	}
	mq_range_end_growth(state.growing, to);
	state.growing = NULL;
}

/* For a pending message, whose offset was passed long ago. */
void
mq_pulled_again(MqMember *member, const MqDelivery *delivery,
				MqOutcome outcome)
{
	(void) add_step(member, delivery, outcome);
}

static ChainKey
key_of(IndexKind kind, const MqMember *member, const MqDelivery *delivery)
{
	ChainKey key = {member,
					{delivery->address.queue,
					 kind == BY_KEY ? delivery->key_hash : 0}};

	if (kind == BY_ID)
		memcpy(key.words, &delivery->id, UUID_LEN);
	return key;
}

/* Bring an index up to date. */
static void
extend_index(IndexKind kind)
{
	StepIndex *index = &state.indexes[kind];
	HASHCTL control = {.keysize = sizeof(ChainKey),
					   .entrysize = sizeof(Chain),
					   .hcxt = mq_xact_context};

	if (!index->chains)
		index->chains = hash_create("mqstore pulled", 64, &control,
									HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	while (index->count < state.count)
	{
		const Step *step = &state.steps[index->count];
		ChainKey key = key_of(kind, step->member, &step->delivery);
		Link link = {.highest = step->delivery.address.offset};
		bool found;

		CHECK_FOR_INTERRUPTS();
		index->links = mq_xact_grow(index->links, index->count, sizeof(Link));
		if (step->outcome == MQ_CONSUMED || step->pops == kind + 1)
		{
			link.chain = hash_search(index->chains, &key, HASH_ENTER, &found);
			link.older = found ? link.chain->newest : 0;
			if (link.older != 0)
				link.highest = Max(link.highest,
								   index->links[link.older - 1].highest);
			link.chain->newest = step->pops ?
									 index->links[link.older - 1].older :
									 index->count + 1;
		}
		index->links[index->count++] = link;
	}
}

/* The newest step of the chain that a delivery belongs to, or 0. */
static int
newest_in(IndexKind kind, const MqMember *member, const MqDelivery *delivery)
{
	ChainKey key = key_of(kind, member, delivery);
	const Chain *chain;

	if (state.count == 0)
		return 0;
	extend_index(kind);
	chain = hash_search(state.indexes[kind].chains, &key, HASH_FIND, NULL);
	return chain ? chain->newest : 0;
}

static const Link *
link_at(IndexKind kind, int number)
{
	return &state.indexes[kind].links[number - 1];
}

/* Unless a seek has since moved the group back to it. */
static bool
is_still_pulled(const Step *step)
{
	const MqAddress *address = &step->delivery.address;

	return !mq_member_went_back(step->member, address->queue, address->offset,
								step->moves_before);
}

static const MqChange *
change_of(const Step *step)
{
	return mq_pending_own_change(step->member->subscriber, mq_holder_so_far(),
								 &step->delivery);
}

/* Whether it would count as consumed, if we committed now. */
static bool
is_in_hand(const Step *step)
{
	const MqChange *change;

	if (!is_still_pulled(step))
		return false;
	change = change_of(step);
	return !change || change->delivery.state == MQ_NOT_PENDING;
}

/* The first pulled with an id that has not been nacked: INSERT lets ids repeat. */
bool
mq_pulled_find(MqMember *member, const pg_uuid_t *id, int64 attempt,
			   MqDelivery *delivery)
{
	bool found = false;

	for (int number = newest_in(BY_ID, member, &(MqDelivery){.id = *id});
		 number != 0; number = link_at(BY_ID, number)->older)
	{
		const Step *step = step_at(number);
		const MqChange *change;

		CHECK_FOR_INTERRUPTS();
		if (!is_still_pulled(step) ||
			(attempt != MQ_ANY_ATTEMPT && attempt != step->delivery.attempt) ||
			((change = change_of(step)) && change->was_nacked))
			continue;
		*delivery = step->delivery;
		found = true;
	}
	return found;
}

/* For a message that we have consumed, given by its id and address. */
bool
mq_pulled_is_in_hand(MqMember *member, const MqDelivery *delivery)
{
	/* Only a nack or a seek can take it away. */
	if (mq_holder_so_far()->count == 0 && mq_move_count() == 0)
		return true;
	for (int number = newest_in(BY_ID, member, delivery); number != 0;
		 number = link_at(BY_ID, number)->older)
		if (mq_address_compare(&step_at(number)->delivery.address,
							   &delivery->address) == 0 &&
			is_in_hand(step_at(number)))
			return true;
	return false;
}

/*
 * The next message that is in hand behind a failed one, in its queue or with its
 * key, for the caller to put back.  *cursor begins at 0.  By key, those that have
 * a hold are left to mq_pending_hold_follower().
 *
 * A chain is in the order of offsets, but for a redriven message, which comes
 * out of turn.  What is found at its top leaves the chain, by a step that a
 * rollback can undo, so that the next nack need not walk over it again.
 */
bool
mq_pulled_next_behind(MqMember *member, const MqDelivery *failed, bool by_key,
					  int *cursor, MqDelivery *delivery)
{
	IndexKind kind = by_key ? BY_KEY : BY_QUEUE;

	for (;;)
	{
		int newest = newest_in(kind, member, failed);
		Step step;

		CHECK_FOR_INTERRUPTS();
		*cursor = *cursor != 0 ? link_at(kind, *cursor)->older : newest;
		if (*cursor == 0 ||
			link_at(kind, *cursor)->highest <= failed->address.offset)
			return false;
		step = *step_at(*cursor);
		if (step.delivery.address.offset <= failed->address.offset)
			continue;
		if (*cursor == newest)
		{
			mq_pulled_prepare(member);
			add_step(member, &step.delivery, MQ_SKIPPED)->pops = kind + 1;
		}
		*delivery = step.delivery;
		if (is_in_hand(&step) && !(by_key && change_of(&step)))
			return true;
	}
}

/* Whether there is anything of a group's, or of DDL, to commit. */
bool
mq_has_consumed(void)
{
	return state.count > 0 || mq_move_count() > 0 ||
		   mq_holder_so_far()->count > 0;
}

int
mq_pulled_count(void)
{
	return state.count;
}

/* The lock of one subscriber at a time, for a run of steps. */
typedef struct StepLock
{
	MqSubscriber *subscriber; /* or NULL */
	int steps;
} StepLock;

static void
unlock_steps(StepLock *lock)
{
	if (lock->subscriber)
		LWLockRelease(&lock->subscriber->lock);
	*lock = (StepLock){0};
}

static void
lock_for_step(StepLock *lock, const Step *step)
{
	if (lock->subscriber == step->member->subscriber &&
		++lock->steps < MQ_STEPS_PER_LOCK)
		return;
	unlock_steps(lock);
	lock->subscriber = step->member->subscriber;
	LWLockAcquire(&lock->subscriber->lock, LW_EXCLUSIVE);
}

/* Expiry did not count what we had taken, and now nobody will read it. */
static void
count_if_expired(const Step *step)
{
	MqSubscriber *subscriber = step->member->subscriber;
	const MqAddress *address = &step->delivery.address;
	MqBookmark *bookmark = &subscriber->bookmarks[address->queue];
	MqOpenSeek *seek = mq_open_seek_find(subscriber, address->queue,
										 step->range->seek);

	if (seek && address->offset < seek->offset)
		mq_open_seek_miss(seek, 1);
	else if (step->range->seek == 0 && address->offset < bookmark->expired_to)
	{
		MqSubscribers *all = &step->member->topic->subscribers;

		bookmark->durable.missed++;
		mq_note_missed(all, subscriber, 1);
		subscriber->has_new_totals = true;
		pg_atomic_write_u32(&all->has_new_totals, 1);
	}
}

/* Needs the subscriber's lock. */
static void
give_back(const Step *step)
{
	MqSubscriber *subscriber = step->member->subscriber;
	MqBookmark *bookmark =
		&subscriber->bookmarks[step->delivery.address.queue];

	if (step->outcome != MQ_SKIPPED)
		count_if_expired(step);
	subscriber->open_ranges -= step->opens_range;
	mq_bookmark_give_back(bookmark, step->range, step->from);
}

/* Undo all steps but the first so many.  Cannot fail. */
void
mq_pulled_truncate(int count)
{
	StepLock lock = {0};

	if (state.growing)
		mq_range_end_growth(state.growing, mq_range_end(state.growing));
	state.growing = NULL;

	for (; state.count > count; state.count--)
	{
		const Step *step = step_at(state.count);

		if (step->range || step->locks_key)
			lock_for_step(&lock, step);
		if (step->range)
			give_back(step);
		if (step->locks_key)
			mq_set_unlock_key(mq_set_of(step->member->subscriber),
							  step->delivery.key_hash);
		if (step->outcome != MQ_SKIPPED)
			mq_stop_open_pulls(step->member, step->delivery.address.queue);
	}
	unlock_steps(&lock);
	for (StepIndex *index = state.indexes; index < state.indexes + INDEXES;
		 index++)
		while (index->count > count)
		{
			const Link *link = &index->links[--index->count];

			if (link->chain)
				link->chain->newest = link->older;
		}
}

/* Whether it opens a range that no later seek or drop has made void. */
static bool
is_to_be_passed(const Step *step)
{
	return step->opens_range &&
		   step->range->seek ==
			   mq_member_view(step->member, step->delivery.address.queue).seek;
}

/* Before the commit: add a move for each range. */
void
mq_pulled_pass(void)
{
	for (const Step *step = state.steps; step < state.steps + state.count;
		 step++)
		if (is_to_be_passed(step))
			mq_move_over(step->member, step->delivery.address.queue,
						 step->range->from, mq_range_end(step->range));
}

/* After the commit, for a step that opens a range.  Needs the subscriber's lock. */
static void
release_range(const Step *step)
{
	MqSubscriber *subscriber = step->member->subscriber;
	MqBookmark *bookmark =
		&subscriber->bookmarks[step->delivery.address.queue];

	subscriber->open_ranges--;
	if (is_to_be_passed(step))
		mq_bookmark_release(bookmark, step->range);
	else
		mq_bookmark_give_back(bookmark, step->range, step->from);
}

/* After the moves have been published, and before they end.  Cannot fail. */
void
mq_pulled_end(bool committed)
{
	StepLock lock = {0};

	if (!committed)
		mq_pulled_truncate(0);
	for (const Step *step = state.steps; step < state.steps + state.count;
		 step++)
	{
		if (step->opens_range || step->locks_key)
			lock_for_step(&lock, step);
		if (step->opens_range)
			release_range(step);
		if (!step->locks_key)
			continue;
		if (state.steps + state.count - step > PREFETCH_STEPS)
			mq_key_lock_prefetch(mq_set_of(step->member->subscriber)
									 ->key_locks,
								 step[PREFETCH_STEPS].delivery.key_hash);
		mq_set_unlock_key(mq_set_of(step->member->subscriber),
						  step->delivery.key_hash);
	}
	unlock_steps(&lock);
	memset(&state, 0, sizeof(state));
}
