/*
 * tasks.c
 *	  The task list, which the launcher and the handlers' processes share.
 *
 * None of it is logged.  After a start the launcher makes the tasks again
 * from the groups' flags, and a standby has none.  Tasks draw on the budget,
 * as their groups do.
 */
#include "postgres.h"

#include "common/controldata_utils.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/shmem.h"
#include "utils/timestamp.h"

#include "handler/tasks.h"

#define FIRST_BACK_OFF_MS 25
#define MAX_DOUBLINGS 7

MqTaskList *mq_task_list;

static shmem_request_hook_type next_request_hook;
static shmem_startup_hook_type next_startup_hook;

static Size
task_list_size(void)
{
	return offsetof(MqTaskList, slots) +
		   max_worker_processes * sizeof(MqHandlerSlot);
}

static void
request_memory(void)
{
	if (next_request_hook)
		next_request_hook();
	RequestAddinShmemSpace(task_list_size());
}

/*
 * Whether the server was not shut down cleanly.  Also true on a standby, whose
 * primary a handler may have brought down.
 */
static bool
follows_crash(void)
{
	bool is_sound;
	ControlFileData *control = get_controlfile(DataDir, &is_sound);
	bool was_clean = is_sound && control->state == DB_SHUTDOWNED;

	pfree(control);
	return !was_clean;
}

static void
start_memory(void)
{
	bool found;

	if (next_startup_hook)
		next_startup_hook();
	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	mq_task_list = ShmemInitStruct("mqstore handlers", task_list_size(),
								   &found);
	if (!found)
	{
		memset(mq_task_list, 0, task_list_size());
		LWLockInitialize(&mq_task_list->lock, mq_shared->tranche);
		mq_task_list->follows_crash = follows_crash();
		mq_foreach_slot(slot)
			pg_atomic_init_u64(&slot->call_deadline, MQ_NEVER);
	}
	LWLockRelease(AddinShmemInitLock);
}

/* After mq_shared_install(). */
void
mq_task_list_install(void)
{
	next_request_hook = shmem_request_hook;
	shmem_request_hook = request_memory;
	next_startup_hook = shmem_startup_hook;
	shmem_startup_hook = start_memory;
}

void
mq_wake_launcher(void)
{
	Latch *latch = mq_shared->notifications.launcher;

	if (latch)
		SetLatch(latch);
}

static int
compare_groups(const void *a, const void *b)
{
	const MqTask *left = a;
	const MqTask *right = b;

	if (left->topic != right->topic)
		return MQ_COMPARE(left->topic, right->topic);
	return MQ_COMPARE(left->group, right->group);
}

int
mq_tenant_compare(const MqTenant *a, const MqTenant *b)
{
	if (a->database != b->database)
		return MQ_COMPARE(a->database, b->database);
	return MQ_COMPARE(a->owner, b->owner);
}

static int
compare_places(const void *a, const void *b)
{
	const MqTask *left = a;
	const MqTask *right = b;
	int order = mq_tenant_compare(&left->tenant, &right->tenant);

	return order != 0 ? order : MQ_COMPARE(left->ready_at, right->ready_at);
}

static const MqTreeOrder by_group = {offsetof(MqTask, by_group),
									 compare_groups};
static const MqTreeOrder by_place = {offsetof(MqTask, in_line),
									 compare_places};

/* A group's task or, if it has none, the next in order; or NULL. */
MqTask *
mq_task_from(uint32 topic, uint64 group)
{
	MqTask probe = {.topic = topic, .group = group};

	Assert(LWLockHeldByMe(&mq_task_list->lock));
	return mq_tree_first_from(mq_task_list->tasks, &by_group, &probe);
}

MqTask *
mq_task_find(uint32 topic, uint64 group)
{
	MqTask *task = mq_task_from(topic, group);

	return task && task->topic == topic && task->group == group ? task : NULL;
}

MqTask *
mq_task_after(const MqTask *task)
{
	return mq_tree_next(mq_task_list->tasks, &by_group, task);
}

/* NULL if the budget has no room for it. */
MqTask *
mq_task_add(uint32 topic, uint64 group)
{
	MqTask *task = mq_area_try_allocate(MQ_SHARE_TOPICS, sizeof(MqTask));

	if (!task)
		return NULL;
	*task = (MqTask){.block = task->block,
					 .topic = topic,
					 .group = group,
					 .workers = 1,
					 .wanted_at = MQ_NEVER,
					 .ready_at = MQ_NEVER};
	mq_tree_insert(&mq_task_list->tasks, &by_group, task);
	return task;
}

