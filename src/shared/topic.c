/*
 * topic.c
 *	  The topics that the store knows, in shared memory.
 *
 * The shared list changes rarely, so each process keeps it in two sorted
 * arrays of its own, and brings them up to date when the version has moved.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "shared/notify.h"
#include "shared/topic.h"
#include "shared/topic_set.h"
#include "store/format.h"
#include "yield.h"

#define FREED_PER_YIELD 1000

/* With more new topics than this, sorting them all is quicker. */
#define MAX_INSERTIONS 64

/* A topic may be freed unless pinned, so the keys are copied. */
typedef struct Known
{
	uint64 key;
	MqTopic *topic;
} Known;

static Known *by_id;
static Known *by_relation;
static int known_count;
static int known_capacity;
static uint64 known_version;
static uint64 known_drops;

static MqTopicSet pinned;
static MemoryContext pin_context;

static uint64
relation_key(Oid database, Oid relation)
{
	return (uint64) database << 32 | relation;
}

static int
compare_known(const void *a, const void *b)
{
	return MQ_COMPARE(((const Known *) a)->key, ((const Known *) b)->key);
}

/* The index of the first entry whose key is not less than the given one. */
static int
search(const Known *known, uint64 key)
{
	int low = 0;
	int high = known_count;

	while (low < high)
	{
		int middle = (low + high) / 2;

		if (known[middle].key < key)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static MqTopic *
find(const Known *known, uint64 key)
{
	int at = search(known, key);

	return at < known_count && known[at].key == key ? known[at].topic : NULL;
}

static Known
known_by_relation(MqTopic *topic)
{
	return (Known){relation_key(topic->head.database, topic->head.relation),
				   topic};
}

static void
insert_known(Known *known, Known entry)
{
	int at = search(known, entry.key);

	memmove(&known[at + 1], &known[at], (known_count - at) * sizeof(Known));
	known[at] = entry;
}

static void
remove_known(Known *known, const MqTopic *topic)
{
	int at = 0;

	while (known[at].topic != topic)
		at++;
	Assert(at < known_count);
	memmove(&known[at], &known[at + 1],
			(known_count - at - 1) * sizeof(Known));
}

static void
reserve_known(int count)
{
	int capacity = count + count / 2;
	Known *both;

	if (count <= known_capacity)
		return;
	both = MemoryContextAlloc(TopMemoryContext, sizeof(Known) * 2 * capacity);
	if (by_id)
	{
		memcpy(both, by_id, known_count * sizeof(Known));
		memcpy(both + capacity, by_relation, known_count * sizeof(Known));
		pfree(by_id);
	}
	by_id = both;
	by_relation = both + capacity;
	known_capacity = capacity;
}

static void
learn_newest(MqTopic *first, int count)
{
	MqTopic *topics[MAX_INSERTIONS];

	/* Whatever can fail comes first: finding a topic may attach a segment. */
	reserve_known(known_count + count);
	for (int i = 0; i < count; i++)
		topics[i] = i == 0 ? first : mq_area_address(topics[i - 1]->next);
	while (count-- > 0)
	{
		insert_known(by_id, (Known){topics[count]->id, topics[count]});
		insert_known(by_relation, known_by_relation(topics[count]));
		known_count++;
	}
}

static void
learn_all(MqTopic *first)
{
	int count = 0;

	for (MqTopic *t = first; t; t = mq_area_address(t->next))
		count++;
	reserve_known(count);
	known_count = 0;
	if (count == 0)
		return;
	for (MqTopic *t = first; t; t = mq_area_address(t->next))
	{
		by_id[known_count] = (Known){t->id, t};
		by_relation[known_count++] = known_by_relation(t);
	}
	qsort(by_id, count, sizeof(Known), compare_known);
	qsort(by_relation, count, sizeof(Known), compare_known);
}

/* The caller holds topics_lock, or is the writer. */
static void
refresh(void)
{
	uint64 version = mq_get(&mq_shared->topics_version);
	MqTopic *first;

	if (likely(version == known_version))
		return;
	first = mq_area_address(mq_shared->topics);
	if (mq_shared->topic_drops == known_drops &&
		version - known_version <= MAX_INSERTIONS)
		learn_newest(first, version - known_version);
	else
		learn_all(first);
	known_version = version;
	known_drops = mq_shared->topic_drops;
}

/*
 * The topic with the next higher id, or NULL.  This and the next two are for
 * the writer, or need topics_lock.
 */
MqTopic *
mq_topic_after(uint32 id)
{
	int at;

	refresh();
	at = search(by_id, (uint64) id + 1);
	return at < known_count ? by_id[at].topic : NULL;
}

MqTopic *
mq_topic_by_id(uint32 id)
{
	refresh();
	return find(by_id, id);
}

MqTopic *
mq_topic_by_relation(Oid database, Oid relation)
{
	refresh();
	return find(by_relation, relation_key(database, relation));
}

/*
 * A topic that this process has pinned or, in the writer, looked up.  Cannot
 * fail, so it serves in a critical section.  NULL if it has been dropped.
 */
MqTopic *
mq_topic_pinned(uint32 id)
{
	return find(by_id, id);
}

static void
name_directory(MqTopic *topic)
{
	char prefix[MQ_TOPIC_PREFIX_BYTES + 1];

	strlcpy(prefix, topic->head.name, sizeof(prefix));
	for (char *c = prefix; *c; c++)
		if (!(*c >= 'a' && *c <= 'z') && !(*c >= 'A' && *c <= 'Z') &&
			!(*c >= '0' && *c <= '9') && !(*c == '-' && c > prefix))
			*c = '_';

	/* A standby must choose the name that its primary has. */
	if (mq_shared->format != MQ_FORMAT_1)
		(void) mq_avoid_temp_prefix(prefix);
	snprintf(topic->dir, sizeof(topic->dir), "%s-%u-%u-%u", prefix,
			 topic->head.database, topic->head.relation, topic->id);
}

static void
init_counters(MqTopic *topic)
{
	pg_atomic_init_u32(&topic->wants_room, 0);
	pg_atomic_init_u64(&topic->appended, 0);
	pg_atomic_init_u64(&topic->archive.list, 0);
	pg_atomic_init_u64(&topic->spare_bytes, 0);
	pg_atomic_init_u64(&topic->appending_bytes, 0);
	pg_atomic_init_u32(&topic->pins, 0);
	mq_waiters_init(&topic->waiters, mq_shared->topic_tranche);
	pg_atomic_init_u32(&topic->dumps, 0);
	pg_atomic_init_u64(&topic->removers.version, 0);
	pg_atomic_init_u64(&topic->last_changer, 0);
	pg_atomic_init_u64(&topic->last_remover, 0);
	pg_atomic_init_u64(&topic->last_ending, 0);
	pg_atomic_init_u64(&topic->strandings, 0);
	pg_atomic_init_u64(&topic->sent_messages, 0);
	pg_atomic_init_u64(&topic->sent_bytes, 0);
	pg_atomic_init_u64(&topic->pulled_messages, 0);
	pg_atomic_init_u64(&topic->pulled_bytes, 0);
	mq_foreach_queue(q, topic)
	{
		pg_atomic_init_u64(&mq_queue(topic, q)->min_offset, 0);
		pg_atomic_init_u64(&mq_queue(topic, q)->next_offset, 0);
		pg_atomic_init_u64(&mq_queue(topic, q)->archived, 0);
		pg_atomic_init_u64(&mq_queue_tail(topic, q)->assigned, 0);
		pg_atomic_init_u64(&mq_queue_tail(topic, q)->room, 0);
		pg_atomic_init_u64(&mq_queue_tail(topic, q)->wanted, 0);
	}
}

size_t
mq_topic_size(int queues)
{
	return offsetof(MqTopic, queues) +
		   (queues + MQ_INTERNAL_QUEUES) *
			   (sizeof(MqQueue) + sizeof(MqQueueTail));
}

/* Without dir, the directory is named after the topic. */
MqTopic *
mq_topic_add(uint32 id, const MqTopicHead *head, const char *dir)
{
	MqCharge charge = {0};
	MqTopic *topic = mq_area_allocate_for(&charge, MQ_SHARE_TOPICS,
										  mq_topic_size(head->queues),
										  MQ_IS_LOGGED);
	dsa_pointer pointer = topic->block.self;
	MqTopic *next = mq_area_address(mq_shared->topics);

	topic->charge = charge;
	topic->id = id;
	topic->head = *head;
	if (dir)
		strlcpy(topic->dir, dir, sizeof(topic->dir));
	else
		name_directory(topic);
	LWLockInitialize(&topic->lock, mq_shared->topic_tranche);
	LWLockInitialize(&topic->ids.lock, mq_shared->topic_tranche);
	mq_id_filter_init(&topic->id_filter, mq_shared->topic_tranche);
	mq_subscribers_init(&topic->subscribers, id, head->queues,
						mq_shared->group_tranche);
	init_counters(topic);

	LWLockAcquire(&mq_shared->topics_lock, LW_EXCLUSIVE);
	topic->next = mq_shared->topics;
	if (next)
		next->previous = pointer;
	mq_shared->topics = pointer;
	pg_atomic_fetch_add_u64(&mq_shared->topics_version, 1);
	LWLockRelease(&mq_shared->topics_lock);
	return topic;
}

/* Its memory stays valid until mq_topics_free_dropped(), and while pinned. */
void
mq_topic_drop(MqTopic *topic)
{
	MqTopic *previous = mq_area_address(topic->previous);
	MqTopic *next = mq_area_address(topic->next);
	dsa_pointer *link = previous ? &previous->next : &mq_shared->topics;
	dsa_pointer pointer = *link;

	Assert(mq_area_address(pointer) == topic);
	refresh();
	LWLockAcquire(&mq_shared->topics_lock, LW_EXCLUSIVE);
	*link = topic->next;
	if (next)
		next->previous = topic->previous;
	topic->next = mq_shared->dropped_topics;
	mq_shared->dropped_topics = pointer;
	known_drops = ++mq_shared->topic_drops;
	known_version = pg_atomic_add_fetch_u64(&mq_shared->topics_version, 1);
	LWLockRelease(&mq_shared->topics_lock);

	/* One verdict may drop thousands: do not sort the rest for each. */
	remove_known(by_id, topic);
	remove_known(by_relation, topic);
	known_count--;
	mq_topic_wake(topic);
}

static void
free_topic(MqTopic *topic)
{
	int budget;

	do
	{
		budget = FREED_PER_YIELD;
		mq_yield();
	} while (!mq_subscribers_free(&topic->subscribers, &budget));
	mq_id_filter_drop(&topic->id_filter);
	mq_area_free_for(&topic->charge, MQ_SHARE_TOPICS, topic,
					 mq_topic_size(topic->head.queues));
}

/* Those that are pinned, or are dropped meanwhile, stay for the next call. */
void
mq_topics_free_dropped(void)
{
	dsa_pointer rest = mq_shared->dropped_topics;

	mq_shared->dropped_topics = InvalidDsaPointer;
	while (DsaPointerIsValid(rest))
	{
		MqTopic *topic = mq_area_address(rest);

		rest = topic->next;
		if (pg_atomic_read_u32(&topic->pins) == 0)
			free_topic(topic);
		else
		{
			topic->next = mq_shared->dropped_topics;
			mq_shared->dropped_topics = topic->block.self;
		}
	}
}

/* The caller holds topics_lock. */
static MqTopic *
pin(MqTopic *topic)
{
	int count = pinned.count;

	Assert(LWLockHeldByMe(&mq_shared->topics_lock));
	if (!pin_context)
		pin_context = AllocSetContextCreate(TopMemoryContext, "mqstore pins",
											ALLOCSET_SMALL_SIZES);
	if (topic && mq_topic_set_add(&pinned, topic, pin_context) == count)
		pg_atomic_fetch_add_u32(&topic->pins, 1);
	return topic;
}

/* Keep a topic's memory valid until mq_topics_unpin_all().  NULL if unknown. */
MqTopic *
mq_topic_pin(Oid database, Oid relation)
{
	MqTopic *topic;

	LWLockAcquire(&mq_shared->topics_lock, LW_SHARED);
	topic = pin(mq_topic_by_relation(database, relation));
	LWLockRelease(&mq_shared->topics_lock);
	return topic;
}

MqTopic *
mq_topic_pin_after(uint32 id)
{
	MqTopic *topic;

	LWLockAcquire(&mq_shared->topics_lock, LW_SHARED);
	topic = pin(mq_topic_after(id));
	LWLockRelease(&mq_shared->topics_lock);
	return topic;
}

void
mq_topics_unpin_all(void)
{
	if (pinned.count == 0)
		return;
	for (int i = 0; i < pinned.count; i++)
		pg_atomic_fetch_sub_u32(&pinned.topics[i]->pins, 1);
	pinned = (MqTopicSet){0};
	MemoryContextReset(pin_context);
}

/*
 * Apply a setting's operation.  It comes twice, from its backend and in a
 * verdict, in either order; the highest version holds.
 */
void
mq_topic_apply_setting(MqTopic *topic, const MqOp *op, uint64 version)
{
	Assert(op->kind == MQ_OP_SETTING && op->id < MQ_TOPIC_SETTINGS);
	LWLockAcquire(&topic->lock, LW_EXCLUSIVE);
	if (version > topic->settings[op->id].version)
		topic->settings[op->id] = (MqSetting){version, op->offset, op->value};
	LWLockRelease(&topic->lock);
}

bool
mq_topic_has_settings(const MqTopic *topic)
{
	for (int i = 0; i < MQ_TOPIC_SETTINGS; i++)
		if (topic->settings[i].value != MQ_UNSET)
			return true;
	return false;
}

/* Of the messages in its numbered queues, before compression. */
int64
mq_topic_bytes(MqTopic *topic)
{
	int64 bytes = 0;

	for (int q = 0; q < topic->head.queues; q++)
		bytes += mq_queue(topic, q)->bytes;
	return bytes;
}

/* Its segments, and its records and entries, waiting ones included. */
int64
mq_topic_disk_bytes(MqTopic *topic)
{
	int64 bytes = topic->archive.disk_bytes;

	mq_foreach_queue(q, topic)
	{
		const MqQueue *queue = mq_queue(topic, q);
		int64 logged = mq_queue_logged(topic, q);

		bytes += Max(queue->bytes - queue->archived_bytes, 0) +
				 (mq_queue_next(topic, q) - logged) * MQ_ENTRY_BYTES;
	}
	return bytes;
}

/* Wake those who wait for something to pull from a topic. */
void
mq_topic_wake(MqTopic *topic)
{
	mq_waiters_wake(&topic->waiters);
	mq_notify_launcher(&topic->subscribers);
}
