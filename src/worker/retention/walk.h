/*
 * walk.h
 *	  Going through a topic's entries in order of position, a step at a time.
 */
#ifndef MQ_WALK_H
#define MQ_WALK_H

#include "log/read/queue.h"

typedef struct MqWalk MqWalk;

typedef struct MqStep
{
	MqFound found; /* only MQ_FOUND and MQ_FOUND_DAMAGE are of any entry */
	int queue;
	int64 offset;
	MqEntry entry; /* zeros if it is damaged */
	MqDamage damage;
} MqStep;

extern MqWalk *mq_walk_begin(MqTopic *topic, const int64 *from,
							 const int64 *to, uint64 position,
							 bool needs_verdicts);
extern bool mq_walk_step(MqWalk *walk, MqTopic *topic, MqStep *step);
extern int64 mq_walk_offset(const MqWalk *walk, int queue);

#endif
