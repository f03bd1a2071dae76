/*
 * slots.h
 *	  The launcher's side of starting and stopping processes.
 */
#ifndef MQ_SLOTS_H
#define MQ_SLOTS_H

#include "handler/tasks.h"

/* These need the task list's lock, exclusive. */
extern int mq_slots_tidy(void);
extern bool mq_slot_start(MqTask *task);
extern void mq_slot_retire(MqHandlerSlot *slot);
extern void mq_slot_stop(MqHandlerSlot *slot);

/* These must not have it. */
extern bool mq_database_is_locked(Oid database);
extern void mq_slots_poll(void);

#endif
