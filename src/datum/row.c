/*
 * row.c
 *	  Between messages and rows of the type mq_message.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "catalog/pg_type.h"
#include "optimizer/optimizer.h"
#include "port/pg_bitutils.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "backend/read/filter.h"
#include "compat.h"
#include "datum/args.h"
#include "datum/row.h"
#include "fault.h"
#include "log/read/reader.h"

static const struct
{
	const char *name;
	Oid type;
} columns[MQ_COLUMNS] = {
	{"id", UUIDOID},
	{"topic", TEXTOID},
	{"queue", INT4OID},
	{"queue_offset", INT8OID},
	{"key", TEXTOID},
	{"extra_keys", TEXTARRAYOID},
	{"tag", TEXTOID},
	{"headers", JSONBOID},
	{"body", TEXTOID},
	{"body_bytes", BYTEAOID},
	{"sent_at", TIMESTAMPTZOID},
	{"stored_at", TIMESTAMPTZOID},
	{"attempt", INT4OID},
	{"log_offset", INT8OID},
};

const char *
mq_column_name(MqColumn column)
{
	return columns[column].name;
}

Oid
mq_column_type(MqColumn column)
{
	return columns[column].type;
}

/* A bit for each column that an expression reads of a relation. */
uint32
mq_columns_used(Node *expression, Index varno)
{
	Bitmapset *used = NULL;
	uint32 bits = 0;

	pull_varattnos(expression, varno, &used);
	for (int i = 0; i < MQ_COLUMNS; i++)
		if (bms_is_member(i + 1 - FirstLowInvalidHeapAttributeNumber, used))
			bits |= 1U << i;
	return bms_is_member(-FirstLowInvalidHeapAttributeNumber, used) ?
			   MQ_ALL_COLUMNS :
			   bits;
}

void
mq_add_column_definitions(StringInfo sql)
{
	for (int i = 0; i < MQ_COLUMNS; i++)
		appendStringInfo(sql, "%s%s %s", i > 0 ? ", " : "", columns[i].name,
						 format_type_be_qualified(columns[i].type));
}

/* Whether the columns from one on are exactly those of mq_message. */
bool
mq_has_message_columns(TupleDesc descriptor, int first)
{
	if (descriptor->natts != first + MQ_COLUMNS)
		return false;
	for (int i = 0; i < MQ_COLUMNS; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(descriptor, first + i);

		if (attribute->attisdropped || attribute->atttypid != columns[i].type)
			return false;
	}
	return true;
}

void
mq_check_message_columns(TupleDesc descriptor, int first)
{
	if (!mq_has_message_columns(descriptor, first))
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg(
				 "the columns of a topic, or of the type mq_message, have been changed"),
			 errhint(
				 "Topics must have the columns that mq_create_topic() gives them.")));
}

static Datum
text_of(const char *bytes, size_t length)
{
	return PointerGetDatum(cstring_to_text_with_len(bytes, length));
}

static Datum
extra_keys_of(const MqMessage *message)
{
	Datum keys[MQ_MAX_EXTRA_KEYS];
	int count = 0;

	mq_foreach_extra_key(key, message)
		keys[count++] = CStringGetTextDatum(key);
	return PointerGetDatum(
		construct_array(keys, count, TEXTOID, -1, false, TYPALIGN_INT));
}

static uint32
null_columns(const MqMessage *message)
{
	return (message->is_own_send ? MQ_ASSIGNED_AT_COMMIT : 0) |
		   (uint32) !message->key << MQ_COL_KEY |
		   (uint32) !message->extra_keys << MQ_COL_EXTRA_KEYS |
		   (uint32) !message->tag << MQ_COL_TAG |
		   (uint32) !message->headers << MQ_COL_HEADERS |
		   (uint32) (message->address.queue < 0) << MQ_COL_QUEUE_OFFSET |
		   1U << (message->head.flags & MQ_BINARY_BODY ? MQ_COL_BODY :
														 MQ_COL_BODY_BYTES);
}

