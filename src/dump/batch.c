/*
 * batch.c
 *	  Many queued messages in one row of a dump.
 *
 * COPY spends far more on a row and its columns than on their bytes.  So
 * messages that follow each other share a row, as one text.  For each it has:
 *
 *	  its Head, in hex
 *	  its key, tag, extra keys, headers and body, as far as it has them
 *
 * The parts are text, so that the server converts them to another encoding; a
 * binary body is in hex.  Conversion changes their lengths, so each ends in a
 * separator instead, which COPY need not escape.  A message that contains the
 * separator, or is large, has a row of its own.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "port/pg_bswap.h"
#include "utils/builtins.h"
#include "utils/jsonb.h"
#include "utils/timestamp.h"

#include "backend/read/filter.h"
#include "compat.h"
#include "datum/args.h"
#include "datum/row.h"
#include "dump/batch.h"
#include "log/read/reader.h"
#include "shared/topic.h"

#define SEPARATOR '\x1f'

/* A batch is copied several times, and should stay in the processor's cache. */
#define BATCH_BYTES (16 * 1024)

#define HAS_KEY 0x01
#define HAS_TAG 0x02
#define HAS_EXTRA_KEYS 0x04
#define HAS_HEADERS 0x08
#define IS_BINARY 0x10
#define ALL_FLAGS 0x1f

/* The numbers are big-endian. */
typedef struct Head
{
	pg_uuid_t id;
	uint64 sent_at;
	uint64 stored_at;
	uint16 queue;
	uint8 extra_keys; /* how many */
	uint8 flags;
} Head;

#define HEAD_BYTES (offsetof(Head, flags) + 1)

typedef struct Parser
{
	const char *at;
	const char *end;
} Parser;

void
mq_batcher_init(MqBatcher *batcher, MqItemSink out)
{
	*batcher = (MqBatcher){.out = out};
	initStringInfo(&batcher->text);
	batcher->text.len = VARHDRSZ;
}

static bool
has_separator(const char *part, size_t length)
{
	return part && memchr(part, SEPARATOR, length);
}

/* Headers need no look: JSON writes the separator as an escape. */
static bool
can_share_row(const MqMessage *message)
{
	const MqMessageHead *head = &message->head;

	return mq_content_bytes(head) < (uint64) BATCH_BYTES &&
		   !has_separator(message->key, head->key_length) &&
		   !has_separator(message->tag, head->tag_length) &&
		   !has_separator(message->extra_keys, head->extra_keys_length) &&
		   ((head->flags & MQ_BINARY_BODY) ||
			!has_separator(message->body, head->body_length));
}

static void
add_hex(StringInfo text, const char *bytes, int length)
{
	enlargeStringInfo(text, 2 * length);
	text->len += hex_encode(bytes, length, text->data + text->len);
}

static void
add_part(StringInfo text, const char *part, int length)
{
	if (!part)
		return;
	appendBinaryStringInfoNT(text, part, length);
	appendStringInfoCharMacro(text, SEPARATOR);
}

static void
add_message(StringInfo text, const MqMessage *message)
{
	bool is_binary = (message->head.flags & MQ_BINARY_BODY) != 0;
	Head head = {.id = message->head.id,
				 .sent_at = pg_hton64(message->head.sent_at),
				 .stored_at = pg_hton64(message->stored_at),
				 .queue = pg_hton16(message->head.queue),
				 .flags = (message->key ? HAS_KEY : 0) |
						  (message->tag ? HAS_TAG : 0) |
						  (message->extra_keys ? HAS_EXTRA_KEYS : 0) |
						  (message->headers ? HAS_HEADERS : 0) |
						  (is_binary ? IS_BINARY : 0)};

	mq_foreach_extra_key(key, message)
		head.extra_keys++;
	add_hex(text, (const char *) &head, HEAD_BYTES);
	add_part(text, message->key, message->head.key_length);
	add_part(text, message->tag, message->head.tag_length);
	mq_foreach_extra_key(key, message)
		add_part(text, key, strlen(key));
	if (message->headers)
	{
		Jsonb *headers = mq_message_headers(message);

		(void) JsonbToCString(text, &headers->root, VARSIZE(headers));
		appendStringInfoChar(text, SEPARATOR);
	}
	if (is_binary)
	{
		add_hex(text, message->body, message->head.body_length);
		appendStringInfoChar(text, SEPARATOR);
	}
	else
		add_part(text, message->body, message->head.body_length);
	mq_confirm_message(message);
}

static void
flush(MqBatcher *batcher)
{
	MqItem item = mq_new_item(MQ_ITEM_BATCH, MQ_NONE);

	if (batcher->count == 0)
		return;
	SET_VARSIZE(batcher->text.data, batcher->text.len);
	item.batch = (const text *) batcher->text.data;
	item.number = batcher->count;
	mq_put_item(&batcher->out, &item);
	batcher->text.len = VARHDRSZ;
	batcher->count = 0;
}

