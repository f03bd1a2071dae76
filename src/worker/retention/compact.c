/*
 * compact.c
 *	  Keeping only the latest message of each key.
 *
 * A pass over one queue, whose messages before "compacted" have been compared
 * with each other already:
 *
 * 1. Learn the keys of the old messages from there on, until the map is full.
 * 2. If one of them ends its key, see whether a newer message revives it.
 * 3. Make tombstones of all earlier messages that they supersede, oldest first, so
 *	  that no reader finds a value without the message that ended it.
 *
 * Tombstones are all that it makes: cleaning and tidying then free the space, and
 * pending messages are copied forward before that.  A crash repeats a pass.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "clock.h"
#include "fault.h"
#include "log/read/archive.h"
#include "log/read/block_cache.h"
#include "log/read/reader.h"
#include "shared/removal_set.h"
#include "shared/unread.h"
#include "shared/verdicts.h"
#include "worker/append.h"
#include "worker/retention/compact.h"
#include "worker/retention/horizon.h"
#include "worker/retention/key_map.h"
#include "worker/retention/policy.h"
#include "yield.h"

/* Unless this part of a queue is new, passes take one part in PAUSE of time. */
#define NEW_FRACTION 4
#define PAUSE 100

#define STEPS_PER_LOOK 32
#define OPS_BYTES (128 * 1024)

typedef enum Phase
{
	CHOOSE,
	LEARN,
	REVIVE,
	DISCARD
} Phase;

typedef struct Compaction
{
	bool is_running;
	uint32 topic; /* the one it is in, or else the least id that is left */
	int queue;
	Phase phase;
	MqInstant began_at;
	uint64 setting; /* the version of compact_after that it goes by */

	int64 old_end; /* the messages before it are old enough to count */
	int64 learned; /* the map has the keys up to it */
	int64 offset;
	int64 end;
	int64 passed; /* no message from here on was let go */
	MqKeyMap *map;
	bool has_keys;
	bool has_endings;
	uint64 tombstone_version; /* the topic's, if only we have made any */
	bool has_lost_key;	 /* a latest message was removed: learn them again */
	bool has_met_damage; /* in this phase, of a kind that may be mended */
} Compaction;

static Compaction compaction;
static MemoryContext context;

void
mq_compact_reset(void)
{
	compaction = (Compaction){0};
	if (context)
		MemoryContextReset(context);
}

static void
begin_phase(Phase phase, int64 offset, int64 end)
{
	compaction.phase = phase;
	compaction.offset = offset;
	compaction.end = end;
	compaction.has_met_damage = false;
}

static void
begin_pass(MqTopic *topic, int64 offset)
{
	if (!context)
		context = AllocSetContextCreate(TopMemoryContext, "mqstore compaction",
										ALLOCSET_DEFAULT_SIZES);
	MemoryContextReset(context);
	compaction.map = mq_key_map_create(context);
	compaction.has_keys = compaction.has_endings = false;
	compaction.tombstone_version = topic->archive.tombstone_version;
	begin_phase(LEARN, offset, compaction.old_end);
}

static bool
is_worth_a_pass(MqTopic *topic, int number, int64 passed, bool asked)
{
	MqQueue *queue = mq_queue(topic, number);
	int64 min = mq_queue_min(topic, number);
	int64 fresh = Max(compaction.old_end - Max(queue->compared, min),
					  Min(passed, compaction.old_end) -
						  Max(queue->compacted, min));

	return fresh > 0 && passed > min &&
		   (asked || fresh >= queue->messages / NEW_FRACTION ||
			mq_instant() >= queue->compact_at);
}

static bool
has_anything_new(MqTopic *topic, int queue)
{
	return Max(mq_queue(topic, queue)->compacted, mq_queue_min(topic, queue)) <
		   mq_queue_next(topic, queue);
}

