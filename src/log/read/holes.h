/*
 * holes.h
 *	  Which queue entries the commitlog says are holes.
 */
#ifndef MQ_HOLES_H
#define MQ_HOLES_H

#include "utils/hsearch.h"

#include "store/record.h"

typedef struct HTAB MqHoles;

extern MqHoles *mq_holes_create(MemoryContext context);
extern void mq_holes_learn(MqHoles *holes, const MqRecord *record);
extern bool mq_holes_contain(MqHoles *holes, uint32 topic, int queue,
							 int64 offset);

#endif
