/*
 * open_pull.h
 *	  Which new messages each open transaction has pulled.
 */
#ifndef MQ_OPEN_PULL_H
#define MQ_OPEN_PULL_H

#include "nodes/pg_list.h"
#include "storage/lock.h"

#include "store/message.h"

/* In place of a topic or queue, when a transaction has pulled from too many. */
#define MQ_EVERY_TOPIC 0
#define MQ_EVERY_QUEUE (-1)

/* It has no new message of the queue outside [from, to). */
typedef struct MqOpenPull
{
	VirtualTransactionId transaction;
	uint32 topic;
	int32 queue;
	int64 from;
	int64 to;
} MqOpenPull;

extern Size mq_open_pulls_size(void);
extern void mq_open_pulls_start(void);

/* A pull reads and delivers between the first and the last of these. */
extern void mq_open_pull_begin(uint32 topic);
extern void mq_open_pull_add(const MqAddress *address);
extern void mq_open_pull_end(void);

extern int mq_open_pull_count(void);
extern void mq_open_pulls_truncate(int count);

extern List *mq_open_pulls_of_others(uint32 topic);
extern bool mq_open_pull_has(const MqOpenPull *pull, int queue, int64 first,
							 uint64 bits);
extern VirtualTransactionId mq_transaction_of(int32 process);
extern void mq_wait_for_transaction(VirtualTransactionId transaction);

#endif
