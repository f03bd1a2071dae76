/*
 * sql_stat.c
 *	  The functions behind mq_topics, mq_queues, mq_groups and mq_offsets.
 *
 * They take no lock on a topic, and give no rows for one that is gone or that
 * the caller may not see.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "api/result.h"
#include "backend/consume/inspect.h"
#include "backend/consume/lag.h"
#include "backend/read/amount.h"
#include "backend/remove/cancel.h"
#include "backend/remove/removed.h"
#include "log/read/times.h"
#include "log/request.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_stat_topic);
PG_FUNCTION_INFO_V1(mq_stat_disk);
PG_FUNCTION_INFO_V1(mq_stat_queues);
PG_FUNCTION_INFO_V1(mq_stat_offsets);
PG_FUNCTION_INFO_V1(mq_stat_group);
PG_FUNCTION_INFO_V1(mq_stat_deliveries);
PG_FUNCTION_INFO_V1(mq_stat_waiting_for);

typedef struct Backlog
{
	int64 lag;
	int64 missed;
	TimestampTz oldest_at;
} Backlog;

/* Returns the topic's queues, or 0.  *topic is NULL if it was never used. */
static int
open_topic(Oid relation, MqTopic **topic)
{
	mq_require_library();
	if (mq_topic_queues(relation) == 0 || !mq_may_monitor(relation))
		return 0;
	*topic = mq_topic_for_reading(relation);
	if (*topic)
		mq_wait_for_topic(*topic);
	return mq_topic_queues(relation);
}

/* The same for a function that returns rows. */
static int
begin_topic(MqResult *result, FunctionCallInfo fcinfo, MqTopic **topic)
{
	mq_result_begin(result, fcinfo);
	return open_topic(PG_GETARG_OID(0), topic);
}

static void
add_counter(MqResult *result, pg_atomic_uint64 *counter)
{
	mq_result_bigint(result, counter ? pg_atomic_read_u64(counter) : 0);
}

/* mq_stat_topic(topic) */
Datum
mq_stat_topic(PG_FUNCTION_ARGS)
{
	MqResult result;
	MqTopic *topic;
	int queues = begin_topic(&result, fcinfo, &topic);
	TimestampTz oldest = DT_NOEND;
	TimestampTz newest = DT_NOBEGIN;
	int64 messages = 0;
	int64 bytes = 0;

	if (queues == 0)
		return (Datum) 0;
	for (int q = 0; topic && q < queues; q++)
	{
		MqAmount amount = mq_queue_amount(topic, q);
		TimestampTz first;
		TimestampTz last;

		if (amount.messages == 0)
			continue;
		first = mq_queue_oldest_time(topic, q, mq_first_offset(topic, q));
		last = mq_queue_time(topic, q, amount.end - 1);
		messages += amount.messages;
		bytes += amount.bytes;
		oldest = Min(oldest, first);
		if (last != DT_NOEND)
			newest = Max(newest, last);
	}
	mq_result_int(&result, queues, false);
	mq_result_bigint(&result, messages);
	mq_result_bigint(&result, bytes);
	mq_result_bigint(&result, topic ? mq_count_delayed(topic) +
										  mq_count_own_moves(topic) :
									  0);
	mq_result_time(&result, oldest);
	mq_result_time(&result, newest);
	add_counter(&result, topic ? &topic->sent_messages : NULL);
	add_counter(&result, topic ? &topic->sent_bytes : NULL);
	add_counter(&result, topic ? &topic->pulled_messages : NULL);
	add_counter(&result, topic ? &topic->pulled_bytes : NULL);
	mq_result_end_row(&result);
	return (Datum) 0;
}

/* mq_stat_disk(topic) */
Datum
mq_stat_disk(PG_FUNCTION_ARGS)
{
	MqTopic *topic;

	if (open_topic(PG_GETARG_OID(0), &topic) == 0)
		PG_RETURN_NULL();
	PG_RETURN_INT64(topic ? mq_topic_disk_bytes(topic) : 0);
}

/* mq_stat_queues(topic) */
Datum
mq_stat_queues(PG_FUNCTION_ARGS)
{
	MqResult result;
	MqTopic *topic;
	int queues = begin_topic(&result, fcinfo, &topic);

	for (int q = 0; q < queues; q++)
	{
		mq_result_int(&result, q, false);
		mq_result_bigint(&result, topic ? mq_first_offset(topic, q) : 0);
		mq_result_bigint(&result, topic ? mq_queue_next(topic, q) : 0);
		mq_result_end_row(&result);
	}
	return (Datum) 0;
}

static TimestampTz
oldest_unread_at(MqTopic *topic, int queue, const MqOffsetInfo *info)
{
	return info->lag > 0 ?
			   mq_queue_oldest_time(topic, queue, info->next_offset) :
			   DT_NOEND;
}

