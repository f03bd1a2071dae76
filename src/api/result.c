/*
 * result.c
 *	  Returning a set of rows all at once.
 *
 * Values are added from left to right, and their memory goes with the row.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"
#include "utils/tuplestore.h"

#include "api/result.h"

void
mq_result_begin(MqResult *result, FunctionCallInfo fcinfo)
{
	InitMaterializedSRF(fcinfo, 0);
	result->set = (ReturnSetInfo *) fcinfo->resultinfo;
	result->row_context = AllocSetContextCreate(CurrentMemoryContext,
												"mqstore row",
												ALLOCSET_DEFAULT_SIZES);
	result->count = 0;
}

void
mq_result_add(MqResult *result, Datum value, bool is_null)
{
	Assert(result->count < MQ_MAX_RESULT_COLUMNS);
	result->values[result->count] = value;
	result->nulls[result->count++] = is_null;
}

void
mq_result_int(MqResult *result, int32 value, bool is_null)
{
	mq_result_add(result, Int32GetDatum(value), is_null);
}

void
mq_result_bigint(MqResult *result, int64 value)
{
	mq_result_add(result, Int64GetDatum(value), false);
}

void
mq_result_text(MqResult *result, const char *value)
{
	MemoryContext caller = MemoryContextSwitchTo(result->row_context);

	mq_result_add(result, value ? CStringGetTextDatum(value) : (Datum) 0,
				  !value);
	MemoryContextSwitchTo(caller);
}

/* The store's ways of saying "no such time" become NULL. */
void
mq_result_time(MqResult *result, TimestampTz value)
{
	mq_result_add(result, TimestampTzGetDatum(value),
				  value == 0 || TIMESTAMP_NOT_FINITE(value));
}

void
mq_result_message(MqResult *result, const MqMessage *message, Datum topic,
				  int32 attempt)
{
	MemoryContext caller = MemoryContextSwitchTo(result->row_context);

	mq_row_of(message, &(MqRowSource){topic, attempt, MQ_ALL_COLUMNS},
			  &result->values[result->count], &result->nulls[result->count]);
	result->count += MQ_COLUMNS;
	MemoryContextSwitchTo(caller);
}

void
mq_result_end_row(MqResult *result)
{
	if (result->count != result->set->setDesc->natts)
		elog(ERROR, "the function's declaration does not match the library");
	tuplestore_putvalues(result->set->setResult, result->set->setDesc,
						 result->values, result->nulls);
	MemoryContextReset(result->row_context);
	result->count = 0;
}
