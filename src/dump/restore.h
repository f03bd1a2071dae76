/*
 * restore.h
 *	  Giving a restored topic its delayed messages, and its groups their places.
 */
#ifndef MQ_RESTORE_H
#define MQ_RESTORE_H

#include "backend/consume/group.h"
#include "dump/item.h"

typedef struct MqRestore MqRestore;

extern void mq_keep_while_restoring(MqTopic *topic);
extern void mq_stop_restoring(MqTopic *topic);

/* All of this is for the moment before the commit, and in this order. */
extern MqRestore *mq_restore_begin(MqTopic *topic);
extern bool mq_restore_find_queue(MqRestore *restore, const MqItem *item);
extern void mq_restore_send(MqRestore *restore, const MqItem *item);

/* From here on the caller is alone with the topic, but for readers. */
extern void mq_restore_begin_groups(MqRestore *restore, List *groups);
extern void mq_restore_send_held(MqRestore *restore, const MqItem *item);
extern void mq_restore_place_held(MqRestore *restore);
extern void mq_restore_move(MqRestore *restore, const MqItem *item);
extern void mq_restore_end_groups(MqRestore *restore);

#endif
