/*
 * once.c
 *	  Sending a message unless its topic has one with that id.
 *
 * 1. Reserve the id.  A rival's message is then either in the log or not going
 *	  to be: a reservation is given up only after its message was appended.
 * 2. Look among the waiting messages, then in the queues, then among the
 *	  pending ones.  A message only ever moves on in that order, so none slips
 *	  through between two of the searches.  A busy topic's id filter spares
 *	  most new ids the first two.
 * 3. If the answer depends on an open transaction, let go of the id, wait for
 *	  that transaction, and begin again.
 *
 * As a unique index does, this goes by the latest state, not by a snapshot.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/snapmgr.h"

#include "backend/consume/hold.h"
#include "backend/read/removed.h"
#include "backend/send/buffer.h"
#include "backend/send/once.h"
#include "backend/send/reserve.h"
#include "log/read/reader.h"
#include "log/read/search.h"
#include "log/request.h"

/* For a rival who has no xid yet, because it is still searching. */
#define NAP_MS 1

typedef struct Inquiry
{
	MqTopic *topic;
	const pg_uuid_t *id;
	bool is_present;
	TransactionId rival; /* who is sending or removing one */
} Inquiry;

/* Of its sender. */
MqXactStatus
mq_status_in(Snapshot snapshot, const MqMessage *message, uint64 decided)
{
	return mq_sender_status(&(MqVisibility){.snapshot = snapshot}, message,
							decided);
}

/* A transaction with one snapshot cannot act on a message outside it. */
void
mq_require_visible(const MqTopic *topic, const MqMessage *message)
{
	if (IsolationUsesXactSnapshot() &&
		mq_status_in(GetTransactionSnapshot(), message, PG_UINT64_MAX) ==
			MQ_RUNNING)
		ereport(
			ERROR,
			(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			 errmsg("could not serialize access to topic \"%s\"",
					topic->head.name),
			 errdetail(
				 "A concurrent transaction has sent or rescheduled the message with that id."),
			 errhint("The transaction might succeed if retried.")));
}

static void
weigh(Inquiry *inquiry, const MqMessage *message, uint64 decided)
{
	MqXactStatus status = mq_status_in(GetLatestSnapshot(), message, decided);
	TransactionId remover;

	if (status == MQ_RUNNING)
		inquiry->rival = (TransactionId) message->xid;
	if (status != MQ_COMMITTED)
		return;
	switch (mq_removed(inquiry->topic, &message->address, &remover))
	{
		case MQ_NOT_REMOVED:
			mq_require_visible(inquiry->topic, message);
			inquiry->is_present = true;
			break;
		case MQ_BEING_REMOVED:
			inquiry->rival = remover;
			break;
		case MQ_REMOVED:
			break;
	}
}

static void
look_through(Inquiry *inquiry, MqSearch *search)
{
	while (!inquiry->is_present)
	{
		uint64 decided = mq_get(&mq_shared->decided);
		MqMessage message;

		if (!mq_search_next(search, &message))
			break;
		weigh(inquiry, &message, decided);
	}
}

/* An entry that an open pull has made counts: it may become a lease. */
static void
weigh_pending(Inquiry *inquiry, const MqPendingMatch *match)
{
	const MqPendingInfo *info = &match->info;
	MqMessage message;
	MqDamage ignored;

	if (TransactionIdIsValid(match->rival))
		inquiry->rival = match->rival;
	else if ((!info->is_own || info->delivery.state != MQ_NOT_PENDING) &&
			 !mq_is_removed(inquiry->topic, &info->delivery.address))
	{
		if (IsolationUsesXactSnapshot() &&
			mq_read_pending(inquiry->topic, &info->delivery.address, &message,
							&ignored) == MQ_FOUND)
			mq_require_visible(inquiry->topic, &message);
		inquiry->is_present = true;
	}
}

static void
look_among_pending(Inquiry *inquiry)
{
	List *matches = mq_pending_with_id(&inquiry->topic->subscribers,
									   mq_holder_so_far(), inquiry->id);
	ListCell *cell;

	foreach(cell, matches)
		weigh_pending(inquiry, lfirst(cell));
	list_free_deep(matches);
}

static void
search_store(Inquiry *inquiry)
{
	const char *id = (const char *) inquiry->id;

	look_through(inquiry,
				 mq_search_waiting(inquiry->topic, MQ_BY_ID, id, UUID_LEN));
	if (!inquiry->is_present)
		look_through(inquiry, mq_search_begin(inquiry->topic, MQ_BY_ID, id,
											  UUID_LEN, DT_NOBEGIN, DT_NOEND));
}

static void
look(Inquiry *inquiry)
{
	if (!mq_id_filter_lacks(&inquiry->topic->id_filter, inquiry->id))
		search_store(inquiry);
	if (!inquiry->is_present)
		look_among_pending(inquiry);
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

/* False if it is in use.  After an ERROR, the rollback lets go of it. */
static bool
obtain_id(MqTopic *topic, const pg_uuid_t *id)
{
	int reserved = mq_reservation_count();

	for (;;)
	{
		Inquiry inquiry = {.topic = topic, .id = id};
		TransactionId owner;
		bool is_ours = mq_reserve_id(topic, id, &owner);

		/* Without it too: a duplicate need not wait for a large batch. */
		look(&inquiry);
		if (is_ours && !inquiry.is_present &&
			!TransactionIdIsValid(inquiry.rival))
		{
			mq_reservations_confirm(reserved);
			return true;
		}
		mq_reservations_truncate(reserved);
		if (inquiry.is_present)
			return false;
		wait_for(is_ours ? inquiry.rival : owner);
	}
}

/* False if the topic has the id.  Else nobody else can send it until we end. */
bool
mq_reserve_absent_id(MqTopic *topic, const pg_uuid_t *id)
{
	MqOwnSend own;

	mq_id_filter_prefetch(&topic->id_filter, id);
	return !mq_buffer_find(topic->id, id, PG_UINT64_MAX, &own) &&
		   obtain_id(topic, id);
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
