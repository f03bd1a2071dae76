/*
 * horizon.h
 *	  Which messages every snapshot of a database can see.
 */
#ifndef MQ_HORIZON_H
#define MQ_HORIZON_H

#include "store/message.h"

/* Lowest xmins, with their epochs. */
typedef struct MqHorizon
{
	uint64 of_all; /* snapshots that can read the database */
	uint64
		of_old; /* those of them that may be older than the earlier sample */
} MqHorizon;

extern void mq_horizon_sample(void);
extern MqHorizon mq_horizon_of(Oid database);
extern bool mq_all_can_see(const MqHorizon *horizon, const MqMessage *message);

#endif
