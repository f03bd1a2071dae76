/*
 * notify.h
 *	  Telling the launcher of handlers which topics have changed.
 */
#ifndef MQ_NOTIFY_H
#define MQ_NOTIFY_H

#include "group/subscriber.h"
#include "shared/shared.h"

extern void mq_notify_launcher(MqSubscribers *all);
extern void mq_rearm_notification(MqSubscribers *all);
extern uint32 mq_notifications_fetch(uint32 *topics);

#endif
