/*
 * state_row.c
 *	  Between a dump's items and rows of mq_dump.state.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "mb/pg_wchar.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "compat.h"
#include "datum/args.h"
#include "datum/row.h"
#include "dump/state_row.h"
#include "schema/extension.h"

/* Far beyond any count, and low enough to be added to an offset. */
#define MAX_COUNT (PG_INT64_MAX / 8)

enum
{
	COL_TOPIC,
	COL_LINE,
	COL_KIND,
	COL_GROUP,
	COL_CONSUMER,
	COL_QUEUE,
	COL_RANK,
	COL_NUMBER,
	COL_ID,
	COL_DUE_AT,
	COL_CHANGED_AT,
	COL_ATTEMPT,
	COL_FAILURES,
	COL_REASON,
	COL_INEXACT,
	COL_KEY,
	COL_EXTRA_KEYS,
	COL_TAG,
	COL_HEADERS,
	COL_BODY,
	COL_BODY_BYTES,
	COL_SENT_AT,
	COL_STORED_AT,
	COL_TOPIC_NAME,
	COL_KEY_ENCODING,
	COLUMNS
};

static const Oid column_types[COLUMNS] = {
	[COL_TOPIC] = REGCLASSOID,
	[COL_LINE] = INT8OID,
	[COL_KIND] = TEXTOID,
	[COL_GROUP] = TEXTOID,
	[COL_CONSUMER] = TEXTOID,
	[COL_QUEUE] = INT4OID,
	[COL_RANK] = INT8OID,
	[COL_NUMBER] = INT8OID,
	[COL_ID] = UUIDOID,
	[COL_DUE_AT] = TIMESTAMPTZOID,
	[COL_CHANGED_AT] = TIMESTAMPTZOID,
	[COL_ATTEMPT] = INT4OID,
	[COL_FAILURES] = INT4OID,
	[COL_REASON] = TEXTOID,
	[COL_INEXACT] = BOOLOID,
	[COL_KEY] = TEXTOID,
	[COL_EXTRA_KEYS] = TEXTARRAYOID,
	[COL_TAG] = TEXTOID,
	[COL_HEADERS] = JSONBOID,
	[COL_BODY] = TEXTOID,
	[COL_BODY_BYTES] = BYTEAOID,
	[COL_SENT_AT] = TIMESTAMPTZOID,
	[COL_STORED_AT] = TIMESTAMPTZOID,
	[COL_TOPIC_NAME] = TEXTOID,
	[COL_KEY_ENCODING] = TEXTOID,
};

/* Those from COL_KEY to COL_SENT_AT, in mq_message. */
static const MqColumn message_columns[] = {MQ_COL_KEY,	  MQ_COL_EXTRA_KEYS,
										   MQ_COL_TAG,	  MQ_COL_HEADERS,
										   MQ_COL_BODY,	  MQ_COL_BODY_BYTES,
										   MQ_COL_SENT_AT};

/* What an item of some kind cannot do without. */
#define GROUP 0x01
#define QUEUE 0x02
#define RANK 0x04
#define NUMBER 0x08
#define ID 0x10
#define MESSAGE 0x20
#define DELIVERY 0x40
#define TOPIC 0x80
#define BATCH 0x100

static const struct
{
	const char *name;
	int needs;
} kinds[MQ_ITEM_KINDS] = {
	[MQ_ITEM_QUEUE] = {"queue", QUEUE | RANK | NUMBER | ID},
	[MQ_ITEM_TAIL] = {"tail", QUEUE | RANK | NUMBER | ID},
	[MQ_ITEM_GROUP] = {"group", GROUP},
	[MQ_ITEM_QUEUED] = {"queued", QUEUE | ID | MESSAGE},
	[MQ_ITEM_DELAYED] = {"delayed", QUEUE | ID | MESSAGE},
	[MQ_ITEM_LEFT_OVER] = {"held", QUEUE | ID | MESSAGE},
	[MQ_ITEM_BOOKMARK] = {"bookmark", GROUP | QUEUE | RANK | NUMBER},
	[MQ_ITEM_PASSED] = {"passed", GROUP | QUEUE | RANK | NUMBER},
	[MQ_ITEM_RETRYING] = {"retrying", GROUP | QUEUE | ID | DELIVERY},
	[MQ_ITEM_DEAD] = {"dead", GROUP | QUEUE | ID | DELIVERY},
	[MQ_ITEM_END] = {"end", NUMBER | ID},
	[MQ_ITEM_TOPIC] = {"topic", TOPIC | NUMBER},
	[MQ_ITEM_NOTE] = {"note", 0},
	[MQ_ITEM_STRETCH] = {"stretch", QUEUE | NUMBER},
	[MQ_ITEM_LEFT_OVER_AT] = {"held at", QUEUE | RANK},
	[MQ_ITEM_BATCH] = {"batch", NUMBER | BATCH},
};

