/*
 * reader.h
 *	  Reading messages by their address, wherever they are kept.
 */
#ifndef MQ_READER_H
#define MQ_READER_H

#include "log/read/queue.h"
#include "log/read/time_search.h"

extern void mq_meet_damage(const MqDamage *damage);

extern MqFound mq_read_queued(MqTopic *topic, int queue, int64 offset,
							  MqMessage *message, MqDamage *damage);
extern MqFound mq_read_pending_record(MqTopic *topic, const MqAddress *address,
									  const MqRecord **record,
									  MqDamage *damage);
extern MqFound mq_read_pending(MqTopic *topic, const MqAddress *address,
							   MqMessage *message, MqDamage *damage);
extern const MqRecord *mq_read_even_removed(MqTopic *topic, int queue,
											int64 offset);
extern void mq_confirm_message(const MqMessage *message);
extern void mq_read_soon(MqTopic *topic, int queue, int64 offset, int64 end);
extern bool mq_tag_hash_is_sure(MqTopic *topic, int queue, int64 offset,
								const MqEntry *entry);

#endif
