/*
 * id_index.h
 *	  A group's pending messages by their ids.
 *
 * Every function needs the group's lock, as in pending_index.h.
 */
#ifndef MQ_ID_INDEX_H
#define MQ_ID_INDEX_H

#include "group/pending_set.h"

extern MqPending *mq_set_first_with_id(const MqPendingSet *set,
									   const pg_uuid_t *id,
									   const MqAddress *address);
extern MqPending *mq_set_next_with_id(const MqPendingSet *set,
									  const MqPending *entry);

/* For pending_index.c. */
extern void mq_id_index_add(MqPendingSet *set, MqPending *entry);
extern void mq_id_index_remove(MqPendingSet *set, MqPending *entry);
extern bool mq_id_index_free(MqPendingSet *set, int *budget);

#endif
