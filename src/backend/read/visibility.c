/*
 * visibility.c
 *	  Whether a message exists, for a snapshot.
 *
 * Whoever has read a message, in whatever way, asks here before using it.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/snapmgr.h"

#include "backend/read/visibility.h"
#include "backend/send/buffer.h"
#include "log/read/queue.h"
#include "log/read/recall.h"

/*
 * This transaction's sends and removals count if they were made before the
 * command.  For a visible message, *remover says who else is removing it, with
 * an xid of 0 for nobody.  For one that has gone, remover->next is the first
 * offset after it that may not have.
 */
MqSight
mq_message_visibility(MqVisibility *visibility, CommandId command,
					  MqTopic *topic, const MqMessage *message,
					  MqRemover *remover)
{
	const MqAddress *address = &message->address;

	*remover = (MqRemover){.next = address->offset + 1};

	/* 1. Nobody else knows of a send that is still in our buffer. */
	if (message->is_own_send)
		return mq_buffer_shows(message, command) ? MQ_VISIBLE : MQ_GONE;

	/* 2. A removal is in the shared set until its verdict. */
	if (unlikely(mq_may_have_removals(topic->id)) &&
		mq_find_removal(topic, address->queue, address->offset, command,
						visibility, remover) == MQ_REMOVED)
		return MQ_GONE;
	remover->next = address->offset + 1;

	/*
	 * 3. A verdict makes the tombstone first, and then takes the removal out of
	 * the set.  If one has come since the entry was read, we may have missed
	 * both, so read the entry again.  A tombstone hides the message, unless we
	 * recall it because the snapshot does not see its remover.
	 */
	if (unlikely(message->is_recalled ||
				 (mq_has_decided_since(message->decided) &&
				  !mq_queue_has(topic, address->queue, address->offset))))
	{
		remover->xid = mq_unseen_remover(visibility, address->queue,
										 address->offset);
		if (remover->xid == 0)
			return MQ_GONE;
	}

	/* 4. The sender must have committed, before the snapshot was taken. */
	switch (mq_sender_status(visibility, message))
	{
		case MQ_COMMITTED:
			return MQ_VISIBLE;
		case MQ_RUNNING:
			return MQ_NOT_YET;
		default:
			return MQ_GONE;
	}
}

/*
 * A position before which step 4 holds for every entry that is no tombstone, so
 * that its record need not be asked; or 0.
 */
uint64
mq_visible_before(Snapshot snapshot)
{
	uint64 position = mq_decided().position;

	return mq_snapshot_is_current(snapshot) ? position : 0;
}

/* mq_message_visibility() by the latest state, as a unique index judges. */
MqSight
mq_visibility_now(MqTopic *topic, const MqMessage *message, MqRemover *remover)
{
	MqVisibility now = {.snapshot = GetLatestSnapshot(),
						.ignores_standbys = true};

	return mq_message_visibility(&now, MQ_ALL_COMMANDS, topic, message,
								 remover);
}

/* A transaction with one snapshot cannot act on a message outside it. */
void
mq_require_in_snapshot(const MqTopic *topic, const MqMessage *message)
{
	MqVisibility then = {.ignores_standbys = true};

	if (!IsolationUsesXactSnapshot() || message->is_own_send)
		return;
	then.snapshot = GetTransactionSnapshot();
	if (mq_sender_status(&then, message) == MQ_RUNNING)
		ereport(
			ERROR,
			(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			 errmsg("could not serialize access to topic \"%s\"",
					topic->head.name),
			 errdetail(
				 "A concurrent transaction has sent or rescheduled the message with that id."),
			 errhint("The transaction might succeed if retried.")));
}

/*
 * For a statement that could not remove a message which its snapshot shows.
 * With one snapshot, it may pass over that only if nobody else has removed it.
 */
void
mq_require_own_removal(MqTopic *topic, const MqAddress *address,
					   Snapshot snapshot)
{
	MqVisibility visibility = {.snapshot = snapshot};
	MqRemover remover;
	MqRecall recall;
	MqRemoved removed;

	if (!IsolationUsesXactSnapshot())
		return;
	mq_recall_begin(&visibility, &recall, topic);
	removed = mq_find_removal(topic, address->queue, address->offset,
							  MQ_ALL_COMMANDS, NULL, &remover);
	if (removed == MQ_REMOVED ?
			!TransactionIdIsCurrentTransactionId((TransactionId) remover.xid) :
			mq_unseen_remover(&visibility, address->queue, address->offset) !=
				0)
		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				 errmsg("could not serialize access due to concurrent delete"),
				 errhint("The transaction might succeed if retried.")));
}
