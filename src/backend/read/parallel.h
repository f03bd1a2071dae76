/*
 * parallel.h
 *	  Reading a topic in the workers of a parallel query.
 */
#ifndef MQ_PARALLEL_H
#define MQ_PARALLEL_H

#include "utils/relcache.h"

#include "backend/read/bounds.h"

/* In the query's shared memory. */
typedef struct MqParallelScan
{
	pg_atomic_uint64 next_chunk;
	uint64 chunks;
	MqOffsetRange queues[FLEXIBLE_ARRAY_MEMBER];
} MqParallelScan;

extern Size mq_parallel_scan_size(int queues);
extern void mq_parallel_scan_init(MqParallelScan *scan, MqTopic *topic);
extern bool mq_parallel_scan_next(MqParallelScan *scan, uint64 *chunk);
extern MqOffsetRange mq_parallel_scan_range(const MqParallelScan *scan,
											uint64 chunk, int queue);

extern bool mq_may_have_changed(Relation table);
extern void mq_check_parallel_read(const MqTopic *topic);

#endif
