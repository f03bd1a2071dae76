/*
 * scan.h
 *	  Reading a topic in log order or its reverse, without consuming.
 */
#ifndef MQ_SCAN_H
#define MQ_SCAN_H

#include "utils/snapshot.h"

#include "backend/read/parallel.h"

typedef struct MqScan MqScan;

extern MqScan *mq_scan_begin(Oid relation, MqTopic *topic,
							 const MqScanBounds *bounds, Snapshot snapshot,
							 bool is_backward, MqParallelScan *parallel);
extern bool mq_scan_next(MqScan *scan, Snapshot snapshot, MqMessage *message);
extern int64 mq_scan_count(MqScan *scan, Snapshot snapshot);

#endif
