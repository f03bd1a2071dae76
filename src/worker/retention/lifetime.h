/*
 * lifetime.h
 *	  Applying each topic's retention, max_retention and max_bytes.
 */
#ifndef MQ_LIFETIME_H
#define MQ_LIFETIME_H

#include "worker/retention/task.h"

extern MqTaskResult mq_apply_lifetimes(bool asked);
extern void mq_lifetimes_reset(void);
extern uint64 mq_aged_position(void);
extern uint64 mq_expiring_position(void);

#endif
