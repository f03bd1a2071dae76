/*
 * inspect.h
 *	  Looking at positions and waiting messages, and checking the files.
 */
#ifndef MQ_INSPECT_H
#define MQ_INSPECT_H

#include "backend/hold.h"

typedef struct MqOffsetInfo
{
	int64 next_offset;
	int64 missed;
	TimestampTz last_pull_at; /* 0 for never */
	int claimant_pid;		  /* 0 if it is not claimed */
	NameData claimant;
	TimestampTz claimed_at;
} MqOffsetInfo;

typedef struct MqPendingInfo
{
	MqPendingHead head;
	MqPendingPlace place;
	bool is_own;		/* changed by this transaction */
	const char *reason; /* then in place of the record's */
} MqPendingInfo;

extern MqOffsetInfo *mq_inspect_offsets(MqTopic *topic, uint64 group,
										const char *consumer);
extern MqPendingInfo *mq_inspect_pending(MqTopic *topic, uint64 group,
										 size_t *count);
extern bool mq_inspect_message(MqTopic *topic, const MqPendingInfo *info,
							   MqMessage *message, const char **reason);

#endif
