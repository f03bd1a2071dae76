/*
 * copy.c
 *	  A process's own copy of the pending messages that the files have.
 *
 * It holds what the verdicts have left pending, and they go on while it is made
 * and used.  But a record is only ever replaced by a later one.  So to read up
 * to the queue's present end misses no message, and finds where one has gone.
 */
#include "postgres.h"

#include "lib/qunique.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "array.h"
#include "log/read/queue.h"
#include "log/request.h"
#include "pending/copy.h"
#include "shared/verdicts.h"
#include "store/files/readers.h"

typedef void (*Visitor)(MqPendingCopy *copy, const MqStoredPending *found);

static int
compare_messages(const void *a, const void *b)
{
	const MqStoredPending *left = a;
	const MqStoredPending *right = b;

	if (left->group != right->group)
		return MQ_COMPARE(left->group, right->group);
	return mq_address_compare(&left->info.delivery.address,
							  &right->info.delivery.address);
}

static int
compare_newest_first(const void *a, const void *b)
{
	int order = compare_messages(a, b);

	return order != 0 ?
			   order :
			   MQ_COMPARE(((const MqStoredPending *) b)->info.place.offset,
						  ((const MqStoredPending *) a)->info.place.offset);
}

/* Sort by group and address, with one record for each.  Returns how many. */
size_t
mq_pending_keep_newest(MqStoredPending *all, size_t count)
{
	if (count > 0)
		qsort(all, count, sizeof(MqStoredPending), compare_newest_first);
	return qunique(all, count, sizeof(MqStoredPending), compare_messages);
}

/* False for a tombstone.  *xid is 0 if the record needs no verdict. */
static bool
read_record(MqTopic *topic, int64 offset, MqStoredPending *found, uint64 *xid)
{
	const MqRecord *record;

	mq_begin_reading();
	record = mq_queue_waiting_record(topic, MQ_PENDING_QUEUE, offset);
	if (record)
	{
		found->group = mq_record_delivery(record, &found->info.delivery);
		found->info.place = (MqPendingPlace){record->position, offset,
											 record->size};
		*xid = (record->flags & MQ_SETTLED) ? 0 : record->xid;
	}
	mq_end_reading();
	return record != NULL;
}

/* A verdict has its effects first, and only then covers its records. */
static bool
has_its_verdict(uint64 position, uint64 xid)
{
	if (xid == 0 || mq_is_decided(position, xid))
		return true;
	mq_wait_while_half_applied();
	return mq_is_decided(position, xid);
}

static void
visit_offset(MqPendingCopy *copy, int64 offset, Visitor visit)
{
	MqTopic *topic = copy->topic;
	MqStoredPending found = {0};
	const MqAddress *address = &found.info.delivery.address;
	uint64 xid;

	CHECK_FOR_INTERRUPTS();
	if (!read_record(topic, offset, &found, &xid) ||
		address->queue >= topic->head.queues ||
		(copy->group && found.group != *copy->group))
		return;

	/* Look at the entry last: a verdict may have voided or retired it by now. */
	if (!has_its_verdict(found.info.place.position, xid))
		mq_offset_set_add(&copy->undecided, GetMemoryChunkContext(copy),
						  offset, offset + 1);
	else if (!(copy->is_removed && copy->is_removed(topic, address)) &&
			 mq_queue_has(topic, MQ_PENDING_QUEUE, offset))
		visit(copy, &found);
}

static void
visit_undecided(MqPendingCopy *copy, Visitor visit)
{
	MqOffsetSet offsets = copy->undecided;

	copy->decided = mq_decided();
	copy->undecided = (MqOffsetSet){0};
	for (size_t i = 0; i < offsets.count; i++)
		for (int64 at = offsets.ranges[i].from; at < offsets.ranges[i].to;
			 at++)
			visit_offset(copy, at, visit);
	if (offsets.ranges)
		pfree(offsets.ranges);
}

/* A relocated record retires the old one just before it shows. */
static bool
is_at_end(const MqPendingCopy *copy)
{
	if (copy->end < mq_queue_next(copy->topic, MQ_PENDING_QUEUE))
		return false;
	mq_wait_while_half_applied();
	return copy->end >= mq_queue_next(copy->topic, MQ_PENDING_QUEUE);
}

/* Visit the records that have come, or have got their verdict, since last time. */
static void
read_on(MqPendingCopy *copy, Visitor visit)
{
	MqTopic *topic = copy->topic;

	mq_wait_while_half_applied();
	if (mq_has_decided_since(copy->decided))
		visit_undecided(copy, visit);
	copy->end = Max(copy->end, mq_queue_min(topic, MQ_PENDING_QUEUE));
	while (!is_at_end(copy))
		visit_offset(copy, copy->end++, visit);
}

static void
append(MqPendingCopy *copy, const MqStoredPending *found)
{
	copy->all = mq_grow_array(CurrentMemoryContext, copy->all, copy->count,
							  sizeof(MqStoredPending));
	copy->all[copy->count++] = *found;
}

/* Of one group, or of all for NULL.  What "group" points at must stay. */
MqPendingCopy *
mq_pending_copy(MqTopic *topic, const uint64 *group, MqRemovalTest is_removed)
{
	MqPendingCopy *copy = palloc(sizeof(MqPendingCopy));

	*copy = (MqPendingCopy){.all = mq_grow_array(CurrentMemoryContext, NULL, 0,
												 sizeof(MqStoredPending)),
							.topic = topic,
							.group = group,
							.is_removed = is_removed,
							.decided = mq_decided()};
	read_on(copy, append);

	/* A record may have been read before it was replaced. */
	copy->count = mq_pending_keep_newest(copy->all, copy->count);
	return copy;
}

static MqStoredPending *
search(const MqPendingCopy *copy, const MqStoredPending *probe)
{
	return bsearch(probe, copy->all, copy->count, sizeof(MqStoredPending),
				   compare_messages);
}

static void
replace(MqPendingCopy *copy, const MqStoredPending *found)
{
	MqStoredPending *old = search(copy, found);

	if (old && old->info.place.offset < found->info.place.offset)
		*old = *found;
}

/* One of the copied messages as it is now; NULL if it is pending no longer. */
const MqStoredPending *
mq_pending_copy_find(MqPendingCopy *copy, uint64 group,
					 const MqAddress *address)
{
	const MqStoredPending *stored =
		search(copy, &(MqStoredPending){.group = group,
										.info.delivery.address = *address});

	while (stored && !mq_queue_has(copy->topic, MQ_PENDING_QUEUE,
								   stored->info.place.offset))
	{
		int64 retired = stored->info.place.offset;

		read_on(copy, replace);
		if (stored->info.place.offset == retired)
			return NULL;
	}
	return stored;
}

/* As mq_pending_refresh(). */
bool
mq_pending_copy_refresh(MqPendingCopy *copy, uint64 group, MqPendingInfo *info)
{
	const MqStoredPending *stored =
		mq_pending_copy_find(copy, group, &info->delivery.address);

	if (stored)
	{
		info->delivery.address = stored->info.delivery.address;
		info->place = stored->info.place;
	}
	return stored != NULL;
}

void
mq_pending_copy_free(MqPendingCopy *copy)
{
	if (copy->undecided.ranges)
		pfree(copy->undecided.ranges);
	pfree(copy->all);
	pfree(copy);
}
