/*
 * tasks.h
 *	  The task list, which the launcher and the handlers' processes share.
 */
#ifndef MQ_TASKS_H
#define MQ_TASKS_H

#include "utils/uuid.h"

#include "clock.h"
#include "shared/shared.h"
#include "shmem/tree.h"

/* A delivery whose transaction was lost, and that a later one has to nack. */
typedef struct MqLostCall
{
	pg_uuid_t id;
	int32 attempt;	 /* 0 for none */
	bool is_release; /* it was not the message's fault */
	char reason[MQ_ERROR_SIZE];
} MqLostCall;

/* Processes are shared fairly among tenants, and each serves only one. */
typedef struct MqTenant
{
	Oid database;
	Oid owner; /* of the topic; InvalidOid until a process has looked it up */
} MqTenant;

/* A group that has a handler. */
typedef struct MqTask
{
	MqBlock block;
	MqTreeLinks by_group;
	MqTreeLinks in_line;
	uint32 topic;
	uint64 group;
	MqTenant tenant;
	Oid relation;
	NameData name;
	uint64 settings_version;
	bool is_paused;
	bool is_gone; /* its last process frees it */

	int32 workers;		  /* as a process last found it in the catalog */
	int32 running;		  /* processes */
	MqInstant wanted_at;  /* when it may have work, or MQ_NEVER */
	MqInstant not_before; /* while it backs off */
	MqInstant ready_at;	  /* its place in line, or MQ_NEVER */
	int32 setbacks;		  /* runs in a row that ended in an error */
	int32 conflicts;	  /* batches in a row that were undone by one */

	/* Careful mode, and the lost call: see run.c. */
	bool needs_care; /* a batch was lost, and no one message is to blame */
	int64 careful;	 /* so many more messages are leased before their call */
	MqLostCall lost;

	/* Since the server started. */
	int64 handled;
	int64 failed;
	char last_error[MQ_ERROR_SIZE];
	TimestampTz last_error_at;
} MqTask;

/* A process, from its registration until it has exited. */
typedef struct MqHandlerSlot
{
	bool is_taken;
	bool is_leaving; /* it exits after this transaction, or has */
	bool must_stop;	 /* it undoes this transaction, with no failure counted */
	uint32 generation;
	int pid; /* 0 before it has started, and after its exit */
	Latch *latch;
	MqTenant tenant;
	dsa_pointer task; /* invalid while it is idle */
	MqInstant taken_at;
	MqInstant stopped_at;
	MqInstant batch_began_at;
	pg_atomic_uint64 call_deadline; /* needs no lock; MQ_NEVER between calls */
} MqHandlerSlot;

typedef struct MqTaskList
{
	LWLock lock;	   /* covers the rest, with all tasks */
	MqTree tasks;	   /* by topic and group */
	MqTree line;	   /* those that want a process, by tenant and ready_at */
	bool is_contended; /* one is ready, and there is no process for it */
	bool follows_crash;
	MqHandlerSlot slots[FLEXIBLE_ARRAY_MEMBER]; /* max_worker_processes */
} MqTaskList;

extern MqTaskList *mq_task_list;

extern void mq_task_list_install(void);
extern void mq_wake_launcher(void);
extern void mq_copy_message(char *place, const char *message);
extern int mq_tenant_compare(const MqTenant *a, const MqTenant *b);

/* These need the lock, exclusive to change anything. */
extern MqTask *mq_task_from(uint32 topic, uint64 group);
extern MqTask *mq_task_find(uint32 topic, uint64 group);
extern MqTask *mq_task_after(const MqTask *task);
extern MqTask *mq_task_add(uint32 topic, uint64 group);
extern void mq_task_drop(MqTask *task);
extern void mq_task_line_up(MqTask *task);
extern void mq_task_set_owner(MqTask *task, Oid owner);
extern void mq_task_back_off(MqTask *task);
extern void mq_task_note_error(MqTask *task, const char *message);
extern MqTask *mq_first_of_tenant(MqTenant tenant);
extern MqTask *mq_first_of_next_tenant(const MqTask *task);

extern void mq_slot_assign(MqHandlerSlot *slot, MqTask *task);
extern void mq_slot_end_run(MqHandlerSlot *slot, MqInstant wanted_at);

#define mq_foreach_slot(slot) \
	for (MqHandlerSlot * (slot) = mq_task_list->slots; \
		 (slot) < mq_task_list->slots + max_worker_processes; (slot)++)

#endif
