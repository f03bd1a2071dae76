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
#include "handler/tasks.h"
#include "log/request.h"
#include "schema/handler_function.h"
#include "schema/topics.h"

PG_FUNCTION_INFO_V1(mq_stat_handler);

typedef struct Status
{
	MqTask task; /* zeros until the launcher has seen the group */
	Datum *pids;
	int processes;
} Status;

static Status
status_of(const MqGroupRow *row)
{
	const MqTopic *topic = mq_topic_pin(MyDatabaseId, row->topic);
	Status status = {.pids = palloc(max_worker_processes * sizeof(Datum))};
	const MqTask *task;

	LWLockAcquire(&mq_task_list->lock, LW_SHARED);
	task = topic ? mq_task_find(topic->id, row->group.id) : NULL;
	if (task)
	{
		status.task = *task;
		mq_foreach_slot(slot)
			if (slot->task == task->block.self && slot->pid != 0)
				status.pids[status.processes++] = Int32GetDatum(slot->pid);
	}
	LWLockRelease(&mq_task_list->lock);
	return status;
}

static const char *
state_of(const MqGroupRow *row, const Status *status, bool is_broken)
{
	if (row->group.paused)
		return "paused";
	if (is_broken)
		return "broken";
	if (status->processes > 0)
		return "running";
	if (!RecoveryInProgress() &&
		(status->task.running > 0 || status->task.wanted_at <= mq_instant()))
		return "waiting";
	return "idle";
}

static void
add_row(MqResult *result, const MqGroupRow *row)
{
	const char *problem = mq_find_handler(row).problem;
	Status status = status_of(row);
	const MqTask *task = &status.task;

	mq_result_text(result, state_of(row, &status, problem != NULL));
	mq_result_add(result,
				  PointerGetDatum(
					  construct_array(status.pids, status.processes, INT4OID,
									  sizeof(int32), true, TYPALIGN_INT)),
				  false);
	mq_result_bigint(result, task->handled);
	mq_result_bigint(result, task->failed);

	/* An error may quote a message, which pg_monitor is not to see. */
	if (!problem && task->last_error_at != 0 && mq_may_read(row->topic))
		problem = task->last_error;
	mq_result_text(result, problem);
	mq_result_time(result, task->last_error_at);
	mq_result_end_row(result);
}

/* mq_stat_handler(topic, consumer_group) */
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
