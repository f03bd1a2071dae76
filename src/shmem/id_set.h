/*
 * id_set.h
 *	  The ids of one topic that open transactions have reserved.
 */
#ifndef MQ_ID_SET_H
#define MQ_ID_SET_H

#include "storage/lwlock.h"
#include "utils/uuid.h"

#include "shmem/area.h"

typedef struct MqIdOwner
{
	int32 process;	   /* its number + 1, or 0 for nobody */
	TransactionId xid; /* invalid while it searches for the message */
} MqIdOwner;

typedef struct MqIdSet
{
	LWLock lock;	 /* covers the rest, and nothing is waited for under it */
	MqIdOwner whole; /* owns every id that has no entry */
	dsa_pointer table;
	uint32 count;
} MqIdSet;

typedef enum MqIdGrant
{
	MQ_GOT_ID,
	MQ_GOT_ALL_IDS,
	MQ_HAD_ID,
	MQ_ID_IS_TAKEN
} MqIdGrant;

extern MqIdGrant mq_id_set_reserve(MqIdSet *set, const pg_uuid_t *id,
								   int32 process, bool wants_all,
								   TransactionId *rival);

/* For the owner.  A NULL id stands for all ids.  None of these can fail. */
extern void mq_id_set_confirm(MqIdSet *set, const pg_uuid_t *id,
							  TransactionId xid);
extern void mq_id_set_release(MqIdSet *set, const pg_uuid_t *id);
extern bool mq_id_set_release_all(MqIdSet *set, uint32 count);

#endif
