/*
 * xact.c
 *	  The state that all parts of a backend's transaction share.
 *
 * Those parts call down into this file, and commit.c drives them from above.
 */
#include "postgres.h"

#include "access/xact.h"
#include "storage/proc.h"
#include "utils/memutils.h"

#include "array.h"
#include "backend/citus.h"
#include "backend/xact.h"
#include "compat.h"
#include "shared/topic_set.h"

#define KEPT_HEAP_BYTES ((Size) 1024 * 1024)

MemoryContext mq_xact_context;
uint64 mq_xact_epoch;

static struct
{
	bool has_joined;
	bool is_committing;
	bool took_xid;
	MqTopicSet changed;
} state;

/* This backend as the holder or claimant of something; never 0. */
int32
mq_me(void)
{
	return MQ_MY_PROC_NUMBER + 1;
}

/*
 * glibc shrinks its heap whenever 128 kB are free at the top, so each batch of
 * a hundred messages would fault its memory in again.  Freeing one large block,
 * as any sort does, raises that limit for good, to twice the block.
 */
static void
keep_heap(void)
{
	pfree(palloc(KEPT_HEAP_BYTES));
}

/* Call before using mq_xact_context. */
void
mq_xact_join(void)
{
	if (!mq_xact_context)
	{
		keep_heap();
		mq_xact_context = AllocSetContextCreate(TopMemoryContext,
												"mqstore transaction",
												ALLOCSET_DEFAULT_SIZES);
	}
	state.has_joined = true;
}

/* Make room for one more item in an array of the transaction's. */
void *
mq_xact_grow(void *array, size_t count, size_t item_size)
{
	return mq_grow_array(mq_xact_context, array, count, item_size);
}

/* A worker's changes would be lost with it, and the leader can take no xid. */
void
mq_prevent_parallel_change(void)
{
	if (unlikely(IsInParallelMode()))
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_TRANSACTION_STATE),
			 errmsg(
				 "cannot change the message store during a parallel operation"),
			 errhint("Mark the function that does so PARALLEL UNSAFE.")));
}

/* Call before adding to any of the lists.  The topic may be NULL. */
void
mq_xact_will_change(MqTopic *topic)
{
	if (unlikely(state.is_committing))
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_TRANSACTION_STATE),
			 errmsg(
				 "cannot use the message store while the transaction is committing")));
	mq_prevent_parallel_change();
	if (mq_citus_is_loaded)
		mq_citus_will_change();
	mq_xact_join();
	if (topic)
		mq_xact_add_topic(topic);
}

/*
 * The transaction's end will wake the topic's waiters and handlers.  For one who
 * called mq_xact_will_change() before it knew that; a lock may be held.
 */
void
mq_xact_add_topic(MqTopic *topic)
{
	Assert(state.has_joined);
	(void) mq_topic_set_add(&state.changed, topic, mq_xact_context);
}

/* The (sub)transaction's xid, for rivals to wait on. */
TransactionId
mq_xact_xid(void)
{
	state.took_xid |= !TransactionIdIsValid(GetTopTransactionIdIfAny());
	return GetCurrentTransactionId();
}

/* Whether the transaction had no xid until it was asked for here. */
bool
mq_xact_took_xid(void)
{
	return state.took_xid;
}

bool
mq_xact_has_joined(void)
{
	return state.has_joined;
}

/* Whatever came after this would be too late to be appended. */
void
mq_xact_begin_commit(void)
{
	state.is_committing = true;
}

/* Those of the topics that this transaction has changed. */
void
mq_xact_wake_waiters(void)
{
	for (int i = 0; i < state.changed.count; i++)
		mq_topic_wake(state.changed.topics[i]);
}

bool
mq_xact_has_waiters(void)
{
	for (int i = 0; i < state.changed.count; i++)
		if (mq_has_waiters(&state.changed.topics[i]->waiters) ||
			state.changed.topics[i]->subscribers.has_handlers)
			return true;
	return false;
}

void
mq_xact_end(void)
{
	if (state.has_joined)
		MemoryContextReset(mq_xact_context);
	memset(&state, 0, sizeof(state));
	mq_xact_epoch++;
}
