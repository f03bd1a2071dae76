/*
 * transfer.h
 *	  Writing one new segment, from the commitlog or from older segments.
 */
#ifndef MQ_TRANSFER_H
#define MQ_TRANSFER_H

#include "shared/topic.h"

typedef enum MqTransferred
{
	MQ_TRANSFER_RUNNING,
	MQ_TRANSFER_DONE,
	MQ_TRANSFER_CUT,	 /* the segment was full, and the rest needs another */
	MQ_TRANSFER_GIVEN_UP /* nothing has changed */
} MqTransferred;

extern bool mq_transfer_is_free(void);
extern bool mq_transfer_is_for(const void *owner);
extern void mq_transfer_from_log(const void *owner, MqTopic *topic,
								 uint64 position, bool damage_is_final);
extern void mq_transfer_segments(const void *owner, MqTopic *topic,
								 uint64 first, uint64 count);
extern MqTransferred mq_transfer_step(void);
extern void mq_transfer_cancel(void);
extern bool mq_transfer_has_left_files(TimestampTz before);

#endif