/* Begin a pass over the topic's next queue that needs one; false if none. */
static bool
choose_queue(MqTopic *topic, bool asked)
{
	MqPolicy policy = mq_policy_of(topic);
	TimestampTz before = policy.compact_before;
	MqUnread *unread = NULL;

	for (; before != DT_NOBEGIN && compaction.queue < topic->head.queues;
		 compaction.queue++)
	{
		int q = compaction.queue;

		if (!has_anything_new(topic, q))
			continue;
		if (!unread)
			unread = mq_topic_unread(topic);
		mq_yield();
		compaction.old_end = mq_offset_at_cutoff(topic, q, &policy, before);
		if (!is_worth_a_pass(topic, q, unread[q].offset, asked))
			continue;
		compaction.passed = unread[q].offset;
		compaction.began_at = mq_instant();
		compaction.has_lost_key = false;
		begin_pass(topic, mq_queue(topic, q)->compacted);
		return true;
	}
	return false;
}

/* The message at the pass's offset, if there is one; else move past that. */
static const MqRecord *
read_or_skip(MqTopic *topic, MqMessage *message)
{
	const MqRecord *record;
	MqDamage damage;
	MqFound found = mq_queue_read(topic, compaction.queue, compaction.offset,
								  &record, &damage);

	if (found == MQ_FOUND)
	{
		mq_record_message(record, message);
		return record;
	}
	if (found == MQ_FOUND_DAMAGE && damage.problem != mq_archived_loss)
		compaction.has_met_damage = true;
	compaction.offset = Min(mq_queue_skip(topic, compaction.queue,
										  compaction.offset, 1),
							compaction.end);
	return NULL;
}

static bool
goes_on(int step)
{
	return compaction.offset < compaction.end &&
		   (step % STEPS_PER_LOOK != 0 || !mq_yield_is_due());
}

/* False if the map is full. */
static bool
learn_key(const MqMessage *message)
{
	MqLatest *latest = mq_key_map_enter(compaction.map, message->key,
										message->head.key_length);

	if (!latest)
		return false;
	latest->offset = message->address.offset;
	latest->ends_key = message->head.body_length == 0;
	compaction.has_keys = true;
	compaction.has_endings |= latest->ends_key;
	return true;
}

static void
learn_some(MqTopic *topic)
{
	MqHorizon horizon = mq_horizon_of(topic->head.database);
	MqMessage message;

	for (int step = 1; goes_on(step); step++)
	{
		if (!read_or_skip(topic, &message))
			continue;
		if (!mq_all_can_see(&horizon, &message))
			compaction.end = compaction.old_end = compaction.offset;
		else if (message.key && !learn_key(&message))
			compaction.end = compaction.offset;
		else
			compaction.offset++;
	}
	if (compaction.offset < compaction.end)
		return;
	compaction.learned = compaction.end;
	begin_phase(REVIVE, compaction.learned,
				compaction.has_endings &&
						compaction.learned == compaction.old_end ?
					mq_queue_next(topic, compaction.queue) :
					0);
}

static MqLatest *
latest_of(const MqMessage *message)
{
	return message->key ? mq_key_map_find(compaction.map, message->key,
										  message->head.key_length) :
						  NULL;
}

static void
revive_some(MqTopic *topic)
{
	MqMessage message;

	for (int step = 1; goes_on(step); step++)
	{
		MqLatest *latest;

		if (!read_or_skip(topic, &message))
			continue;
		latest = latest_of(&message);
		if (latest && mq_is_decided(message.address.position, message.xid))
			latest->ends_key = false;
		compaction.offset++;
	}
	if (compaction.offset >= compaction.end)
		begin_phase(DISCARD, mq_queue_min(topic, compaction.queue),
					compaction.has_keys ? compaction.learned : 0);
}

/* Whether a message that was learned has been removed, or is about to be. */
static bool
has_gone(MqTopic *topic, int64 offset)
{
	return mq_removal_is_logged(topic->id, compaction.queue, offset) ||
		   (compaction.tombstone_version != topic->archive.tombstone_version &&
			!mq_queue_has(topic, compaction.queue, offset));
}

