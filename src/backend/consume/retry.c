/*
 * retry.c
 *	  Changing when a retrying message comes again, or giving it up.
 *
 * This is neither a delivery nor a failure, so the message keeps its count of
 * both, its reason and its consumer.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "backend/consume/retry.h"
#include "backend/xact.h"
#include "log/request.h"
#include "pending/records.h"

static const char *
keep_text(const char *text)
{
	return text ? MemoryContextStrdup(mq_xact_context, text) : NULL;
}

/*
 * The note is only in the record that the last hold replaces.  If that is
 * damaged the message goes on without it: mq_verify() reports the damage.
 */
static void
keep_note(MqChange *change)
{
	const MqHolder *holder = mq_holder_so_far();
	const MqHold *hold = &holder->holds[holder->count - 1];
	MqPendingInfo old = {.delivery = change->delivery,
						 .place = hold->old_place};
	MqDeliveryNote note;
	MqDamage ignored;

	if (hold->replaces != 0)
		return; /* an earlier change of this transaction has brought its own */
	mq_wait_for_position(old.place.position + 1);
	if (mq_pending_read_note(&old, &note, &ignored))
		change->note = (MqDeliveryNote){.consumer = keep_text(note.consumer),
										.reason = keep_text(note.reason)};
}

bool
mq_retry_change(MqMember *member, const pg_uuid_t *id, int64 delay_us,
				bool dead)
{
	MqChange *change = mq_pending_hold_id(member->subscriber, mq_holder(), id,
										  MQ_RETRY, MQ_ANY_ATTEMPT);
	MqDelivery *delivery;
	TimestampTz now;

	if (!change)
		return false;
	mq_xact_will_change(member->topic);
	keep_note(change);

	/* Unlike a nack, this has not put back the messages that follow. */
	mq_holder_doubt(mq_holder());

	now = GetCurrentTimestamp();
	delivery = &change->delivery;
	change->was_pulled = false;
	change->from_commit_us = dead ? 0 : delay_us;

	/* A retry that is due already keeps its place in the line. */
	delivery->due_at = Min(delivery->due_at, now);

	/*
	 * A lease that has run out stays one where it can, so that its worker may
	 * still acknowledge it.  Only a delay needs a record that says "retrying".
	 */
	if (delivery->state == MQ_LEASED)
	{
		if (dead)
			delivery->state = MQ_LEASED_LAST;
		else if (delay_us != 0)
		{
			*delivery = mq_delivery_at(*delivery, now);
			change->note.reason = MQ_LEASE_EXPIRED;
		}
	}
	else if (dead)
	{
		/* From the next attempt to the last.  A redriven message has had none. */
		delivery->state = MQ_DEAD;
		delivery->attempt = Max(delivery->attempt - 1, 1);
	}
	return true;
}
