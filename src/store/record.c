/*
 * record.c
 *	  Commitlog records: their bytes, and how to build and check them.
 *
 * The header is completed under the append lock.  Like a page, a record gets
 * its checksum when it is written to its file; until then it has the WAL's.  A
 * large message gets a second, so that a query need not read a body it does not
 * use.
 */
#include "postgres.h"

#include "store/hash.h"
#include "store/record.h"

StaticAssertDecl(sizeof(MqRecord) == 48, "MqRecord is part of the format");
StaticAssertDecl(sizeof(MqRoute) == 32, "MqRoute is part of the format");
StaticAssertDecl(sizeof(MqMessageHead) == 48, "so is MqMessageHead");
StaticAssertDecl(sizeof(MqPendingHead) == 56, "so is MqPendingHead");
StaticAssertDecl(sizeof(MqPendingDetail) == 24, "so is MqPendingDetail");
StaticAssertDecl(sizeof(MqVerdictHead) == 16, "so is MqVerdictHead");
StaticAssertDecl(sizeof(MqTopicHead) == 80, "so is MqTopicHead");

/* Whether it ends with that second checksum.  It need not be of sound shape. */
bool
mq_record_has_head_crc(const MqRecord *record)
{
	const MqMessageHead *head = mq_record_payload(record);

	return record->size > MQ_LARGE_BODY_BYTES &&
		   (record->type == MQ_RECORD_MESSAGE ||
			record->type == MQ_RECORD_COPY) &&
		   head->body_length >= MQ_LARGE_BODY_BYTES &&
		   record->size ==
			   mq_record_payload_start(record) + mq_message_bytes(head);
}

static pg_crc32c
head_crc(const MqRecord *record)
{
	const MqMessageHead *head = mq_record_payload(record);

	return mq_crc(record, offsetof(MqRecord, size),
				  record->size - sizeof(pg_crc32c) - head->body_length);
}

void
mq_record_seal(MqRecord *record)
{
	if (mq_record_has_head_crc(record) && !(record->flags & MQ_ERASED))
	{
		pg_crc32c crc = head_crc(record);

		memcpy((char *) record + record->size - sizeof(crc), &crc,
			   sizeof(crc));
	}
	record->crc = mq_record_crc(record);
}

static inline char *
put(char *to, const void *from, size_t length)
{
	if (length > 0)
		memcpy(to, from, length);
	return to + length;
}

/* Make room for a record, and fill in all but its payload. */
static MqRecord *
begin_record(StringInfo buffer, const MqRecord *header, const MqRoute *route,
			 size_t payload_length)
{
	size_t size = sizeof(MqRecord) + (route ? sizeof(MqRoute) : 0) +
				  payload_length;
	MqRecord *record;

	enlargeStringInfo(buffer, MQ_ALIGN(size));
	record = (MqRecord *) (buffer->data + buffer->len);
	buffer->len += MQ_ALIGN(size);
	memset(buffer->data + buffer->len - 8, 0, 8);

	*record = *header;
	record->size = size;
	if (route)
	{
		record->flags |= MQ_ROUTED;
		memcpy(record + 1, route, sizeof(MqRoute));
	}
	return record;
}

MqRecord *
mq_record_add(StringInfo buffer, const MqRecord *header, const MqRoute *route,
			  const void *head, size_t head_length, const void *rest,
			  size_t rest_length)
{
	MqRecord *record = begin_record(buffer, header, route,
									head_length + rest_length);
	char *p = (char *) record + mq_record_payload_start(record);

	put(put(p, head, head_length), rest, rest_length);
	return record;
}

/* A new record with the payload of an old one. */
MqRecord *
mq_record_add_again(StringInfo buffer, const MqRecord *header,
					const MqRoute *route, const MqRecord *source)
{
	return mq_record_add(buffer, header, route, mq_record_payload(source),
						 source->size - mq_record_payload_start(source), NULL,
						 0);
}

MqRecord *
mq_record_add_message(StringInfo buffer, const MqRecord *header,
					  const MqRoute *route, const MqMessage *message)
{
	const MqMessageHead *head = &message->head;
	MqRecord *record = begin_record(buffer, header, route,
									mq_message_bytes(head));
	char *p = (char *) record + mq_record_payload_start(record);

	p = put(p, head, sizeof(MqMessageHead));
	p = put(p, message->key, head->key_length);
	p = put(p, message->tag, head->tag_length);
	p = put(p, message->extra_keys, head->extra_keys_length);
	p = put(p, message->headers, head->headers_length);
	p = put(p, message->body, head->body_length);
	if (head->body_length >= MQ_LARGE_BODY_BYTES)
		memset(p, 0, sizeof(pg_crc32c));
	return record;
}