static bool
is_superseded(MqTopic *topic, const MqMessage *message)
{
	MqLatest *latest = latest_of(message);

	if (!latest || latest->offset < message->address.offset)
		return false;

	/* What could not be read may come back, with a value of the ended key. */
	if (latest->offset == message->address.offset)
		return latest->ends_key && !compaction.has_met_damage;
	if (!has_gone(topic, latest->offset))
		return true;
	latest->offset = -1;
	compaction.has_lost_key = true;
	return false;
}

static void
end_pass(MqTopic *topic)
{
	MqQueue *queue = mq_queue(topic, compaction.queue);
	MqInstant now = mq_instant();

	if (!compaction.has_lost_key)
		queue->compacted = Max(queue->compacted,
							   Min(compaction.learned, compaction.passed));
	if (compaction.learned < compaction.old_end)
	{
		begin_pass(topic, compaction.learned);
		return;
	}
	queue->compared = compaction.learned;
	queue->compact_at = now + PAUSE * (now - compaction.began_at);
	MemoryContextReset(context);
	compaction.queue++;
	compaction.phase = CHOOSE;
}

/* A group may have been added or gone back, so they are asked each time. */
static void
discard_some(MqTopic *topic)
{
	uint64 tombstone_version = topic->archive.tombstone_version;
	StringInfoData tombstones;
	int last_tombstone = -1;
	MqMessage message;

	compaction.passed = Min(compaction.passed,
							mq_queue_unread(topic, compaction.queue));
	compaction.end = Min(compaction.end, compaction.passed);
	initStringInfo(&tombstones);
	for (int step = 1; tombstones.len < OPS_BYTES && goes_on(step); step++)
	{
		const MqRecord *record = read_or_skip(topic, &message);

		if (!record)
			continue;
		if (is_superseded(topic, &message))
		{
			mq_op_add_tombstone(&tombstones, &last_tombstone, topic->id,
								compaction.queue, compaction.offset,
								record->size);
			if (latest_of(&message)->offset == compaction.offset)
				mq_op_add(&tombstones,
						  &(MqOp){.kind = MQ_OP_ENDING,
								  .queue = compaction.queue,
								  .topic = topic->id,
								  .offset = compaction.offset,
								  .value = 1},
						  "");
		}
		compaction.offset++;
	}
	MQ_FAULT("compact_before");
	mq_worker_append_ops(&tombstones);
	MQ_FAULT("compact_after");
	compaction.tombstone_version += topic->archive.tombstone_version -
									tombstone_version;
	pfree(tombstones.data);
	if (compaction.offset >= compaction.end)
		end_pass(topic);
}

/* False if there is no topic left. */
static bool
step(bool asked)
{
	MqTopic *topic = mq_topic_after(Max(compaction.topic, 1) - 1);
	uint64 setting;

	if (!topic)
		return false;
	setting = topic->settings[MQ_SET_COMPACT_AFTER].version;
	if (topic->id != compaction.topic || setting != compaction.setting)
		compaction = (Compaction){.topic = topic->id, .setting = setting};
	if (topic->settings[MQ_SET_COMPACT_AFTER].value == MQ_UNSET ||
		(compaction.phase == CHOOSE ? !choose_queue(topic, asked) :
									  mq_policy_of(topic).is_suspended))
		compaction = (Compaction){.topic = topic->id + 1};
	else if (compaction.phase == LEARN)
		learn_some(topic);
	else if (compaction.phase == REVIVE)
		revive_some(topic);
	else
		discard_some(topic);
	return true;
}

/* After an ERROR it goes on with the next topic. */
MqTaskResult
mq_compact(bool asked)
{
	if (!compaction.is_running)
		compaction = (Compaction){.topic = compaction.topic + 1};
	compaction.is_running = false;
	mq_horizon_sample();
	while (step(asked))
	{
		compaction.is_running = mq_yield_is_due();
		if (compaction.is_running)
			return MQ_TASK_MORE;
	}
	mq_compact_reset();
	mq_archive_release();
	return MQ_TASK_DONE;
}