static void
free_if_done(MqTask *task)
{
	if (task->is_gone && task->running == 0)
		mq_area_free(MQ_SHARE_TOPICS, task, sizeof(MqTask));
}

void
mq_task_drop(MqTask *task)
{
	task->is_gone = true;
	mq_task_line_up(task);
	mq_tree_remove(&mq_task_list->tasks, &by_group, task);
	free_if_done(task);
}

/*
 * Put a task in its place in line, or out of it.  Call this after any change
 * to what decides whether and when it can use a process.
 */
void
mq_task_line_up(MqTask *task)
{
	MqInstant ready_at = task->is_gone || task->is_paused ||
								 task->running >= task->workers ?
							 MQ_NEVER :
							 Max(task->wanted_at, task->not_before);

	Assert(LWLockHeldByMeInMode(&mq_task_list->lock, LW_EXCLUSIVE));
	if (ready_at == task->ready_at)
		return;
	if (task->ready_at != MQ_NEVER)
		mq_tree_remove(&mq_task_list->line, &by_place, task);
	task->ready_at = ready_at;
	if (ready_at != MQ_NEVER)
		mq_tree_insert(&mq_task_list->line, &by_place, task);
}

/*
 * The owner is part of the line's sort key, so the task leaves the line first.
 */
void
mq_task_set_owner(MqTask *task, Oid owner)
{
	if (task->ready_at != MQ_NEVER)
		mq_tree_remove(&mq_task_list->line, &by_place, task);
	task->ready_at = MQ_NEVER;
	task->tenant.owner = owner;
	mq_task_line_up(task);
}

/* After an error: wait twice as long as the last time, up to 3.2 s. */
void
mq_task_back_off(MqTask *task)
{
	task->not_before = mq_instant() +
					   MQ_MS(FIRST_BACK_OFF_MS << task->setbacks);
	task->setbacks = Min(task->setbacks + 1, MAX_DOUBLINGS);
}

/* Copy an error message into MQ_ERROR_SIZE bytes, cut at a whole character. */
void
mq_copy_message(char *place, const char *message)
{
	strlcpy(place, message,
			pg_mbcliplen(message, strlen(message), MQ_ERROR_SIZE - 1) + 1);
}

void
mq_task_note_error(MqTask *task, const char *message)
{
	mq_copy_message(task->last_error, message);
	task->last_error_at = GetCurrentTimestamp();
}

/* The first of a tenant's tasks in line, or NULL. */
MqTask *
mq_first_of_tenant(MqTenant tenant)
{
	MqTask probe = {.tenant = tenant};
	MqTask *task = mq_tree_first_from(mq_task_list->line, &by_place, &probe);

	return task && mq_tenant_compare(&task->tenant, &tenant) == 0 ? task :
																	NULL;
}

/* For a walk over the first task of each tenant, which begins with NULL. */
MqTask *
mq_first_of_next_tenant(const MqTask *task)
{
	MqTask probe = {.ready_at = MQ_NEVER};

	if (task)
		probe.tenant = task->tenant;
	return mq_tree_first_from(mq_task_list->line, &by_place, &probe);
}

void
mq_slot_assign(MqHandlerSlot *slot, MqTask *task)
{
	Assert(slot->is_taken && !DsaPointerIsValid(slot->task));
	slot->task = task->block.self;
	slot->batch_began_at = mq_instant();
	task->running++;
	task->wanted_at = MQ_NEVER;
	mq_task_line_up(task);
	if (slot->latch)
		SetLatch(slot->latch);
}

/* End its run, if it has one.  The task goes to the end of the line. */
void
mq_slot_end_run(MqHandlerSlot *slot, MqInstant wanted_at)
{
	MqTask *task = mq_area_address(slot->task);
	MqInstant now = mq_instant();

	if (!task)
		return;
	slot->task = InvalidDsaPointer;
	task->running--;
	task->wanted_at = Max(Min(task->wanted_at, wanted_at), now);
	mq_task_line_up(task);
	free_if_done(task);
}
