/*
 * checks.h
 *	  Enforcing a topic's CHECK constraints.
 */
#ifndef MQ_CHECKS_H
#define MQ_CHECKS_H

#include "backend/read/visibility.h"

extern void mq_check_send(Oid relation, const MqMessage *message);
extern void mq_check_new_constraint(Oid constraint);
extern void mq_check_renamed_topic(Oid relation);

/* In place of a digest of constraints. */
#define MQ_NO_CHECKS 0

extern int64 mq_checks_digest(Oid relation, Snapshot snapshot);
extern void mq_check_restored(Oid relation, const MqMessage *message,
							  int64 passed);
extern void mq_check_left_in_queue(MqTopic *topic, const MqAddress *address,
								   MqVisibility *visibility);
extern void mq_check_restored_topic(Oid relation);

#endif
