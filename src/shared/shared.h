/*
 * shared.h
 *	  The state that backends, the worker and the startup process share.
 *
 * Positions in the commitlog always stand in this order:
 *
 *	 log_start <= decided <= covered <= applied <= reserved <= allocated
 *	 log_start <= cleaned <= covered
 *
 * Locks are taken in the order that docs/internals/architecture.md gives.
 */
#ifndef MQ_SHARED_H
#define MQ_SHARED_H

#include "datatype/timestamp.h"
#include "port/atomics.h"
#include "storage/condition_variable.h"
#include "storage/latch.h"
#include "storage/lwlock.h"
#include "storage/spin.h"

#include "shmem/area.h"
#include "store/image.h"
#include "store/log_gaps.h"

/* Holds the largest record. */
#define MQ_RING_BYTES ((uint64) 32 * 1024 * 1024)

typedef enum MqState
{
	MQ_UNLOADED,
	MQ_ABSENT,	   /* no topic has ever been created */
	MQ_DAMAGED,	   /* no usable checkpoint */
	MQ_REFUSED,	   /* missing, or not the one that the cluster needs */
	MQ_RECOVERING, /* the worker has not looked at it yet */
	MQ_REBUILDING, /* lost consumequeue files are being restored */
	MQ_CLOSED,	   /* can be read, but the worker is away */
	MQ_OPEN
} MqState;

typedef enum MqRefusal
{
	MQ_NOT_REFUSED,
	MQ_STORE_MISSING,
	MQ_STORE_OLDER,
	MQ_STORE_NEWER,
	MQ_STORE_FOREIGN
} MqRefusal;

/* For whoever loads the store, and then the writer: see identity.c. */
typedef struct MqLineage
{
	MqIdentity current; /* of the last MARK */
	MqIdentity saved;	/* of the checkpoint file */
	uint64 due;			/* as in MqIdentityFile */
	bool has_topics;
	bool is_backup; /* recovery began from one */
	bool is_broken; /* the store was accepted, or made anew */
	MqRefusal refusal;
} MqLineage;

typedef enum MqRequest
{
	MQ_REQUEST_CREATE,
	MQ_REQUEST_ROOM,
	MQ_REQUEST_PREPARED,
	MQ_REQUEST_FLUSH,
	MQ_REQUEST_EXPIRE,
	MQ_REQUEST_REBUILD,
	MQ_REQUESTS
} MqRequest;

#define MQ_ERROR_SIZE 256

/* Tickets: a request is over once "served" has reached its number. */
typedef struct MqRequestQueue
{
	pg_atomic_uint64 asked;
	pg_atomic_uint64 served;
	int sqlstate; /* of the last answer, 0 for success; under mutex */
	char error[MQ_ERROR_SIZE];
} MqRequestQueue;

/* For the views; under mutex. */
typedef struct MqStatus
{
	int worker_pid;
	uint64 blocked_by_xid; /* the commit that verdicts are waiting for */
	Oid held_by_database;  /* the group that retention is waiting for */
	char held_by_topic[NAMEDATALEN];
	char held_by_group[NAMEDATALEN];
	uint64 held_bytes;
	char last_error[MQ_ERROR_SIZE];
	TimestampTz last_error_at;
} MqStatus;

typedef struct MqProgress
{
	pg_atomic_uint32 pid; /* 0 if the job is not running */
	pg_atomic_uint64 done;
	pg_atomic_uint64 total;
} MqProgress;

#define MQ_MAX_UNCONFIRMED 20

/* Records that the worker has appended together; see unconfirmed.c. */
typedef struct MqBatch
{
	uint64 from;
	uint64 to;
	uint64 lsn;	   /* where their WAL ends */
	int wait_mode; /* SYNC_REP_WAIT_* */
} MqBatch;

/* Oldest first.  Only the worker changes it, under mutex. */
typedef struct MqUnconfirmed
{
	volatile int count;
	MqBatch batches[MQ_MAX_UNCONFIRMED];
} MqUnconfirmed;

#define MQ_MAX_NOTIFIED 256
#define MQ_ALL_NOTIFIED (MQ_MAX_NOTIFIED + 1)

/* Topics for the launcher of handlers to look at; see notify.c. */
typedef struct MqNotifications
{
	slock_t mutex; /* covers the next three */
	Latch *volatile launcher;
	uint32 count;
	uint32 topics[MQ_MAX_NOTIFIED];

	/* Set by the worker. */
	bool needs_launcher;
	bool has_begun;
	uint64 began_at; /* the position at which the store first opened */
} MqNotifications;

