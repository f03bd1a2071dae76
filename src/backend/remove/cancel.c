/*
 * cancel.c
 *	  Cancelling and moving a message that is still delayed.
 *
 * Both remove it, which settles any race with its timer: see remove.c.  To be
 * moved it is then sent again, with its id, queue and sent_at, and so stays at
 * its old time if the transaction does not commit.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/timestamp.h"

#include "backend/read/locator.h"
#include "backend/read/visibility.h"
#include "backend/remove/cancel.h"
#include "backend/remove/remove.h"
#include "backend/send/send.h"
#include "store/files/readers.h"

/* Give a message parts of its own, which outlast reading and sending. */
static void
detach(MqMessage *message)
{
	MqRecord header = {.type = MQ_RECORD_MESSAGE};
	StringInfoData buffer;

	initStringInfo(&buffer);
	mq_message_unpack(mq_record_payload(mq_record_add_message(&buffer, &header,
															  NULL, message)),
					  message);
}

/* A prepared send that has committed may still await the worker. */
static bool
is_delayed(const MqMessage *message)
{
	return message->address.queue == MQ_DELAYED_QUEUE ||
		   (message->address.queue == MQ_PREPARED_QUEUE &&
			message->due_at != 0 && message->due_at > GetCurrentTimestamp());
}

/* Remove the newest delayed message with an id, and return a copy of it. */
static bool
take(MqTopic *topic, const pg_uuid_t *id, MqMessage *message)
{
	MqSought sought = mq_sought(MQ_BY_ID, id, UUID_LEN);
	MqLocator locator;

	mq_locator_begin(&locator, topic, &sought, MQ_IN_BUFFER | MQ_WAITING);
	locator.command = MQ_ALL_COMMANDS;
	for (;;)
	{
		MqRemover ignored;
		MqSight sight;
		bool found;

		mq_begin_reading();
		found = mq_locator_next(&locator, message);
		if (found && is_delayed(message))
			detach(message);
		mq_end_reading();
		if (!found)
			return false;
		if (!is_delayed(message))
			continue;

		/*
		 * Wait for a sender in the middle of its commit.  It may be moving a
		 * message that we would otherwise pass over as removed.
		 */
		sight = mq_visibility_now(topic, message, &ignored);
		if (sight == MQ_NOT_YET && message->address.queue == MQ_DELAYED_QUEUE)
		{
			XactLockTableWait((TransactionId) message->xid, NULL, NULL,
							  XLTW_None);
			sight = mq_visibility_now(topic, message, &ignored);
		}
		if (sight != MQ_VISIBLE)
			continue;
		if (message->is_own_send)
			return mq_buffer_withdraw(message->address.position,
									  GetCurrentCommandId(true));
		if (mq_remove_message(topic, &message->address,
							  GetCurrentCommandId(true)))
			break;
	}
	mq_require_in_snapshot(topic, message);
	mq_removals_finish();
	return true;
}

bool
mq_delay_cancel(MqTopic *topic, const pg_uuid_t *id)
{
	MqMessage message;

	return take(topic, id, &message);
}

/* A time of 0, or in the past, means at commit.  Gives the message as it is sent. */
bool
mq_delay_move(MqTopic *topic, const pg_uuid_t *id, TimestampTz due_at,
			  MqMessage *moved)
{
	MqSend send = {.has_id = true, .has_sent_at = true, .due_at = due_at};

	if (!take(topic, id, &send.message))
		return false;
	if (!send.message.is_own_send)
		send.message.head.flags |= MQ_RESCHEDULED;
	send.queue = send.message.head.queue;
	mq_send_message(topic, &send);
	*moved = send.message;
	return true;
}

/*
 * The stored messages that this transaction has rescheduled.  Their entries count
 * as removed, and the new ones are still in its buffer.
 */
int64
mq_count_own_moves(const MqTopic *topic)
{
	MqBufferSearch search;
	MqMessage message;
	int64 count = 0;

	if (!mq_may_have_removals(topic->id))
		return 0;
	mq_buffer_search_begin(&search, topic->id, NULL);
	while (mq_buffer_search_next(&search, &message))
	{
		CHECK_FOR_INTERRUPTS();
		count += mq_is_rescheduled(&message) &&
				 mq_buffer_shows(&message, MQ_ALL_COMMANDS);
	}
	return count;
}
