/*
 * checks.h
 *	  Enforcing a topic's CHECK constraints.
 */
#ifndef MQ_CHECKS_H
#define MQ_CHECKS_H

#include "store/message.h"

extern void mq_check_send(Oid relation, const MqMessage *message);
extern void mq_check_new_constraint(Oid constraint);

#endif
