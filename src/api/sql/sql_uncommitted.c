/*
 * sql_uncommitted.c
 *	  mq_uncommitted.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "api/result.h"
#include "backend/send/buffer.h"
#include "datum/args.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_uncommitted);

/* As text; 0 if it has been dropped, or the user may not read it. */
static Datum
name_if_readable(uint32 topic_id)
{
	const MqTopic *topic = mq_topic_pinned(topic_id);
	char *name = topic ? get_rel_name(topic->head.relation) : NULL;

	if (!name || !mq_may_read(topic->head.relation))
		return (Datum) 0;
	return CStringGetTextDatum(name);
}

static void
add_row(MqResult *rows, uint32 topic_id, const MqMessage *message)
{
	MemoryContext caller = MemoryContextSwitchTo(rows->row_context);
	Datum name = name_if_readable(topic_id);

	MemoryContextSwitchTo(caller);
	if (!name)
	{
		MemoryContextReset(rows->row_context);
		return;
	}
	mq_result_time(rows, message->due_at);
	mq_result_message(rows, message, name, 1);
	mq_result_end_row(rows);
}

/* mq_uncommitted(topic) */
Datum
mq_uncommitted(PG_FUNCTION_ARGS)
{
	MqBufferScan scan;
	MqTopicRef only;
	MqMessage message;
	uint32 topic;
	MqResult rows;

	mq_result_begin(&rows, fcinfo);
	if (!PG_ARGISNULL(0))
		mq_open_topic(MQ_ARG(0), MQ_ACCESS_READ, &only);
	if (!PG_ARGISNULL(0) && !only.store)
		return (Datum) 0;
	mq_buffer_scan_begin(&scan, PG_ARGISNULL(0) ? 0 : only.store->id,
						 InvalidCommandId);
	while (mq_buffer_next(&scan, &topic, &message))
		if (mq_buffer_shows(&message, InvalidCommandId))
			add_row(&rows, topic, &message);
	return (Datum) 0;
}
