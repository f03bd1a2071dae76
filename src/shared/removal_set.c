/*
 * removal_set.c
 *	  The removals that no verdict has carried out yet, in shared memory.
 *
 * A tombstone cannot be taken back, so only the verdict makes one.  Until then
 * a removal is here, where it is a lock while its transaction runs, and hides
 * its messages once that has committed.  On a primary its backend enters it,
 * and in recovery its CONTROL record does.  The set is in no MARK: it is what
 * the undecided records of the commitlog say.
 *
 * A removal leaves after its tombstones are made and its verdict counts.  So a
 * reader either looks here before it reads the entry, or asks afterwards
 * whether there has been a verdict.
 */
#include "postgres.h"

#include "storage/lwlock.h"
#include "storage/shmem.h"

#include "shared/removal_set.h"
#include "shared/topic.h"
#include "shared/verdicts.h"
#include "store/commitlog.h"

typedef struct Removals
{
	LWLock lock;
	MqTree by_place;
	MqTree by_position; /* those that are logged and not decided */
	int truncations;	/* among them all; most often none need be sought */

	/* The worker has chosen waiting messages to append again. */
	pg_atomic_uint32 is_moving;
	pg_atomic_uint32 counts[MQ_REMOVAL_COUNTS];
} Removals;

pg_atomic_uint32 *mq_removal_counts;

static Removals *set;

static int
compare_places(const void *a, const void *b)
{
	const MqRemoval *left = a;
	const MqRemoval *right = b;

	if (left->topic != right->topic)
		return MQ_COMPARE(left->topic, right->topic);
	if (left->queue != right->queue)
		return left->queue - right->queue;
	return MQ_COMPARE(left->first, right->first);
}

static int
compare_positions(const void *a, const void *b)
{
	return MQ_COMPARE(((const MqRemoval *) a)->position,
					  ((const MqRemoval *) b)->position);
}

static const MqTreeOrder by_place = {offsetof(MqRemoval, by_place),
									 compare_places};
static const MqTreeOrder by_position = {offsetof(MqRemoval, by_position),
										compare_positions};

Size
mq_removals_size(void)
{
	return CACHELINEALIGN(sizeof(Removals));
}

/* Needs AddinShmemInitLock. */
void
mq_removals_start(int tranche)
{
	bool found;

	set = ShmemInitStruct("mqstore removals", mq_removals_size(), &found);
	mq_removal_counts = set->counts;
	if (found)
		return;
	LWLockInitialize(&set->lock, tranche);
	set->truncations = 0;
	set->by_place = set->by_position = InvalidDsaPointer;
	pg_atomic_init_u32(&set->is_moving, 0);
	for (int i = 0; i < MQ_REMOVAL_COUNTS; i++)
		pg_atomic_init_u32(&set->counts[i], 0);
}

typedef struct Visit
{
	MqRemovalVisitor visitor;
	void *argument;
} Visit;

static void
visit_one(void *removal, void *visit)
{
	((Visit *) visit)->visitor(removal, ((Visit *) visit)->argument);
}

/* A queue's truncations, and then the words that have any of [from, to). */
void
mq_removals_visit(uint32 topic, int queue, int64 from, int64 to,
				  MqRemovalVisitor visitor, void *argument)
{
	MqRemoval low = {.topic = topic, .queue = queue, .first = MQ_TRUNCATION};
	MqRemoval high = low;
	Visit visit = {visitor, argument};

	if (!mq_may_have_removals(topic))
		return;
	LWLockAcquire(&set->lock, LW_SHARED);
	if (set->truncations > 0)
		mq_tree_visit(set->by_place, &by_place, &low, &high, visit_one,
					  &visit);
	low.first = mq_word_start(from);
	high.first = to - 1;
	if (from < to)
		mq_tree_visit(set->by_place, &by_place, &low, &high, visit_one,
					  &visit);
	LWLockRelease(&set->lock);
}

static MqRemoval *
add(const MqRemoval *wanted, MqNeed need)
{
	const MqTopic *topic = need == MQ_MAY_REFUSE ?
							   mq_topic_pinned(wanted->topic) :
							   NULL;
	MqCharge charge = {topic ? topic->charge.account : 0, 0};
	MqRemoval *removal = mq_area_allocate_for(&charge, MQ_SHARE_REMOVALS,
											  sizeof(MqRemoval), need);
	MqBlock block = removal->block;

	Assert(LWLockHeldByMeInMode(&set->lock, LW_EXCLUSIVE));
	*removal = *wanted;
	removal->block = block;
	removal->account = charge.account;
	mq_tree_insert(&set->by_place, &by_place, removal);
	set->truncations += removal->first == MQ_TRUNCATION;
	if (removal->position != 0)
		mq_tree_insert(&set->by_position, &by_position, removal);
	pg_atomic_fetch_add_u32(&set->counts[removal->topic % MQ_REMOVAL_COUNTS],
							1);
	return removal;
}

