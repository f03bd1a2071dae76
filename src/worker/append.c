/*
 * append.c
 *	  The worker's own records.  It cannot wait for itself, so it drains the
 *	  ring and makes room as it goes.
 */
#include "postgres.h"

#include "log/ring.h"
#include "log/unconfirmed.h"
#include "shared/topic.h"
#include "worker/append.h"
#include "worker/space.h"

#define UNREADY_COST 32

static bool
gives_offsets(char *data, size_t length)
{
	mq_foreach_record(record, data, length)
		if (record->type == MQ_RECORD_MESSAGE && record->queue >= 0)
			return true;
	return false;
}

/* Returns the length of the chunk that it has appended. */
static size_t
append_chunk(char *data, size_t length, MqStall *stall)
{
	const MqRecord *first = (const MqRecord *) data;
	size_t taken = mq_ring_append(data, length, MQ_FOR_WORKER, stall);

	if (gives_offsets(data, taken))
		mq_unconfirmed_add(first->position, first->position + taken);
	return taken;
}

/*
 * Append and apply records, completing their headers in place.  The caller
 * holds no LWLock.  An ERROR or a crash may leave the first of them in the
 * log.
 */
void
mq_worker_append(StringInfo records)
{
	uint32 woken = 0;

	Assert(!LWLockHeldByMe(&mq_shared->append_lock));
	for (int at = 0; at < records->len;)
	{
		MqStall stall;

		at += append_chunk(records->data + at, records->len - at, &stall);
		mq_ring_drain();
		if (stall == MQ_STALL_ROOM)
			mq_make_own_room();
	}
	mq_foreach_record(record, records->data, records->len)
	{
		MqTopic *topic = record->topic != woken && record->queue >= 0 ?
							 mq_topic_by_id(record->topic) :
							 NULL;

		if (!topic)
			continue;
		mq_topic_wake(topic);
		woken = topic->id;
	}
}

/* The same for operations that count at once. */
void
mq_worker_append_ops(StringInfo ops)
{
	MqRecord header = {.type = MQ_RECORD_CONTROL, .flags = MQ_SETTLED};
	StringInfoData records;

	if (ops->len == 0)
		return;
	initStringInfo(&records);
	mq_record_add(&records, &header, NULL, NULL, 0, ops->data, ops->len);
	mq_worker_append(&records);
}

/* Add the record that retires a waiting one: to be delayed still, or read. */
void
mq_add_successor(StringInfo records, const MqRecord *source, bool delayed)
{
	const MqMessageHead *head = mq_record_payload(source);
	MqRecord header = {.type = MQ_RECORD_MESSAGE,
					   .flags = MQ_SETTLED,
					   .queue = delayed ? MQ_DELAYED_QUEUE : head->queue,
					   .topic = source->topic,
					   .xid = source->xid};
	MqRoute route = mq_record_route(source) ? *mq_record_route(source) :
											  (MqRoute){0};

	Assert(source->queue == MQ_DELAYED_QUEUE ||
		   source->queue == MQ_PREPARED_QUEUE);
	route.origin = mq_record_origin(source);
	route.source_queue = source->queue;
	route.source_offset = source->offset;
	route.source_size = source->size;
	mq_record_add_again(records, &header, &route, source);
}

/*
 * What releasing a waiting message counts against a slice's budget of records:
 * more if a file has to be created or extended for it.
 */
int
mq_release_cost(MqTopic *topic, const MqRecord *source)
{
	int queue = ((const MqMessageHead *) mq_record_payload(source))->queue;

	if (queue < topic->head.queues &&
		mq_queue_end(topic, queue) >=
			(int64) mq_get(&mq_queue_tail(topic, queue)->room))
		return UNREADY_COST;
	return 1;
}
