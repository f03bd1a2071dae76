/*
 * topic.h
 *	  The topics that the store knows, in shared memory.
 *
 * Only the writer adds and drops them, as it applies records.  It may use any
 * topic it looks up; everybody else pins one first.
 */
#ifndef MQ_TOPIC_H
#define MQ_TOPIC_H

#include "clock.h"
#include "group/subscriber.h"
#include "group/waiters.h"
#include "shared/shared.h"
#include "shmem/id_filter.h"
#include "shmem/id_set.h"
#include "store/consumequeue.h"
#include "store/image.h"

/* See times.c. */
typedef struct MqTimeNote
{
	TimestampTz time;
	uint64 check;
} MqTimeNote;

#define MQ_TIME_NOTES 4

/* What reading an offset of a queue comes to. */
typedef enum MqFound
{
	MQ_FOUND,
	MQ_FOUND_TOMBSTONE,
	MQ_FOUND_EXPIRED,
	MQ_FOUND_DAMAGE
} MqFound;

/* The messages in a stretch of a queue. */
typedef struct MqAmount
{
	int64 end; /* after its last entry, tombstone or not, that could be read */
	int64 messages;
	int64 bytes;
} MqAmount;

/* What the writer has applied. */
typedef struct MqQueue
{
	pg_atomic_uint64 min_offset; /* raised under the topic's lock */
	pg_atomic_uint64 next_offset;
	pg_atomic_uint64 archived; /* offsets before it have no entry any more */
	int64 messages;
	int64 bytes;
	int64 archived_bytes; /* of those, in the archive */
	int64 swept_files;	  /* so many files are known to be gone */
	int64 timer_offset;	  /* the worker has seen the entries before it */
	MqTimeNote times[MQ_TIME_NOTES];

	/* See compact.c.  Only the first outlasts a restart. */
	int64 compacted;
	int64 compared; /* the last pass knew the keys before it */
	MqInstant compact_at;
} MqQueue;

/* What senders have taken; apart, to keep it off the writer's cache lines. */
typedef struct MqQueueTail
{
	pg_atomic_uint64 assigned; /* the next offset; under the append lock */
	pg_atomic_uint64 room;	   /* entries before it are allocated */
	pg_atomic_uint64 wanted;   /* entries that a stalled sender has left */
} MqQueueTail;

/* A waiting message that could not be read, if damage.problem is set. */
typedef struct MqLoss
{
	MqDamage damage;
	uint64 noticed_at; /* forgotten once cleaning has got this far */
	bool was_skipped;  /* by a pull with skip_damaged, so others may go on */
} MqLoss;

/* Changed by the writer alone. */
typedef struct MqArchive
{
	pg_atomic_uint64 list; /* the number of its file, or 0 for no segments */
	uint64 disk_bytes;
	TimestampTz expired_at; /* when the newest that has expired was stored */

	/* Since the server started. */
	uint64 tombstone_version;	 /* grows with tombstones in numbered queues */
	int64 dead_bytes;			 /* have gone since it was last tidied */
	volatile bool has_lost_list; /* set by whoever finds that */
	MqInstant restore_list_at;	 /* not again before then */
	bool is_tidy;
	bool is_swept; /* it has no file that the list does not name */
} MqArchive;

/* Bounds on some transactions that have ended. */
typedef struct MqEnded
{
	uint64 highest_xid; /* 0 for none */
	uint64 next_xid;	/* the server's, at a moment when all had ended */
} MqEnded;

static inline void
mq_ended_include(MqEnded *ended, uint64 xid, uint64 next_xid)
{
	ended->highest_xid = Max(ended->highest_xid, xid);
	ended->next_xid = Max(ended->next_xid, next_xid);
}

/* Those whose removals have become tombstones: see removal_history.c. */
typedef struct MqRemovers
{
	pg_atomic_uint64 version; /* grows with each change to its history */
	MqEnded all;
	MqEnded forgotten;
} MqRemovers;

/* The same for delayed messages: see cancellations.c. */
typedef struct MqCancellers
{
	MqEnded all;
	MqEnded forgotten;
	int64 truncated_to; /* nothing before this offset is recalled */
} MqCancellers;

typedef struct MqTopic
{
	MqBlock block;
	uint32 id; /* never used twice */
	MqTopicHead head;
	char dir[MQ_TOPIC_DIR_SIZE];
	dsa_pointer next;
	dsa_pointer previous; /* until it is dropped */
	pg_atomic_uint32 wants_room;

	pg_atomic_uint64 appended; /* no entry of it points here or beyond */
	pg_atomic_uint32 pins;
	pg_atomic_uint32 dumps; /* that need its messages: see dump/keep.c */
	MqWaiters waiters;
	LWLock lock; /* covers the name and the next three */
	MqTimeRuns runs;
	MqLoss loss;
	MqSetting settings[MQ_TOPIC_SETTINGS];
	MqSubscribers subscribers;
	MqCharge charge;
	MqIdSet ids;
	MqIdFilter id_filter;
	MqArchive archive;
	MqGrace grace;		   /* the writer's */
	int64 runs_checked_at; /* the sum of the first offsets then */

	/* See quota.c. */
	pg_atomic_uint64 spare_bytes;
	pg_atomic_uint64 appending_bytes;

	/* Since the server started. */
	MqRemovers removers;
	MqCancellers cancellers;
	pg_atomic_uint64 last_changer; /* the highest xid with an operation */
	pg_atomic_uint64 last_remover; /* the same, with a removal or truncation */
	pg_atomic_uint64 last_ending;  /* the position of an MQ_OP_ENDING */
	pg_atomic_uint64 strandings;   /* see may_strand(); odd during one */
	pg_atomic_uint64 sent_messages;
	pg_atomic_uint64 sent_bytes;
	pg_atomic_uint64 pulled_messages;
	pg_atomic_uint64 pulled_bytes;

	MqQueue queues[FLEXIBLE_ARRAY_MEMBER]; /* then the tails */
} MqTopic;