/* Free a removal, which the caller has taken out of by_position. */
static void
drop(MqRemoval *removal)
{
	Assert(LWLockHeldByMeInMode(&set->lock, LW_EXCLUSIVE));
	mq_tree_remove(&set->by_place, &by_place, removal);
	set->truncations -= removal->first == MQ_TRUNCATION;
	pg_atomic_fetch_sub_u32(&set->counts[removal->topic % MQ_REMOVAL_COUNTS],
							1);
	mq_area_free_for(&(MqCharge){removal->account,
								 mq_area_cost(sizeof(MqRemoval))},
					 MQ_SHARE_REMOVALS, removal, sizeof(MqRemoval));
}

typedef struct Entering
{
	const MqRemoval *wanted;
	int closed;
	MqRemoval *same; /* of the same command */
	bool is_taken;
	bool has_company;
} Entering;

static void
compare_with_wanted(void *item, void *argument)
{
	MqRemoval *removal = item;
	Entering *entering = argument;
	const MqRemoval *wanted = entering->wanted;

	entering->is_taken |= (removal->bits & wanted->bits) != 0;
	if (removal->owner == wanted->owner && removal->subxid == wanted->subxid &&
		removal->command == wanted->command &&
		removal->number > entering->closed)
		entering->same = removal;
	else
		entering->has_company = removal->has_company = true;
}

/*
 * Enter a truncation, or some offsets of one word; NULL if another removal has
 * any of those.  Offsets join an earlier removal of the same command, unless
 * its number is at most "closed".  May be refused for the budget.
 */
MqRemoval *
mq_removal_enter(const MqRemoval *wanted, int closed)
{
	Entering entering = {wanted, closed, NULL, false, false};

	LWLockAcquire(&set->lock, LW_EXCLUSIVE);
	if (wanted->first != MQ_TRUNCATION)
		mq_tree_visit(set->by_place, &by_place, wanted, wanted,
					  compare_with_wanted, &entering);
	if (entering.is_taken)
		entering.same = NULL;
	else if (entering.same)
		entering.same->bits |= wanted->bits;
	else
		entering.same = add(wanted, MQ_MAY_REFUSE);
	if (entering.same)
		entering.same->has_company = entering.has_company;
	LWLockRelease(&set->lock);
	return entering.same;
}

/*
 * A short cut for an open removal of the command: false if a search is needed.
 */
bool
mq_removal_extend(MqRemoval *removal, uint64 bits)
{
	bool is_free;

	LWLockAcquire(&set->lock, LW_EXCLUSIVE);
	is_free = !removal->has_company && set->truncations == 0 &&
			  !(removal->bits & bits);
	if (is_free)
		removal->bits |= bits;
	LWLockRelease(&set->lock);
	return is_free;
}

/* Take an offset out again, since there was no message at it after all. */
void
mq_removal_take_back(MqRemoval *removal, int64 offset)
{
	LWLockAcquire(&set->lock, LW_EXCLUSIVE);
	removal->bits &= ~mq_offset_bit(offset);
	LWLockRelease(&set->lock);
}

MqOp
mq_removal_op(const MqRemoval *removal)
{
	MqOp op = {.topic = removal->topic, .queue = removal->queue};

	if (removal->first == MQ_TRUNCATION)
	{
		op.kind = MQ_OP_TRUNCATE;
		op.offset = removal->end;
		return op;
	}
	op.kind = MQ_OP_REMOVE;
	op.offset = removal->first;
	op.id = removal->bits;
	op.value = removal->bytes;
	return op;
}

/*
 * Note the position of a removal's CONTROL record, before the commit record.
 */
void
mq_removal_logged(MqRemoval *removal, uint64 position)
{
	LWLockAcquire(&set->lock, LW_EXCLUSIVE);
	Assert(removal->position == 0 && position != 0);
	removal->position = position;
	mq_tree_insert(&set->by_position, &by_position, removal);
	LWLockRelease(&set->lock);
}