/* Of a MESSAGE or COPY record. */
void
mq_record_message(const MqRecord *record, MqMessage *message)
{
	const MqRoute *route = mq_record_route(record);
	bool is_copy = record->type == MQ_RECORD_COPY;

	Assert(record->type == MQ_RECORD_MESSAGE || is_copy);
	mq_message_unpack(mq_record_payload(record), message);
	message->address = (MqAddress){record->position, record->offset,
								   record->queue};
	message->origin = mq_record_origin(record);
	message->stored_at = route && is_copy ? route->time : record->stored_at;
	message->due_at = route && !is_copy ? route->time : 0;
	message->xid = record->xid;
	message->is_settled = (record->flags & MQ_SETTLED) != 0;
	message->is_own_send = false;
	message->is_recalled = false;
	message->decided = (MqDecided){0};
	message->record_flags = &record->flags;
}

MqRecord *
mq_record_add_delivery(StringInfo buffer, const MqRecord *header,
					   const MqRoute *route, uint64 group,
					   const MqDelivery *delivery, MqDeliveryNote note)
{
	MqPendingHead head = {.id = delivery->id,
						  .group = group,
						  .message_position = delivery->address.position,
						  .queue_offset = delivery->address.offset,
						  .due_at = delivery->due_at,
						  .attempt = delivery->attempt,
						  .queue = delivery->address.queue,
						  .state = delivery->state,
						  .flags = MQ_HAS_DETAIL |
								   (note.reason ? MQ_HAS_REASON : 0)};
	MqPendingDetail detail = {delivery->key_hash, delivery->changed_at,
							  delivery->failures,
							  note.consumer ? strlen(note.consumer) : 0};
	size_t reason_length = note.reason ? strlen(note.reason) : 0;
	MqRecord *record = begin_record(buffer, header, route,
									sizeof(head) + sizeof(detail) +
										detail.consumer_length +
										reason_length);
	char *p = (char *) record + mq_record_payload_start(record);

	Assert(header->type == MQ_RECORD_PENDING);
	p = put(p, &head, sizeof(head));
	p = put(p, &detail, sizeof(detail));
	p = put(p, note.consumer, detail.consumer_length);
	put(p, note.reason, reason_length);
	return record;
}

static const MqPendingDetail *
detail_of(const MqPendingHead *head)
{
	return head->flags & MQ_HAS_DETAIL ? (const MqPendingDetail *) (head + 1) :
										 NULL;
}

/* Of a PENDING record.  Returns the id of its group. */
uint64
mq_record_delivery(const MqRecord *record, MqDelivery *delivery)
{
	const MqPendingHead *head = mq_record_payload(record);
	const MqPendingDetail *detail = detail_of(head);

	Assert(record->type == MQ_RECORD_PENDING);
	*delivery = (MqDelivery){.id = head->id,
							 .address = {head->message_position,
										 head->queue_offset, head->queue},
							 .due_at = head->due_at,
							 .attempt = head->attempt,
							 .state = head->state,
							 .has_reason = (head->flags & MQ_HAS_REASON) != 0};

	/* In format 1, every earlier attempt had failed. */
	delivery->failures = detail ? detail->failures :
								  head->attempt - (head->state != MQ_DEAD);
	delivery->key_hash = detail ? detail->key_hash : MQ_KEY_UNKNOWN;
	delivery->changed_at = detail ? detail->changed_at : 0;
	delivery->has_consumer = detail && detail->consumer_length > 0;
	return head->group;
}

/* Where the consumer's name, and the reason, begin in a PENDING payload. */
static uint64
consumer_start(const MqPendingHead *head)
{
	return sizeof(MqPendingHead) +
		   (detail_of(head) ? sizeof(MqPendingDetail) : 0);
}

static uint64
reason_start(const MqPendingHead *head)
{
	return consumer_start(head) +
		   (detail_of(head) ? detail_of(head)->consumer_length : 0);
}

/* Of a PENDING record; NULL if it has none. */
const char *
mq_record_consumer(const MqRecord *record, size_t *length)
{
	const MqPendingHead *head = mq_record_payload(record);

	*length = record->type == MQ_RECORD_PENDING ?
				  reason_start(head) - consumer_start(head) :
				  0;
	return *length > 0 ? (const char *) head + consumer_start(head) : NULL;
}

/* Of a PENDING record; NULL if it has none. */
const char *
mq_record_reason(const MqRecord *record, size_t *length)
{
	const MqPendingHead *head = mq_record_payload(record);

	*length = 0;
	if (record->type != MQ_RECORD_PENDING || !(head->flags & MQ_HAS_REASON))
		return NULL;
	*length = record->size - mq_record_payload_start(record) -
			  reason_start(head);
	return (const char *) head + reason_start(head);
}

/* Where a record's operations begin; its end if it has none. */
static uint32
ops_start(const MqRecord *record)
{
	uint32 start = mq_record_payload_start(record);

	switch (record->type)
	{
		case MQ_RECORD_CONTROL:
			return start;
		case MQ_RECORD_VERDICT:
			return start + sizeof(MqVerdictHead);
		case MQ_RECORD_TOPIC:
			return start + sizeof(MqTopicHead);
		default:
			return record->size;
	}
}

const MqOp *
mq_record_next_op(const MqRecord *record, const MqOp *op)
{
	const char *base = (const char *) record;
	const char *next = op ? (const char *) op + mq_op_size(op) :
							base + ops_start(record);

	return next < base + record->size ? (const MqOp *) next : NULL;
}

