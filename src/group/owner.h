/*
 * owner.h
 *	  Finding and waiting for the transactions that have pulled some messages.
 */
#ifndef MQ_OWNER_H
#define MQ_OWNER_H

#include "nodes/pg_list.h"
#include "storage/lock.h"

#include "group/subscriber.h"

extern VirtualTransactionId mq_transaction_of(int32 process);
extern void mq_wait_for_transaction(VirtualTransactionId transaction);

extern List *mq_ranges_of_others(MqSubscribers *all, int32 process);
extern List *mq_wait_for_owners(List *ranges, int queue, int64 first,
								uint64 bits);

#endif
