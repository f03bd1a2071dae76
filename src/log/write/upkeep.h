/*
 * upkeep.h
 *	  The worker's changes that go through the WAL, but not the commitlog.
 */
#ifndef MQ_UPKEEP_H
#define MQ_UPKEEP_H

#include "access/xlogdefs.h"

#include "shared/topic.h"
#include "store/archive_file.h"

/* What the archive takes over of one queue. */
typedef struct MqHandover
{
	int64 end;
	int64 bytes;
} MqHandover;

extern uint64 mq_upkeep_new_file(void);
extern void mq_upkeep_write(MqTopic *topic, MqArchiveKind kind, uint64 number,
							uint64 at, const char *data, size_t length);
extern void mq_upkeep_publish(MqTopic *topic, MqList *list,
							  const MqHandover *handovers);
extern void mq_upkeep_abandon(void);
extern void mq_upkeep_expire(MqTopic *topic, int queue, const MqAmount *amount,
							 TimestampTz newest);
extern void mq_upkeep_log_totals(MqTopic *topic);
extern void mq_upkeep_erase(const uint64 *positions, int count);

extern bool mq_upkeep_redo(uint8 info, const char *data, size_t length,
						   XLogRecPtr lsn);

#endif
