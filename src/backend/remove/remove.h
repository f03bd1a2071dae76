/*
 * remove.h
 *	  The messages that this transaction removes.
 */
#ifndef MQ_REMOVE_H
#define MQ_REMOVE_H

#include "nodes/pg_list.h"

#include "backend/remove/removed.h"

/* What a savepoint goes back to. */
typedef struct MqRemovalMark
{
	int count;
	int finished;
} MqRemovalMark;

extern bool mq_remove_message(MqTopic *topic, const MqAddress *address,
							  CommandId command);
extern bool mq_remove_pending(MqTopic *topic, const MqAddress *address,
							  CommandId command);
extern void mq_remove_all(MqTopic *topic);
extern void mq_removals_finish(void);

/* For commit.c. */
extern MqRemovalMark mq_removal_mark(void);
extern bool mq_has_removed(void);
extern void mq_removals_roll_back(MqRemovalMark mark);
extern void mq_removals_append(uint64 xid);
extern void mq_removals_end(bool committed);

#endif