/* The items keep their order.  Leaves garbage behind. */
void
mq_batcher_put(MqBatcher *batcher, const MqItem *item)
{
	if (item->kind != MQ_ITEM_QUEUED || OidIsValid(item->relation) ||
		!can_share_row(item->message))
	{
		flush(batcher);
		mq_put_item(&batcher->out, item);
		return;
	}
	add_message(&batcher->text, item->message);
	batcher->count++;
	if (batcher->text.len >= BATCH_BYTES)
		flush(batcher);
}

static void
refuse_batch(void)
{
	mq_invalid_argument(errmsg("invalid batch of messages"),
						errhint("The dump has been changed, or cut short."));
}

/* The next part; its separator is passed. */
static const char *
next_part(Parser *parser, size_t *length)
{
	const char *part = parser->at;
	const char *end = memchr(part, SEPARATOR, parser->end - part);

	if (!end)
		refuse_batch();
	*length = end - part;
	parser->at = end + 1;
	return part;
}

static NullableDatum
next_text(Parser *parser, bool is_present)
{
	const char *part;
	size_t length;

	if (!is_present)
		return (NullableDatum){.isnull = true};
	part = next_part(parser, &length);
	return (NullableDatum){
		.value = PointerGetDatum(cstring_to_text_with_len(part, length))};
}

/* hex_decode() would skip white space, and leave some of it unset. */
static Head
next_head(Parser *parser)
{
	Head head;

	if ((size_t) (parser->end - parser->at) < 2 * HEAD_BYTES ||
		hex_decode(parser->at, 2 * HEAD_BYTES, (char *) &head) != HEAD_BYTES)
		refuse_batch();
	parser->at += 2 * HEAD_BYTES;
	head.sent_at = pg_ntoh64(head.sent_at);
	head.stored_at = pg_ntoh64(head.stored_at);
	head.queue = pg_ntoh16(head.queue);
	if ((head.flags & ~ALL_FLAGS) || head.queue >= MQ_MAX_QUEUES ||
		(head.extra_keys > 0 && !(head.flags & HAS_EXTRA_KEYS)) ||
		!IS_VALID_TIMESTAMP((TimestampTz) head.stored_at) ||
		!(IS_VALID_TIMESTAMP((TimestampTz) head.sent_at) ||
		  TIMESTAMP_NOT_FINITE((TimestampTz) head.sent_at)))
		refuse_batch();
	return head;
}

static void
read_extra_keys(Parser *parser, int count, MqSend *send)
{
	Datum keys[PG_UINT8_MAX];

	for (int i = 0; i < count; i++)
		keys[i] = next_text(parser, true).value;
	mq_set_extra_keys(send, (NullableDatum){
								.value = PointerGetDatum(
									construct_array(keys, count, TEXTOID, -1,
													false, TYPALIGN_INT))});
}

static void
read_headers(Parser *parser, MqSend *send)
{
	size_t length;
	const char *json = next_part(parser, &length);

	mq_set_headers(send, (NullableDatum){
							 .value = DirectFunctionCall1(
								 jsonb_in,
								 CStringGetDatum(pnstrdup(json, length)))});
}

static void
read_body(Parser *parser, bool is_binary, MqSend *send)
{
	size_t length;
	const char *body = next_part(parser, &length);

	if (is_binary)
	{
		char *bytes = palloc(length / 2 + 1);

		length = hex_decode(body, length, bytes);
		body = bytes;
	}
	mq_set_body(send, body, length, is_binary);
}

/* Checks each message as a row of its own would be.  Leaves garbage behind. */
void
mq_unbatch(const MqItem *batch, void (*put)(const MqItem *item))
{
	Parser parser = {.at = VARDATA_ANY(batch->batch)};

	parser.end = parser.at + VARSIZE_ANY_EXHDR(batch->batch);
	for (int64 i = 0; i < batch->number; i++)
	{
		Head head = next_head(&parser);
		MqSend send = {.message = {.head = {.id = head.id,
											.sent_at = head.sent_at,
											.queue = head.queue},
								   .stored_at = head.stored_at}};
		MqItem item;

		CHECK_FOR_INTERRUPTS();
		mq_set_key(&send, next_text(&parser, head.flags & HAS_KEY), TEXTOID);
		mq_set_tag(&send, next_text(&parser, head.flags & HAS_TAG));
		if (head.flags & HAS_EXTRA_KEYS)
			read_extra_keys(&parser, head.extra_keys, &send);
		if (head.flags & HAS_HEADERS)
			read_headers(&parser, &send);
		read_body(&parser, head.flags & IS_BINARY, &send);
		item = mq_message_item(MQ_ITEM_QUEUED, &send.message);
		put(&item);
	}
	if (parser.at != parser.end)
		refuse_batch();
}