static void
add_offsets(MqResult *result, MqTopic *topic, int queues, uint64 group,
			const char *consumer)
{
	MqOffsetInfo *infos = topic ? mq_inspect_offsets(topic, group, consumer) :
								  palloc0(queues * sizeof(MqOffsetInfo));

	for (int q = 0; q < queues; q++)
	{
		const MqOffsetInfo *info = &infos[q];
		const char *claimant = NameStr(info->claimant);

		mq_result_text(result, consumer[0] ? consumer : NULL);
		mq_result_int(result, q, false);
		mq_result_bigint(result, info->next_offset);
		mq_result_bigint(result, info->lag);
		mq_result_time(result, info->last_pull_at);
		mq_result_text(result, claimant[0] ? claimant : NULL);
		mq_result_int(result, info->claimant_pid, info->claimant_pid == 0);
		mq_result_time(result, info->claimed_at);
		mq_result_time(result, oldest_unread_at(topic, q, info));
		mq_result_bigint(result, info->missed);
		mq_result_end_row(result);
	}
	pfree(infos);
}

/* mq_stat_offsets(topic, group_id, broadcast) */
Datum
mq_stat_offsets(PG_FUNCTION_ARGS)
{
	MqResult result;
	MqTopic *topic;
	int queues = begin_topic(&result, fcinfo, &topic);
	uint64 group = PG_GETARG_INT64(1);
	ListCell *cell;

	if (queues == 0)
		return (Datum) 0;
	if (!PG_GETARG_BOOL(2))
		add_offsets(&result, topic, queues, group, "");
	else if (topic)
		foreach(cell, mq_consumer_names(topic, group))
			add_offsets(&result, topic, queues, group, lfirst(cell));
	return (Datum) 0;
}

/* A broadcast group is as far behind as its slowest consumer. */
static Backlog
backlog_of(MqTopic *topic, uint64 group, bool is_broadcast)
{
	Backlog backlog = {.oldest_at = DT_NOEND};
	List *consumers = !topic	   ? NIL :
					  is_broadcast ? mq_consumer_names(topic, group) :
									 list_make1("");
	ListCell *cell;

	foreach(cell, consumers)
	{
		MqOffsetInfo *infos = mq_inspect_offsets(topic, group, lfirst(cell));
		int64 lag = 0;

		CHECK_FOR_INTERRUPTS();
		for (int q = 0; q < topic->head.queues; q++)
		{
			TimestampTz oldest_at = oldest_unread_at(topic, q, &infos[q]);

			lag += infos[q].lag;
			backlog.missed += infos[q].missed;
			backlog.oldest_at = Min(backlog.oldest_at, oldest_at);
		}
		backlog.lag = Max(backlog.lag, lag);
		pfree(infos);
	}
	return backlog;
}

static void
add_counts(MqResult *result, MqPendingCounts pending)
{
	mq_result_bigint(result, pending.counts[MQ_LEASED]);
	mq_result_bigint(result, pending.counts[MQ_RETRYING]);
	mq_result_bigint(result, pending.counts[MQ_DEAD]);
	mq_result_time(result, pending.oldest_due_at);
	mq_result_end_row(result);
}

/* mq_stat_group(topic, group_id, broadcast, ordered, ordered_by_key) */
Datum
mq_stat_group(PG_FUNCTION_ARGS)
{
	uint64 group = PG_GETARG_INT64(1);
	MqResult result;
	MqTopic *topic;
	MqPendingCounts pending;
	Backlog backlog;
	uint32 seeks;

	if (begin_topic(&result, fcinfo, &topic) == 0)
		return (Datum) 0;
	do
	{
		seeks = mq_count_seeks(topic, group);
		backlog = backlog_of(topic, group, PG_GETARG_BOOL(2));
		pending = mq_inspect_counts(topic, group, PG_GETARG_BOOL(3),
									PG_GETARG_BOOL(4), GetCurrentTimestamp());
	} while (seeks != mq_count_seeks(topic, group));
	mq_result_bigint(&result, backlog.lag);
	mq_result_time(&result, backlog.oldest_at);
	mq_result_bigint(&result, backlog.missed);
	add_counts(&result, pending);
	return (Datum) 0;
}

/*
 * mq_stat_deliveries(topic, group_id, ordered, ordered_by_key), for the mq_groups
 * of 1.1.  An upgraded standby is watched by that until its primary has followed.
 */
Datum
mq_stat_deliveries(PG_FUNCTION_ARGS)
{
	MqResult result;
	MqTopic *topic;

	if (begin_topic(&result, fcinfo, &topic) > 0)
		add_counts(&result,
				   mq_inspect_counts(topic, PG_GETARG_INT64(1),
									 PG_GETARG_BOOL(2), PG_GETARG_BOOL(3),
									 GetCurrentTimestamp()));
	return (Datum) 0;
}

/* mq_stat_waiting_for(topic, consumer_group) */
Datum
mq_stat_waiting_for(PG_FUNCTION_ARGS)
{
	const MqGroupRow *row;
	const char *setting;
	MqTopic *topic = NULL;
	MqGroup group;

	if (open_topic(PG_GETARG_OID(0), &topic) == 0 || !topic ||
		!(row = mq_cached_group(PG_GETARG_OID(0),
								NameStr(*PG_GETARG_NAME(1)))))
		PG_RETURN_NULL();
	group = row->group;
	if (group.has_handler)
		mq_use_handlers_order(&group);
	setting = mq_group_waits_for(topic, &group);
	if (!setting)
		PG_RETURN_NULL();
	PG_RETURN_TEXT_P(cstring_to_text(setting));
}
