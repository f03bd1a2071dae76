/*
 * fuzz_record.c
 *	  Whatever the record decoder accepts can be taken apart and built again.
 */
#include "postgres.h"

#include "fuzz.h"
#include "store/record.h"

static void
read_message(const MqRecord *record)
{
	StringInfoData buffer = {.maxlen = MQ_ALIGN(record->size)};
	MqMessage message;
	MqRecord *again;
	int extra_keys = 0;

	mq_record_message(record, &message);
	touch(message.key, message.head.key_length);
	touch(message.tag, message.head.tag_length);
	touch(message.headers, message.head.headers_length);
	touch(message.body, message.head.body_length);
	for (uint32 at = 0;
		 message.extra_keys && at < message.head.extra_keys_length;
		 extra_keys++)
		at += strlen(message.extra_keys + at) + 1;
	REQUIRE(extra_keys <= MQ_MAX_EXTRA_KEYS);
	REQUIRE(message.head.queue >= 0 && message.head.queue < MQ_MAX_QUEUES);

	buffer.data = malloc(buffer.maxlen);
	again = mq_record_add_again(&buffer, record, mq_record_route(record),
								record);
	mq_record_seal(again);
	REQUIRE(memcmp(again, record, record->size) == 0);
	free(buffer.data);
}

static void
read_delivery(const MqRecord *record)
{
	MqDelivery delivery;
	size_t length;
	const char *reason = mq_record_reason(record, &length);
	const char *consumer;

	touch(reason, length);
	consumer = mq_record_consumer(record, &length);
	touch(consumer, length);
	(void) mq_record_delivery(record, &delivery);
	REQUIRE(delivery.has_reason == (reason != NULL));
	REQUIRE(delivery.state > MQ_NOT_PENDING && delivery.state <= MQ_DEAD);
}

static void
read_payload(const MqRecord *record)
{
	const void *payload = mq_record_payload(record);

	touch(mq_record_route(record), sizeof(MqRoute));
	if (record->type == MQ_RECORD_MESSAGE || record->type == MQ_RECORD_COPY)
		read_message(record);
	else if (record->type == MQ_RECORD_PENDING)
		read_delivery(record);
	else if (record->type == MQ_RECORD_VERDICT)
		touch(payload, sizeof(MqVerdictHead));
	else if (record->type == MQ_RECORD_TOPIC)
		REQUIRE(strlen(((const MqTopicHead *) payload)->name) < NAMEDATALEN);

	mq_foreach_op(op, record)
	{
		touch(op, mq_op_size(op));
		REQUIRE(strlen(mq_op_name(op)) < NAMEDATALEN);
		(void) mq_op_version(record, op);
	}
}

int
LLVMFuzzerTestOneInput(const uint8 *data, size_t size)
{
	MqRecord *record;

	if (size < sizeof(MqRecord))
		return 0;
	record = exact_copy(data, size);

	/* The decoder's callers make sure of this much. */
	if (record->size <= size && mq_record_is_unknown(record))
		REQUIRE(mq_record_problem(record));
	else if (record->size <= size)
		(void) mq_record_problem(record);

	record->size = size;
	mq_record_seal(record);
	if (!mq_record_problem(record))
	{
		read_payload(record);
		((char *) record)[record->xid % size] ^= 1 << record->topic % 8;
		REQUIRE(record->size > size || mq_record_problem(record));
	}
	free(record);
	return 0;
}
