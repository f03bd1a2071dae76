/*
 * queue.h
 *	  Reading a queue, in either tier, while the writer is changing it.
 */
#ifndef MQ_QUEUE_H
#define MQ_QUEUE_H

#include "shared/topic.h"

extern MqFound mq_queue_entry(MqTopic *topic, int queue, int64 offset,
							  MqEntry *entry, MqDamage *damage);
extern MqFound mq_queue_record(MqTopic *topic, int queue, int64 offset,
							   const MqEntry *entry, const MqRecord **record,
							   MqDamage *damage);
extern MqFound mq_queue_read(MqTopic *topic, int queue, int64 offset,
							 const MqRecord **record, MqDamage *damage);
extern bool mq_queue_has(MqTopic *topic, int queue, int64 offset);
extern int64 mq_queue_skip(MqTopic *topic, int queue, int64 offset,
						   int direction);
extern int64 mq_queue_measure(MqTopic *topic, int queue, int64 offset,
							  int64 end, MqAmount *amount);
extern int64 mq_queue_count(MqTopic *topic, int queue, int64 offset, int64 end,
							uint64 before, int64 *count);
extern const MqRecord *mq_queue_waiting_record(MqTopic *topic, int queue,
											   int64 offset);
extern void mq_note_loss(MqTopic *topic, const MqDamage *damage);
extern TimestampTz mq_log_time_at(uint64 position);

#endif