/*
 * The owner's transaction has ended.  A committed removal stays until its
 * verdict, unless that has come already.  Cannot fail.
 */
void
mq_removal_release(MqRemoval *removal, bool committed)
{
	bool awaits_verdict;

	LWLockAcquire(&set->lock, LW_EXCLUSIVE);
	awaits_verdict = removal->position != 0 && !removal->is_decided;
	removal->owner = 0;
	if (awaits_verdict && !committed)
		mq_tree_remove(&set->by_position, &by_position, removal);
	if (!awaits_verdict || !committed)
		drop(removal);
	LWLockRelease(&set->lock);
}

/* For a record that awaits its verdict, and whose backend is not here. */
void
mq_removals_learn(const MqRecord *record)
{
	mq_foreach_op(op, record)
	{
		MqRemoval removal = {.topic = op->topic,
							 .queue = op->queue,
							 .first = mq_word_start(op->offset),
							 .bits = op->id,
							 .bytes = op->value,
							 .xid = record->xid,
							 .position = record->position};

		if (op->kind == MQ_OP_TRUNCATE)
		{
			removal.first = MQ_TRUNCATION;
			removal.end = op->offset;
		}
		else if (op->kind != MQ_OP_REMOVE)
			continue;
		LWLockAcquire(&set->lock, LW_EXCLUSIVE);
		(void) add(&removal, MQ_IS_LOGGED);
		LWLockRelease(&set->lock);
	}
}

static void
forget(bool only_decided)
{
	uint64 end = only_decided ? mq_get(&mq_shared->covered) : PG_UINT64_MAX;
	MqRemoval probe = {0};
	MqRemoval *removal;

	LWLockAcquire(&set->lock, LW_EXCLUSIVE);
	while ((removal = mq_tree_first_from(set->by_position, &by_position,
										 &probe)) &&
		   removal->position < end)
	{
		if (only_decided && !mq_is_decided(removal->position, removal->xid))
		{
			probe.position = removal->position + 1;
			continue;
		}
		mq_tree_remove(&set->by_position, &by_position, removal);
		removal->is_decided = true;
		if (removal->owner == 0)
			drop(removal);
	}
	LWLockRelease(&set->lock);
}

/* After a verdict. */
void
mq_removals_decided(void)
{
	forget(true);
}

/* Start again from the commitlog, when the state has come from an image. */
void
mq_removals_load(uint64 decided, uint64 applied)
{
	MqLogScan scan;

	forget(false);
	mq_log_scan_begin(&scan, decided, applied);
	while (mq_log_scan_next(&scan))
		if (!scan.damaged && !(scan.record->flags & MQ_SETTLED) &&
			!mq_is_decided(scan.record->position, scan.record->xid))
			mq_removals_learn(scan.record);
}

typedef struct Probe
{
	int64 offset;
	bool is_taken;
	bool is_logged;
} Probe;

static void
probe_removal(const MqRemoval *removal, void *argument)
{
	Probe *probe = argument;

	if (!mq_removal_has(removal, probe->offset))
		return;
	probe->is_taken = true;
	probe->is_logged |= removal->position != 0;
}

static Probe
probe_offset(uint32 topic, int queue, int64 offset)
{
	Probe probe = {.offset = offset};

	mq_removals_visit(topic, queue, offset, offset + 1, probe_removal, &probe);
	return probe;
}

/* Whether a removal of the message has committed, or is about to. */
bool
mq_removal_is_logged(uint32 topic, int queue, int64 offset)
{
	return probe_offset(topic, queue, offset).is_logged;
}

/*
 * Whether the worker may append a delayed or prepared message again, which it
 * then does without a yield.  It raises its flag before it looks here, and a
 * remover looks at the flag after it has entered, so one sees the other.
 */
bool
mq_may_move(uint32 topic, int queue, int64 offset)
{
	if (pg_atomic_read_u32(&set->is_moving) == 0)
		(void) pg_atomic_exchange_u32(&set->is_moving, 1);
	return !probe_offset(topic, queue, offset).is_taken;
}

/*
 * Lower the flag, once all that was appended again is applied.  A flag that
 * stays raised only costs removers a wait.
 */
void
mq_moving_is_over(void)
{
	if (pg_atomic_read_u32(&set->is_moving) != 0)
		(void) pg_atomic_exchange_u32(&set->is_moving, 0);
}

bool
mq_worker_is_moving(void)
{
	return pg_atomic_fetch_or_u32(&set->is_moving, 0) != 0;
}
