/*
 * due_order.c
 *	  A topic's delayed, leased and retrying messages, by when they are due.
 *
 * Each round takes the earliest few from every source, and gives those that no
 * other can precede.  If more are wanted, the next round takes several times as
 * many.  Times change meanwhile, so what has been given is remembered, and a
 * later round may begin with an earlier time.  Wherever the caller stops, each
 * message that it lacks was, at some moment, not due before any that it has.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "array.h"
#include "backend/consume/due_order.h"
#include "backend/read/next_delayed.h"

#define GROWTH 8

typedef struct Given
{
	int32 group;
	int32 queue;
	int64 offset;
} Given;

struct MqDueOrder
{
	MqTopic *topic;
	bool with_delayed;
	List *scans; /* an MqPendingScan for each group */
	TimestampTz now;
	HTAB *given;

	size_t wanted;		 /* from each source, in the next round */
	TimestampTz horizon; /* what this round lacks is due no earlier */
	MqDue *items;
	size_t count;
	size_t next;
};

/* About so many are expected to be read.  Its memory is the current context's. */
MqDueOrder *
mq_due_order_begin(MqTopic *topic, bool with_delayed, List *scans,
				   TimestampTz now, size_t expected)
{
	HASHCTL control = {.keysize = sizeof(Given),
					   .entrysize = sizeof(Given),
					   .hcxt = CurrentMemoryContext};
	MqDueOrder *order = palloc(sizeof(MqDueOrder));

	*order = (MqDueOrder){.topic = topic,
						  .with_delayed = with_delayed,
						  .scans = scans,
						  .now = now,
						  .given = hash_create("mqstore due order", 16,
											   &control,
											   HASH_ELEM | HASH_BLOBS |
												   HASH_CONTEXT),
						  .wanted = expected,
						  .horizon = DT_NOBEGIN};
	return order;
}

static void
add(MqDueOrder *order, int group, MqDelivery delivery)
{
	order->items = mq_grow_array(GetMemoryChunkContext(order), order->items,
								 order->count, sizeof(MqDue));
	order->items[order->count++] = (MqDue){group, delivery};
}

static void
add_delayed(MqDueOrder *order)
{
	const MqDelayed *delayed;
	size_t count;

	delayed = mq_next_delayed(order->topic, order->wanted, &count,
							  &order->horizon);
	for (size_t i = 0; i < count; i++)
		add(order, MQ_NO_GROUP,
			(MqDelivery){.address = {.queue = MQ_DELAYED_QUEUE,
									 .offset = delayed[i].offset},
						 .due_at = delayed[i].due_at});
}

static void
add_group(MqDueOrder *order, int group)
{
	size_t count;
	MqDelivery *all = mq_pending_scan_earliest(list_nth(order->scans, group),
											   order->now, order->wanted,
											   &count, &order->horizon);

	for (size_t i = 0; i < count; i++)
		if (mq_due_time_is_shown(&all[i], order->now))
			add(order, group, all[i]);
	if (all)
		pfree(all);
}

static int
compare_items(const void *a, const void *b)
{
	const MqDue *left = a;
	const MqDue *right = b;

	if (left->delivery.due_at != right->delivery.due_at)
		return MQ_COMPARE(left->delivery.due_at, right->delivery.due_at);
	if (left->group != right->group)
		return left->group - right->group;
	return mq_address_compare(&left->delivery.address,
							  &right->delivery.address);
}

static void
begin_round(MqDueOrder *order)
{
	order->count = order->next = 0;
	order->horizon = DT_NOEND;
	if (order->with_delayed)
		add_delayed(order);
	for (int group = 0; group < list_length(order->scans); group++)
		add_group(order, group);
	if (order->count > 1)
		qsort(order->items, order->count, sizeof(MqDue), compare_items);
	order->wanted *= GROWTH;
}

static bool
was_given(MqDueOrder *order, int group, const MqAddress *address,
		  HASHACTION action)
{
	bool found;

	(void) hash_search(order->given,
					   &(Given){group, address->queue, address->offset},
					   action, &found);
	return found;
}

/* As it was when its round began: it may have changed, moved or gone since. */
bool
mq_due_order_next(MqDueOrder *order, MqDue *due)
{
	for (;;)
	{
		CHECK_FOR_INTERRUPTS();
		if (order->next == order->count ||
			order->items[order->next].delivery.due_at > order->horizon)
		{
			if (order->horizon == DT_NOEND)
				return false;
			begin_round(order);
			continue;
		}
		*due = order->items[order->next++];
		if (!was_given(order, due->group, &due->delivery.address, HASH_ENTER))
			return true;
	}
}

bool
mq_due_order_has_given(MqDueOrder *order, int group, const MqAddress *address)
{
	return was_given(order, group, address, HASH_FIND);
}