/* Copies all it needs.  The columns that are not needed are NULL. */
void
mq_row_of(const MqMessage *message, const MqRowSource *source, Datum *values,
		  bool *nulls)
{
	uint32 present = source->columns & MQ_ALL_COLUMNS & ~null_columns(message);

	MQ_FAULT("row_before");
	memset(nulls, true, MQ_COLUMNS * sizeof(bool));
	for (uint32 rest = present; rest != 0; rest &= rest - 1)
		nulls[pg_rightmost_one_pos32(rest)] = false;

	values[MQ_COL_TOPIC] = source->topic;
	values[MQ_COL_QUEUE] = Int32GetDatum(message->head.queue);
	values[MQ_COL_QUEUE_OFFSET] = Int64GetDatum(message->address.offset);
	values[MQ_COL_SENT_AT] = TimestampTzGetDatum(message->head.sent_at);
	values[MQ_COL_STORED_AT] = TimestampTzGetDatum(message->stored_at);
	values[MQ_COL_ATTEMPT] = Int32GetDatum(source->attempt);
	values[MQ_COL_LOG_OFFSET] = Int64GetDatum(message->address.position);
	if (present & 1U << MQ_COL_ID)
		values[MQ_COL_ID] = PointerGetDatum(
			memcpy(palloc(UUID_LEN), &message->head.id, UUID_LEN));
	if (present & 1U << MQ_COL_KEY)
		values[MQ_COL_KEY] = text_of(message->key, message->head.key_length);
	if (present & 1U << MQ_COL_EXTRA_KEYS)
		values[MQ_COL_EXTRA_KEYS] = extra_keys_of(message);
	if (present & 1U << MQ_COL_TAG)
		values[MQ_COL_TAG] = text_of(message->tag, message->head.tag_length);
	if (present & 1U << MQ_COL_HEADERS)
		values[MQ_COL_HEADERS] = PointerGetDatum(mq_message_headers(message));
	if (present & MQ_BODY_COLUMNS)
		values[MQ_COL_BODY] = values[MQ_COL_BODY_BYTES] =
			text_of(message->body, message->head.body_length);
	mq_confirm_message(message);
}

void
mq_set_body(MqSend *send, const char *body, size_t length, bool binary)
{
	send->message.body = body;
	send->message.head.body_length = length;
	if (binary)
		send->message.head.flags |= MQ_BINARY_BODY;
}

/* From the columns body and body_bytes. */
void
mq_set_either_body(MqSend *send, NullableDatum text, NullableDatum bytes)
{
	struct varlena *body;

	if (!text.isnull && !bytes.isnull)
		mq_invalid_argument(errmsg("cannot give both body and body_bytes"));
	body = PG_DETOAST_DATUM_PACKED(
		mq_required(bytes.isnull ? text : bytes, "body or body_bytes"));
	mq_set_body(send, VARDATA_ANY(body), VARSIZE_ANY_EXHDR(body),
				!bytes.isnull);
}

/*
 * This and the following leave the message as it is if the argument is NULL.
 */
void
mq_set_key(MqSend *send, NullableDatum key, Oid type)
{
	int length;

	if (key.isnull)
		return;
	send->message.key = mq_key_arg(key, type, &length);
	mq_check_key_length(length, "key");
	send->message.head.key_length = length;
	send->message.head.flags |= MQ_HAS_KEY;
}

void
mq_set_tag(MqSend *send, NullableDatum tag)
{
	text *value;

	if (tag.isnull)
		return;
	value = DatumGetTextPP(tag.value);
	mq_check_key_length(VARSIZE_ANY_EXHDR(value), "tag");
	send->message.tag = VARDATA_ANY(value);
	send->message.head.tag_length = VARSIZE_ANY_EXHDR(value);
	send->message.head.flags |= MQ_HAS_TAG;
}

void
mq_set_headers(MqSend *send, NullableDatum headers)
{
	Jsonb *value;
	uint32 length;

	if (headers.isnull)
		return;
	value = DatumGetJsonbP(headers.value);
	length = VARSIZE(value) - VARHDRSZ;
	if (!JB_ROOT_IS_OBJECT(value))
		mq_invalid_argument(errmsg("headers must be a JSON object"));
	if (length > MQ_MAX_HEADERS_BYTES)
		ereport(
			ERROR,
			(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
			 errmsg(
				 "headers of %u bytes are larger than the limit of %d bytes",
				 length, MQ_MAX_HEADERS_BYTES),
			 errhint("Put large values into the body.")));
	send->message.headers = VARDATA(value);
	send->message.head.headers_length = length;
}

void
mq_set_extra_keys(MqSend *send, NullableDatum keys)
{
	StringInfoData bytes;
	Datum *elements;
	int count;

	if (keys.isnull)
		return;
	elements = mq_array_arg(keys, "extra_keys", &count);
	if (count > MQ_MAX_EXTRA_KEYS)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("%d extra keys are more than the limit of %d",
							   count, MQ_MAX_EXTRA_KEYS)));
	initStringInfo(&bytes);
	for (int i = 0; i < count; i++)
	{
		text *key = DatumGetTextPP(elements[i]);

		mq_check_key_length(VARSIZE_ANY_EXHDR(key), "extra key");
		appendBinaryStringInfo(&bytes, VARDATA_ANY(key),
							   VARSIZE_ANY_EXHDR(key));
		appendStringInfoChar(&bytes, '\0');
	}
	send->message.extra_keys = bytes.data;
	send->message.head.extra_keys_length = bytes.len;
	send->message.head.flags |= MQ_HAS_EXTRA_KEYS;
}
