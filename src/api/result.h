/*
 * result.h
 *	  Returning a set of rows all at once.
 */
#ifndef MQ_RESULT_H
#define MQ_RESULT_H

#include "funcapi.h"

#include "datum/row.h"

#define MQ_MAX_RESULT_COLUMNS 24

typedef struct MqResult
{
	ReturnSetInfo *set;
	MemoryContext row_context;
	int count;
	Datum values[MQ_MAX_RESULT_COLUMNS];
	bool nulls[MQ_MAX_RESULT_COLUMNS];
} MqResult;

extern void mq_result_begin(MqResult *result, FunctionCallInfo fcinfo);
extern void mq_result_add(MqResult *result, Datum value, bool is_null);
extern void mq_result_int(MqResult *result, int32 value, bool is_null);
extern void mq_result_bigint(MqResult *result, int64 value);
extern void mq_result_text(MqResult *result, const char *value);
extern void mq_result_time(MqResult *result, TimestampTz value);
extern void mq_result_message(MqResult *result, const MqMessage *message,
							  Datum topic, int32 attempt);
extern void mq_result_end_row(MqResult *result);

#endif
