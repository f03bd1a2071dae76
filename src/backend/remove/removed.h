/*
 * removed.h
 *	  What a reader makes of the removals that await their verdicts.
 */
#ifndef MQ_REMOVED_H
#define MQ_REMOVED_H

#include "log/xact_status.h"
#include "shared/removal_set.h"
#include "shared/topic.h"

/* Each outranks those before it. */
typedef enum MqRemoved
{
	MQ_NOT_REMOVED,
	MQ_BEING_REMOVED, /* by another transaction, which has not ended for us */
	MQ_REMOVED		  /* by this one, or by one that has committed */
} MqRemoved;

typedef struct MqRemover
{
	uint64 xid;			  /* who is removing it */
	TransactionId subxid; /* to wait for */
	int64 next;			  /* if it is removed, so is all up to here */
} MqRemover;

/* In place of a snapshot's command: all of the transaction's own count. */
#define MQ_ALL_COMMANDS InvalidCommandId

extern MqRemoved mq_find_removal(MqTopic *topic, int queue, int64 offset,
								 CommandId command,
								 const MqVisibility *visibility,
								 MqRemover *remover);
extern bool mq_is_removed(MqTopic *topic, const MqAddress *address);

extern int64 mq_truncated_to(MqTopic *topic, int queue);
extern int64 mq_first_offset(MqTopic *topic, int queue);
extern MqAmount mq_removed_between(MqTopic *topic, int queue, int64 from,
								   int64 to, Snapshot snapshot);
extern int64 mq_count_unfinished_moves(MqTopic *topic, int64 end,
									   Snapshot snapshot);

#endif