typedef struct Values
{
	Datum values[COLUMNS];
	bool nulls[COLUMNS];
} Values;

static void
check_columns(TupleDesc descriptor)
{
	bool is_same = descriptor->natts == COLUMNS;

	if (!is_same && !mq_extension_is_updated())
		mq_report_update_needed();
	for (int i = 0; is_same && i < COLUMNS; i++)
		is_same = TupleDescAttr(descriptor, i)->atttypid == column_types[i];
	if (!is_same)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("the columns of table \"%s\" have been changed",
							   "mq_dump.state")));
}

static void
set(Values *row, int column, Datum value, bool is_present)
{
	row->values[column] = value;
	row->nulls[column] = !is_present;
}

static void
set_text(Values *row, int column, const char *text)
{
	set(row, column, text ? CStringGetTextDatum(text) : 0, text != NULL);
}

static void
set_message(Values *row, const MqMessage *message)
{
	Datum values[MQ_COLUMNS] = {0};
	bool nulls[MQ_COLUMNS];

	memset(nulls, true, sizeof(nulls));
	if (message)
		mq_row_of(message, &(MqRowSource){.columns = MQ_ALL_COLUMNS}, values,
				  nulls);
	for (int i = COL_KEY; i <= COL_SENT_AT; i++)
		set(row, i, values[message_columns[i - COL_KEY]],
			!nulls[message_columns[i - COL_KEY]]);
	set(row, COL_STORED_AT,
		TimestampTzGetDatum(message ? message->stored_at : 0),
		message && message->stored_at != 0);
}

HeapTuple
mq_tuple_of_item(const MqItem *item, TupleDesc descriptor)
{
	int needs = kinds[item->kind].needs;
	Values row;

	check_columns(descriptor);
	set(&row, COL_TOPIC, ObjectIdGetDatum(item->relation),
		OidIsValid(item->relation));
	set(&row, COL_LINE, Int64GetDatum(item->line), item->line != 0);
	set_text(&row, COL_TOPIC_NAME, item->topic);
	set_text(&row, COL_KEY_ENCODING, item->key_encoding);
	set_text(&row, COL_KIND, kinds[item->kind].name);
	set_text(&row, COL_GROUP, item->group);
	set_text(&row, COL_CONSUMER, item->consumer);
	set(&row, COL_QUEUE, Int32GetDatum(item->queue), needs & QUEUE);
	set(&row, COL_RANK, Int64GetDatum(item->rank), item->rank != MQ_NONE);
	set(&row, COL_NUMBER, Int64GetDatum(item->number),
		item->number != MQ_NONE);
	set(&row, COL_ID, PointerGetDatum(&item->id), needs & ID);
	set(&row, COL_DUE_AT, TimestampTzGetDatum(item->due_at),
		item->due_at != 0);
	set(&row, COL_CHANGED_AT, TimestampTzGetDatum(item->changed_at),
		item->changed_at != 0);
	set(&row, COL_ATTEMPT, Int32GetDatum(item->attempt), needs & DELIVERY);
	set(&row, COL_FAILURES, Int32GetDatum(item->failures), needs & DELIVERY);
	set_text(&row, COL_REASON, item->reason);
	set(&row, COL_INEXACT, BoolGetDatum(true), item->is_inexact);
	set_message(&row, item->message);
	if (needs & BATCH)
		set(&row, COL_BODY, PointerGetDatum(item->batch), true);
	return heap_form_tuple(descriptor, row.values, row.nulls);
}

static NullableDatum
get(const Values *row, int column)
{
	return (NullableDatum){row->values[column], row->nulls[column]};
}

static int64
get_int(const Values *row, int column, const char *what, int min, int max)
{
	NullableDatum value = get(row, column);

	value.value = Int64GetDatum(DatumGetInt32(value.value));
	return mq_integer_arg(value, what, min, max);
}

static int64
get_count(const Values *row, int column, const char *what, bool is_needed,
		  int64 max)
{
	return is_needed || !row->nulls[column] ?
			   mq_integer_arg(get(row, column), what, 0, max) :
			   MQ_NONE;
}

static const char *
get_name(const Values *row, int column, const char *what, bool is_needed)
{
	Name name;

	if (!is_needed && row->nulls[column])
		return NULL;
	name = palloc(sizeof(NameData));
	mq_name_arg(get(row, column), what, name);
	return NameStr(*name);
}

