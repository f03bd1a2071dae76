/*
 * history.h
 *	  Reading in the commitlog what has happened to groups since a snapshot.
 */
#ifndef MQ_HISTORY_H
#define MQ_HISTORY_H

#include "utils/snapshot.h"

#include "dump/past.h"

extern void mq_go_back_to(Snapshot snapshot, List *pasts, uint64 decided);
extern bool mq_read_cancelled(uint64 position, MqMessage *message);

#endif
