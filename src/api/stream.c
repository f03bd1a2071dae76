/*
 * stream.c
 *	  Functions that return messages one row at a time.
 *
 * In FROM, stream_node.c usually runs them without calling them.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "executor/executor.h"
#include "funcapi.h"
#include "utils/snapmgr.h"

#include "api/stream.h"

typedef struct Call
{
	const MqStreamKind *kind;
	MqStream *stream;
} Call;

static void
end_call(Datum argument)
{
	const Call *call = (const Call *) DatumGetPointer(argument);

	if (call->kind->end)
		call->kind->end(call->stream);
}

/* The body of such a function. */
Datum
mq_stream_call(const MqStreamKind *kind, FunctionCallInfo fcinfo)
{
	Datum values[MQ_MAX_STREAM_COLUMNS];
	bool nulls[MQ_MAX_STREAM_COLUMNS];
	FuncCallContext *context;
	ExprContext *expressions;
	Call *call;

	if (SRF_IS_FIRSTCALL())
	{
		MemoryContext caller;

		context = SRF_FIRSTCALL_INIT();
		caller = MemoryContextSwitchTo(context->multi_call_memory_ctx);
		if (get_call_result_type(fcinfo, NULL, &context->tuple_desc) !=
			TYPEFUNC_COMPOSITE)
			elog(ERROR, "return type must be a row type");
		mq_check_message_columns(context->tuple_desc, kind->leading_columns);
		BlessTupleDesc(context->tuple_desc);
		call = context->user_fctx = palloc(sizeof(Call));
		*call = (Call){kind, kind->begin(fcinfo)};
		MemoryContextSwitchTo(caller);

		/* For a caller that stops early.  It runs before the state is freed. */
		expressions = ((ReturnSetInfo *) fcinfo->resultinfo)->econtext;
		RegisterExprContextCallback(expressions, end_call,
									PointerGetDatum(call));
	}
	context = SRF_PERCALL_SETUP();
	call = context->user_fctx;
	if (!kind->next(call->stream, GetActiveSnapshot(), values, nulls))
	{
		expressions = ((ReturnSetInfo *) fcinfo->resultinfo)->econtext;
		UnregisterExprContextCallback(expressions, end_call,
									  PointerGetDatum(call));
		end_call(PointerGetDatum(call));
		SRF_RETURN_DONE(context);
	}
	SRF_RETURN_NEXT(context,
					HeapTupleGetDatum(
						heap_form_tuple(context->tuple_desc, values, nulls)));
}
