/*
 * row.h
 *	  Between messages and rows of the type mq_message.
 */
#ifndef MQ_ROW_H
#define MQ_ROW_H

#include "access/tupdesc.h"
#include "lib/stringinfo.h"

#include "backend/send/send.h"

typedef enum MqColumn
{
	MQ_COL_ID,
	MQ_COL_TOPIC,
	MQ_COL_QUEUE,
	MQ_COL_QUEUE_OFFSET,
	MQ_COL_KEY,
	MQ_COL_EXTRA_KEYS,
	MQ_COL_TAG,
	MQ_COL_HEADERS,
	MQ_COL_BODY,
	MQ_COL_BODY_BYTES,
	MQ_COL_SENT_AT,
	MQ_COL_STORED_AT,
	MQ_COL_ATTEMPT,
	MQ_COL_LOG_OFFSET,
	MQ_COLUMNS
} MqColumn;

#define MQ_ALL_COLUMNS ((1U << MQ_COLUMNS) - 1)
#define MQ_BODY_COLUMNS (1U << MQ_COL_BODY | 1U << MQ_COL_BODY_BYTES)
#define MQ_ASSIGNED_AT_COMMIT \
	(1U << MQ_COL_QUEUE_OFFSET | 1U << MQ_COL_STORED_AT | \
	 1U << MQ_COL_LOG_OFFSET)

/* What a row has that its message has not, and the columns that are needed. */
typedef struct MqRowSource
{
	Datum topic;
	int32 attempt;
	uint32 columns;
} MqRowSource;

extern const char *mq_column_name(MqColumn column);
extern Oid mq_column_type(MqColumn column);
extern uint32 mq_columns_used(Node *expression, Index varno);
extern void mq_add_column_definitions(StringInfo sql);
extern bool mq_has_message_columns(TupleDesc descriptor, int first);
extern void mq_check_message_columns(TupleDesc descriptor, int first);
extern void mq_row_of(const MqMessage *message, const MqRowSource *source,
					  Datum *values, bool *nulls);

extern void mq_set_body(MqSend *send, const char *body, size_t length,
						bool binary);
extern void mq_set_either_body(MqSend *send, NullableDatum text,
							   NullableDatum bytes);
extern void mq_set_key(MqSend *send, NullableDatum key, Oid type);
extern void mq_set_tag(MqSend *send, NullableDatum tag);
extern void mq_set_headers(MqSend *send, NullableDatum headers);
extern void mq_set_extra_keys(MqSend *send, NullableDatum keys);

#endif
