/*
 * reserve.c
 *	  The ids that this transaction has reserved, in order to send them once.
 *
 * A reservation stands in for a message until that has been appended, after
 * which rivals find the message itself.  So none outlasts a PREPARE, and a
 * crash leaves nothing of them.
 *
 * It gets an xid only when it is confirmed.  Whoever waits for an xid sleeps
 * until that transaction ends, and must not do so for one that is about to
 * find a duplicate and let go.
 */
#include "postgres.h"

#include "access/transam.h"

#include "backend/send/reserve.h"
#include "backend/xact.h"

/* With so many, a transaction takes all of a topic's ids instead of more. */
#define MAX_RESERVATIONS 100000

typedef struct Reservation
{
	MqIdSet *set; /* of a pinned topic */
	pg_uuid_t id;
	TransactionId xid;
	bool is_whole;
} Reservation;

static Reservation *reservations;
static int reservation_count;

static const pg_uuid_t *
id_of(const Reservation *reservation)
{
	return reservation->is_whole ? NULL : &reservation->id;
}

/* Never waits.  If false, *rival is as from mq_id_set_reserve(). */
bool
mq_reserve_id(MqTopic *topic, const pg_uuid_t *id, TransactionId *rival)
{
	MqIdGrant grant;

	mq_xact_will_change(NULL);
	reservations = mq_xact_grow(reservations, reservation_count,
								sizeof(Reservation));
	grant = mq_id_set_reserve(&topic->ids, id, mq_me(),
							  reservation_count >= MAX_RESERVATIONS, rival);
	if (grant == MQ_GOT_ID || grant == MQ_GOT_ALL_IDS)
		reservations[reservation_count++] =
			(Reservation){.set = &topic->ids,
						  .id = *id,
						  .is_whole = grant == MQ_GOT_ALL_IDS};
	return grant != MQ_ID_IS_TAKEN;
}

/*
 * Give up the single ids that the last reservation, of a whole set, covers.
 * Those of outer savepoints have to stay, since it can be rolled back without
 * them.  They are the ones with an older xid.
 */
static void
trade(void)
{
	Reservation whole = reservations[reservation_count - 1];
	int kept = reservation_count;

	while (kept > 0 &&
		   TransactionIdFollowsOrEquals(reservations[kept - 1].xid, whole.xid))
		kept--;
	for (int i = kept; i < reservation_count; i++)
	{
		if (reservations[i].set == whole.set && !reservations[i].is_whole)
			mq_id_set_release(whole.set, &reservations[i].id);
		else
			reservations[kept++] = reservations[i];
	}
	reservation_count = kept;
}

/* Keep what mq_reserve_id() has added, if anything, to a count. */
void
mq_reservations_confirm(int from)
{
	Reservation *last;

	if (reservation_count == from)
		return;
	Assert(reservation_count == from + 1);
	last = &reservations[from];
	last->xid = mq_xact_xid();
	mq_id_set_confirm(last->set, id_of(last), last->xid);
	if (last->is_whole)
		trade();
}

int
mq_reservation_count(void)
{
	return reservation_count;
}

/* Cannot fail. */
void
mq_reservations_truncate(int count)
{
	while (reservation_count > count)
	{
		const Reservation *last = &reservations[--reservation_count];

		mq_id_set_release(last->set, id_of(last));
	}
}

static bool
are_single_ids_of_one_set(void)
{
	for (int i = 0; i < reservation_count; i++)
		if (reservations[i].is_whole ||
			reservations[i].set != reservations[0].set)
			return false;
	return true;
}

/* Comes before the xid's lock goes, so that a rival who wakes finds none. */
void
mq_reservations_end(void)
{
	if (reservation_count > 1 && are_single_ids_of_one_set() &&
		mq_id_set_release_all(reservations[0].set, reservation_count))
		reservation_count = 0;
	mq_reservations_truncate(0);
	reservations = NULL;
}