static inline MqQueue *
mq_queue(MqTopic *topic, int queue)
{
	return &topic->queues[queue - MQ_FIRST_QUEUE];
}

static inline MqQueueTail *
mq_queue_tail(MqTopic *topic, int queue)
{
	return (MqQueueTail *) mq_queue(topic, topic->head.queues) +
		   (queue - MQ_FIRST_QUEUE);
}

static inline int64
mq_queue_min(MqTopic *topic, int queue)
{
	return mq_get(&mq_queue(topic, queue)->min_offset);
}

static inline int64
mq_queue_next(MqTopic *topic, int queue)
{
	return mq_get(&mq_queue(topic, queue)->next_offset);
}

static inline int64
mq_queue_archived(MqTopic *topic, int queue)
{
	return mq_get(&mq_queue(topic, queue)->archived);
}

/* For the writer. */
static inline void
mq_topic_note_changer(MqTopic *topic, uint64 xid, bool may_remove)
{
	if (pg_atomic_read_u64(&topic->last_changer) < xid)
		pg_atomic_write_u64(&topic->last_changer, xid);
	if (may_remove && pg_atomic_read_u64(&topic->last_remover) < xid)
		pg_atomic_write_u64(&topic->last_remover, xid);
}

/* The first offset that has a consumequeue entry. */
static inline int64
mq_queue_logged(MqTopic *topic, int queue)
{
	int64 min = mq_queue_min(topic, queue);
	int64 archived = mq_queue_archived(topic, queue);

	return Max(min, archived);
}

/* The next offset, counting what is still in the ring. */
static inline int64
mq_queue_end(MqTopic *topic, int queue)
{
	int64 assigned = mq_get(&mq_queue_tail(topic, queue)->assigned);
	int64 next = mq_queue_next(topic, queue);

	return Max(assigned, next);
}

static inline MqFileQueue
mq_queue_files(const MqTopic *topic, int queue)
{
	return mq_consumequeue_files(topic->id, topic->dir, queue);
}

/*
 * Whether a restore is unfinished, so that none of the topic's settings
 * applies.  This and the next two need no lock.
 */
static inline bool
mq_topic_is_restoring(const MqTopic *topic)
{
	return topic->settings[MQ_SET_RESTORING].value != MQ_UNSET;
}

static inline TimestampTz
mq_topic_loaded_at(const MqTopic *topic)
{
	return mq_setting_amount(&topic->settings[MQ_SET_RESTORING]);
}

/* 0 for no limit. */
static inline int64
mq_topic_max_bytes(const MqTopic *topic)
{
	MqSetting setting = topic->settings[MQ_SET_MAX_BYTES];

	return setting.value == MQ_UNSET || mq_topic_is_restoring(topic) ?
			   0 :
			   mq_setting_amount(&setting);
}

/* Count its memory against an owner's share.  The caller holds no LWLock. */
static inline void
mq_topic_note_owner(MqTopic *topic, Oid owner)
{
	if (unlikely(topic->subscribers.owner != owner))
		mq_subscribers_assign(&topic->subscribers, &topic->charge,
							  topic->head.database, owner);
}

#define mq_foreach_queue(queue, topic) \
	for (int(queue) = MQ_FIRST_QUEUE; (queue) < (topic)->head.queues; \
		 (queue)++)

/* For the writer: every topic, in order of id, even as some come and go. */
#define mq_foreach_topic(topic) \
	for (MqTopic * (topic) = mq_topic_after(0); (topic) != NULL; \
		 (topic) = mq_topic_after((topic)->id))

extern size_t mq_topic_size(int queues);
extern MqTopic *mq_topic_after(uint32 id);
extern MqTopic *mq_topic_by_id(uint32 id);
extern MqTopic *mq_topic_by_relation(Oid database, Oid relation);
extern MqTopic *mq_topic_add(uint32 id, const MqTopicHead *head,
							 const char *dir);
extern void mq_topic_drop(MqTopic *topic);
extern void mq_topics_free_dropped(void);

extern MqTopic *mq_topic_pin(Oid database, Oid relation);
extern MqTopic *mq_topic_pin_after(uint32 id);
extern MqTopic *mq_topic_pinned(uint32 id);
extern void mq_topics_unpin_all(void);

extern void mq_topic_apply_setting(MqTopic *topic, const MqOp *op,
								   uint64 version);
extern bool mq_topic_has_settings(const MqTopic *topic);
extern int64 mq_topic_bytes(MqTopic *topic);
extern int64 mq_topic_disk_bytes(MqTopic *topic);

extern void mq_topic_wake(MqTopic *topic);

#endif
