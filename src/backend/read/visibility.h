/*
 * visibility.h
 *	  Whether a message exists, for a snapshot.
 */
#ifndef MQ_VISIBILITY_H
#define MQ_VISIBILITY_H

#include "backend/remove/removed.h"
#include "log/xact_status.h"

typedef enum MqSight
{
	MQ_VISIBLE,
	MQ_NOT_YET, /* its commit is under way, or too new for the snapshot */
	MQ_GONE		/* it has aborted, or has been removed */
} MqSight;

extern MqSight mq_message_visibility(MqVisibility *visibility,
									 CommandId command, MqTopic *topic,
									 const MqMessage *message,
									 MqRemover *remover);
extern MqSight mq_visibility_now(MqTopic *topic, const MqMessage *message,
								 MqRemover *remover);
extern uint64 mq_visible_before(Snapshot snapshot);
extern void mq_require_in_snapshot(const MqTopic *topic,
								   const MqMessage *message);
extern void mq_require_own_removal(MqTopic *topic, const MqAddress *address,
								   Snapshot snapshot);

/* Whether steps 2 and 3 of visibility.c hold for the entries that are read next. */
static inline bool
mq_entries_are_final(const MqTopic *topic)
{
	return !mq_may_have_removals(topic->id);
}

#endif
