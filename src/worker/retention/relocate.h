/*
 * relocate.h
 *	  Copying delayed and pending messages out of files that are about to go.
 */
#ifndef MQ_RELOCATE_H
#define MQ_RELOCATE_H

#include "shared/topic.h"

typedef enum MqRelocated
{
	MQ_RELOCATED_ALL,
	MQ_RELOCATED_SOME,
	MQ_RELOCATION_BLOCKED
} MqRelocated;

/* One walk over those messages, which goes on from call to call. */
typedef struct MqRelocation
{
	uint64 from; /* the positions that are to go */
	uint64 to;
	uint32 only_topic; /* in whose archive they are; 0 for the commitlog */

	uint32 topic; /* where the walk stands */
	int64 delayed;
	uint64 group;
	MqAddress after;

	bool is_incomplete; /* an entry changed while it was being moved */
	bool is_blocked;
	uint64 bytes; /* that it has written */
} MqRelocation;

extern MqRelocation mq_relocation_of_logged(uint64 position);
extern MqRelocation mq_relocation_of_archived(const MqTopic *topic,
											  uint64 from, uint64 to);
extern MqRelocated mq_relocate_some(MqRelocation *relocation);

#endif
