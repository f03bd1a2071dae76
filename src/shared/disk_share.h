/*
 * disk_share.h
 *	  Sharing the disk among the owners of topics.
 */
#ifndef MQ_DISK_SHARE_H
#define MQ_DISK_SHARE_H

#include "shared/topic.h"

/* For the writer, as it applies a topic's record. */
static inline void
mq_disk_charge(const MqTopic *topic, uint64 bytes)
{
	pg_atomic_uint64 *used = &mq_shared->owners_disk[topic->charge.account];

	pg_atomic_write_u64(used, pg_atomic_read_u64(used) + bytes);
}

extern void mq_measure_owners(void);

extern uint64 mq_disk_room(const char **setting);
extern bool mq_disk_is_rationed(void);
extern uint64 mq_owner_disk_bytes(const MqTopic *topic);
extern bool mq_owner_has_disk_for(const MqTopic *topic, uint64 more_bytes);

#endif
