/*
 * relocate.h
 *	  Copying waiting messages forward, out of files that are about to go.
 */
#ifndef MQ_RELOCATE_H
#define MQ_RELOCATE_H

#include "shared/topic.h"

typedef enum MqCarried
{
	MQ_CARRIED_ALL,
	MQ_CARRIED_SOME,
	MQ_CARRY_BLOCKED
} MqCarried;

/* One walk over pending messages, which goes on from call to call. */
typedef struct MqCarry
{
	uint64 from; /* the positions that are to go */
	uint64 to;
	uint32 only_topic; /* in whose archive they are; 0 for the commitlog */

	uint32 topic; /* where the walk stands */
	uint64 group;
	MqAddress after;

	bool is_incomplete; /* an entry changed while it was being moved */
	bool is_blocked;
	int32 holder; /* of one that has to move */
} MqCarry;

extern MqCarry mq_carry_logged(uint64 position);
extern MqCarry mq_carry_archived(const MqTopic *topic, uint64 from, uint64 to);
extern MqCarried mq_carry_some(MqCarry *carry);
extern bool mq_index_old_delays(bool asked);

#endif
