/*
 * erase.h
 *	  Taking the bytes of messages that have gone out of every file.
 */
#ifndef MQ_ERASE_H
#define MQ_ERASE_H

#include "worker/retention/task.h"

extern MqTaskResult mq_erase_garbage(bool asked);
extern void mq_erase_reset(void);
extern bool mq_erase_is_behind(void);

#endif