typedef struct MqShared
{
	/* The senders' side; changed under append_lock. */
	LWLock append_lock;
	pg_atomic_uint64 reserved; /* where the next record goes */
	uint64 ring_base; /* a position that is, or was, at the ring's start */
	TimestampTz last_stored_at; /* see store_clock.c */
	uint64 wanted;				/* a position that a backend needs allocated */
	uint64 wanted_by_worker;
	pg_atomic_uint32 is_paused; /* for a mark; cleared without the lock */
	char senders_padding[PG_CACHE_LINE_SIZE];

	/* The writer's side. */
	pg_atomic_uint32 state;
	pg_atomic_uint64 log_start; /* for these three, see log_extent.c */
	pg_atomic_uint64 cleaned;
	pg_atomic_uint64 gone_xid_bound;
	pg_atomic_uint64 decided; /* for these five, see verdicts.c */
	pg_atomic_uint64 covered;
	pg_atomic_uint64 lowest_open_xid;
	pg_atomic_uint64 verdict_count;
	pg_atomic_uint64 xid_bound;
	pg_atomic_uint64 expire_covered; /* as the last mq_expire() found it */
	bool purge_was_put_off;			 /* in the last erasure */
	pg_atomic_uint64 applied;
	pg_atomic_uint64 allocated;
	pg_atomic_uint64 flushed;
	pg_atomic_uint64 trusted;		/* this server wrote all from here on */
	pg_atomic_uint64 derived_bytes; /* of consumequeue, index and archive */
	pg_atomic_uint64 kept_bytes;	/* of the commitlog before "cleaned" */
	pg_atomic_uint64 skipped_to; /* the end of a file that was closed early */
	pg_atomic_uint64 skipped_bytes;	  /* what that file lacks */
	pg_atomic_uint64 free_bytes;	  /* on the filesystem */
	pg_atomic_uint64 file_generation; /* grows when files go or are replaced */
	pg_atomic_uint64 steps_end;		  /* see apply_record() */
	pg_atomic_uint32 apply_failing;
	pg_atomic_uint32 space_is_ample; /* entries need not be allocated first */
	pg_atomic_uint32 finishers;		 /* sessions in COMMIT PREPARED */
	MqGeometry geometry;
	MqLineage lineage;
	uint64 oldest_outcome;		/* pg_xact has no file for an older xid */
	uint32 format;				/* of the last mark */
	MqDamage damage;			/* why the state is MQ_DAMAGED */
	bool needs_repair;			/* files may be longer than the state says */
	bool index_repaired;		/* by redo, so the worker need not */
	bool has_prepared;			/* some prepared transaction has sent */
	volatile bool wants_expiry; /* a commit waits for room under max_bytes */
	bool was_opened;			/* by a worker, since the server started */

	/* See disk_share.c. */
	volatile uint32 owners;
	pg_atomic_uint64 owners_disk[MQ_ACCOUNTS];

	/* For the writer alone: see usage.c. */
	MqUpkeepImage upkeep;
	MqGarbage fresh_garbage; /* since the worker last began to erase */
	MqFileUsage usage[MQ_USAGE_FILES];

	/* Held while tombstones are written, so that a reader can look again. */
	LWLock tombstone_lock;

	/* Covers the set of index files and their headers. */
	LWLock index_lock;
	pg_atomic_uint64 indexed;
	pg_atomic_uint64 index_version;
	uint64 last_index_name; /* 0 for none */
	bool index_is_invalid;	/* see mq_indexer_invalidate() */
	char writer_padding[PG_CACHE_LINE_SIZE];

	LWLock topics_lock;
	pg_atomic_uint64 topics_version;
	uint64 topic_drops; /* the changes of version that were not additions */
	dsa_pointer topics; /* a list, newest first */
	dsa_pointer dropped_topics; /* those that are still pinned */
	uint32 next_topic_id;

	LWLock load_lock;
	int topic_tranche;
	int group_tranche;
	int tranche;

	Latch *volatile worker_latch;
	ConditionVariable progress; /* the worker has applied or answered */
	MqRequestQueue requests[MQ_REQUESTS];
	pg_atomic_uint64 ring_waits;
	MqProgress verify;
	MqProgress rebuild;
	slock_t mutex;
	MqStatus status;
	MqClockSteps clock_steps;	/* under mutex */
	MqRunningDays running_days; /* under mutex */
	MqUnconfirmed unconfirmed;
	MqNotifications notifications;
	MqSharedGaps gaps;
} MqShared;

extern MqShared *mq_shared;
extern char *mq_ring;

/* By process number: the consumer that its last pull named. */
extern NameData *mq_consumer_labels;

/* By process number. */
typedef struct MqProcess
{
	/* This transaction's snapshots do not hold compaction back. */
	volatile LocalTransactionId reads_no_more;

	/* What keeps commitlog files: see worker/retention/holders.c. */
	pg_atomic_uint64 dumps_since;	/* an MqInstant, or 0 */
	pg_atomic_uint64 restores_from; /* one more than a position, or 0 */
	struct PgBackendStatus *volatile activity; /* set before the last */
} MqProcess;

extern MqProcess *mq_processes;

extern void mq_notice_file_changes(void);
extern void mq_announce_file_changes(void);
extern MqStatus mq_status(void);

/* Read a counter; what was written before it was published is then seen. */
static inline uint64
mq_get(pg_atomic_uint64 *counter)
{
	uint64 value = pg_atomic_read_u64(counter);

	pg_read_barrier();
	return value;
}

static inline void
mq_publish(pg_atomic_uint64 *counter, uint64 value)
{
	pg_write_barrier();
	pg_atomic_write_u64(counter, value);
}

static inline MqState
mq_state(void)
{
	MqState state = pg_atomic_read_u32(&mq_shared->state);

	pg_read_barrier();
	return state;
}

static inline void
mq_set_state(MqState state)
{
	(void) pg_atomic_exchange_u32(&mq_shared->state, state);
	ConditionVariableBroadcast(&mq_shared->progress);
}

static inline void
mq_wake_worker(void)
{
	Latch *latch = mq_shared->worker_latch;

	if (latch)
		SetLatch(latch);
}

static inline uint64
mq_disk_bytes(void)
{
	uint64 start = mq_get(&mq_shared->cleaned);
	uint64 end = Max(mq_get(&mq_shared->applied),
					 mq_get(&mq_shared->reserved));

	if (start < mq_get(&mq_shared->skipped_to))
		start += Min(mq_get(&mq_shared->skipped_bytes), end - start);
	return end - start + mq_get(&mq_shared->kept_bytes) +
		   mq_get(&mq_shared->derived_bytes);
}

#endif
