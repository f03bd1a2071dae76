/*
 * xact.h
 *	  The state that all parts of a backend's transaction share.
 */
#ifndef MQ_XACT_H
#define MQ_XACT_H

#include "shared/topic.h"

/* Lives until the transaction ends. */
extern MemoryContext mq_xact_context;

/* Changes whenever locks may have been released. */
extern uint64 mq_xact_epoch;

extern int32 mq_me(void);
extern void mq_xact_join(void);
extern void mq_prevent_parallel_change(void);
extern void mq_xact_will_change(MqTopic *topic);
extern void mq_xact_add_topic(MqTopic *topic);
extern TransactionId mq_xact_xid(void);
extern void *mq_xact_grow(void *array, size_t count, size_t item_size);

/* For commit.c. */
extern bool mq_xact_has_joined(void);
extern bool mq_xact_took_xid(void);
extern void mq_xact_begin_commit(void);
extern void mq_xact_wake_waiters(void);
extern bool mq_xact_has_waiters(void);
extern void mq_xact_end(void);

#endif
