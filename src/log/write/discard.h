/*
 * discard.h
 *	  The ways in which messages go: as tombstones, below a queue's first
 *	  offset, and with their topic.  For the writer, in redo too.
 */
#ifndef MQ_DISCARD_H
#define MQ_DISCARD_H

#include "access/xlogdefs.h"

#include "shared/topic.h"

/* Consecutive entries, none of which was a tombstone. */
typedef struct MqTombstoneRange
{
	int queue;
	int64 offset;
	int64 count;
	int64 bytes;
	bool is_retired; /* the message lives on in a later record */
} MqTombstoneRange;

extern void mq_make_tombstones(MqTopic *topic,
							   const MqTombstoneRange *tombstones,
							   XLogRecPtr lsn);
extern void mq_uncount(MqTopic *topic, const MqTombstoneRange *tombstones);
extern void mq_raise_min(MqTopic *topic, int queue, const MqAmount *amount);
extern void mq_truncate(MqTopic *topic, int queue, const MqAmount *amount);
extern void mq_discard_topic(MqTopic *topic);

#endif