/* Of two operations on one thing, the one with the higher version holds. */
uint64
mq_op_version(const MqRecord *record, const MqOp *op)
{
	if (op->version != 0)
		return op->version;
	return record->position + ((const char *) op - (const char *) record);
}

static bool
is_queue(int queue)
{
	return queue >= MQ_FIRST_QUEUE && queue < MQ_MAX_QUEUES;
}

/* Where the first operation that is not sound begins, or else the end. */
static uint32
end_of_sound_ops(const MqRecord *record)
{
	const char *base = (const char *) record;
	uint32 at = ops_start(record);

	while (at < record->size &&
		   mq_op_is_sound((const MqOp *) (base + at), record->size - at))
		at += mq_op_size((const MqOp *) (base + at));
	return at;
}

static bool
ops_are_sound(const MqRecord *record)
{
	return end_of_sound_ops(record) == record->size;
}

/*
 * Whether it has a type, or an operation of a kind, that only a later version
 * knows.  The caller has made sure that record->size bytes can be read.
 */
bool
mq_record_is_unknown(const MqRecord *record)
{
	uint32 at = end_of_sound_ops(record);

	return record->type >= MQ_RECORD_TYPES ||
		   (at + sizeof(MqOp) <= record->size &&
			!mq_op_rules(((const MqOp *) ((const char *) record + at))->kind));
}

static inline bool
message_is_sound(const MqRecord *record, uint32 length)
{
	const MqMessageHead *head = mq_record_payload(record);
	const char *extra_keys;
	int count = 0;

	if (length < sizeof(MqMessageHead) ||
		(mq_message_bytes(head) != length &&
		 sizeof(MqMessageHead) + mq_content_bytes(head) != length) ||
		head->queue < 0 || !is_queue(head->queue))
		return false;
	if ((record->type == MQ_RECORD_COPY ||
		 record->queue == MQ_DELAYED_QUEUE) &&
		!mq_record_route(record))
		return false;
	if (head->extra_keys_length == 0)
		return true;

	extra_keys = (const char *) (head + 1) + head->key_length +
				 head->tag_length;
	for (uint32 i = 0; head->extra_keys_length > MQ_MAX_EXTRA_KEYS &&
					   i < head->extra_keys_length;
		 i++)
		count += extra_keys[i] == '\0';
	return count <= MQ_MAX_EXTRA_KEYS &&
		   extra_keys[head->extra_keys_length - 1] == '\0';
}

static pg_noinline bool
payload_is_sound(const MqRecord *record)
{
	uint32 length = record->size - mq_record_payload_start(record);
	const MqPendingHead *pending = mq_record_payload(record);
	const MqTopicHead *topic = mq_record_payload(record);

	switch (record->type)
	{
		case MQ_RECORD_MESSAGE:
		case MQ_RECORD_COPY:
			return message_is_sound(record, length);
		case MQ_RECORD_PENDING:
			return length >= sizeof(MqPendingHead) &&
				   length >= consumer_start(pending) &&
				   length >= reason_start(pending) && pending->queue >= 0 &&
				   pending->queue_offset >= 0 && pending->attempt > 0 &&
				   pending->state >= MQ_LEASED && pending->state <= MQ_DEAD;
		case MQ_RECORD_TOPIC:
			return ops_are_sound(record) && topic->queues >= 1 &&
				   topic->queues <= MQ_MAX_QUEUES &&
				   topic->name[NAMEDATALEN - 1] == '\0';
		case MQ_RECORD_CONTROL:
		case MQ_RECORD_VERDICT:
			return ops_are_sound(record);
		case MQ_RECORD_PAD:
			return length == 0;
		default:
			return false;
	}
}

/*
 * What keeps a record from being taken apart safely, or NULL.  The caller
 * has made sure that the header, and record->size bytes, can be read.
 */
const char *
mq_record_shape_problem(const MqRecord *record)
{
	const MqRoute *route = mq_record_route(record);

	if (record->size < mq_record_payload_start(record) ||
		record->size > MQ_MAX_RECORD_BYTES)
		return "the record has an invalid size";
	if (!is_queue(record->queue) ||
		(route && (route->source_queue > 0 || !is_queue(route->source_queue))))
		return "the record names an invalid queue";
	if (record->type == MQ_RECORD_MESSAGE ?
			message_is_sound(record,
							 record->size - mq_record_payload_start(record)) :
			payload_is_sound(record))
		return NULL;
	return "the record is malformed";
}

const char *
mq_record_problem(const MqRecord *record)
{
	const char *problem = mq_record_shape_problem(record);

	if (!problem && mq_record_crc(record) != record->crc)
		problem = "the record's checksum does not match";
	return problem;
}

/* As mq_record_problem(), but it leaves a large body unread if it can. */
bool
mq_record_is_sound_but_for_body(const MqRecord *record)
{
	pg_crc32c crc;

	if (!mq_record_has_head_crc(record))
		return !mq_record_problem(record);
	memcpy(&crc, (const char *) record + record->size - sizeof(crc),
		   sizeof(crc));
	return !mq_record_shape_problem(record) && head_crc(record) == crc;
}
