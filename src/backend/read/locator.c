/*
 * locator.c
 *	  Finding the messages with an id or key, wherever they are.
 *
 * A message is first in its sender's buffer, then perhaps delayed or prepared,
 * then in its queue, and at last it may be left only as a group's pending
 * message.  It never goes back.  The places are searched in that order, and
 * each search begins when the one before has ended.  So a message that moves on
 * meanwhile is never missed, though it may be found twice.
 *
 * What is found may be uncommitted or removed: see visibility.c.
 */
#include "postgres.h"

#include "backend/read/locator.h"
#include "fault.h"

/* The places are a set of MqPlace.  Its memory is the current context's. */
void
mq_locator_begin(MqLocator *locator, MqTopic *topic, const MqSought *sought,
				 int places)
{
	*locator = (MqLocator){.topic = topic,
						   .sought = *sought,
						   .places = places,
						   .context = CurrentMemoryContext};
}

static void
begin_place(MqLocator *locator)
{
	MemoryContext caller = MemoryContextSwitchTo(locator->context);

	if (locator->place == MQ_IN_BUFFER)
		mq_buffer_search_begin(&locator->own, locator->topic->id,
							   &locator->sought);
	else if (locator->place == MQ_WAITING)
		locator->search = mq_search_waiting(locator->topic, &locator->sought);
	else if (locator->place == MQ_QUEUED)
		locator->search = mq_search_begin(locator->topic, &locator->sought,
										  locator->visibility);
	else
		locator->left_over = mq_left_over_begin(locator->topic,
												&locator->sought);
	locator->has_lost = false;
	MemoryContextSwitchTo(caller);
}

static bool
next_in_place(MqLocator *locator, MqMessage *message)
{
	switch (locator->place)
	{
		case MQ_IN_BUFFER:
			locator->own.command = locator->command;
			return mq_buffer_search_next(&locator->own, message);
		case MQ_WAITING:
		case MQ_QUEUED:
			return mq_search_next(locator->search, message);
		case MQ_LEFT_OVER:
			return mq_left_over_next(locator->left_over, message,
									 &locator->pending);
		default:
			return false;
	}
}

/*
 * Newest first, within each of the first three places.  A caller that uses more
 * than the message's head and address opens a bracket: see readers.h.
 */
bool
mq_locator_next(MqLocator *locator, MqMessage *message)
{
	while (!next_in_place(locator, message))
	{
		/* Take the lowest bit, unless this place is to be searched again. */
		if (!locator->has_lost)
		{
			locator->place = locator->places & -locator->places;
			locator->places &= ~locator->place;
		}
		if (locator->place == MQ_NOWHERE)
			return false;
		begin_place(locator);
	}
	return true;
}

/*
 * Say that another transaction has taken the last message away, or is putting it
 * in the place of another.  Rescheduling does both, and if its commit ends
 * between our looks at the two records we miss both.  So search once more.
 */
void
mq_locator_lost(MqLocator *locator, const MqMessage *message)
{
	HASHCTL control = {.keysize = sizeof(uint64),
					   .entrysize = sizeof(uint64),
					   .hcxt = locator->context};
	bool is_known;

	if (locator->place != MQ_WAITING)
		return;
	if (!locator->lost)
		locator->lost = hash_create("mqstore lost", 16, &control,
									HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	(void) hash_search(locator->lost, &message->address.position, HASH_ENTER,
					   &is_known);
	locator->has_lost |= !is_known;
	MQ_FAULT("locator_lost");
}