static TimestampTz
get_time(const Values *row, int column, const char *what)
{
	TimestampTz time = mq_optional_time_arg(get(row, column), 0);

	if (TIMESTAMP_NOT_FINITE(time))
		mq_invalid_argument(errmsg("%s must be finite", what));
	return time;
}

static MqItemKind
get_kind(const Values *row)
{
	const char *name = TextDatumGetCString(
		mq_required(get(row, COL_KIND), "kind"));

	for (int kind = 0; kind < MQ_ITEM_KINDS; kind++)
		if (strcmp(kinds[kind].name, name) == 0)
			return kind;
	mq_invalid_argument(errmsg("invalid kind \"%.64s\"", name),
						errhint("The dump may be from a later version."));
}

static void
get_delivery(const Values *row, MqItem *item)
{
	if ((item->rank == MQ_NONE) == (item->number == MQ_NONE))
		mq_invalid_argument(
			errmsg("exactly one of rank and number must be given"));
	item->changed_at = get_time(row, COL_CHANGED_AT, "changed_at");
	item->attempt = get_int(row, COL_ATTEMPT, "attempt", 1, PG_INT32_MAX);
	item->failures = get_int(row, COL_FAILURES, "failures", 0, PG_INT32_MAX);
}

/* It may have grown in another encoding. */
static const char *
get_reason(const Values *row)
{
	char *reason;

	if (row->nulls[COL_REASON])
		return NULL;
	reason = TextDatumGetCString(row->values[COL_REASON]);
	reason[pg_mbcliplen(reason, strlen(reason), MQ_MAX_REASON_BYTES)] = '\0';
	return reason;
}

static void
get_message(const Values *row, const MqItem *item, MqSend *send)
{
	mq_set_either_body(send, get(row, COL_BODY), get(row, COL_BODY_BYTES));
	mq_set_key(send, get(row, COL_KEY), TEXTOID);
	mq_set_extra_keys(send, get(row, COL_EXTRA_KEYS));
	mq_set_tag(send, get(row, COL_TAG));
	mq_set_headers(send, get(row, COL_HEADERS));
	send->message.head.id = item->id;
	send->message.head.queue = item->queue;
	send->message.head.sent_at = DatumGetTimestampTz(
		mq_required(get(row, COL_SENT_AT), "sent_at"));
	send->message.stored_at = get_time(row, COL_STORED_AT, "stored_at");
}

/* Checks all that one row can show.  The result points into the tuple. */
void
mq_item_of_tuple(HeapTuple tuple, TupleDesc descriptor, int queues,
				 MqDumpRow *result)
{
	MqItem *item = &result->item;
	Values row;
	int needs;

	check_columns(descriptor);
	*result = (MqDumpRow){0};
	heap_deform_tuple(tuple, descriptor, row.values, row.nulls);
	if (!row.nulls[COL_TOPIC] || !row.nulls[COL_LINE])
	{
		item->relation = DatumGetObjectId(
			mq_required(get(&row, COL_TOPIC), "topic"));
		item->line = mq_integer_arg(get(&row, COL_LINE), "line", 1, MAX_COUNT);
	}
	item->kind = get_kind(&row);
	needs = kinds[item->kind].needs;
	item->topic = get_name(&row, COL_TOPIC_NAME, "topic_name", needs & TOPIC);
	item->key_encoding = get_name(&row, COL_KEY_ENCODING, "key_encoding",
								  false);
	item->reason = get_reason(&row);
	item->group = get_name(&row, COL_GROUP, "consumer_group", needs & GROUP);
	item->consumer = get_name(&row, COL_CONSUMER, "consumer", false);
	item->rank = get_count(&row, COL_RANK, "rank", needs & RANK, MAX_COUNT);
	item->number = get_count(&row, COL_NUMBER, "number", needs & NUMBER,
							 item->kind <= MQ_ITEM_TAIL ? PG_INT64_MAX :
														  MAX_COUNT);
	item->due_at = get_time(&row, COL_DUE_AT, "due_at");
	item->is_inexact = mq_optional_bool_arg(get(&row, COL_INEXACT), false);
	if (item->kind <= MQ_ITEM_TAIL && item->rank == 0)
		mq_invalid_argument(errmsg("a queue's rank must not be 0"));
	if (needs & QUEUE)
		item->queue = get_int(&row, COL_QUEUE, "queue", 0, queues - 1);
	if (needs & ID)
		item->id = *DatumGetUUIDP(mq_required(get(&row, COL_ID), "id"));
	if (needs & DELIVERY)
		get_delivery(&row, item);
	if (needs & BATCH)
		item->batch = DatumGetTextPP(mq_required(get(&row, COL_BODY), "body"));
	if (needs & MESSAGE)
	{
		get_message(&row, item, &result->send);
		item->message = &result->send.message;
	}
}
