/*
 * stream.c
 *	  Functions that return messages one row at a time.
 *
 * In FROM, stream_node.c usually runs them without calling them.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "funcapi.h"
#include "utils/snapmgr.h"

#include "api/stream.h"

/* The body of such a function. */
Datum
mq_stream_call(const MqStreamKind *kind, FunctionCallInfo fcinfo)
{
	Datum values[MQ_MAX_STREAM_COLUMNS];
	bool nulls[MQ_MAX_STREAM_COLUMNS];
	FuncCallContext *call;

	if (SRF_IS_FIRSTCALL())
	{
		MemoryContext caller;

		call = SRF_FIRSTCALL_INIT();
		caller = MemoryContextSwitchTo(call->multi_call_memory_ctx);
		if (get_call_result_type(fcinfo, NULL, &call->tuple_desc) !=
			TYPEFUNC_COMPOSITE)
			elog(ERROR, "return type must be a row type");
		mq_check_message_columns(call->tuple_desc, kind->leading_columns);
		BlessTupleDesc(call->tuple_desc);
		call->user_fctx = kind->begin(fcinfo);
		MemoryContextSwitchTo(caller);
	}
	call = SRF_PERCALL_SETUP();
	if (!kind->next(call->user_fctx, GetActiveSnapshot(), values, nulls))
		SRF_RETURN_DONE(call);
	SRF_RETURN_NEXT(call, HeapTupleGetDatum(heap_form_tuple(call->tuple_desc,
															values, nulls)));
}
