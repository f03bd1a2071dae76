/*
 * tombstones.h
 *	  Which queue entries the commitlog says are tombstones.
 */
#ifndef MQ_TOMBSTONES_H
#define MQ_TOMBSTONES_H

#include "store/record.h"

typedef struct MqTombstones MqTombstones;

extern MqTombstones *mq_tombstones_create(MemoryContext parent);
extern void mq_tombstones_free(MqTombstones *tombstones);
extern void mq_tombstones_learn(MqTombstones *tombstones,
								const MqRecord *record);
extern bool mq_tombstones_contain(MqTombstones *tombstones, uint32 topic,
								  int queue, int64 offset);

#endif
