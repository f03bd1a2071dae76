/*
 * id_filter.h
 *	  Which ids a topic surely does not have.
 */
#ifndef MQ_ID_FILTER_H
#define MQ_ID_FILTER_H

#include "storage/lwlock.h"
#include "utils/uuid.h"

#include "shmem/area.h"

/* How far the worker is in building the filter: see worker/id_filters.c. */
typedef struct MqFilterBuild
{
	uint64 busy_lookups; /* lookups since the topic became busy */
	int idle_runs;		 /* in a row */
	int queue;			 /* where the scan stands */
	int64 offset;
	int64 end;
} MqFilterBuild;

typedef struct MqIdFilter
{
	LWLock lock; /* covers the next three; shared to use the bits */
	dsa_pointer bits;
	uint32 words; /* 0 if there are no bits */
	bool is_complete;

	pg_atomic_uint64 added;
	pg_atomic_uint32 lookups; /* since the worker last looked */
	MqFilterBuild build;
} MqIdFilter;

/* Only the ids that mq_id() could have given are kept: those of version 8. */
static inline bool
mq_id_is_filtered(const pg_uuid_t *id)
{
	return id->data[6] >> 4 == 8;
}

extern void mq_id_filter_init(MqIdFilter *filter, int tranche);
extern void mq_id_filter_add(MqIdFilter *filter, const pg_uuid_t *ids,
							 int count);
extern void mq_id_filter_prefetch(const MqIdFilter *filter,
								  const pg_uuid_t *id);
extern bool mq_id_filter_lacks(MqIdFilter *filter, const pg_uuid_t *id);

/* For the writer. */
extern bool mq_id_filter_create(MqIdFilter *filter, uint64 words);
extern void mq_id_filter_complete(MqIdFilter *filter);
extern void mq_id_filter_drop(MqIdFilter *filter);

#endif
