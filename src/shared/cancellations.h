/*
 * cancellations.h
 *	  The delayed messages that have lately been taken back.
 */
#ifndef MQ_CANCELLATIONS_H
#define MQ_CANCELLATIONS_H

#include "shared/removal_history.h"

typedef struct MqCancellation
{
	uint64 xid;		 /* of the remover */
	uint64 position; /* of the message's record */
	int64 offset;	 /* in the delayed queue */
} MqCancellation;

extern Size mq_cancellations_size(void);
extern void mq_cancellations_start(int tranche);

extern MqCancellers mq_cancellers_of(const MqTopic *topic);
extern bool mq_cancellation_next(MqRemovalWalk *walk,
								 MqCancellation *cancellation);

/* For the writer. */
extern void mq_cancellation_add(MqTopic *topic, int64 offset, uint64 position);
extern void mq_cancellations_truncate(MqTopic *topic, int64 end);

#endif
