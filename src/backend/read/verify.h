/*
 * verify.h
 *	  Checking the store's files, while it runs.
 */
#ifndef MQ_VERIFY_H
#define MQ_VERIFY_H

#include "store/layout.h"

typedef void (*MqFaultCallback)(const MqDamage *damage, void *argument);

extern void mq_verify_store(MqFaultCallback callback, void *argument);

#endif
