/*
 * sql_read.h
 *	  mq_messages and mq_find_key, one row at a time.
 */
#ifndef MQ_SQL_READ_H
#define MQ_SQL_READ_H

#include "fmgr.h"

#include "api/row.h"
#include "backend/lookup.h"
#include "backend/scan.h"

typedef struct MqStream
{
	MqScan *scan; /* or else */
	MqLookup *lookup;
	int64 remaining;
	MqRowSource source;
} MqStream;

extern PGDLLEXPORT Datum mq_messages(PG_FUNCTION_ARGS);
extern PGDLLEXPORT Datum mq_find_key(PG_FUNCTION_ARGS);
extern MqStream *mq_stream_begin(FunctionCallInfo fcinfo, bool by_key);
extern bool mq_stream_next(MqStream *stream, Snapshot snapshot,
						   MqMessage *message);

#endif
