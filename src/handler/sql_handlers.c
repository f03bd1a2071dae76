/*
 * sql_handlers.c
 *	  The function behind the view mq_handlers.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/timestamp.h"

#include "api/result.h"
#include "handler/board.h"
#include "log/request.h"
#include "schema/handler_function.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_stat_handler);

typedef struct Standing
{
	MqDuty duty; /* zeros until the launcher has seen the group */
	Datum *pids;
	int processes;
} Standing;

static Standing
standing_of(const MqGroupRow *row)
{
	const MqTopic *topic = mq_topic_pin(MyDatabaseId, row->topic);
	Standing standing = {.pids = palloc(max_worker_processes * sizeof(Datum))};
	const MqDuty *duty;

	LWLockAcquire(&mq_board->lock, LW_SHARED);
	duty = topic ? mq_duty_find(topic->id, row->group.id) : NULL;
	if (duty)
	{
		standing.duty = *duty;
		mq_foreach_seat(seat)
			if (seat->duty == duty->block.self && seat->pid != 0)
				standing.pids[standing.processes++] = Int32GetDatum(seat->pid);
	}
	LWLockRelease(&mq_board->lock);
	return standing;
}

static const char *
state_of(const MqGroupRow *row, const Standing *standing, bool is_broken)
{
	if (row->group.paused)
		return "paused";
	if (is_broken)
		return "broken";
	if (standing->processes > 0)
		return "running";
	if (!RecoveryInProgress() &&
		(standing->duty.running > 0 ||
		 standing->duty.wanted_at <= GetCurrentTimestamp()))
		return "waiting";
	return "idle";
}

static void
add_row(MqResult *result, const MqGroupRow *row)
{
	const char *problem = mq_find_handler(row).problem;
	Standing standing = standing_of(row);
	const MqDuty *duty = &standing.duty;

	mq_result_text(result, state_of(row, &standing, problem != NULL));
	mq_result_add(result,
				  PointerGetDatum(construct_array(standing.pids,
												  standing.processes, INT4OID,
												  sizeof(int32), true,
												  TYPALIGN_INT)),
				  false);
	mq_result_bigint(result, duty->handled);
	mq_result_bigint(result, duty->failed);

	/* An error may quote a message, which pg_monitor is not to see. */
	if (!problem && duty->last_error_at != 0 && mq_may_read(row->topic))
		problem = duty->last_error;
	mq_result_text(result, problem);
	mq_result_time(result, duty->last_error_at);
	mq_result_end_row(result);
}

Datum
mq_stat_handler(PG_FUNCTION_ARGS)
{
	Oid topic = PG_GETARG_OID(0);
	MqResult result;
	List *rows;

	mq_require_library();
	mq_result_begin(&result, fcinfo);
	rows = mq_is_topic(topic) && mq_may_monitor(topic) ?
			   mq_group_rows(topic, NameStr(*PG_GETARG_NAME(1))) :
			   NIL;
	if (rows && ((MqGroupRow *) linitial(rows))->group.has_handler)
		add_row(&result, linitial(rows));
	return (Datum) 0;
}
