/*
 * pulled.c
 *	  What this transaction has pulled without a lease, and so may yet nack.
 *
 * Events are numbered from 1, and a savepoint is their count.  Each queue's
 * messages form a stack, from which an ordered group's nack pops the later
 * ones; a pop is an event too, so that it can be undone.  The index by id is
 * only made when a nack asks.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/hsearch.h"

#include "backend/consume/hold.h"
#include "backend/consume/move.h"
#include "backend/consume/pulled.h"
#include "backend/xact.h"

typedef struct Event
{
	MqMember *member;
	MqDelivery delivery;
	int moves_before; /* to tell a later seek from an earlier one */
	int old_top;	  /* of its queue's stack */
	int same_id;	  /* the event before it */
	bool is_pop;
} Event;

typedef struct Newest
{
	pg_uuid_t id;
	int number;
} Newest;

static struct
{
	Event *events;
	int count;
	HTAB *by_id;
	int indexed; /* so many events are in it */
} state;

static Event *
event_at(int number)
{
	Assert(number >= 1 && number <= state.count);
	return &state.events[number - 1];
}

static int *
top_of(const Event *event)
{
	return &event->member->queues[event->delivery.address.queue].last_pulled;
}

static void
add_event(Event event, int new_top)
{
	state.events = mq_xact_grow(state.events, state.count, sizeof(Event));
	event.old_top = *top_of(&event);
	state.events[state.count++] = event;
	*top_of(&event) = new_top;
}

void
mq_pulled_add(MqMember *member, const MqDelivery *delivery)
{
	add_event((Event){.member = member,
					  .delivery = *delivery,
					  .moves_before = mq_move_count()},
			  state.count + 1);
}

/* The newest event for an id, or 0. */
static int
newest_with(const pg_uuid_t *id)
{
	HASHCTL control = {.keysize = UUID_LEN,
					   .entrysize = sizeof(Newest),
					   .hcxt = mq_xact_context};
	Newest *newest;

	if (state.count == 0)
		return 0;
	if (!state.by_id)
		state.by_id = hash_create("mqstore pulled", 64, &control,
								  HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	while (state.indexed < state.count)
	{
		Event *event = &state.events[state.indexed];
		bool found;

		CHECK_FOR_INTERRUPTS();
		newest = hash_search(state.by_id, &event->delivery.id, HASH_ENTER,
							 &found);
		event->same_id = found ? newest->number : 0;
		newest->number = ++state.indexed;
	}
	newest = hash_search(state.by_id, id, HASH_FIND, NULL);
	return newest ? newest->number : 0;
}

/* Unless a seek has since moved the group back to it. */
static bool
is_still_pulled(const Event *event, const MqMember *member)
{
	const MqAddress *address = &event->delivery.address;

	return !event->is_pop && event->member == member &&
		   !mq_member_went_back(member, address->queue, address->offset,
								event->moves_before);
}

static const MqChange *
change_of(const Event *event)
{
	return mq_pending_own_change(event->member->subscriber, mq_holder_so_far(),
								 &event->delivery);
}

/* Whether it would count as consumed, if we committed now. */
static bool
is_in_hand(const Event *event, const MqMember *member)
{
	const MqChange *change;

	if (!is_still_pulled(event, member))
		return false;
	change = change_of(event);
	return !change || change->delivery.state == MQ_NOT_PENDING;
}

/* The first pulled with an id that has not been nacked: INSERT lets ids repeat. */
bool
mq_pulled_find(MqMember *member, const pg_uuid_t *id, int64 attempt,
			   MqDelivery *delivery)
{
	bool found = false;

	for (int number = newest_with(id); number != 0;
		 number = event_at(number)->same_id)
	{
		const Event *event = event_at(number);
		const MqChange *change;

		CHECK_FOR_INTERRUPTS();
		if (!is_still_pulled(event, member) ||
			(attempt != MQ_ANY_ATTEMPT &&
			 attempt != event->delivery.attempt) ||
			((change = change_of(event)) && change->was_nacked))
			continue;
		*delivery = event->delivery;
		found = true;
	}
	return found;
}

/* The message is given by its id and address. */
bool
mq_pulled_is_in_hand(MqMember *member, const MqDelivery *delivery)
{
	for (int number = newest_with(&delivery->id); number != 0;
		 number = event_at(number)->same_id)
		if (mq_address_compare(&event_at(number)->delivery.address,
							   &delivery->address) == 0 &&
			is_in_hand(event_at(number), member))
			return true;
	return false;
}

/*
 * Take out the next message that is in hand and stands behind an address in
 * its queue.  Those before it are under it in the stack, but for a redriven
 * one, which comes out of turn and is passed over.
 */
bool
mq_pulled_pop_later(MqMember *member, const MqAddress *address,
					MqDelivery *delivery)
{
	int number = member->queues[address->queue].last_pulled;

	for (; number != 0; number = event_at(number)->old_top)
	{
		Event event = *event_at(number);

		CHECK_FOR_INTERRUPTS();
		if (event.delivery.address.offset <= address->offset)
		{
			if (event.old_top == 0 ||
				event_at(event.old_top)->delivery.address.offset <
					event.delivery.address.offset)
				return false;
			continue;
		}
		add_event((Event){.member = member,
						  .delivery = event.delivery,
						  .is_pop = true},
				  event.old_top);
		*delivery = event.delivery;
		if (is_in_hand(&event, member))
			return true;
	}
	return false;
}

/*
 * The next message behind a failed one with its key that has no hold: order by
 * key has been turned on since it was pulled.  *cursor begins at 0.
 */
bool
mq_pulled_next_unheld(MqMember *member, const MqDelivery *failed, int *cursor,
					  MqDelivery *delivery)
{
	*cursor = *cursor != 0 ? event_at(*cursor)->old_top :
							 member->queues[failed->address.queue].last_pulled;
	for (; member->has_unheld && *cursor != 0;
		 *cursor = event_at(*cursor)->old_top)
	{
		const Event *event = event_at(*cursor);

		CHECK_FOR_INTERRUPTS();
		if (event->delivery.key_hash == failed->key_hash &&
			event->delivery.address.offset > failed->address.offset &&
			is_still_pulled(event, member) && !change_of(event))
		{
			*delivery = event->delivery;
			return true;
		}
	}
	return false;
}

int
mq_pulled_count(void)
{
	return state.count;
}

void
mq_pulled_truncate(int count)
{
	for (; state.count > count; state.count--)
	{
		const Event *event = event_at(state.count);

		*top_of(event) = event->old_top;
		if (state.indexed < state.count)
			continue;
		((Newest *) hash_search(state.by_id, &event->delivery.id, HASH_FIND,
								NULL))
			->number = event->same_id;
		state.indexed--;
	}
}

void
mq_pulled_end(void)
{
	memset(&state, 0, sizeof(state));
}
