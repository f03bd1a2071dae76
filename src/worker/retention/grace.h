/*
 * grace.h
 *	  A stay of expiry for a topic that has just been restored or upgraded.
 */
#ifndef MQ_GRACE_H
#define MQ_GRACE_H

#include "worker/retention/policy.h"

extern bool mq_grace_is_in_force(MqTopic *topic, const MqPolicy *policy);

#endif
