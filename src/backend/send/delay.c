/*
 * delay.c
 *	  Cancelling and moving a message that is still delayed.
 *
 * Both remove it, which settles any race with its timer: see remove.c.  To be
 * moved it is then sent again, with its id, queue and sent_at, and so stays at
 * its old time if the transaction does not commit.
 */
#include "postgres.h"

#include "access/xact.h"
#include "storage/lmgr.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "backend/remove/remove.h"
#include "backend/send/buffer.h"
#include "backend/send/delay.h"
#include "backend/send/once.h"
#include "log/read/search.h"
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

static bool
take_own(MqTopic *topic, const pg_uuid_t *id, MqMessage *message)
{
	MqOwnSend send = {.place = PG_UINT64_MAX};

	while (mq_buffer_find(topic->id, id, send.place, &send))
	{
		if (send.message.address.queue != MQ_DELAYED_QUEUE)
			continue;
		*message = send.message;
		detach(message);
		mq_buffer_withdraw(send.place);
		return true;
	}
	return false;
}

/*
 * A sender in the middle of its commit is waited for: it may be moving a
 * message that has already been passed over as removed.
 */
static bool
has_committed(const MqMessage *message, uint64 decided)
{
	MqXactStatus status = mq_status_in(GetLatestSnapshot(), message, decided);

	if (status == MQ_RUNNING && message->address.queue == MQ_DELAYED_QUEUE)
	{
		XactLockTableWait((TransactionId) message->xid, NULL, NULL, XLTW_None);
		status = mq_status_in(GetLatestSnapshot(), message, decided);
	}
	return status == MQ_COMMITTED;
}

/* A prepared send that has committed may still await the worker. */
static bool
is_delayed(const MqMessage *message)
{
	return message->address.queue == MQ_DELAYED_QUEUE ||
		   message->due_at > GetCurrentTimestamp();
}

static bool
take_stored(MqTopic *topic, const pg_uuid_t *id, MqMessage *message)
{
	MqSearch *search = mq_search_waiting(topic, MQ_BY_ID, (const char *) id,
										 UUID_LEN);

	for (;;)
	{
		uint64 decided = mq_get(&mq_shared->decided);
		bool found;

		mq_begin_reading();
		found = mq_search_next(search, message);
		if (found)
			detach(message);
		mq_end_reading();
		if (!found)
			return false;
		if (is_delayed(message) && has_committed(message, decided) &&
			mq_remove_message(topic, &message->address,
							  GetCurrentCommandId(true)))
			break;
	}
	mq_require_visible(topic, message);
	mq_removals_finish();
	return true;
}

static bool
take(MqTopic *topic, const pg_uuid_t *id, MqMessage *message)
{
	return take_own(topic, id, message) || take_stored(topic, id, message);
}

bool
mq_delay_cancel(MqTopic *topic, const pg_uuid_t *id)
{
	MqMessage message;

	return take(topic, id, &message);
}

/* A time of 0, or in the past, means at commit. */
bool
mq_delay_move(MqTopic *topic, const pg_uuid_t *id, TimestampTz due_at)
{
	MqSend send = {.has_id = true, .has_sent_at = true, .due_at = due_at};

	if (!take(topic, id, &send.message))
		return false;
	send.message.head.flags |= MQ_RESCHEDULED;
	send.queue = send.message.head.queue;
	mq_send_message(topic, &send);
	return true;
}
