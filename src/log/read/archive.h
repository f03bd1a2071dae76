/*
 * archive.h
 *	  Reading a topic's archive: the offsets before mq_queue_archived().
 */
#ifndef MQ_ARCHIVE_H
#define MQ_ARCHIVE_H

#include "shared/topic.h"
#include "store/segment.h"

/* Two problems that mq_verify() reports in the same words. */
extern const char mq_invalid_state[];
extern const char mq_archived_loss[];

extern const MqList *mq_archive_list(MqTopic *topic, MqDamage *damage);

extern MqFound mq_archive_read(MqTopic *topic, int queue, int64 offset,
							   bool even_removed, const MqRecord **record,
							   MqDamage *damage);
extern MqFound mq_archive_entry(MqTopic *topic, int queue, int64 offset,
								MqEntry *entry, MqDamage *damage);
extern int mq_archive_entries(MqTopic *topic, int queue, int64 offset,
							  int count, MqEntry *entries);
extern bool mq_archive_has(MqTopic *topic, int queue, int64 offset);
extern int64 mq_archive_skip(MqTopic *topic, int queue, int64 offset,
							 int direction);
extern TimestampTz mq_archive_time(MqTopic *topic, int queue, int64 offset);
extern int64 mq_archive_position(MqTopic *topic, int queue, int64 offset);
extern int64 mq_archive_offset_at(MqTopic *topic, int queue, int64 from,
								  int64 to, TimestampTz time);
extern int64 mq_archive_measure(MqTopic *topic, int queue, int64 offset,
								int64 end, MqAmount *amount);
extern int64 mq_archive_count(MqTopic *topic, int queue, int64 offset,
							  int64 end, uint64 before, int64 *count);
extern void mq_archive_make_tombstones(MqTopic *topic, int queue, int64 offset,
									   int64 end);

#endif
