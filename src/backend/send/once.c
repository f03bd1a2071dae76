/*
 * once.c
 *	  Sending a message unless its topic has one with that id.
 *
 * 1. Reserve the id.  A rival's message is then either in the log or not going
 *	  to be: a reservation is given up only after its message was appended.
 * 2. Look for a message with the id.  A busy topic's id filter spares most new
 *	  ids the search of the index.
 * 3. If the answer depends on an open transaction, let go of the id, wait for
 *	  that transaction, and begin again.
 *
 * As a unique index does, this goes by the latest state, not by a snapshot.
 */
#include "postgres.h"

#include "access/transam.h"
#include "miscadmin.h"
#include "storage/lmgr.h"

#include "backend/read/locator.h"
#include "backend/read/visibility.h"
#include "backend/send/once.h"
#include "backend/send/reserve.h"
#include "log/request.h"

/* For a rival who has no xid yet, because it is still searching. */
#define NAP_MS 1

/*
 * Whether a message in one of the places has the id.  If none has, *rival is a
 * transaction whose end may change that, or invalid.
 */
static bool
is_present(MqTopic *topic, const MqSought *sought, int places,
		   TransactionId *rival)
{
	MqLocator locator;
	const MqPendingMatch *pending = &locator.pending;
	MqMessage message;

	*rival = InvalidTransactionId;
	mq_locator_begin(&locator, topic, sought, places);
	locator.command = MQ_ALL_COMMANDS;
	while (mq_locator_next(&locator, &message))
	{
		MqRemover remover;
		MqSight sight = mq_visibility_now(topic, &message, &remover);
		bool is_left_over = locator.place == MQ_LEFT_OVER;

		/*
		 * We may have acknowledged it.  Another's entry counts whatever its
		 * state, since an open pull may yet make a lease of it.
		 */
		if (sight == MQ_GONE ||
			(is_left_over && pending->info.is_own &&
			 pending->info.delivery.state == MQ_NOT_PENDING))
			continue;
		if (sight == MQ_NOT_YET)
			*rival = (TransactionId) message.xid;
		else if (remover.xid != 0)
			*rival = remover.subxid;
		else if (is_left_over && TransactionIdIsValid(pending->rival))
			*rival = pending->rival;
		else
		{
			mq_require_in_snapshot(topic, &message);
			return true;
		}
	}
	return false;
}

static void
wait_for(TransactionId rival)
{
	if (TransactionIdIsValid(rival))
		XactLockTableWait(rival, NULL, NULL, XLTW_None);
	else
	{
		(void) WaitLatch(MyLatch,
						 WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
						 NAP_MS, mq_wait_event(MQ_WAIT_MESSAGE));
		ResetLatch(MyLatch);
	}
	CHECK_FOR_INTERRUPTS();
}

/*
 * False if the topic has the id.  Else nobody else can send it until we end.
 * After an ERROR, the rollback lets go of it.
 */
bool
mq_reserve_absent_id(MqTopic *topic, const pg_uuid_t *id)
{
	MqSought sought = mq_sought(MQ_BY_ID, id, UUID_LEN);
	int reserved = mq_reservation_count();
	TransactionId rival;

	mq_id_filter_prefetch(&topic->id_filter, id);
	if (is_present(topic, &sought, MQ_IN_BUFFER, &rival))
		return false;
	for (;;)
	{
		TransactionId owner;
		bool is_ours = mq_reserve_id(topic, id, &owner);
		int places = mq_id_filter_lacks(&topic->id_filter, id) ?
						 MQ_LEFT_OVER :
						 MQ_WAITING | MQ_QUEUED | MQ_LEFT_OVER;

		/* Look without the id too: a duplicate need not wait for a large batch. */
		bool is_duplicate = is_present(topic, &sought, places, &rival);

		if (is_ours && !is_duplicate && !TransactionIdIsValid(rival))
			break;
		mq_reservations_truncate(reserved);
		if (is_duplicate)
			return false;
		wait_for(is_ours ? rival : owner);
	}
	mq_reservations_confirm(reserved);
	return true;
}

/* The send has an id.  May wait for other transactions, like an INSERT. */
bool
mq_send_unless_present(MqTopic *topic, MqSend *send)
{
	Assert(send->has_id);
	if (!mq_reserve_absent_id(topic, &send->message.head.id))
		return false;
	mq_send_message(topic, send);
	return true;
}
