/*
 * stream.h
 *	  Functions that return messages one row at a time.
 */
#ifndef MQ_STREAM_H
#define MQ_STREAM_H

#include "fmgr.h"
#include "utils/snapshot.h"

#include "backend/read/bounds.h"
#include "datum/row.h"

#define MQ_MAX_LEADING_COLUMNS 4
#define MQ_MAX_STREAM_COLUMNS (MQ_MAX_LEADING_COLUMNS + MQ_COLUMNS)

/* The start of a function's own state. */
typedef struct MqStream
{
	MqRowSource source;

	/* The plan node sets these after begin(), from the query. */
	MqReadMode mode;
	int first_due;	/* if not 0, the query keeps only so many, by due_at */
	int64 accepted; /* the rows so far that met its conditions */
	List *
		searches; /* of MqBodySearch: the query drops the rows that fail one */
} MqStream;

typedef struct MqStreamKind
{
	PGFunction function;
	int leading_columns; /* before those of mq_message */

	/* Copies what it needs of the arguments, to the current context. */
	MqStream *(*begin)(FunctionCallInfo fcinfo);

	/* Called in a context that lasts one row. */
	bool (*next)(MqStream *stream, Snapshot snapshot, Datum *values,
				 bool *nulls);

	/*
	 * Only for a function whose rows are consumed as they are read, and which is
	 * therefore never run again for a rescan.  Not called after an error.
	 */
	void (*end)(MqStream *stream);
} MqStreamKind;

extern Datum mq_stream_call(const MqStreamKind *kind, FunctionCallInfo fcinfo);

#endif
