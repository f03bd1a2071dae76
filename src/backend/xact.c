/*
 * xact.c
 *	  Tying what a backend does in the store to its transaction.
 *
 * Sends, changes of position and changes to pending messages are each kept in
 * a list that only grows, so a savepoint is just their lengths.  Committing
 * goes in three steps:
 *
 * 1. Before the commit record, append all of it under the transaction's id.
 *	  If anything fails from here on, verdicts void what was appended.
 * 2. The server writes and flushes the commit record, and with it ours.
 * 3. Before the locks go, publish positions and pending messages in shared
 *	  memory, so that the next to claim them finds them.  This cannot fail.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/memutils.h"

#include "backend/buffer.h"
#include "backend/hold.h"
#include "backend/member.h"
#include "backend/pulled.h"
#include "backend/wait.h"
#include "backend/xact.h"
#include "fault.h"
#include "log/request.h"
#include "log/topic_set.h"
#include "settings.h"

typedef struct Savepoint
{
	int level;
	uint64 buffered_bytes;
	int moves;
	int holds;
	size_t pulled;
} Savepoint;

MemoryContext mq_xact_context;
uint64 mq_xact_epoch;

static bool joined;
static bool appended;
static Savepoint *savepoints;
static int savepoint_count;
static MqTopicSet changed_topics;

/* The session's synchronous_commit while we override it, or -1. */
static int own_commit_level = -1;

/* Call before using mq_xact_context. */
void
mq_xact_join(void)
{
	if (!mq_xact_context)
		mq_xact_context = AllocSetContextCreate(TopMemoryContext,
												"mqstore transaction",
												ALLOCSET_DEFAULT_SIZES);
	joined = true;
}

/* Make room for one more item in an array of the transaction's. */
void *
mq_xact_grow(void *array, size_t count, size_t item_size)
{
	if (!array)
		return MemoryContextAlloc(mq_xact_context, 16 * item_size);
	if (count < 16 || (count & (count - 1)) != 0 ||
		GetMemoryChunkSpace(array) >= 2 * count * item_size)
		return array;
	return repalloc_huge(array, 2 * count * item_size);
}

/* Call before adding to any of the lists.  The topic may be NULL. */
void
mq_xact_will_change(MqTopic *topic)
{
	int level = GetCurrentTransactionNestLevel();

	if (unlikely(appended))
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_TRANSACTION_STATE),
			 errmsg(
				 "cannot use the message store while the transaction is committing")));
	mq_xact_join();
	if (level > 1 && (savepoint_count == 0 ||
					  savepoints[savepoint_count - 1].level < level))
	{
		savepoints = mq_xact_grow(savepoints, savepoint_count,
								  sizeof(Savepoint));
		savepoints[savepoint_count++] = (Savepoint){level, mq_buffer_length(),
													mq_move_count(),
													mq_hold_count(),
													mq_pulled_count()};
	}
	if (topic)
		(void) mq_topic_set_add(&changed_topics, topic, mq_xact_context);
}

static void
wake_waiters(void)
{
	for (int i = 0; i < changed_topics.count; i++)
		mq_topic_wake(changed_topics.topics[i]);
}

/* Have the worker apply our records while the commit waits for the disk. */
static void
wake_worker_for_waiters(void)
{
	for (int i = 0; i < changed_topics.count; i++)
		if (pg_atomic_read_u32(&changed_topics.topics[i]->waiters) > 0)
			mq_wake_worker();
}

static void
before_commit(void)
{
	bool only_store = !TransactionIdIsValid(GetTopTransactionIdIfAny());
	bool sends = mq_buffer_length() > 0;
	MemoryContext caller;
	uint64 xid;

	if (!sends && mq_move_count() == 0 && mq_hold_count() == 0)
		return;
	xid = U64FromFullTransactionId(GetTopFullTransactionId());
	caller = MemoryContextSwitchTo(mq_xact_context);
	if (sends)
	{
		mq_buffer_append(xid, false);
		wake_worker_for_waiters();
	}
	mq_holds_append(xid);
	mq_moves_append(xid);
	MemoryContextSwitchTo(caller);

	if (only_store && mq_flush_disk_type == MQ_ASYNC_FLUSH)
	{
		own_commit_level = synchronous_commit;
		synchronous_commit = SYNCHRONOUS_COMMIT_OFF;
	}
	MQ_FAULT("commit_before");
}

static void
before_prepare(void)
{
	if (mq_move_count() > 0 || mq_hold_count() > 0)
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg(
				 "cannot PREPARE a transaction that has consumed messages or changed topics or groups"),
			 errhint("Only sending can be prepared.")));
	mq_unlock_holder(mq_me());
	if (mq_buffer_length() > 0)
	{
		mq_shared->has_prepared = true;
		mq_buffer_append(U64FromFullTransactionId(GetTopFullTransactionId()),
						 true);
	}
}

static void
finish(bool committed)
{
	if (own_commit_level >= 0)
		synchronous_commit = own_commit_level;
	own_commit_level = -1;

	if (committed)
	{
		MQ_FAULT("commit_after");
		mq_holds_publish();
		mq_moves_publish();
	}
	mq_holds_end();
	mq_pulled_end();
	mq_members_end();
	mq_buffer_end(committed);
	mq_wait_end();
	wake_waiters();

	savepoints = NULL;
	savepoint_count = 0;
	changed_topics = (MqTopicSet){0};
	MemoryContextReset(mq_xact_context);
	joined = false;
}

static void
on_transaction(XactEvent event, void *argument)
{
	(void) argument;
	switch (event)
	{
		case XACT_EVENT_PRE_COMMIT:
		case XACT_EVENT_PRE_PREPARE:
			appended = true;
			if (joined && event == XACT_EVENT_PRE_COMMIT)
				before_commit();
			else if (joined)
				before_prepare();
			mq_buffer_close();
			break;
		case XACT_EVENT_PARALLEL_PRE_COMMIT:
			break;
		default:
			if (joined)
				finish(event == XACT_EVENT_COMMIT ||
					   event == XACT_EVENT_PREPARE);
			mq_topics_unpin_all();
			appended = false;
			mq_xact_epoch++;
	}
}

static void
roll_back_to(const Savepoint *savepoint)
{
	mq_buffer_truncate(savepoint->buffered_bytes);
	mq_holds_truncate(savepoint->holds);
	mq_pulled_truncate(savepoint->pulled);
	mq_moves_truncate(savepoint->moves);
	wake_waiters();
}

static void
on_subtransaction(SubXactEvent event, SubTransactionId id,
				  SubTransactionId parent, void *argument)
{
	int level = GetCurrentTransactionNestLevel();
	Savepoint *last = savepoint_count > 0 ? &savepoints[savepoint_count - 1] :
											NULL;

	(void) id;
	(void) parent;
	(void) argument;
	if (event == SUBXACT_EVENT_ABORT_SUB)
	{
		mq_xact_epoch++;
		mq_wait_end();
	}
	if (!last || last->level < level)
		return;
	if (event == SUBXACT_EVENT_ABORT_SUB)
	{
		roll_back_to(last);
		savepoint_count--;
	}
	else if (event == SUBXACT_EVENT_COMMIT_SUB)
	{
		/* It becomes the parent's, unless that has an earlier one. */
		last->level--;
		if (last->level == 1 ||
			(savepoint_count > 1 && last[-1].level == last->level))
			savepoint_count--;
	}
}

void
mq_xact_install(void)
{
	RegisterXactCallback(on_transaction, NULL);
	RegisterSubXactCallback(on_subtransaction, NULL);
}
