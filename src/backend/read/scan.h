/*
 * scan.h
 *	  Reading a topic in log order, without consuming.
 */
#ifndef MQ_SCAN_H
#define MQ_SCAN_H

#include "nodes/bitmapset.h"

#include "backend/read/cursor.h"

/* Bounds hold from the first up to, but without, the second. */
typedef struct MqScanBounds
{
	bool all_queues;
	Bitmapset *queues;
	int64 from_offset;
	int64 to_offset;
	TimestampTz since;
	TimestampTz until;
	MqFilter filter;

	/* To remove: a commit in progress hides only its own messages. */
	bool passes_running;
} MqScanBounds;

#define MQ_WHOLE_TOPIC \
	((MqScanBounds){.all_queues = true, \
					.to_offset = PG_INT64_MAX, \
					.since = DT_NOBEGIN, \
					.until = DT_NOEND})

typedef struct MqScan MqScan;

extern MqScan *mq_scan_begin(MqTopic *topic, const MqScanBounds *bounds);
extern MqScan *mq_scan_begin_backward(MqTopic *topic,
									  const MqScanBounds *bounds,
									  Snapshot snapshot);
extern int64 mq_scan_size(MqTopic *topic, const MqScanBounds *bounds);
extern double mq_scan_tag_share(MqTopic *topic, const MqScanBounds *bounds);
extern bool mq_scan_next(MqScan *scan, Snapshot snapshot, MqMessage *message);

#endif
