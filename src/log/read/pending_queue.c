/*
 * pending_queue.c
 *	  Reading a topic's pending queue, which is the truth about pending
 *	  messages.
 */
#include "postgres.h"

#include "lib/qunique.h"
#include "miscadmin.h"

#include "array.h"
#include "log/read/pending_queue.h"
#include "log/read/queue.h"
#include "log/xact_status.h"
#include "store/commitlog.h"
#include "store/files/readers.h"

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

/* What the verdicts so far have left pending, by group and address. */
MqStoredPending *
mq_pending_read_all(MqTopic *topic, size_t *count)
{
	MqStoredPending *all = mq_grow_array(CurrentMemoryContext, NULL, 0,
										 sizeof(MqStoredPending));
	MqDecided decided = mq_decided();
	int64 end = mq_queue_next(topic, MQ_PENDING_QUEUE);

	*count = 0;
	for (int64 offset = mq_queue_min(topic, MQ_PENDING_QUEUE); offset < end;
		 offset++)
	{
		const MqRecord *record =
			mq_queue_waiting_record(topic, MQ_PENDING_QUEUE, offset);
		MqStoredPending found = {0};

		if (!record ||
			(!mq_was_decided(decided, record->position, record->xid) &&
			 !(record->flags & MQ_SETTLED)))
			continue;
		found.group = mq_record_delivery(record, &found.info.delivery);
		found.info.place = (MqPendingPlace){record->position, offset,
											record->size};
		all = mq_grow_array(CurrentMemoryContext, all, *count,
							sizeof(MqStoredPending));
		if (found.info.delivery.address.queue < topic->head.queues)
			all[(*count)++] = found;
		CHECK_FOR_INTERRUPTS();
	}

	/* A verdict can stop between a new record and the old one's tombstone. */
	*count = mq_pending_keep_newest(all, *count);
	return all;
}

/* One of those, or NULL. */
const MqStoredPending *
mq_pending_among(const MqStoredPending *all, size_t count, uint64 group,
				 const MqAddress *address)
{
	MqStoredPending probe = {.group = group,
							 .info.delivery.address = *address};

	return count == 0 ?
			   NULL :
			   bsearch(&probe, all, count, sizeof(probe), compare_messages);
}

static const char *
copy_of(const char *text, size_t length)
{
	return text ? pnstrdup(text, length) : NULL;
}

/* From its record, which has been applied.  False with damage. */
bool
mq_pending_read_note(const MqPendingInfo *info, MqDeliveryNote *note,
					 MqDamage *damage)
{
	const MqRecord *record = NULL;
	const char *text;
	size_t length;

	*note = (MqDeliveryNote){0};
	if (!info->delivery.has_reason && !info->delivery.has_consumer)
		return true;
	mq_begin_reading();
	if (info->place.position >= mq_get(&mq_shared->log_start))
		record = mq_commitlog_read(info->place.position, damage);
	else
		mq_commitlog_damage(info->place.position, "the file has expired",
							damage);
	if (record)
	{
		text = mq_record_reason(record, &length);
		note->reason = copy_of(text, length);
		text = mq_record_consumer(record, &length);
		note->consumer = copy_of(text, length);
	}
	mq_end_reading();
	return record != NULL;
}
