/*
 * dedup_id.h
 *	  The id that a dedup key stands for.
 */
#ifndef MQ_DEDUP_ID_H
#define MQ_DEDUP_ID_H

#include "fmgr.h"
#include "utils/uuid.h"

extern void mq_dedup_id(NullableDatum dedup_key, pg_uuid_t *id);

#endif
